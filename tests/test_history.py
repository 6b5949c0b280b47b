import json
from contextlib import closing
from dataclasses import asdict

import pytest

from rankstep.errors import UsageError
from rankstep.stress.checker import check_history
from rankstep.stress.history import Reader, read_events
from support import CHECKOUT

# Written by a real run. Never regenerate it: it stands for what users have stored.
STORED_RUN = CHECKOUT / "tests" / "data" / "run-format-1"


@pytest.mark.parametrize("as_saved_on_windows", [False, True])
def test_stored_run_gives_the_results_it_gave_then(tmp_path, as_saved_on_windows):
    results = json.loads((STORED_RUN / "run.json").read_text())["results"]
    assert {result["verdict"] for result in results} == {"hang", "holds"}
    for result in results:
        path = STORED_RUN / result["arm"] / result["scenario"] / "history.jsonl"
        if as_saved_on_windows:
            text = b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n")
            (path := tmp_path / "history.jsonl").write_bytes(text)
        assert asdict(check_history(path)).items() >= result.items()


@pytest.mark.parametrize("from_now", [False, True])
def test_unfinished_line_waits_for_its_end(tmp_path, from_now):
    path = tmp_path / "history.jsonl"
    path.write_text('{"kind":"old"}\n{"kind":')
    with closing(Reader(path, from_now=from_now)) as reader:
        assert list(reader.new_events()) == ([] if from_now else [{"kind": "old"}])
        with path.open("a") as file:
            file.write('"new"}\n')
        assert list(reader.new_events()) == [{"kind": "new"}]


@pytest.mark.parametrize(
    ("line", "words"),
    [("hello", "no event"), ("[1]", "no event"), ('{"kind":"begin","format":9}', "has format 9")],
)
def test_foreign_file_is_refused(tmp_path, line, words):
    (tmp_path / "file").write_text(f"{line}\n")
    with pytest.raises(UsageError, match=words):
        list(read_events(tmp_path / "file"))
