import gc

import hypothesis
import pytest

pytest.register_assert_rewrite("support")

from support import edited_vllm  # noqa: E402

# Many tests hold large syntax trees, which the default would walk again and again.
gc.set_threshold(100_000)
hypothesis.settings.register_profile(
    "seeded", derandomize=True, max_examples=50, deadline=None, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def forked_vllm(tmp_path_factory):
    """vLLM as a fork might have it: the ranks vote every 16 steps."""
    folder = tmp_path_factory.mktemp("fork")
    return edited_vllm(folder, "v1/engine/core.py", "step_counter % 32", "step_counter % 16")
