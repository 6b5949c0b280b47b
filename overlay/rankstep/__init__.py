"""Keeps the ranks of vLLM in step. Every Python start imports this file, so it imports nothing."""

__version__ = "0.2.0"
