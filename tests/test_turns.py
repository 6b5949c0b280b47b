"""The real ordering code, with a fake store and fake engines, on seeded schedules."""

import os
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankstep.engines.vllm.messages import DIRECT, SHARE_OUTCOME
from simulated.group import PEER_TIMEOUT, simulate
from simulated.scheduler import Hang

# `TEST_SCHEDULES=20000` makes a soak of it.
many_schedules = settings(max_examples=int(os.environ.get("TEST_SCHEDULES", 50)))
seeds = st.integers(0, 2**32)
shapes = st.fixed_dictionaries(
    {"seed": seeds, "size": st.integers(2, 4), "votes": st.booleans(), "runs_ahead": st.booleans()}
)
voting_shapes = shapes.map(lambda shape: shape | {"votes": True})
MODES = ("abort", "wait", "keep")
PAUSES = [("pause_scheduler", mode) for mode in MODES]
CALLS = [
    *PAUSES,
    *[("sleep", 1, mode) for mode in MODES],
    *[("resume_scheduler",), ("wake_up",), ("collective_rpc", "update")] * 3,
    *[("collective_rpc", "local"), ("local_call",), ("is_scheduler_paused",)],
]
OTHERS = [("request", 1), ("request", 9), ("request", 30), ("abort",), ("wait",), ("to one",)]
ENDLESS = 10**9


def plans(calls, front_ends=2):
    whom = st.integers(0, 3), st.integers(0, front_ends - 1)
    return st.lists(st.tuples(st.sampled_from([*calls, *OTHERS * 2]), *whom), max_size=14)


def perform(group, plan):
    requests = []
    for (verb, *arguments), rank, front_end in plan:
        if verb == "request":
            name = group.request(rank % group.size, *arguments, front_end)
            requests.append((rank % group.size, name, front_end))
        elif verb == "abort":
            for request in requests[-1:]:
                group.abort(*request)
        elif verb == "wait":
            group.wait(0.0003 * 4**rank)
        elif verb == "to one":
            how = {"front_end": front_end, "ranks": [rank % group.size], "ticket": False}
            group.call("collective_rpc", "local", **how)
        else:
            group.call(verb, *arguments, front_end=front_end)
    errors = group.join()
    errors += group.join(group.call("wake_up"))
    group.settle()
    return errors


def assert_order_is_kept(group):
    for rank, engine in enumerate(group.engines):
        ran = [name for name, _ in engine.ran]
        for front_end in (0, 1):
            sent = group.sent[front_end, rank]
            assert [name for name in ran if name in sent] == [name for name in sent if name in ran]
    orders = {tuple(name for name, _ in e.ran if name in group.tickets) for e in group.engines}
    assert len(orders) == 1


def begin_endless_request(group, rank=0):
    name = group.request(rank, ENDLESS)
    group.until(lambda: name in group.engines[rank].scheduler.begun)
    return name


@many_schedules
@given(shapes, plans(CALLS))
def test_any_calls_end_without_error_and_in_order(shape, plan):
    with simulate(**shape) as group:
        assert perform(group, plan) == []
        assert_order_is_kept(group)


@many_schedules
@given(shapes, plans([("collective_rpc", "update"), ("collective_rpc", "local")] * 4))
def test_rpcs_run_between_the_same_forwards_and_idle_no_request(shape, plan):
    with simulate(**shape) as group:
        assert perform(group, plan) == []
        places = {tuple(ran for ran in e.ran if ran[0] in group.tickets) for e in group.engines}
        assert len(places) == 1
        assert not any(engine.dummies_over_requests for engine in group.engines)


@many_schedules
@given(shapes, plans(CALLS), st.booleans(), st.integers(0, 2))
def test_every_mixture_of_the_other_fixes_keeps_the_order(shape, plan, is_fast, count):
    rules = ["sleep-guard", "take-turns", *["name-failures", "whole-updates"][:count]]
    with simulate(**shape, rules=[*rules, "fast-pause"] if is_fast else rules) as group:
        assert perform(group, plan) == []
        assert_order_is_kept(group)


