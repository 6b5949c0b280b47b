"""The scenarios of FlashInfer's autotuner, which run on the installed package."""
