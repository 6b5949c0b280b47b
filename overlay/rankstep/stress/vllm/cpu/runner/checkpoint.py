"""A tiny Qwen3-MoE in many versions, and what `transformers` makes of each.

Versions differ only in the last layer's experts, so a KV cache that outlives an update is still
right. Every token uses all experts: any rank's stale weights show, and no rounding changes a route.
"""

from __future__ import annotations

import functools
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM
from transformers.utils import logging

from rankstep.stress.vllm import model
from rankstep.stress.vllm.cpu.environment import MAX_MODEL_LENGTH
from rankstep.stress.vllm.layout import MAX_TP
from rankstep.stress.vllm.reference import Reference

_LAYERS, _HEAD_SIZE = 2, 32
_WIDTH = MAX_TP * _HEAD_SIZE
_SPREAD = 0.3
# The logits spread over about 10. The order in which float32 is summed moves them far less.
_TIE = 0.002

Weights = dict[str, torch.Tensor]


def write_checkpoint(folder: Path, dp: int) -> None:
    _config(dp).save_pretrained(folder)
    save_file(make_weights(0, dp), folder / "model.safetensors")


def make_weights(version: int, dp: int) -> Weights:
    return _lasting_weights(dp) | changing_weights(version, dp)


def changing_weights(version: int, dp: int) -> Weights:
    return {name: _matrix(f"{version}/{name}", _WIDTH) for name in _expert_names(_LAYERS - 1, dp)}


class TransformersReference(Reference):
    """The same checkpoint in `transformers`, with no cache and no batch."""

    def __init__(self, dp: int) -> None:
        self._dp = dp

    def continuation(self, context: list[int], count: int, version: int) -> list[int]:
        tokens: list[int] = []
        for _ in range(count):
            tokens.append(int(_logits((*context, *tokens), version, self._dp)[-1].argmax()))
        return tokens

    def count_agreeing(self, context: list[int], tokens: list[int], version: int) -> int:
        logits = _logits((*context, *tokens[:-1]), version, self._dp)[len(context) - 1 :]
        agrees = logits[range(len(tokens)), tokens] >= logits.amax(dim=1) - _TIE
        return int(agrees.cumprod(dim=0).sum())


@functools.lru_cache(maxsize=256)
def _logits(tokens: tuple[int, ...], version: int, dp: int) -> Any:
    with torch.no_grad():
        return _model(version, dp)(torch.tensor([tokens]), use_cache=False).logits[0]


@functools.lru_cache(maxsize=32)
def _model(version: int, dp: int) -> Any:
    logging.disable_progress_bar()
    weights = make_weights(version, dp)
    return Qwen3MoeForCausalLM.from_pretrained(None, config=_config(dp), state_dict=weights)


def _config(dp: int) -> Any:
    return Qwen3MoeConfig(
        architectures=[Qwen3MoeForCausalLM.__name__],
        dtype="float32",
        vocab_size=model.VOCABULARY,
        max_position_embeddings=MAX_MODEL_LENGTH,
        num_hidden_layers=_LAYERS,
        hidden_size=_WIDTH,
        moe_intermediate_size=_WIDTH,
        head_dim=_HEAD_SIZE,
        num_attention_heads=MAX_TP,
        num_key_value_heads=MAX_TP,
        num_experts=MAX_TP * dp,
        num_experts_per_tok=MAX_TP * dp,
    )


@functools.cache
def _lasting_weights(dp: int) -> Weights:
    rows = dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), model.VOCABULARY)
    norms = {"model.norm.weight": _WIDTH}
    for number in range(_LAYERS):
        layer = f"model.layers.{number}"
        rows |= {f"{layer}.self_attn.{part}_proj.weight": _WIDTH for part in "qkvo"}
        rows |= {f"{layer}.mlp.gate.weight": MAX_TP * dp}
        rows |= dict.fromkeys(_expert_names(number, dp), _WIDTH)
        norms |= {f"{layer}.self_attn.{part}_norm.weight": _HEAD_SIZE for part in "qk"}
        norms |= {f"{layer}.{at}_layernorm.weight": _WIDTH for at in ("input", "post_attention")}
    matrices = {name: _matrix(name, count) for name, count in rows.items()}
    return matrices | {name: torch.ones(size) for name, size in norms.items()}


def _expert_names(layer: int, dp: int) -> list[str]:
    return [
        f"model.layers.{layer}.mlp.experts.{expert}.{part}_proj.weight"
        for expert in range(MAX_TP * dp)
        for part in ("gate", "up", "down")
    ]


def _matrix(seed: str, rows: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(seed.encode()))
    return _SPREAD * torch.randn(rows, _WIDTH, generator=generator)
