"""The release list, the recorded shapes, the matrix's results and the docs say the same."""

import json

import pytest

import edits
import record_shapes
import releases
import results
import take_release
import unseen
from rankstep.engines.vllm import contract
from rankstep.engines.vllm.contract import KNOWN_SHAPES
from rankstep.engines.vllm.eras import outside
from rankstep.engines.vllm.fixes import FIXES, RELEASES, read_install
from rankstep.engines.vllm.hazards import HAZARDS
from rankstep.patching.plan import make_plan
from rankstep.patching.settings import Settings
from rankstep.patching.shapes import Source
from rankstep.stress.vllm.scenarios import SCENARIOS
from support import CHECKOUT, ENVIRONMENTS, MAIN, NEWEST, vllm_folder

pytestmark = pytest.mark.xdist_group("releases")


@pytest.fixture(scope="module")
def sources():
    folder = ENVIRONMENTS / "sources"
    return {release: Source(folder / release / "vllm") for release in releases.every_release()}


def test_every_release_has_its_shapes_recorded_and_gets_all_that_it_needs(sources, tmp_path):
    assert record_shapes.describe_releases(sources) == RELEASES.read_text()
    sources = sources | record_shapes.patched_sources(sources, tmp_path)
    assert record_shapes.record(sources) == json.loads(KNOWN_SHAPES.read_text())
    for release, source in sources.items():
        gaps = [d.reason for d in make_plan(FIXES, source, Settings()) if d.leaves_gap]
        assert not gaps, release


@pytest.mark.parametrize("release", [MAIN, NEWEST])
def test_installed_release_is_known_without_parsing_it(release):
    source = Source(vllm_folder(release))
    assert read_install(source) == {"release": release, **contract.read_install(source)}


def test_catalogue_gives_the_ranges_that_the_code_and_the_matrix_show(sources):
    measured = results.read_results()
    on_stock = {release: measured[release]["stock"] for release in releases.last_of_each_minor()}
    for hazard in HAZARDS:
        exposed = [name for name, source in sources.items() if not outside(hazard.era, source)]
        first, last = (releases.minor_of(exposed[index]) for index in (0, -1))
        assert hazard.releases == f"vLLM {first}-{last}"
        for release, stock in on_stock.items():
            verdicts = ("hang", "violation") if release in exposed else ("holds",)
            assert stock[hazard.id] in verdicts, (hazard.id, release)


def test_new_release_is_reported_with_what_it_changed(sources, forked_vllm):
    fork = Source(forked_vllm / "vllm")
    report = "\n".join(record_shapes.describe_changes("0.99.0", fork, sources[MAIN]))
    assert "changes 2 of" in report
    assert "DPEngineCoreProc._has_global_unfinished_reqs: local_unfinished" in report
    assert "+if ?: return True" in report
    assert "+if getattr(self, 'skips', 0):" in report


def test_next_release_is_the_oldest_new_one(monkeypatch):
    known = {"0.9.0", *releases.every_release()}
    monkeypatch.setattr(take_release, "published_releases", lambda: known)
    assert take_release.next_release() is None
    known |= {"0.100.0", "0.99.1", "1.0.0"}
    assert take_release.next_release() == "0.99.1"


def test_a_person_is_told_where_the_matrix_and_the_catalogue_differ(sources):
    row = results.read_results()[NEWEST] | {"overlay": {}}
    assert len(take_release.read_matrix("0.99.0", row, sources[NEWEST])) >= 10
    row["overlay"]["hammer"], row["stock"]["pause-rpc"] = "hang", "hang"
    lines = "\n".join(take_release.read_matrix("0.99.0", row, sources[NEWEST]))
    assert "The overlay does not hold in hammer: hang" in lines
    assert "Stock gives `hang` in pause-rpc, but eras.py says it does not have it" in lines
    assert "extend rpc-order from" in lines


def test_most_releases_would_have_kept_every_fix_unseen(sources, tmp_path):
    losers = set()
    for release in releases.last_of_each_minor()[1:]:
        source = sources[release]
        if unseen.applied_to(source) - unseen.applied_unseen(release, source, tmp_path):
            losers.add(releases.minor_of(release))
    # A later release may join them.
    early = {minor for minor in losers if releases.as_numbers(minor) <= [0, 36]}
    assert early == {"0.18", "0.21", "0.24", "0.33"}


@pytest.mark.parametrize("name", unseen.EDITS)
def test_edit_is_unknown_unless_it_spares_all_that_the_fixes_need(name, sources, tmp_path):
    base = sources[edits.BASE]
    edited = Source(edits.edited_copy(base.folder, unseen.EDITS[name], tmp_path))
    lost = unseen.applied_to(base) - unseen.applied_to(edited)
    assert bool(lost) == (name not in edits.HARMLESS)
    # Without fast-pause a job is only slower, so its loss refuses no other edit.
    assert (lost == {"fast-pause"}) == (name == "vote-at-another-offset")


@pytest.mark.parametrize("hazard", HAZARDS, ids=lambda hazard: hazard.id)
def test_hazard_has_its_scenario_fixes_and_page(hazard):
    assert hazard.id in SCENARIOS
    assert set(hazard.fixes) <= {fix.name for fix in FIXES}
    assert (CHECKOUT / "docs" / "hazards.md").read_text().count(f"| `{hazard.id}`") >= 1
