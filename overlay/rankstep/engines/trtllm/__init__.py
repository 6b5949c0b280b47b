"""All that rankstep knows of TensorRT-LLM."""