@pytest.mark.parametrize(
    "calls", [[("collective_rpc", "update")], [("pause_scheduler", "keep"), ("resume_scheduler",)]]
)
def test_the_simulation_finds_a_hazard_without_take_turns(calls):
    def fails(seed):
        with simulate(seed, rules=["sleep-guard"]) as group:
            for rank in range(group.size):
                group.request(rank, 30)
            group.wait(0.0001 * seed)
            for call in calls:
                group.call(*call, ticket=False)
            try:
                return bool(group.join())
            except Hang:
                return True

    assert any(map(fails, range(100)))


@given(shapes, st.lists(st.sampled_from(CALLS), max_size=3), st.booleans(), st.booleans())
def test_abort_cuts_a_wait_short_whatever_lies_between(shape, between, sleeps, ends_asleep):
    with simulate(**shape) as group:
        request = begin_endless_request(group)
        group.call(*(("sleep", 1, "wait") if sleeps else ("pause_scheduler", "wait")))
        for call in between:
            group.call(*call)
        group.call(*(("sleep", 1, "abort") if ends_asleep else ("pause_scheduler", "abort")))
        assert group.join() == []
        assert group.outcomes[request] == "aborted"


@given(shapes, st.sampled_from([0, 0.1]))
def test_a_second_rpc_runs_while_a_peer_is_still_in_the_first(shape, gap):
    with simulate(**shape) as group:
        group.call("collective_rpc", "send")
        group.wait(gap)
        group.call("collective_rpc", "receive")
        assert group.join() == []


@given(voting_shapes)
def test_question_is_answered_while_a_resume_waits_for_a_drain(shape):
    with simulate(**shape) as group:
        request = begin_endless_request(group)
        group.call("pause_scheduler", "wait")
        before, _ = group.call("is_scheduler_paused"), group.call("resume_scheduler")
        after = group.call("is_scheduler_paused")
        group.join(before, after)
        assert {answer.result for answer in group.answers[before].values()} == {True}
        assert {answer.result for answer in group.answers[after].values()} == {False}
        group.abort(0, request)
        assert group.join() == []


@many_schedules
@given(shapes, st.lists(st.sampled_from([call for call in CALLS if len(call) != 2] + PAUSES)))
def test_every_rank_answers_a_question_as_after_all_calls_before_it(shape, calls):
    with simulate(**shape) as group:
        group.request(0, 30)
        paused, asleep, due = False, False, {}
        for call in calls:
            asleep = call[0] == "sleep" or (asleep and call[0] != "wake_up")
            if call[0] in ("pause_scheduler", "sleep", "resume_scheduler", "wake_up"):
                paused = asleep or call[0] == "pause_scheduler"
            group.call(*call)
            due[group.call("is_scheduler_paused")] = {paused}
        assert group.join() == []
        assert {ask: {a.result for a in group.answers[ask].values()} for ask in due} == due


@many_schedules
@given(shapes, st.lists(st.tuples(st.sampled_from(MODES), st.booleans()), max_size=3), st.data())
def test_separate_servers_hold_with_retries_and_an_early_resume(shape, cycles, data):
    with simulate(**shape) as group:
        ranks = st.integers(0, group.size - 1)
        for mode, waits in cycles:
            group.request(data.draw(ranks), 9)
            group.call("pause_scheduler", mode, ticket=False)
            if mode != "wait":
                group.call("pause_scheduler", mode, ticket=False, ranks=[data.draw(ranks)])
            if waits:
                assert group.join() == []
                assert group.join(group.call("collective_rpc", "update", ticket=False)) == []
            group.call("resume_scheduler", ticket=False)
            assert group.join() == []
        group.settle()


@given(voting_shapes, st.booleans(), st.sampled_from([("collective_rpc", "local"), PAUSES[2]]))
def test_call_to_all_may_come_between_the_servers_pauses(shape, under_load, call):
    with simulate(**shape) as group:
        if under_load:
            begin_endless_request(group)
        group.call("pause_scheduler", "keep", ranks=[0], ticket=False)
        group.call(*call)
        group.call("pause_scheduler", "keep", ranks=range(1, group.size), ticket=False)
        assert group.join() == []


@given(voting_shapes)
def test_lone_pause_names_the_ranks_that_never_came(shape):
    with simulate(**shape) as group:
        lone = group.call("pause_scheduler", "keep", ranks=range(group.size - 1), ticket=False)
        errors = group.join(lone, seconds=PEER_TIMEOUT + 1)
        assert len(errors) == group.size - 1
        assert all(f"rank {group.size - 1} did not take up this call" in each for each in errors)
        assert not any(engine.is_scheduler_paused() for engine in group.engines)
        assert group.join(group.call("pause_scheduler", "keep", ticket=False)) == []


