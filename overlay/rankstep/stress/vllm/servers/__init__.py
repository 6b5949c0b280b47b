"""The two ways to reach vLLM: `AsyncLLM` in this process, and `vllm serve` over HTTP."""
