"""FlashInfer's autotuner, which vLLM runs in its kernel warm-up."""
