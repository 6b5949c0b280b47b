"""Real vLLM engines on the CPU. Only the device worker is ours."""
