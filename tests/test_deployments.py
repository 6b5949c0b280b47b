"""Plain programs on real engines: where the fixes apply, and where vLLM is left as it is."""

import itertools
import re

import pytest

from support import MAIN, NEWEST, run_program

pytestmark = pytest.mark.engine
SAFE_ALONE = ["fresh-replies", "name-failures"]
ALL = ["sleep-guard", "take-turns", "fast-pause", *SAFE_ALONE, "whole-updates"]


def test_plain_program_drains_as_on_stock_and_sends_nothing_outside(tmp_path):
    report, _ = run_program(tmp_path, MAIN, "drain.py")
    assert report == {
        "steps_while_paused": 0,
        "drained_early": False,
        "filter_holds_client": False,
        "packets_without_route": 0,
    }


def test_each_deployment_gets_the_fixes_that_it_needs_and_can_have(tmp_path):
    def running(fixes):
        return {"right": True, "engine": fixes, "front end": fixes}

    alone = ("dense", "one_rank", "offline")
    differing = ("odd_rank", "other_revision", "other_receipt")
    whole = ("worker_in_engine", "observer", "known_rival")
    others = ("rank_without", "subclass", "fault_tolerance", "front_end_without")
    strict = ("subclass_under_strict", "one_rank_under_strict")
    names = (*alone, *differing, *whole, *others, *strict)
    results, log = run_program(tmp_path, NEWEST, "deployments.py", *names)
    said = {part.split()[0]: part for part in log.split("== ")[1:] if part.split()[0] in names}

    for name in alone:
        assert results[name] == running([fix for fix in ALL if fix != "take-turns"]), name
    for name in whole:
        assert results[name] == running(ALL), name
    for name in (*alone, *whole):
        assert "left out" not in said[name]
    assert len(re.findall(r"rankstep\[\d+\]: ", said["one_rank"])) == 1
    assert "the other project makes the caches" in said["observer"]
    assert "take the place of the patch by other_project" in said["known_rival"]

    for name in differing:
        assert results[name] == running(SAFE_ALONE), name
        assert "left out (the ranks differ: rank 1 runs " in said[name]
    assert "by the receipt 0123" in said["other_receipt"]
    assert results["rank_without"] == {"right": True, "engine": "not wrapped", "front end": []}
    assert "the ranks differ: rank 1 runs no rankstep" in said["rank_without"]

    assert results["subclass"] == running(["sleep-guard", *SAFE_ALONE])
    assert "_has_global_unfinished_reqs was replaced by" in said["subclass"]
    assert results["fault_tolerance"] == running(["sleep-guard"])
    assert "left out (fault tolerance is on)" in said["fault_tolerance"]
    assert results["front_end_without"] == running(ALL) | {"front end": []}
    assert "front end 0 runs without take-turns and name-failures" in said["front_end_without"]

    assert "initialization failed" in results["subclass_under_strict"]
    assert "RANKSTEP=strict refuses to start" in said["subclass_under_strict"]
    assert results["one_rank_under_strict"]["right"]


@pytest.mark.parametrize("half", [0, 1])
@pytest.mark.parametrize("first", ["", pytest.param("pad-dummy", marks=pytest.mark.nightly)])
def test_every_mixture_of_the_fixes_serves(first, half, tmp_path):
    """A fix takes those that need it along, so each of these chains can only be cut short."""
    chains = (
        ["clean-pause", "sleep-guard", "take-turns", "fast-pause"],
        ["fresh-replies", "name-failures", "whole-updates"],
    )
    expected = {}
    for cuts in list(itertools.product(*([*chain, ""] for chain in chains)))[half::2]:
        kept = [] if first else ["pad-dummy"]
        for chain, skipped in zip(chains, cuts, strict=True):
            kept += chain[: chain.index(skipped)] if skipped else chain
        # Only ranks that take turns can hold a forward back together.
        kept = [fix for fix in kept if fix != "whole-updates" or "take-turns" in kept]
        expected[f"skip:{','.join((first, *cuts))}"] = {
            "right": True,
            "engine": kept,
            "front end": kept,
        }
    assert run_program(tmp_path, MAIN, "deployments.py", *expected)[0] == expected
