"""One rank: it joins its peers, imports the autotuner, and runs the scenarios that it is sent."""

from __future__ import annotations

import importlib
import itertools
import json
import os
import random
import sys
import threading
import time
import traceback
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

import torch

from rankstep.engines.trtllm.contract import TUNER_MODULE
from rankstep.engines.trtllm.fixes.warmup_meetings import SAME_BATCH, WARMUP_MEETINGS
from rankstep.engines.trtllm.ledger import LEDGER
from rankstep.patching.wrapping import apply_fix
from rankstep.stress.history import Writer
from rankstep.stress.processes import confinement
from rankstep.stress.processes.stacks import answer_with_stacks
from rankstep.stress.trtllm import controls
from rankstep.stress.trtllm.communicators import MPIDist, TorchDist, own_group
from rankstep.stress.trtllm.grid import MPI_LAUNCHERS, Grid, Mapping
from rankstep.stress.trtllm.launch import OWN_WARM_UP
from rankstep.stress.trtllm.meter import metered
from rankstep.stress.trtllm.model import CHANNELS, Model
from rankstep.stress.trtllm.scenarios import RUNNABLE
from rankstep.stress.trtllm.script import TOKENS, WarmUp, at
from rankstep.stress.trtllm.standin import absent, device
from rankstep.stress.trtllm.standin.package import home_of

_CACHE_VARIABLE = "TLLM_AUTOTUNER_CACHE_PATH"


class TunerRank:
    """The program of one rank's process."""

    def __init__(self, brief: dict[str, Any], rank: int | None) -> None:
        self._scratch, self._grid = Path(brief["scratch"]), Grid(**brief["grid"])
        rank = self._join(rank)
        self._mapping = Mapping(self._grid, rank)
        kind = MPIDist if self._grid.launcher in MPI_LAUNCHERS else TorchDist
        self._dist = kind(self._grid, self._mapping)
        channels = (own_group(self._grid, self._mapping, "stage") for _ in range(CHANNELS))
        device.STREAM.channels = list(channels)
        if rank == brief["rank_without_overlay"]:
            os.environ["RANKSTEP"] = "off"
        self._import_engine(brief)

    @property
    def number(self) -> int:
        return self._mapping.rank

    def serve(self) -> None:
        fixes = [name for name in LEDGER.entries if LEDGER.is_wanted(name)]
        draft = self._scratch / f"{self.number}.draft"
        draft.write_text(json.dumps({"rank": self.number, "pid": os.getpid(), "fixes": fixes}))
        draft.replace(draft.with_suffix(".ready"))
        for number in itertools.count():
            while not (path := self._scratch / f"{number}.order").exists():
                time.sleep(0.01)
            order = json.loads(path.read_text())
            with closing(Writer(Path(order["history"]))) as history:
                try:
                    self._run(order, history)
                except Exception as error:
                    traceback.print_exc()
                    history.record("raised", rank=self.number, error=repr(error))

    def _join(self, rank: int | None) -> int:
        if rank is None:
            from mpi4py import MPI

            rank = int(MPI.COMM_WORLD.Get_rank())
        store = f"file://{self._scratch}/store"
        torch.distributed.init_process_group("gloo", store, world_size=self._grid.size, rank=rank)
        return rank

    def _import_engine(self, brief: dict[str, Any]) -> None:
        sys.path.insert(0, str(self._scratch))
        module, owner = home_of(brief["era"])
        if brief["installed"] and torch.cuda.is_available():
            device.use_gpu(self.number)
        else:
            device.replace_cuda()
        if not brief["installed"]:
            absent.supply_absent_modules()
        self._autotuner = importlib.import_module(TUNER_MODULE)
        home = importlib.import_module(OWN_WARM_UP if brief["installed"] else module)
        # A real engine needs a real model, so the harness's own takes its place and its wrappers.
        for fix in (WARMUP_MEETINGS, SAME_BATCH):
            if brief["installed"] and LEDGER.is_wanted(fix.name):
                apply_fix(fix, home)
        self._home = getattr(home, owner)
        if brief["arm"] in controls.CONTROLS:
            controls.apply_14240(self._autotuner, self._home)

    def _run(self, order: dict[str, Any], history: Writer) -> None:
        scenario = RUNNABLE[order["scenario"]]
        for cycle in itertools.islice(itertools.count(1), order["cycles"]):
            cache_file = self._scratch / f"{scenario.name}-{cycle}.cache"
            for warm_up in scenario.cycle(random.Random(f"{order['seed']}/{cycle}")):
                self._dist.between_warm_ups()
                os.environ.pop(_CACHE_VARIABLE, None)
                if warm_up.uses_cache_file:
                    os.environ[_CACHE_VARIABLE] = str(cache_file)
                self._warm_up(warm_up, history)
            # Between two barriers, so that all ranks read the same answer.
            if self.number == 0 and order["until"] and time.time() > order["until"]:
                (self._scratch / f"{scenario.name}.enough").touch()
            self._dist.between_warm_ups()
            if (self._scratch / f"{scenario.name}.enough").exists():
                break
        history.record("done", rank=self.number)

    def _warm_up(self, warm_up: WarmUp, history: Writer) -> None:
        model = Model(self._autotuner, self._dist, self._mapping, history, warm_up)
        has_batch = at(warm_up.has_batch, self._mapping.place)
        history.record("start", rank=self.number, facts={"batches": has_batch})
        if warm_up.bare:
            model.tuner.setup_distributed_state(self._mapping, self._dist)
            with self._autotuner.autotune():
                model.forward(TOKENS)
        else:
            engine = self._home(self._mapping, self._dist, model.forward)
            if warm_up.has_general:
                engine._general_warmup(TOKENS * has_batch)
            measures = warm_up.measured and self.number == 0
            with metered(self._dist, history) if measures else nullcontext():
                engine._run_autotuner_warmup(TOKENS * has_batch)
        history.record("left", rank=self.number)
        # The next step of the engine's start.
        model.gather_token_counts(TOKENS)
        device.STREAM.all_reduce(CHANNELS - 1)
        model.record_results()


def serve(brief: dict[str, Any], rank: int | None = None) -> None:
    """`rank` is None under MPI, which numbers the processes itself."""
    confinement.die_with_parent()
    log = os.open(brief["log"], os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    answer_with_stacks(Path(brief["scratch"]))
    try:
        member = TunerRank(brief, rank)
    except BaseException:
        traceback.print_exc()
        Path(brief["scratch"], "failed").touch()
        raise
    if member.number == 0 and brief["grid"]["launcher"] == "mpirun":
        # As under trtllm-llmapi-launch, where signals do not reach it.
        threading.Thread(target=member.serve).start()
        threading.Event().wait()
    member.serve()


if __name__ == "__main__":
    serve(json.loads(sys.argv[1]), *map(int, sys.argv[2:]))
