"""The `vllm` command with CPU workers. Spawned children import this module again."""

from __future__ import annotations

import sys

from rankstep.stress.vllm.cpu import naps
from rankstep.stress.vllm.cpu.arguments import command_line, worker_arguments
from rankstep.stress.vllm.cpu.moe import register_model

naps.sleep_instead_of_yielding()
register_model()

if __name__ == "__main__":
    from vllm.entrypoints.cli import main

    # After `serve MODEL`, so that the caller's words win.
    sys.argv[3:3] = command_line(worker_arguments() | {"api_server_count": 1})
    if "--headless" in sys.argv:
        sys.argv.remove("--api-server-count=1")
    main.main()
