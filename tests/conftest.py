import gc

import hypothesis
import pytest

pytest.register_assert_rewrite("support")

from support import FORK, edited_vllm  # noqa: E402

# Many tests hold large syntax trees, which the default would walk again and again.
gc.set_threshold(100_000)
hypothesis.settings.register_profile(
    "seeded", derandomize=True, max_examples=50, deadline=None, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def forked_vllm(tmp_path_factory):
    """vLLM as a fork might have it: a rank can leave out a vote."""
    folder = tmp_path_factory.mktemp("fork")
    return edited_vllm(folder, "v1/engine/core.py", *FORK)
