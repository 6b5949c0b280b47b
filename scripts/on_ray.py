#!/usr/bin/env python3
"""Run `rankstep stress` on a Ray cluster, through the engine's own Ray back end.

Run it on a GPU node of the cluster, in a shared directory. RAY_ADDRESS applies.
"""

from __future__ import annotations

import argparse
import os

from presets import become, parse, stress_command


def main() -> None:
    options = parse(argparse.ArgumentParser(description=__doc__))
    # Or Ray would start a cluster of its own where it finds none.
    os.environ.setdefault("RAY_ADDRESS", "auto")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if options.engine == "vllm":
        local = f"--data-parallel-size-local={options.ranks_per_node}"
        backend = ["--data-parallel-backend=ray", local]
        command = stress_command(options, [], backend)
    elif options.model:
        command = stress_command(options, [], ["orchestrator_type=ray"])
    else:
        command = stress_command(options, ["--topology", "ray"])
    become(command, dry_run=options.dry_run)


if __name__ == "__main__":
    main()
