"""What the cluster launchers share: their options, and the `rankstep stress` for each preset."""

from __future__ import annotations

import argparse
import os
import shlex
import sys
from collections.abc import Sequence

# GPUs in a node. Each is a rank: of DP in vLLM, of TP with attention DP in TensorRT-LLM.
GPUS_PER_NODE = {"h20": 8, "gb300": 4, "cpu": 2}


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.epilog = "Other options go to `rankstep stress`, and those after -- to the engine."
    parser.allow_abbrev = False
    add = parser.add_argument
    add("preset", type=str.lower, choices=GPUS_PER_NODE, help="cpu needs no GPU and no model")
    add("--engine", type=str.lower, choices=["vllm", "trtllm"], default="vllm")
    add("--model", metavar="NAME")
    add("--nodes", type=int, default=1, metavar="N")
    add("--dry-run", action="store_true", help="print the command, and run nothing")
    words = sys.argv[1:]
    end = words.index("--") if "--" in words else len(words)
    options, stress_words = parser.parse_known_args(words[:end])
    if not 1 <= options.nodes <= 512:
        parser.error("--nodes must be from 1 to 512")
    if (options.preset == "cpu") == bool(options.model):
        parser.error("--model is needed for h20 and gb300, and not for cpu")
    options.stress_words, options.engine_words = stress_words, words[end + 1 :]
    options.gpus = GPUS_PER_NODE[options.preset]
    return options


def stress_command(
    options: argparse.Namespace, placement: Sequence[str], engine_words: Sequence[str] = ()
) -> list[str]:
    ranks = str(options.gpus * options.nodes)
    command = [sys.executable, "-m", "rankstep", "stress", *options.stress_words]
    command += ["--target", options.engine, "--dp" if options.engine == "vllm" else "--tp", ranks]
    if options.model:
        command += [f"--model={options.model}"]
    elif options.engine == "vllm":
        command += ["--cpu-workers"]
    return [*command, *placement, "--", *engine_words, *options.engine_words]


def become(command: Sequence[str], *, dry_run: bool) -> None:
    print(shlex.join(command), flush=True, file=sys.stdout if dry_run else sys.stderr)
    if not dry_run:
        try:
            os.execvp(command[0], list(command))
        except OSError as error:
            print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
            sys.exit(2)
