"""The release list, the recorded shapes, the matrix's results and the docs say the same."""

import json
import re

import pytest

import hazard_table
import record_shapes
import releases
from rankstep.engines.vllm.eras import KNOWN_SHAPES, outside
from rankstep.engines.vllm.fixes import FIXES
from rankstep.engines.vllm.hazards import HAZARDS
from rankstep.patching.plan import make_plan
from rankstep.patching.settings import Settings
from rankstep.patching.shapes import Source
from rankstep.stress.vllm.scenarios import SCENARIOS
from support import CHECKOUT, ENVIRONMENTS, MAIN


@pytest.fixture(scope="module")
def sources():
    folder = ENVIRONMENTS / "sources"
    return {release: Source(folder / release / "vllm") for release in releases.every_release()}


def test_every_release_has_its_shapes_recorded_and_gets_all_that_it_needs(sources, tmp_path):
    sources = sources | record_shapes.patched_sources(sources, tmp_path)
    assert record_shapes.record(sources) == json.loads(KNOWN_SHAPES.read_text())
    for release, source in sources.items():
        gaps = [d.reason for d in make_plan(FIXES, source, Settings()) if d.leaves_gap]
        assert not gaps, release


def test_catalogue_gives_the_ranges_that_the_code_and_the_matrix_show(sources):
    results = hazard_table.read_results()
    on_stock = {release: results[release]["stock"] for release in releases.last_of_each_minor()}
    for hazard in HAZARDS:
        exposed = [name for name, source in sources.items() if not outside(hazard.era, source)]
        first, last = (releases.minor_of(exposed[index]) for index in (0, -1))
        assert hazard.releases == f"vLLM {first}-{last}"
        for release, stock in on_stock.items():
            verdicts = ("hang", "violation") if release in exposed else ("holds",)
            assert stock[hazard.id] in verdicts, (hazard.id, release)


def test_overlay_has_held_on_every_minor_release():
    results = hazard_table.read_results()
    for release in releases.last_of_each_minor():
        assert set(results[release]["overlay"].values()) == {"holds"}, release
        assert {hazard.id for hazard in HAZARDS} <= set(results[release]["overlay"])
        for arm in ("stock", "overlay"):
            assert re.fullmatch(r"([0-9a-f]{7,} ?)+", results[release]["commits"][arm])


def test_table_in_the_docs_is_the_matrix_results():
    results = hazard_table.read_results()
    assert hazard_table.page_with_table(results) == hazard_table.PAGE.read_text()
    assert hazard_table.page_with_table({}) != hazard_table.PAGE.read_text()


def test_new_release_is_reported_with_what_it_changed(sources, forked_vllm):
    fork = Source(forked_vllm / "vllm")
    shapes = record_shapes.record({MAIN: sources[MAIN], "0.99.0": fork})
    report = "\n".join(record_shapes.describe_changes(shapes, "0.99.0", fork, sources[MAIN]))
    assert "changes 1 of" in report
    assert "DPEngineCoreProc._has_global_unfinished_reqs" in report
    assert "+if self.step_counter % 16" in report


@pytest.mark.parametrize("hazard", HAZARDS, ids=lambda hazard: hazard.id)
def test_hazard_has_its_scenario_fixes_and_page(hazard):
    assert hazard.id in SCENARIOS
    assert set(hazard.fixes) <= {fix.name for fix in FIXES}
    assert (CHECKOUT / "docs" / "hazards.md").read_text().count(f"| `{hazard.id}`") == 2
