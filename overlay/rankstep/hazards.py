"""The catalogue. A hazard's id also names its row in `doctor` and its stress scenario."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

_VLLM = "https://github.com/vllm-project/vllm"


class Change(str, Enum):
    """Upstream changes that bring or end a hazard. They are found in the code, not the version."""

    SHUTDOWN_DRAINS = "the shutdown_timeout of vLLM 0.18"
    OLD_WAVE_JOINED = "the handling of a late request of vLLM 0.19"
    PAUSE_BY_VOTE = "the two-phase pause of vLLM 0.21"
    TOKENS_COUNTED = "the count of tokens in flight of vLLM 0.22"
    WAVES_CONFIRMED = "the coordinator of vLLM 0.29"
    PAUSE_SYNCS = "the wait for the device of vLLM 0.29"
    NO_FIRST_REQ = "the removal of FIRST_REQ in vLLM 0.33"
    RESUME_GUARDED = "the resume check of vLLM 0.35"
    MERGE_TIMED_FULLY = "the full timing of MERGE tactics"
    BATCH_CHECKED = "the check that all ranks have a warm-up batch"
    TUNER_VOTES = "the autotuner's own vote on cache hits"


@dataclass(frozen=True)
class Era:
    since: Change | None = None
    until: Change | None = None


@dataclass(frozen=True)
class Hazard:
    id: str
    symptom: str
    cause: str
    releases: str
    era: Era
    fixes: tuple[str, ...]
    upstream: tuple[str, ...] = ()


HAZARDS = (
    Hazard(
        id="pause-rpc",
        symptom="collective_rpc hangs after pause_generation, or the pause itself does",
        cause="the front end wakes paused ranks, and the wake-up races with the RPC to each",
        releases="vLLM 0.17-0.20",
        era=Era(until=Change.PAUSE_BY_VOTE),
        fixes=("announce", "no-first-req"),
        upstream=(f"{_VLLM}/issues/36594", f"{_VLLM}/pull/38761"),
    ),
    Hazard(
        id="back-to-back",
        symptom="collective_rpc hangs after a resume that is followed at once by a pause",
        cause="resume wakes the peers, and the pause then keeps this rank out of their wave",
        releases="vLLM 0.17-0.20",
        era=Era(until=Change.PAUSE_BY_VOTE),
        fixes=("announce",),
        upstream=(f"{_VLLM}/pull/38761",),
    ),
    Hazard(
        id="kept-request-stalls",
        symptom="a request loses a token or never ends after a keep-mode pause with clear_cache",
        cause="the async scheduler discards a token although none was in flight",
        releases="vLLM 0.17-0.21",
        era=Era(until=Change.TOKENS_COUNTED),
        fixes=("keep-token",),
    ),
    Hazard(
        id="abort-while-paused",
        symptom="the first request after a resume hangs, if one was cancelled during the pause",
        cause="a FIRST_REQ that the paused ranks ignored makes the group look awake",
        releases="vLLM 0.21-0.32",
        era=Era(Change.PAUSE_BY_VOTE, Change.NO_FIRST_REQ),
        fixes=("announce", "no-first-req"),
    ),
    Hazard(
        id="stuck-drain",
        symptom="wait_for_requests_to_drain never returns after a request arrived during a pause",
        cause="the coordinator reports a wave that the paused ranks never began",
        releases="vLLM 0.21-0.28",
        era=Era(Change.PAUSE_BY_VOTE, Change.WAVES_CONFIRMED),
        fixes=("announce", "no-first-req"),
        upstream=(f"{_VLLM}/pull/51481",),
    ),
    Hazard(
        id="duplicate-resume",
        symptom="a resume hangs a group that was not paused",
        cause="an idle rank enters the resume barrier while its peer begins a wave",
        releases="vLLM 0.21-0.34",
        era=Era(Change.PAUSE_BY_VOTE, Change.RESUME_GUARDED),
        fixes=("resume-guard",),
        upstream=(f"{_VLLM}/issues/55229",),
    ),
    Hazard(
        id="overlapping-pause",
        symptom="a pause hangs when it is sent before an earlier one has returned",
        cause="one rank counts both pauses in one vote, and its peer opens a second",
        releases="vLLM 0.21-0.35",
        era=Era(since=Change.PAUSE_BY_VOTE),
        fixes=("local-repeat",),
    ),
    Hazard(
        id="forward-while-paused",
        symptom="pausing a paused group runs forward passes, perhaps on half-updated weights",
        cause="each pause steps the ranks to a new vote",
        releases="vLLM 0.21-0.35",
        era=Era(since=Change.PAUSE_BY_VOTE),
        fixes=("local-repeat",),
    ),
    Hazard(
        id="request-races-resume",
        symptom="a request that is sent during a resume hangs",
        cause="its wake-up reaches a rank that is still paused, which drops it",
        releases="vLLM 0.21-0.32",
        era=Era(Change.PAUSE_BY_VOTE, Change.NO_FIRST_REQ),
        fixes=("announce", "no-first-req"),
    ),
    Hazard(
        id="abort-races-wave",
        symptom="the group hangs after a request is aborted as soon as it is sent",
        cause="the rank wakes its peers for a late request, and is idle again before it steps",
        releases="vLLM 0.17-0.18",
        era=Era(until=Change.OLD_WAVE_JOINED),
        fixes=("announce",),
    ),
    Hazard(
        id="resume-overlaps-pause",
        symptom="a resume hangs when it is sent before the pause has returned",
        cause="one rank refuses it before the vote, and its peer enters the barrier after",
        releases="vLLM 0.21-0.35",
        era=Era(since=Change.PAUSE_BY_VOTE),
        fixes=("take-turns",),
    ),
    Hazard(
        id="retried-pause",
        symptom="pausing one paused server again hangs the group, while /health says 200",
        cause="that server's rank steps to a new vote, which its paused peers never join",
        releases="vLLM 0.21-0.35",
        era=Era(since=Change.PAUSE_BY_VOTE),
        fixes=("local-repeat",),
    ),
    Hazard(
        id="one-by-one",
        symptom="pausing or resuming servers in turn hangs; the cure is an error that says so",
        cause="the first call waits in a collective for ranks that have not been called",
        releases="vLLM 0.21-0.35",
        era=Era(since=Change.PAUSE_BY_VOTE),
        fixes=("take-turns",),
    ),
    Hazard(
        id="unpaused-rpc",
        symptom="a collective_rpc that spans ranks hangs when requests are running",
        cause="one rank enters the RPC while its peer enters a forward",
        releases="vLLM 0.17-0.35",
        era=Era(),
        fixes=("hold",),
        upstream=(f"{_VLLM}/issues/37018",),
    ),
    Hazard(
        id="rpc-order",
        symptom="RPCs from two API servers hang, or leave the ranks with different weights",
        cause="each rank runs them in the order in which they reach it",
        releases="vLLM 0.17-0.35",
        era=Era(),
        fixes=("tickets",),
    ),
    Hazard(
        id="forward-while-asleep",
        symptom="an engine dies of an illegal memory access while it is asleep or half awake",
        cause="a resume, a pause or a partial wake-up lets it step on released memory",
        releases="vLLM 0.17-0.35",
        era=Era(),
        fixes=("sleep-guard", "take-turns"),
        upstream=(f"{_VLLM}/pull/44483",),
    ),
    Hazard(
        id="pause-before-device-idle",
        symptom="a weight update begins while the last forward is still on the device",
        cause="a pause returns when the host is idle",
        releases="vLLM 0.17-0.28",
        era=Era(until=Change.PAUSE_SYNCS),
        fixes=("device-idle",),
        upstream=(f"{_VLLM}/pull/52914",),
    ),
    Hazard(
        id="stale-reply",
        symptom="after a failed or timed-out RPC, later calls get the wrong answers",
        cause="the mp executor leaves the other workers' replies in their queues",
        releases="vLLM 0.17-0.35",
        era=Era(),
        fixes=("fresh-replies",),
        upstream=(f"{_VLLM}/issues/57846",),
    ),
    Hazard(
        id="hidden-worker-error",
        symptom="an RPC hangs in silence although one worker has raised an error",
        cause="the mp executor reads replies in order, and an earlier worker is blocked",
        releases="vLLM 0.17-0.35",
        era=Era(),
        fixes=("fresh-replies",),
        upstream=(f"{_VLLM}/issues/53597",),
    ),
    Hazard(
        id="silent-death",
        symptom="a pause or RPC never returns after an engine, worker or coordinator has died",
        cause="the front end fails its requests, but not the calls that wait for an answer",
        releases="vLLM 0.17-0.35",
        era=Era(),
        fixes=("report-death",),
    ),
)

# Named beside every verdict, so that a clean one is not read as covering them.
NOT_COVERED = (
    "vLLM: unpaused-rpc and rpc-order under external or hybrid load balancing",
    "vLLM: elastic EP; fault tolerance; the Rust front end",
    "TensorRT-LLM: context parallelism without TP; PARALLEL runners not known to communicate",
)