@given(voting_shapes, st.sampled_from([-0.002, -0.0005, 0, 0.0005, 0.002, 0.02]))
def test_rank_that_comes_as_its_peers_give_up_pauses_with_all_or_none(shape, lateness):
    with simulate(**shape) as group:
        group.call("pause_scheduler", "keep", ranks=range(1, group.size), ticket=False)
        group.wait(PEER_TIMEOUT + lateness)
        group.call("pause_scheduler", "keep", ranks=[0], ticket=False)
        assert len(group.join(seconds=PEER_TIMEOUT + 1)) in (0, group.size)


@given(shapes, st.booleans())
def test_wake_that_fails_on_one_rank_fails_on_all_and_can_be_retried(shape, retries_at_once):
    with simulate(**shape) as group:
        group.join(group.call("sleep", 1, "abort"))
        group.request(0, 9)
        group.engines[-1].wake_failures = 1
        failing = group.call("wake_up")
        if not retries_at_once:
            for call in (("resume_scheduler",), PAUSES[2], PAUSES[1]):
                group.call(*call)
            assert any(f"rank {group.size - 1} cannot resume" in each for each in group.join())
        assert group.join(group.call("wake_up")) == []
        assert ["no room" in error for error in group.join(failing)] == [True] * group.size
        group.request(0, 9)
        group.settle()


STAGES = [("start_weight_update",), ("update_weights", "a", "b"), ("finish_weight_update",)]


@many_schedules
@given(shapes, st.booleans(), st.booleans())
def test_no_forward_runs_until_an_update_is_whole(shape, fails_once, ticket):
    with simulate(**shape) as group:
        group.request(0, 40)
        group.engines[-1].failing_rpcs |= {"update_weights"} if fails_once else set()
        calls = []
        for stage in STAGES * (1 + fails_once):
            calls.append(group.call("collective_rpc", *stage, ticket=ticket))
            group.join(calls[-1])
            group.request(len(calls) % group.size, 3)
            group.wait(0.05)
        group.settle()
        for engine in group.engines:
            assert len({forwards for name, forwards in engine.ran if name in calls}) == 1


@many_schedules
@given(shapes, st.booleans(), st.sampled_from(["resume_scheduler", "wake_up"]))
def test_load_that_fails_on_one_rank_bars_all_until_it_is_repeated(shape, ticket, waking):
    with simulate(**shape) as group:
        request = begin_endless_request(group)
        assert group.join(group.call("pause_scheduler", "keep", ticket=ticket)) == []
        group.until(lambda: not any(engine.has_work() for engine in group.engines))
        group.engines[-1].failing_rpcs.add("load")
        assert len(group.join(group.call("collective_rpc", "load", "a", "b", ticket=ticket))) == 1
        forwards = [engine.forwards for engine in group.engines]
        errors = group.join(group.call(waking, ticket=ticket))
        if waking == "resume_scheduler" and (shape["votes"] or ticket):
            assert "load has raised on rank" in errors[0]
        group.wait(0.5)
        assert [engine.forwards for engine in group.engines] == forwards
        for call in (("collective_rpc", "load", "b", "a"), ("resume_scheduler",)):
            assert group.join(group.call(*call, ticket=ticket)) == []
        group.until(lambda: group.engines[0].forwards > forwards[0])
        group.abort(0, request)
        group.settle()


@many_schedules
@given(shapes, st.sampled_from(["resume_scheduler", "wake_up"]))
def test_direct_rpc_needs_the_store_only_when_it_fails(shape, waking):
    def load(*names):
        return group.join(group.call("collective_rpc", "load", *names, suffix=DIRECT))

    with simulate(**shape) as group:
        request = begin_endless_request(group)
        assert group.join(group.call("pause_scheduler", "keep")) == []
        group.until(lambda: not any(engine.has_work() for engine in group.engines))
        group.wait(0.01)
        stored, forwards = dict(group.store.values), [each.forwards for each in group.engines]
        assert load("a", "b") == []
        assert (group.store.values.items() <= stored.items()) == shape["votes"]
        group.engines[-1].failing_rpcs.add("load")
        assert len(load("a", "b")) == 1
        group.call(SHARE_OUTCOME)
        assert load("a") == []
        group.join(group.call(waking))
        group.wait(0.5)
        assert [engine.forwards for engine in group.engines] == forwards
        assert group.join(group.call("collective_rpc", "load", "b")) == []
        assert group.join(group.call("resume_scheduler")) == []
        group.until(lambda: group.engines[0].forwards > forwards[0])
        group.abort(0, request)
        group.settle()


