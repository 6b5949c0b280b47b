#!/usr/bin/env python3
"""Run `rankstep stress` on a Slurm cluster. Outside a job it submits one, and waits for it.

SBATCH_PARTITION, SBATCH_ACCOUNT and the like apply. The working directory must be shared.
"""

from __future__ import annotations

import argparse
import os
import shlex
import sys

from presets import become, parse, stress_command


def submission(options: argparse.Namespace) -> list[str]:
    command = ["sbatch", "--wait", "--job-name=rankstep", f"--nodes={options.nodes}"]
    command += ["--exclusive", "--mem=0", "--output=rankstep-%j.log"]
    command += [f"--gpus-per-node={options.gpus}"] * (options.preset != "cpu")
    again = [sys.executable, os.path.abspath(__file__), *sys.argv[1:]]
    return [*command, "--wrap", f"exec {shlex.join(again)}"]


def placement(options: argparse.Namespace) -> list[str]:
    srun = ["srun", "--overlap", "--kill-on-bad-exit", "--cpu-bind=none"]
    if options.image:
        mounts = ",".join([f"{os.getcwd()}:{os.getcwd()}", *options.mount])
        srun += [f"--container-image={options.image}", f"--container-mounts={mounts}"]
        srun += [f"--container-workdir={os.getcwd()}"]
    if options.engine == "trtllm":
        ranks = [
            f"--nodes={options.nodes}",
            f"--ntasks-per-node={options.ranks_per_node}",
            "--mpi=pmix",
        ]
        launcher = shlex.join([*srun, *ranks, "trtllm-llmapi-launch"])
        # Without a model the harness starts its own ranks, on this node.
        return [f"--node={launcher}"] * bool(options.model)
    one_node = [*srun, "--nodes=1", "--ntasks=1"]
    nodes = [shlex.join([*one_node, f"--relative={node}"]) for node in range(options.nodes)]
    address = options.address or os.environ.get("SLURMD_NODENAME", "FIRST_NODE")
    return [*(f"--node={node}" for node in nodes), *[f"--address={address}"] * (options.nodes > 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", help="a container with the engine and rankstep; needs Pyxis")
    parser.add_argument("--mount", action="append", default=[], metavar="SOURCE:TARGET")
    parser.add_argument("--address", help="the first node, if its Slurm name does not resolve")
    options = parse(parser)
    # Under salloc this may still be the login node, which has no SLURMD_NODENAME.
    on_first_node = "SLURMD_NODENAME" in os.environ
    if not on_first_node:
        become(submission(options), dry_run=options.dry_run)
    become(stress_command(options, placement(options)), dry_run=options.dry_run)


if __name__ == "__main__":
    main()
