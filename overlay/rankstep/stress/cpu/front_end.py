"""Builds vLLM's `AsyncLLM`, which starts the coordinator, the engines and their workers."""

from __future__ import annotations

from typing import Any

from vllm import AsyncEngineArgs, ModelRegistry
from vllm.v1.engine.async_llm import AsyncLLM

from rankstep.stress.cpu import environment
from rankstep.stress.cpu.moe import ModelInterface
from rankstep.stress.options import Options


def start_front_end(options: Options, **overrides: Any) -> Any:
    # Given a class, vLLM skips the subprocess in which it inspects its own architectures.
    ModelRegistry.register_model(environment.ARCHITECTURE, ModelInterface)
    arguments = {
        "model": environment.MODEL_FOLDER,
        "dtype": "float32",
        "skip_tokenizer_init": True,
        "enforce_eager": True,
        "disable_log_stats": True,
        "data_parallel_size": options.dp,
        "enable_expert_parallel": True,
        "distributed_executor_backend": "mp",
        "async_scheduling": options.async_scheduling,
        "enable_prefix_caching": True,
        "block_size": environment.BLOCK_SIZE,
        "max_model_len": environment.MAX_MODEL_LENGTH,
        "max_num_seqs": environment.MAX_SEQUENCES,
        "max_num_batched_tokens": environment.MAX_MODEL_LENGTH,
    }
    return AsyncLLM.from_engine_args(AsyncEngineArgs(**arguments | overrides))
