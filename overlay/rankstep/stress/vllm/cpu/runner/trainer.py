"""The trainer's process: it joins the workers' group, and broadcasts the weights it is told to."""

from __future__ import annotations

import os
import signal
from multiprocessing.connection import Connection

import torch.distributed as dist

from rankstep.stress.vllm.cpu.runner.checkpoint import make_weights
from rankstep.stress.vllm.cpu.runner.gloo_transfer import join_group


def train(orders: Connection, dp: int) -> None:
    # The front end, which forked this, has handlers of its own.
    signal.set_wakeup_fd(-1)
    group = None
    while True:
        match orders.recv():
            case "join", port, size:
                group = join_group("127.0.0.1", port, 0, size)
            case "send", version, names:
                weights = make_weights(version, dp)
                for name in names:
                    dist.broadcast(weights[name], group=group, group_src=0)
            case ("kill",):
                os.kill(os.getpid(), signal.SIGKILL)
            case ("raise",):
                raise MemoryError("the trainer has failed")
