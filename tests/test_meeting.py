"""The ranks' meeting before a forward, where one has stopped waiting for a slow peer."""

from types import SimpleNamespace

import pytest

from rankstep.engines.vllm.executor import Call
from rankstep.engines.vllm.group.meeting import ForwardCheck, Meetings
from rankstep.engines.vllm.store import Store
from rankstep.engines.vllm.weight_guard import WeightGuard
from rankstep.engines.vllm.weights import TORN
from simulated.group import FakeStore

LOADED = {"has_loaded": True}


def check_after(store, rank, outcome, timeout, fault=None):
    """That of a rank whose own server has sent it an update, if there is an `outcome`."""
    weights = WeightGuard(SimpleNamespace(fault=fault), sleep_discards=False)
    if outcome:
        call = Call(1, "load", None, **outcome)
        weights.after_call(call)
        weights.after_unshared_call(call, rank)
    check = ForwardCheck(Meetings(store, "forward", rank, 2), weights, timeout)
    check.make_due()
    return check


@pytest.mark.parametrize(("timeout", "first", "second"), [(60, None, False), (0, True, True)])
def test_forward_is_held_for_another_server_only_while_no_rank_is_in_it(timeout, first, second):
    store = Store(FakeStore(), "")
    assert check_after(store, 0, None, timeout).decide(True) is first
    assert check_after(store, 1, LOADED, 60).decide(True) is second


def test_weights_that_differ_from_those_of_a_rank_in_the_forward_end_the_job():
    store = Store(FakeStore(), "")
    assert check_after(store, 0, {"error": "no room"}, 0).decide(True)
    with pytest.raises(RuntimeError, match=r"rank 0: no room\. A peer .* start the job again$"):
        check_after(store, 1, LOADED, 60).decide(True)


def test_error_that_ends_the_job_names_no_repair():
    store = Store(FakeStore(), "")
    assert check_after(store, 0, None, 0).decide(True)
    with pytest.raises(RuntimeError, match=r"load has raised: no room\. A peer has begun"):
        check_after(store, 1, LOADED, 60, (TORN, "load has raised", "no room")).decide(True)
