"""The harness for vLLM."""
