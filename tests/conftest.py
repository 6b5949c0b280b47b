import gc

import hypothesis
import pytest

pytest.register_assert_rewrite("support")

from rankstep.engines.vllm.fixes import read_install  # noqa: E402
from support import FORK, edited_vllm  # noqa: E402

# Many tests hold large syntax trees, which each collection would walk again.
gc.disable()
hypothesis.settings.register_profile(
    "seeded", derandomize=True, max_examples=50, deadline=None, database=None
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests marked `nightly`")


def pytest_collection_modifyitems(config, items):
    # A default `-m` would not do, because the next `-m` replaces it.
    if not config.getoption("--all"):
        nightly = [item for item in items if item.get_closest_marker("nightly")]
        config.hook.pytest_deselected(items=nightly)
        items[:] = [item for item in items if item not in nightly]


@pytest.fixture(scope="module", autouse=True)
def _free_syntax_trees():
    """This cache keeps each source that it has read, and pytest collects five times as it ends."""
    yield
    read_install.cache_clear()


@pytest.fixture(scope="module")
def no_second_beat():
    """`diagnose` waits for a process's next beat, which a stored record never has."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rankstep.diagnosis.folder.LOOK_SECONDS", 0)
        yield


@pytest.fixture(scope="session")
def forked_vllm(tmp_path_factory):
    """vLLM as a fork might have it: a rank can leave out a vote."""
    folder = tmp_path_factory.mktemp("fork")
    return edited_vllm(folder, "v1/engine/core.py", *FORK)
