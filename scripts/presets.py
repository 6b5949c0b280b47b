"""What the cluster launchers share: their options, and the `rankstep stress` for each preset."""

from __future__ import annotations

import argparse
import os
import shlex
import sys
from collections.abc import Sequence

# GPUs in a node. By default each is a rank: of DP in vLLM, and of TP in TensorRT-LLM.
GPUS_PER_NODE = {"h20": 8, "gb300": 4, "cpu": 2}


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.epilog = "Other options go to `rankstep stress`, and those after -- to the engine."
    parser.allow_abbrev = False
    add = parser.add_argument
    add("preset", type=str.lower, choices=GPUS_PER_NODE, help="cpu needs no GPU and no model")
    add("--engine", type=str.lower, choices=["vllm", "trtllm"], default="vllm")
    add("--model", metavar="NAME")
    add("--nodes", type=int, default=1, metavar="N")
    add("--dp", type=int, metavar="N", help="default: as many ranks as the GPUs hold")
    add("--tp", type=int, metavar="N", help="default: 1 in vLLM, and all GPUs in TensorRT-LLM")
    add("--pp", type=int, metavar="N")
    add("--prove", action="store_true", help="run `rankstep prove` in the place of `stress`")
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
    _choose_sizes(parser, options)
    return options


def _choose_sizes(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if any(size is not None and size < 1 for size in (options.dp, options.tp, options.pp)):
        parser.error("--dp, --tp and --pp must be 1 or more")
    gpus, on_cpu = options.gpus * options.nodes, options.preset == "cpu"
    if options.engine == "vllm":
        of_rank = (options.tp or 1) * (options.pp or 1)
        options.dp = ranks = options.dp or max(2, gpus if on_cpu else gpus // of_rank)
    else:
        of_rank = 1
        options.tp = ranks = options.tp or gpus
    options.ranks_per_node, rest = divmod(ranks, options.nodes)
    if rest:
        parser.error(f"{ranks} ranks do not divide among {options.nodes} nodes")
    if not on_cpu and (needed := options.ranks_per_node * of_rank) > options.gpus:
        parser.error(f"these sizes take {needed} GPUs a node; {options.preset} has {options.gpus}")


def stress_command(
    options: argparse.Namespace, placement: Sequence[str], engine_words: Sequence[str] = ()
) -> list[str]:
    verb = "prove" if options.prove else "stress"
    command = [sys.executable, "-m", "rankstep", verb, *options.stress_words]
    command += ["--target", options.engine]
    for flag, size in {"--dp": options.dp, "--tp": options.tp, "--pp": options.pp}.items():
        command += [flag, str(size)] * bool(size)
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
