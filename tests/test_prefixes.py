"""Keys and values loaded from disk give the numbers of a prompt read afresh."""

import random

import pytest
import torch
from conftest import FAMILIES

from judgelab.engine import prefixes
from judgelab.engine.replay import Replay
from judgelab.judges.interventions import Intervention, Site
from judgelab.judges.token_pair import readout_of

IDS = random.Random(0).choices(range(10, 200), k=150)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(prefixes.VARIABLE, str(tmp_path / "prefixes"))
    return tmp_path / "prefixes"


def tokens_run(judge, ids=IDS):
    """How many tokens a new engine embeds to read a prompt, which it must get right."""
    engine, counts = Replay(judge), []
    embed = engine.network.embed
    engine.network.embed = lambda ids, positions: counts.append(len(ids)) or embed(ids, positions)
    logits = engine.read(ids, len(ids) - 1).logits
    plain = judge.model(torch.tensor([ids])).logits[0, -1]
    torch.testing.assert_close(logits, plain, atol=1e-4, rtol=0)
    return sum(counts)


@pytest.mark.parametrize("family", [*FAMILIES, "gemma3"])
def test_any_order_of_prompts_gives_the_numbers_without_the_folder(
    make_judge, family, folder, monkeypatch
):
    judge, rng = make_judge(family), random.Random(1)
    engines = [Replay(judge), Replay(judge)]
    monkeypatch.delenv(prefixes.VARIABLE)
    for _ in range(25):
        ids = IDS[: rng.choice([0, 16, 40, 112, 150])] + rng.choices([11, 12], k=rng.randint(1, 40))
        start, engine, fresh = rng.randrange(len(ids)), rng.choice(engines), Replay(judge)
        variants = [[Intervention(Site(0, "mlp", start), "zero")]]
        found, expected = (
            (e.read(ids, start).stream, e.shifts(ids, variants, readout_of(judge, None)))
            for e in (engine, fresh)
        )
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert any(folder.iterdir())


def test_a_prompt_is_read_once_for_each_set_of_weights(make_judge, folder):
    judge = make_judge("llama")
    assert [tokens_run(judge), tokens_run(judge)] == [150, 150 % prefixes.BLOCK]
    assert tokens_run(judge, [*IDS[:70], 5]) == 71 - 64
    assert tokens_run(make_judge("mistral")) == 150


def test_damaged_blocks_are_computed(make_judge, folder):
    judge = make_judge("llama")
    tokens_run(judge)
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert tokens_run(judge) == 150


def test_the_folder_stays_within_its_limit(make_judge, folder, monkeypatch):
    judge = make_judge("llama")
    tokens_run(judge)
    before = sorted(folder.iterdir())
    monkeypatch.setattr(prefixes, "LIMIT", sum(path.stat().st_size for path in before))
    tokens_run(judge, IDS[::-1])
    assert sorted(folder.iterdir()) == before


def test_a_folder_that_cannot_be_written_costs_only_time(make_judge, folder):
    folder.write_text("a file in its place")
    judge = make_judge("llama")
    assert [tokens_run(judge), tokens_run(judge)] == [150, 150]
