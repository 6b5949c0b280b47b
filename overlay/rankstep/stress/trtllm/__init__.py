"""The TensorRT-LLM target: warm-ups of the autotuner on real ranks."""
