"""`rankstep stress` for vLLM servers with their own workers: `--model` and `--url`."""

from __future__ import annotations

import argparse
import os
import shlex
from dataclasses import replace
from pathlib import Path

from rankstep.cli.stress_plan import Run, known_names, refuse_options, require_harness
from rankstep.cli.values import megabytes
from rankstep.errors import UsageError
from rankstep.exposure import find_package
from rankstep.patching.settings import read_record_folder
from rankstep.stress.options import OVERLAY, STOCK, Options
from rankstep.stress.vllm.real.access import Access, Workload, make_access, server_url
from rankstep.stress.vllm.real.prompts import read_prompts
from rankstep.stress.vllm.scenarios import SCENARIOS

# The others stop processes, or need the CPU worker.
FITTING = ("hammer", "retries", "prime-rl", "skyrl", "trl", "areal")
OPTIONS = (
    "url",
    "allow_disruption",
    "api_key",
    "ca_file",
    "insecure",
    "rpc",
    "update_mb",
    "prompts",
)
LAUNCH_OPTIONS = ("node", "address", "cpu_workers")
DEFAULT_MEGABYTES = 64
_DEFAULT_CYCLES = 200
# The harness chooses these, or has an option of its own for them.
_TAKEN = {
    "--port": "",
    "--host": "",
    "--uds": "",
    "--ssl-keyfile": "",
    "--api-key": "; give rankstep's own, before --",
}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("vLLM servers with their own workers").add_argument
    add("--url", nargs="+", action="extend", help="attach to these servers of one group")
    add("--allow-disruption", action="store_true", help="--url aborts requests, and can hang them")
    add("--api-key", metavar="KEY", help="default: $VLLM_API_KEY")
    add("--ca-file", type=Path, metavar="FILE", help="trust this certificate")
    add("--insecure", action="store_true", help="trust any certificate")
    add("--update-mb", type=megabytes, metavar="MB", help="the size of the update (default: 64)")
    add("--rpc", metavar="'METHOD ARG...'", help="a worker method of your own, as the update")
    add("--prompts", type=Path, metavar="FILE", help="JSON lines; default: seeded token ids")
    add("--node", action="append", metavar="WORDS", help="what runs a command on a node; repeat it")
    add("--address", metavar="HOST", help="this machine, as the other nodes reach it")
    add(
        "--cpu-workers", action="store_true", help="launch rankstep's tiny model instead of --model"
    )


def plan(arguments: argparse.Namespace, options: Options) -> Run:
    refuse_options(arguments, ("topology", "control", "plan"), "is for the CPU cluster")
    names = known_names(arguments.scenarios, SCENARIOS) + list(FITTING) * arguments.all
    if unfit := [name for name in names if name not in FITTING]:
        raise UsageError(f"{unfit[0]} needs the CPU cluster; use {', '.join(FITTING)}")
    cycles = options.cycles or (None if options.seconds else _DEFAULT_CYCLES)
    options = replace(options, scenarios=tuple(dict.fromkeys(names or ["hammer"])), cycles=cycles)
    key = arguments.api_key or os.environ.get("VLLM_API_KEY", "")
    access = make_access(key, arguments.ca_file, arguments.insecure)
    if arguments.rpc:
        refuse_options(arguments, ("update_mb",), "sizes the update that --rpc replaces")
    workload = Workload(
        arguments.update_mb or DEFAULT_MEGABYTES,
        split_words("--rpc", arguments.rpc or ""),
        read_prompts(arguments.prompts) if arguments.prompts else (),
    )
    require_harness()
    return (_attach if arguments.url else plan_launch)(arguments, options, access, workload)


def split_words(option: str, text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise UsageError(f"{option} {text!r}: {str(error).lower()}") from None


def _attach(
    arguments: argparse.Namespace, options: Options, access: Access, workload: Workload
) -> Run:
    from rankstep.stress.runner import run_arms
    from rankstep.stress.vllm.real.attach import Attachment

    others = ("model", "stock", "compare", "dp", "tp", "pp", "forward_ms", *LAUNCH_OPTIONS)
    refuse_options(arguments, others, "does not go with --url: a running server is as it is")
    urls = list(dict.fromkeys(map(server_url, arguments.url)))
    if not arguments.allow_disruption:
        raise UsageError(
            "this aborts the server's requests, and can hang it if it runs stock vLLM; "
            "add --allow-disruption"
        )
    attachment = Attachment(urls, access, workload, read_record_folder())
    deployment = attachment.deployment
    fits = [n for n in options.scenarios if deployment.layout.topology in SCENARIOS[n].topologies]
    if unfit := [name.lower() for name in arguments.scenarios if name.lower() not in fits]:
        raise UsageError(f"{unfit[0]} needs one server that reaches every rank")
    arm, layout = OVERLAY if deployment.fixes else STOCK, deployment.layout
    return Run(
        replace(options, scenarios=tuple(fits), arms=(arm,), **vars(layout)),
        f"vLLM {deployment.version}",
        deployment.evidence,
        lambda folder, display: run_arms(
            folder, lambda arm: attachment.run_arm(arm, folder, display), ()
        ),
    )


def plan_launch(
    arguments: argparse.Namespace, options: Options, access: Access, workload: Workload
) -> Run:
    from rankstep.stress.runner import run_arms
    from rankstep.stress.vllm.real.launch import Launch

    if arguments.cpu_workers:
        refuse_options(arguments, ("model",), "does not go with --cpu-workers, which has its own")
    else:
        refuse_options(arguments, ("forward_ms",), "is for CPU workers")
    nodes = [split_words("--node", node) for node in arguments.node or [""]]
    if (arguments.cpu_workers or not nodes[0]) and find_package("vllm") is None:
        raise UsageError("vLLM is not installed for this Python")
    if options.dp < 2 or options.dp % len(nodes):
        raise UsageError(f"--dp must be 2 or more, and a multiple of the {len(nodes)} nodes")
    if len(nodes) > 1 and not arguments.address:
        raise UsageError("several nodes need --address, by which they reach this machine")
    for word in arguments.engine_words:
        flag = word.partition("=")[0].replace("_", "-")
        if flag in _TAKEN:
            raise UsageError(f"leave {flag} out of vLLM's arguments{_TAKEN[flag]}")
        if flag in ("--data-parallel-size", "-dp") and (nodes[1:] or arguments.cpu_workers):
            raise UsageError(f"give {flag} as --dp, before --")
    words, address = arguments.engine_words, arguments.address
    launch = Launch(words, nodes, address, arguments.cpu_workers, access, workload)
    return Run(
        replace(options, record=True),
        "vLLM",
        "no server came up",
        lambda folder, display: run_arms(
            folder, lambda arm: launch.run_arm(arm, folder, display), ()
        ),
    )
