"""Spin searches every interleaving of ci/model/early_vote.pml."""

import pytest

from model_checker import find_fault

RULES = ("ONE_CHOICE", "LOOK_AGAIN", "CLEAR_AFTER_VOTE")
SYNCHRONOUS, ASYNC, PIPELINE, ASLEEP = 0, 1, 2, "STEPS"


def fault(folder, ranks, ahead, without=None):
    settings = {rule: int(rule != without) for rule in RULES} | {"N": ranks, "AHEAD": ahead}
    settings["STEPS"] = 4 if ranks == 2 else 2
    return find_fault(folder, "early_vote.pml", settings, optimise=ranks > 2)


@pytest.mark.parametrize(
    ("ranks", "ahead"),
    [(2, SYNCHRONOUS), (2, ASYNC), (2, PIPELINE), (2, ASLEEP), (3, SYNCHRONOUS), (3, ASLEEP)],
)
def test_all_ranks_vote_after_the_same_step_and_leave_no_key(ranks, ahead, tmp_path):
    assert fault(tmp_path, ranks, ahead) is None


@pytest.mark.parametrize(
    ("rule", "ahead", "symptom"),
    [
        ("ONE_CHOICE", SYNCHRONOUS, "invalid end state"),
        ("LOOK_AGAIN", SYNCHRONOUS, "wanted"),
        ("CLEAR_AFTER_VOTE", ASYNC, ""),
    ],
)
def test_each_rule_is_needed(rule, ahead, symptom, tmp_path):
    assert symptom in fault(tmp_path, 2, ahead, without=rule)
