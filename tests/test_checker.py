import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from rankstep.stress.verdict import Verdict
from rankstep.stress.vllm import model
from rankstep.stress.vllm.checker import Checker

BEGIN = {"kind": "begin", "dp": 2, "races": ["race"]}
RACE = {"kind": "race", "name": "race"}
END = {"kind": "end"}


def tokens_under(*versions):
    """One token for each entry: a version, or one version for each rank."""
    context = model.prompt(0, 5)
    for version in versions:
        by_rank = version if isinstance(version, tuple) else (version, version)
        context.append(model.next_token(context, by_rank))
    return context[5:]


def request(name="r", max_tokens=2, **details):
    sizes = {"topic": 0, "prompt_length": 5, "max_tokens": max_tokens}
    return {"kind": "request", "id": name, **sizes, **details}


def finish(tokens, outcome="complete", name="r", **details):
    return {"kind": "finish", "id": name, "outcome": outcome, "tokens": tokens, **details}


def call(name, **details):
    return [{"kind": "call", "id": 1, "name": name, **details}, {"kind": "return", "id": 1}]


def begun(number, name, **details):
    return {"kind": "call", "id": number, "name": name, **details}


def returned(number, **details):
    return {"kind": "return", "id": number, **details}


def enter(rank, place, version=0):
    return {"kind": "enter", "rank": rank, "place": place, "version": version}


def load(rank, version):
    return [enter(rank, "update", version), {"kind": "leave", "rank": rank}]


def forward(rank):
    return [enter(rank, "forward"), {"kind": "leave", "rank": rank}]


def cycle(mode, version=1):
    start, end = call("collective_rpc", version=version)
    update = [start, *load(0, version), *load(1, version), end]
    return [*call("pause_generation", mode=mode), *update, *call("resume_generation")]


def closing(version, ranks=(0, 1)):
    return [
        event
        for rank in ranks
        for event in (request(max_tokens=1, rank=rank, closing=True), finish(tokens_under(version)))
    ]


def judge(*events):
    checker = Checker()
    for event in events:
        checker.feed({"t": 0.0, **event})
    return checker.result()


def judge_whole(events):
    versions = [0, *(event["version"] for event in events if event.get("place") == "update")]
    return judge(BEGIN, RACE, *events, *closing(versions[-1]), END)


@pytest.mark.parametrize(
    "events",
    [
        [request(), *cycle("keep"), finish(tokens_under(0, 1))],
        [request(), *cycle("abort"), finish(tokens_under(0), "aborted")],
        [request(), *call("abort", request="r"), finish([], "aborted")],
        [*call("pause_generation", mode="wait"), request(), finish([], "rejected")],
        [enter(0, "dummy"), {"kind": "leave", "rank": 0}, enter(1, "update"), enter(0, "update")],
        # One rank is still in the last forward before the update, or already in the next.
        [*forward(1), enter(0, "forward"), *load(1, 1), {"kind": "leave", "rank": 0}, *load(0, 1)],
        [*load(0, 1), enter(1, "update", 1), enter(0, "forward")],
        # Overlapping updates may land in any order that all ranks share.
        [request(), *cycle("keep", 2), *cycle("keep", 1), finish(tokens_under(2, 1))],
        [begun(1, "resume_generation", may_fail_with="rank 1"), returned(1, error="no rank 1")],
        # A cancelled pause may still act.
        [
            begun(1, "sleep", mode="abort"),
            {"kind": "cancel", "id": 1},
            request(),
            finish([], "aborted"),
        ],
        # Either of an overlapping pause and resume may have come last.
        [
            *(begun(1, "pause_generation", mode="keep"), begun(2, "resume_generation")),
            *(returned(1), returned(2), begun(3, "pause_generation", mode="keep")),
            *(enter(0, "dummy"), returned(3)),
        ],
    ],
)
def test_sound_history_holds(events):
    result = judge_whole(events)
    assert (result.verdict, result.findings) == (Verdict.HOLDS, [])


@pytest.mark.parametrize(
    ("events", "words"),
    [
        (call("pause_generation", mode="keep")[:1], "pause_generation never returned"),
        (
            [call("abort", request="x")[0], {"kind": "return", "id": 1, "error": "Dead"}],
            "abort failed: Dead",
        ),
        (
            [enter(0, "dummy"), enter(1, "update")],
            "forward on rank 0 overlaps the update on rank 1",
        ),
        ([enter(0, "update"), enter(1, "forward")], "forward on rank 1 overlaps the update"),
        ([*load(0, 1), *load(1, 2), *load(0, 2)], "rank 1 loads version 2 where a peer loaded 1"),
        ([{"kind": "launch", "rank": 0}, *load(0, 1)], "with forwards still on its device"),
        ([{"kind": "violation", "message": "wrong answer"}], "wrong answer"),
        ([begun(1, "wake_up", may_fail_with="rank 1"), returned(1, error="Dead")], "failed: Dead"),
        (
            [
                *call("pause_generation", mode="keep"),
                *(begun(2, "sleep", mode="abort"), enter(0, "dummy"), returned(2)),
            ],
            "already paused",
        ),
        ([request("lost")], "request lost never ended"),
        ([request(), finish(tokens_under(0, 0)), finish([])], "ended twice"),
        ([request(), finish([], "failed", error="Dead")], "request r failed: Dead"),
        ([request(), finish(tokens_under(0))], "completed with 1 of 2 tokens"),
        ([request(), *cycle("keep"), finish([], "aborted")], "no call asked for that"),
        ([*cycle("abort"), request(), finish([], "rejected")], "was not paused"),
        ([request(), *cycle("keep"), finish(tokens_under(0, (1, 0)))], "token 1 is from mixed"),
        ([request(), *cycle("keep"), finish(tokens_under(1, 0))], "token 1 is from mixed or stale"),
        ([*cycle("keep"), request(), finish(tokens_under(0, 0))], "token 0 is from mixed or stale"),
    ],
)
def test_each_rule_catches_its_violation(events, words):
    result = judge_whole(events)
    assert result.verdict is Verdict.VIOLATION
    [finding] = result.findings
    assert words in finding


def test_group_must_serve_at_the_end():
    result = judge(BEGIN, RACE, *closing(0, ranks=[0]), END)
    assert result.verdict is Verdict.VIOLATION
    assert "rank 1 did not serve" in result.findings[0]


@pytest.mark.parametrize(
    "events", [[BEGIN, *closing(0), END], [BEGIN, RACE, *closing(0)]], ids=["no race", "no end"]
)
def test_history_that_proves_nothing_is_inconclusive(events):
    assert judge(*events).verdict is Verdict.INCONCLUSIVE


@given(st.lists(st.integers(0, 3), min_size=1, max_size=20).map(sorted))
def test_any_kept_request_may_span_updates(versions):
    events = [
        request(max_tokens=len(versions)),
        *(event for version in (1, 2, 3) for event in cycle("keep", version)),
        finish(tokens_under(*versions)),
    ]
    assert judge_whole(events).verdict is Verdict.HOLDS


@given(length=st.integers(4, 30), data=st.data())
def test_any_lost_token_is_caught(length, data):
    tokens = tokens_under(*[0] * (length + 1))
    del tokens[data.draw(st.integers(0, length - 1))]
    assume(tokens != tokens_under(*[0] * length))
    assert judge_whole([request(max_tokens=length), finish(tokens)]).verdict is Verdict.VIOLATION
