"""Patches of groups with frozen nodes, and the probe."""

from random import Random

import pytest
from test_engines import every_family

import judgelab as jl


def nodes_of(judge):
    heads = [(layer, head) for layer in range(judge.layers) for head in range(judge.heads)]
    return heads, [f"m{layer}" for layer in range(judge.layers)]


def test_a_group_of_one_is_a_trace(judge, pairs):
    heads, _ = nodes_of(judge)
    groups = {"attn": [head for head in heads if head[0] == 1], "mlp": ["m1"]}
    traced = jl.trace(judge, pairs, layers=[1], min_gap=0)
    assert list(jl.patch(judge, pairs, groups).patched) == pytest.approx(
        list(traced.patched), abs=1e-5
    )


def test_everything_restores_the_gap_and_nothing_passes_what_is_frozen(judge, pairs):
    heads, mlps = nodes_of(judge)
    every = {"all": heads + mlps}
    for table, side in [
        (jl.patch(judge, pairs, every), "clean"),
        (jl.patch(judge, pairs, every, frozen=heads), "clean"),
        (jl.patch(judge, pairs, every, "before", frozen=heads), "corrupt"),
    ]:
        assert list(table.patched) == pytest.approx(list(table[side]), abs=1e-5)
    free = jl.patch(judge, pairs, every, "before")
    assert (free.patched - free.corrupt).abs().min() > 1e-4


@every_family
def test_both_engines_patch_alike(make_judge, family, pairs):
    given = make_judge(family), pairs, {"a": [(0, 1), "m0"], "b": ["a1.0"]}, "before"
    fast, plain = (jl.patch(*given, frozen=[(2, 0), "m1"], engine=e) for e in ("replay", "hooks"))
    assert list(fast.patched) == pytest.approx(list(plain.patched), abs=1e-4)


def edits(new_word):
    """Eight edits in each of 15 documents, of which every other one is an error."""
    return [
        jl.Pair(
            f"{d}/{n}",
            str(d),
            f"Box {d}.",
            "It has 0 pens.",
            f"It has {new_word(d, n)} pens.",
            kind,
        )
        for d in range(15)
        for n, kind in enumerate(["harmless", "wrong"] * 4)
    ]


@pytest.mark.parametrize("at", ["edit", "last"])
def test_a_probe_finds_what_is_there(judge, at):
    table = (
        jl.probe(judge, edits(lambda d, n: n + 1), at).query("errors == 'all'").set_index("layer")
    )
    assert list(table.index) == [-1, 0, 1, 2] and set(table["count"]) == {60}
    assert table.low[2] > 0.65
    assert table.auc[-1] == pytest.approx(1 if at == "edit" else 0.5, abs=0.01)


def test_a_probe_does_not_learn_the_documents_that_it_is_tested_on(judge):
    """Each document has its own word for an error, and another document has it for none."""
    table = jl.probe(judge, edits(lambda d, n: Random(f"{d}/{n % 2}").randrange(1, 10)))
    assert (table.query("errors == 'all'").low < 0.55).all()


def test_a_probe_needs_harmless_edits(judge, pairs):
    with pytest.raises(jl.JudgelabError, match="control=True"):
        jl.probe(judge, pairs)
