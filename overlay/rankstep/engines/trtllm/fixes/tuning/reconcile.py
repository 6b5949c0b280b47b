"""The end of a warm-up's tuning, where all ranks take the same tactic for each shared op."""

from __future__ import annotations

from rankstep.engines.trtllm.fixes.tuning.call import best_of
from rankstep.engines.trtllm.fixes.tuning.deferred import finish_deferred
from rankstep.engines.trtllm.fixes.tuning.stage import Stage
from rankstep.engines.trtllm.upstream import Entries, Tuner


def reconcile(stage: Stage, tuner: Tuner) -> None:
    # Optional, because a rank that ran no forward is already at the end of the warm-up.
    posts = stage.peers.meet("the warm-up's results", _own(stage, tuner), optional=True)
    if stage.deferring:
        stage.deferring = False
        finish_deferred(stage, {rank: entries for rank, (_, entries) in posts.items()})
        posts = stage.peers.meet("the deferred results", _own(stage, tuner), optional=True)
    root_decides = {op for ops, _ in posts.values() for op, by_root in ops.items() if by_root}
    tables = [entries for _, entries in posts.values()]
    first = best_of(tables, first_decides=True)
    for key, fastest in best_of(tables).items():
        tuner.profiling_cache[key] = first[key] if key[0] in root_decides else fastest


def _own(stage: Stage, tuner: Tuner) -> tuple[dict[str, bool], Entries]:
    cache = tuner.profiling_cache.cache
    return stage.shared_ops, {key: cache[key] for key in cache if key[0] in stage.shared_ops}
