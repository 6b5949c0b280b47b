"""`rankstep report`, on a stored run of the first format."""

import json
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from rankstep.stress.bound import hang_rate_bound
from support import CHECKOUT, assert_one_line_refusal, rankstep

MARKUP = '</li><script>alert("x")</script>\x00<img src=x>'


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(CHECKOUT / "tests/data/run-format-1", tmp_path / "run")


def report(folder):
    process = rankstep("report", folder)
    assert process.returncode == 0, process.stderr
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed((folder / "report.html").read_text())
    trace = json.loads((folder / "trace.json").read_text())["traceEvents"]
    return set(tags), " ".join(texts), ElementTree.parse(folder / "junit.xml").getroot(), trace


def edit(folder, change):
    summary = json.loads((folder / "run.json").read_text())
    change(summary)
    (folder / "run.json").write_text(json.dumps(summary))


def test_page_junit_and_trace(folder):
    tags, text, junit, trace = report(folder)
    assert not {"script", "link", "src"} & tags
    for words in ("Stock fails pause-rpc", "dummy: never ends", "update: never ends", "median"):
        assert words in text
    assert "no hang in 1 cycle: the hang rate is below 95%" in text
    assert [(s.get("name"), s.get("failures")) for s in junit] == [("stock", "0"), ("overlay", "0")]
    assert {"dummy (never ended)", "forward", "pause_generation"} <= {e["name"] for e in trace}


def test_stock_alone_is_a_junit_failure(folder):
    edit(folder, lambda summary: summary["options"].update(arms=["stock"]))
    assert "waits in a dummy batch" in report(folder)[2].find("*/*/failure").text


def test_text_stays_text(folder):
    def poison(summary):
        summary.update(conclusion=MARKUP, evidence=MARKUP, started=MARKUP)
        summary["options"][MARKUP] = MARKUP
        summary["results"][0]["findings"].append(MARKUP)
        summary["results"][1].update(verdict=MARKUP, scenario=MARKUP, arm="../..")

    edit(folder, poison)
    history = folder / "stock/pause-rpc/history.jsonl"
    history.write_text(history.read_text().replace('"dummy"', json.dumps(MARKUP)))
    tags, text, _, _ = report(folder)
    assert not {"script", "img"} & tags
    assert text.count('<script>alert("x")</script>') >= 7


def test_run_that_was_killed_shows_what_was_recorded(folder):
    edit(folder, lambda summary: summary.update(results=[], exit_status=None))
    history = folder / "overlay/pause-rpc/history.jsonl"
    history.write_bytes(history.read_bytes()[:20_000])
    assert "the run was stopped before its end" in report(folder)[1]


def test_damaged_history_is_shown_up_to_the_damage(folder):
    history = folder / "overlay/pause-rpc/history.jsonl"
    history.write_bytes(history.read_bytes()[:20_000] + b"garbage\n")
    assert "The history is damaged" in report(folder)[1]


@pytest.mark.parametrize(
    ("content", "words"), [(None, "cannot read"), ("[1", "damaged"), ('{"format": 9}', "format 9")]
)
def test_no_run_gets_one_line(content, words, tmp_path):
    if content:
        (tmp_path / "run.json").write_text(content)
    assert_one_line_refusal(rankstep("report", tmp_path), words)


def test_bound_is_the_rule_of_three_for_many_cycles():
    assert hang_rate_bound(1) == pytest.approx(0.95)
    assert hang_rate_bound(10_000) == pytest.approx(3 / 10_000, rel=0.01)