@many_schedules
@given(voting_shapes, st.booleans())
def test_update_that_begins_behind_a_pause_holds_the_forwards_of_a_second_one(shape, ticket):
    with simulate(**shape) as group:
        begin_endless_request(group)
        group.join(group.call("pause_scheduler", "keep", ticket=ticket))
        group.join(group.call("resume_scheduler", ticket=ticket))
        group.call("pause_scheduler", "keep", ticket=ticket)
        assert group.join(group.call("collective_rpc", *STAGES[0], ticket=ticket)) == []
        errors = group.join(group.call("pause_scheduler", "wait", ticket=ticket))
        assert ["no request can finish" in error for error in errors] == [True] * group.size


def load_on(group, rank):
    return group.join(group.call("collective_rpc", "load", "a", ranks=[rank], ticket=False))


@many_schedules
@given(shapes)
def test_no_forward_runs_while_an_update_passes_from_server_to_server(shape):
    with simulate(**shape) as group:
        for rank in range(group.size):
            assert not any(engine.forwards for engine in group.engines)
            assert load_on(group, rank) == []
            group.request(rank, 3)
            group.wait(0.3)
        group.settle()


@many_schedules
@given(shapes)
def test_load_beside_running_peers_is_refused_unless_it_catches_up(shape):
    with simulate(**shape) as group:
        assert load_on(group, 0) == []
        request = begin_endless_request(group)
        assert "pause all servers" in load_on(group, 0)[0]
        assert load_on(group, 1) == []
        assert "pause all servers" in load_on(group, 1)[0]
        group.abort(0, request)
        group.settle()


@many_schedules
@given(shapes, plans([*CALLS, *[("collective_rpc", *s) for s in STAGES] * 2]))
def test_any_calls_end_beside_an_open_update(shape, plan):
    """A drain cannot end within an update, so the plans have none."""
    with simulate(**shape) as group:
        plan = [step for step in plan if "wait" not in step[0][1:]]
        plan += [(("collective_rpc", *STAGES[-1]), 0, front_end) for front_end in (0, 1)]
        assert all("has not come" in error for error in perform(group, plan))


@given(shapes)
def test_unfinished_update_is_reported_until_it_is_finished(shape):
    with simulate(**shape) as group:
        group.join(group.call("collective_rpc", *STAGES[0]))
        group.until(lambda: len(group.troubles) == group.size, PEER_TIMEOUT + 2)
        assert all(each[0][0] == "halted" for each in group.troubles.values())
        group.join(group.call("collective_rpc", *STAGES[-1]))
        assert all(each[-1] == ("", "") for each in group.troubles.values())


@given(shapes, st.booleans())
def test_rank_whose_update_has_failed_enters_no_other_collective(shape, is_busy):
    with simulate(**shape) as group:
        group.request(0, 40 * is_busy + 1)
        group.engines[-1].failing_rpcs.add("update")
        failed, retried = (
            group.call("collective_rpc", "update"),
            group.call("collective_rpc", "update"),
        )
        group.wait(2)
        answered = [
            [bool(answer) for answer in group.answers[c].values()] for c in (failed, retried)
        ]
        assert answered == [[False] * (group.size - 1) + [True], [False] * group.size]
        group.until(lambda: len(group.troubles) == group.size, PEER_TIMEOUT)
        for [(kind, text)] in group.troubles.values():
            assert kind == "stuck"
            assert text.endswith(f"since update has raised on rank {group.size - 1}: no room")


