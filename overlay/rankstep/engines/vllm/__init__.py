"""All that rankstep knows of vLLM."""
