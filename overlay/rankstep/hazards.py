"""The catalogue. A hazard's id also names its row in `doctor` and its stress scenario."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Hazard:
    id: str
    symptom: str
    cause: str
    releases: str
    upstream: tuple[str, ...]
    fixes: tuple[str, ...]


HAZARDS = (
    Hazard(
        id="pause-rpc",
        symptom="collective_rpc hangs after pause_generation, or the pause itself does",
        cause="the front end wakes paused ranks, and the wake-up races with the RPC to each",
        releases="vLLM 0.17-0.20",
        upstream=(
            "https://github.com/vllm-project/vllm/issues/36594",
            "https://github.com/vllm-project/vllm/pull/38761",
        ),
        fixes=("announce", "no-first-req"),
    ),
    Hazard(
        id="back-to-back",
        symptom="collective_rpc hangs after a resume that is followed at once by a pause",
        cause="resume wakes the peers, and the pause then keeps this rank out of their wave",
        releases="vLLM 0.17-0.20",
        upstream=("https://github.com/vllm-project/vllm/pull/38761",),
        fixes=("announce",),
    ),
    Hazard(
        id="kept-request-stalls",
        symptom="a request loses a token or never ends after a keep-mode pause with clear_cache",
        cause="the async scheduler discards a token although none was in flight",
        releases="vLLM 0.17-0.21",
        upstream=(),
        fixes=("keep-token",),
    ),
)

# Named beside every verdict, so that a clean one is not read as covering them.
NOT_COVERED = (
    "vLLM: a cross-rank RPC without a pause; sleep and wake-up; elastic EP",
    "vLLM 0.21 and later: the hangs of its two-phase pause, such as a repeated pause or resume",
    "TensorRT-LLM: the autotuner's warm-up",
)
