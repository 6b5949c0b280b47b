"""Calls that stock loses or answers falsely, and the Rust front end. `--all` has the group's."""

import json

import pytest

from rankstep.engines.vllm.group.turns import Message
from rankstep.engines.vllm.rust_front_end import Tickets
from support import NEWEST, rankstep


def verdicts(*words, release, folder, **variables):
    process = rankstep("stress", *words, "--json", "--out", folder, release=release, **variables)
    return {(r["arm"], r["scenario"]): r["verdict"] for r in json.loads(process.stdout)["results"]}


@pytest.mark.engine
def test_one_rank_ends_the_calls_that_stock_loses(tmp_path):
    names = "unsendable-result", "unreadable-request"
    found = verdicts(*names, "--dense", "--compare", release="0.30.0", folder=tmp_path)
    assert [found["stock", name] for name in names] == ["hang"] * 2
    assert [found["overlay", name] for name in names] == ["holds"] * 2


@pytest.mark.engine
def test_unpaused_rpc_ends_behind_the_rust_front_end(tmp_path):
    name = "unpaused-rpc-http"
    found = verdicts(name, "--compare", release=NEWEST, folder=tmp_path, VLLM_USE_RUST_FRONTEND=1)
    assert found == {("stock", name): "hang", ("overlay", name): "holds"}
    assert "the Rust front end runs" in (tmp_path / "overlay/vllm.log").read_text()


@pytest.mark.engine
@pytest.mark.parametrize(
    ("topology", "plan"),
    [
        ("external", "fault:kill.coordinator,wait:200,request:1,wait:500"),
        ("external", "fault:raise-late.1.load_version,update:hasty,update"),
        # The last requests come when the engines have died.
        ("serve", "fault:raise.0.execute_dummy_batch,join,request:1,wait:500"),
    ],
)
def test_fault_reaches_the_clients_of_every_server_by_name(topology, plan, tmp_path):
    words = "explore-faults", "--topology", topology, "--plan", plan, "--cycles", 1
    assert [*verdicts(*words, release=NEWEST, folder=tmp_path).values()] == ["holds"]


def test_engines_give_equal_tickets_to_calls_that_arrive_in_different_orders():
    def tickets(*calls, front_end=0):
        giver = Tickets(python_front_ends={1})
        messages = [Message.read(print, "UTILITY", (front_end, 7, *call)) for call in calls]
        for message in messages:
            giver.give(message)
        return [message.ticket for message in messages]

    load, note = ("collective_rpc", ["load"]), ("collective_rpc", ["note"])
    first, second, again = tickets(load, note, load)
    assert len({first, second, again} - {""}) == 3
    assert tickets(note, load, load) == [second, first, again]
    assert tickets(("is_sleeping", [])) == tickets(load, front_end=1) == [""]
