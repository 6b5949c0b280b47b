"""A connection between the harness and a process on some node: one JSON value a line."""

from __future__ import annotations

import json
import os
import socket
import threading
from typing import Any

# Where the processes of a launched server find the switchboard: its host, port and token.
SWITCHBOARD_VARIABLE = "RANKSTEP_STRESS_SWITCHBOARD"
NODE_VARIABLE = "RANKSTEP_STRESS_NODE"
_CONNECT_SECONDS = 30
_LONGEST_LINE = 2**22


class Line:
    """One end of such a connection."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.connection = connection
        self._reader, self._asking = connection.makefile("rb"), threading.Lock()

    def send(self, message: object) -> None:
        self.connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> Any:
        if not (text := self._reader.readline(_LONGEST_LINE)).endswith(b"\n"):
            raise ConnectionError("the other end has hung up")
        return json.loads(text)

    def ask(self, what: str, /, **details: object) -> Any:
        with self._asking:
            self.send([what, details])
            return self.receive()

    def close(self) -> None:
        self._reader.close()
        self.connection.close()


def dial(host: str, port: str, token: str) -> Line:
    line = Line(socket.create_connection((host, int(port)), _CONNECT_SECONDS))
    line.connection.settimeout(None)
    line.send(token)
    return line


def dial_switchboard() -> Line:
    return dial(*os.environ[SWITCHBOARD_VARIABLE].split())


def introduce(line: Line, role: str, pid: int, **more: int) -> None:
    """Tell the switchboard of a process on this node, so that a scenario can signal it."""
    line.ask("introduce", role=role, pid=pid, node=int(os.environ[NODE_VARIABLE]), **more)
