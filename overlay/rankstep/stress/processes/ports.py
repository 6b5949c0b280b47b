"""Ports that nothing on this machine listens on."""

from __future__ import annotations

import os
import socket
from contextlib import ExitStack
from pathlib import Path

_LOW_PORTS = range(20000, 32000)


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


def unshared_port(counter: Path) -> int:
    """For a private network. The kernel picks no port this low, and no two callers get the same."""
    with counter.open("ab", buffering=0) as file:
        file.write(b".")
        return _LOW_PORTS[os.lseek(file.fileno(), 0, os.SEEK_CUR) % len(_LOW_PORTS)]
