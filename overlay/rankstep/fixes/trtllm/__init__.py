"""Fixes for the warm-up of TensorRT-LLM's autotuner."""
