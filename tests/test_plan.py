import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankstep.errors import UsageError
from rankstep.stress.vllm.plan import Step, draw_plan, parse_plan, shrink, write_plan


@given(st.integers(0, 10**6), st.integers(2, 8))
def test_drawn_plan_reads_back(seed, dp):
    plan = draw_plan(random.Random(seed), dp)
    assert parse_plan(write_plan(plan)) == plan


def test_plan_as_users_paste_it():
    assert parse_plan(" Pause:KEEP,\r\n resume, ") == [Step("pause", "keep"), Step("resume")]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "from 1 to 100 steps"),
        ("resume," * 101, "not 101"),
        ("stop", "the step 'stop'; use pause"),
        ("pause:soon", "pause takes"),
        ("resume:now", "no argument"),
        ("wait:99999", "wait takes"),
    ],
)
def test_bad_plan_is_named(text, words):
    with pytest.raises(UsageError, match=words):
        parse_plan(text)


@given(st.sets(st.integers(0, 23), min_size=1, max_size=3))
def test_shrinking_leaves_just_the_culprits(places):
    plan = [Step("wait", str(place)) for place in range(24)]
    culprits = [plan[place] for place in sorted(places)]
    assert shrink(plan, lambda rest: set(culprits) <= set(rest), trials=100) == culprits


def test_shrinking_keeps_to_its_trials():
    tried, plan = [], [Step("resume")] * 24
    assert shrink(plan, tried.append, trials=5) == plan
    assert len(tried) == 5
