"""`rankstep node`."""

from __future__ import annotations

import argparse

from rankstep.errors import UsageError
from rankstep.install_hints import require

SUMMARY = "Serve a stress run on one of its nodes. The run starts this by itself."


def configure(parser: argparse.ArgumentParser) -> None:
    for name in ("host", "port", "token"):
        parser.add_argument(name)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    require("psutil")
    from rankstep.stress.processes.node import serve

    try:
        return serve(arguments.host, arguments.port, arguments.token)
    except (OSError, ValueError) as error:
        place = f"{arguments.host}, port {arguments.port}"
        raise UsageError(f"cannot reach the harness at {place}; see --address: {error}") from None
