"""The workers' torch model against the reference, over real gloo groups in threads."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from rankstep.stress.vllm import model
from rankstep.stress.vllm.cpu.moe import ExpertShard

PROMPTS = [model.prompt(topic, 1 + topic) for topic in range(32)]


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def tokens_from_shards(ranks, version, rank_that_drops_the_update=None):
    stores = [dist.HashStore(), dist.HashStore()]

    def run_rank(rank):
        groups = [dist.ProcessGroupGloo(s, rank, ranks, timedelta(seconds=60)) for s in stores]
        shard = ExpertShard(*groups, max_tokens=len(PROMPTS))
        old_weights = shard.experts
        shard.update(version)
        if rank == rank_that_drops_the_update:
            shard.experts = old_weights
        hidden = torch.tensor([model.attend(prompt) for prompt in PROMPTS])
        return shard.forward(hidden if rank == 0 else hidden[:0]), groups

    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(run_rank, range(ranks)))[0][0]  # noqa: RUF015


def reference(versions):
    return [model.next_token(prompt, versions) for prompt in PROMPTS]


def agreement(first, second):
    return sum(a == b for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("ranks", [2, 3])
def test_shards_agree_with_the_reference(ranks):
    assert tokens_from_shards(ranks, 7) == reference([7] * ranks)


def test_mixed_weights_give_tokens_of_neither_version():
    mixed = tokens_from_shards(2, 7, rank_that_drops_the_update=1)
    assert mixed == reference([7, 0])
    # One token in 128 agrees by chance.
    assert agreement(mixed, reference([7, 7])) <= 2
    assert agreement(mixed, reference([0, 0])) <= 2
