import json

import pytest
from rankstep.fixes.vllm.known_shapes import KNOWN_SHAPES

from rankstep.fixes import FIXES
from rankstep.hazards import HAZARDS
from rankstep.patching.fix import Need
from rankstep.patching.plan import make_plan
from rankstep.patching.settings import Mode, Settings
from rankstep.patching.shapes import Source
from rankstep.stress.scenarios import SCENARIOS
from support import CHECKOUT, MAIN, NEWEST, OLDEST, edited_vllm, vllm_folder

PLAIN = "class A:\n    def f(self, x=1):\n        return x + 1\n"


def source_of(folder, **files):
    for name, text in files.items():
        path = folder / f"{name.replace('__', '/')}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
    return Source(folder)


def needs(source, mode=Mode.ON):
    return {d.fix.name: (d.need, d.apply) for d in make_plan(FIXES, source, Settings(mode))}


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "\ufeff" + PLAIN.replace("\n", "\r\n\r\n"),
        'class A:\n  def f(self, x: int = 1) -> int:\n    "Doc."\n    return (x  # why\n + 1)\n',
        PLAIN.replace("        return", "        logger.debug('x is %d', x)\n        return"),
    ],
)
def test_fingerprint_ignores_what_has_no_effect(tmp_path, text):
    source = source_of(tmp_path, plain=PLAIN, other=text)
    assert source.fingerprint("other.py:A.f") == source.fingerprint("plain.py:A.f")


@pytest.mark.parametrize(
    ("old", "new"),
    [("+ 1", "+ 2"), ("+", "-"), ("x=1", "x=True"), ("def", "async def"), ("x + 1", "None")],
)
def test_fingerprint_follows_the_logic(tmp_path, old, new):
    source = source_of(tmp_path, plain=PLAIN, other=PLAIN.replace(old, new))
    assert source.fingerprint("other.py:A.f") != source.fingerprint("plain.py:A.f")


@pytest.mark.parametrize("release", [OLDEST, MAIN])
def test_exposed_releases_need_every_fix(release):
    assert set(needs(Source(vllm_folder(release))).values()) == {(Need.NEEDED, True)}


def test_newest_release_needs_none_even_by_force():
    plan = needs(Source(vllm_folder(NEWEST)), Mode.FORCE)
    assert set(plan.values()) == {(Need.FIXED_UPSTREAM, False)}


def test_changed_function_stops_only_the_fixes_that_rely_on_it(forked_vllm):
    assert needs(Source(forked_vllm / "vllm")) == {
        "announce": (Need.UNKNOWN, False),
        "no-first-req": (Need.UNKNOWN, False),
        "keep-token": (Need.NEEDED, True),
    }


def test_change_elsewhere_in_the_file_is_no_obstacle(tmp_path):
    fork = edited_vllm(tmp_path, "v1/engine/core.py", "TIMEOUT_MINS = 5", "TIMEOUT_MINS = 50")
    assert set(needs(Source(fork / "vllm")).values()) == {(Need.NEEDED, True)}


def test_missing_source_is_unknown(tmp_path):
    assert set(needs(Source(tmp_path)).values()) == {(Need.UNKNOWN, False)}


@pytest.mark.parametrize(
    ("body", "need"),
    [
        ("async def pause_generation(self): self._pause_cond", Need.UNSUPPORTED),
        ("pass", Need.NOT_APPLICABLE),
    ],
)
def test_vllm_from_before_engines_paused(tmp_path, body, need):
    source = source_of(
        tmp_path,
        v1__engine__core="class EngineCoreProc: pass",
        v1__engine__async_llm=f"class AsyncLLM:\n  {body}",
    )
    assert set(needs(source, Mode.FORCE).values()) == {(need, False)}


def test_recorded_shapes_match_the_fixes_and_the_release_list():
    shapes = json.loads(KNOWN_SHAPES.read_text())
    assert set(shapes) == {function for fix in FIXES for function in fix.relies_on}
    recorded = {r for known in shapes.values() for names in known.values() for r in names.split()}
    lines = (CHECKOUT / "ci" / "releases.txt").read_text().splitlines()
    assert recorded == {line for line in lines if not line.startswith("#")}


@pytest.mark.parametrize("hazard", HAZARDS, ids=lambda hazard: hazard.id)
def test_hazard_has_its_scenario_fixes_and_page(hazard):
    assert hazard.id in SCENARIOS
    assert set(hazard.fixes) <= {fix.name for fix in FIXES}
    assert f"`{hazard.id}`" in (CHECKOUT / "docs" / "hazards.md").read_text()
