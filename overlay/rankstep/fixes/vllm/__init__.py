"""Fixes for vLLM. They import nothing from it, so `doctor` can load them."""
