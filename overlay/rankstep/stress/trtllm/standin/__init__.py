"""What takes the place of TensorRT-LLM, or of its GPU, where there is none."""