@given(shapes, st.sampled_from(["a", "b"]))
def test_earlier_failure_of_another_server_counts_only_for_the_same_arguments(shape, argument):
    with simulate(**shape) as group:
        group.engines[-1].failing_rpcs.add("update")
        group.join(
            group.call("collective_rpc", "update", "a", ranks=[group.size - 1], ticket=False)
        )
        group.call("collective_rpc", "update", argument, ranks=[0], ticket=False)
        group.wait(PEER_TIMEOUT + 2)
        assert bool(group.troubles) == (argument == "a")


@given(voting_shapes)
def test_slow_rank_is_not_a_failed_one(shape):
    with simulate(**shape) as group:
        group.join(group.call("pause_scheduler", "keep"))
        group.engines[-1].local_call = lambda: group.scheduler.sleep(3 * PEER_TIMEOUT)
        for call in (("local_call",), ("collective_rpc", "local"), ("resume_scheduler",)):
            group.call(*call)
        assert group.join(seconds=4 * PEER_TIMEOUT) == []


@given(shapes)
def test_call_that_reaches_one_rank_only_does_not_stop_the_group(shape):
    with simulate(**shape) as group:
        group.join(group.call("collective_rpc", "local", ranks=[0]))
        request = group.request(1, 9)
        group.until(lambda: request in group.outcomes, PEER_TIMEOUT + 2)
        assert group.join(group.call("collective_rpc", "update")) == []


@given(voting_shapes, st.booleans())
def test_frozen_store_fails_the_waiting_calls_and_the_group_goes_on_after_it(shape, ticket):
    with simulate(**shape) as group:
        group.store_is_frozen = True
        group.call("pause_scheduler", "keep", ticket=ticket)
        group.until(lambda: len(group.troubles) == group.size, PEER_TIMEOUT + 1)
        for [(kind, text)] in group.troubles.values():
            assert (kind, "store has not answered" in text) == ("calls only", True)
        group.store_is_frozen = False
        group.join(seconds=PEER_TIMEOUT + 1)
        for method in ("pause_scheduler", "resume_scheduler"):
            assert group.join(group.call(method), seconds=PEER_TIMEOUT + 1) == []


@pytest.mark.parametrize("under_load", [False, True])
def test_store_does_not_grow(under_load):
    with simulate(0, size=3) as group:
        if under_load:
            begin_endless_request(group)
        for _ in range(60):
            group.engines[0].failing_rpcs.add("local")
            for call in (("collective_rpc", "local"), PAUSES[2], ("resume_scheduler",)):
                group.join(group.call(*call))
        assert len(group.store.values) <= 3 * 2 * 16


SHUTTING_DOWN = SimpleNamespace(name="SHUTTING_DOWN")


@many_schedules
@given(shapes)
def test_rpc_runs_on_all_ranks_or_none_while_one_shuts_down(shape):
    with simulate(**shape) as group:
        group.request(0, ENDLESS)
        group.until(lambda: group.engines[0].forwards)
        group.engines[-1].shutdown_state = SHUTTING_DOWN
        call = group.call("collective_rpc", "update", "w")
        errors = group.join(call)
        runs = sum(call in dict(engine.ran) for engine in group.engines)
        assert (runs, len(errors)) in [(group.size, 0), (0, group.size)]
        assert all("shutting down" in error for error in errors)


def test_rank_that_shuts_down_runs_no_forward_before_its_peer_has_ended_the_load():
    with simulate(0) as group:
        quick, slow = group.engines
        load = quick.collective_rpc

        def load_and_get_sigterm(*args):
            load(*args)
            quick.shutdown_state = SHUTTING_DOWN

        quick.collective_rpc = load_and_get_sigterm
        slow.collective_rpc = lambda *_: group.scheduler.sleep(1)
        group.request(0, ENDLESS)
        group.until(lambda: quick.forwards)
        call = group.call("collective_rpc", "local", "w")
        group.wait(0.5)
        assert quick.forwards == dict(quick.ran)[call]
        assert not group.join(call)
        group.until(lambda: quick.forwards > dict(quick.ran)[call] + 2)


@many_schedules
@given(voting_shapes)
def test_peers_of_a_rank_that_cannot_wake_name_that_rank(shape):
    with simulate(**shape) as group:
        group.join(group.call("sleep", 1, "keep"))
        group.engines[1].wake_failures = 1
        errors = group.join(group.call("wake_up"))
        assert len(errors) == group.size
        assert "has raised on rank 1: no room" in errors[0]
