"""Worker calls that do little but say in the history that they ran, so that their order shows."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from rankstep.stress.vllm.hooks.scenario import ScenarioHooks


class EffectHooks(ScenarioHooks):
    """The worker calls of the differential check."""

    _loras: frozenset[int] = frozenset()

    def reset_for_plan(self, version: str) -> None:
        self._loras = frozenset()
        self.load_version_alone(version)

    def note(self, word: str) -> str:
        self._effect(f"note {word}")
        return word

    def fail(self, word: str) -> None:
        self._effect(f"fail {word}")
        raise ValueError(f"cannot say {word}")

    def send_from_first(self, number: str) -> None:
        """It returns only when the last rank has called `receive_on_last`."""
        if dist.get_rank() == 0:
            dist.send(torch.tensor([int(number)]), self._first_of_last_rank(), self._everyone)

    def receive_on_last(self) -> None:
        if dist.get_rank() == self._first_of_last_rank():
            dist.recv(number := torch.tensor([0]), 0, self._everyone)
            self._effect(f"received {int(number)}")

    def add_lora(self, lora_request: Any) -> bool:
        self._effect("add LoRA")
        before, self._loras = self._loras, self._loras | {lora_request.lora_int_id}
        return before != self._loras

    def remove_lora(self, lora_id: int) -> bool:
        self._effect("remove LoRA")
        before, self._loras = self._loras, self._loras - {lora_id}
        return before != self._loras

    def pin_lora(self, lora_id: int) -> bool:
        self._effect("pin LoRA")
        return lora_id in self._loras

    def list_loras(self) -> set[int]:
        return set(self._loras)

    def save_sharded_state(self, path: str, **_: object) -> None:
        self._effect(f"save {path}")

    def profile(self, *_: object, **__: object) -> None:
        self._effect("profile")

    def reset_mm_cache(self) -> None:
        self._effect("reset mm")

    def reset_encoder_cache(self) -> None:
        self._effect("reset encoder")

    def _first_of_last_rank(self) -> int:
        return int(dist.get_world_size() - self.vllm_config.parallel_config.world_size)
