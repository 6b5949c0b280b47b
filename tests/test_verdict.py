import pytest

from rankstep.stress.verdict import Result, Verdict, conclude


def result(arm, verdict, scenario="pause-rpc"):
    return Result(scenario, arm, Verdict(verdict), [], 1, {}, {}, 0, 0.0, [])


@pytest.mark.parametrize(
    ("stock", "overlay", "known", "status"),
    [
        ("hang", "holds", True, 0),
        ("violation", "holds", True, 0),
        ("holds", "holds", True, 3),
        ("inconclusive", "holds", True, 3),
        ("holds", "holds", False, 0),
        ("hang", "inconclusive", True, 3),
        ("hang", "hang", True, 1),
        ("holds", "violation", True, 1),
    ],
)
def test_comparison(stock, overlay, known, status):
    results = [result("stock", stock), result("overlay", overlay)]
    assert conclude(results, compare=True, known_to_fail=["pause-rpc"] * known)[0] == status


@pytest.mark.parametrize(
    ("verdicts", "status"),
    [(["holds"], 0), (["holds", "inconclusive"], 3), (["inconclusive", "hang"], 1)],
)
def test_single_arm(verdicts, status):
    results = [result("stock", verdict) for verdict in verdicts]
    assert conclude(results, compare=False, known_to_fail=["pause-rpc"])[0] == status
