"""`--worker real`: vLLM's own CPU worker and model runner, from a wheel without CPU kernels."""
