"""Circuits in batches, the search on arrays, and the three tests of faithfulness."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_prompt_pairs import PROMPTS

import judgelab as jl
from judgelab.circuits.graph import Numbering
from judgelab.circuits.search import Search
from judgelab.engine import products

PAIR, OPTIONS = PROMPTS[1], {"min_gap": 0}


def every_edge(judge):
    return jl.find_circuit(jl.edge_scores(judge, PAIR, positions=False, top=None, **OPTIONS), 10**6)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text"])
def test_pairs_of_any_lengths_give_in_a_batch_what_they_do_alone(
    make_judge, family, reviews, monkeypatch, tmp_path
):
    judge, pairs = make_judge(family).with_format("rating"), list(reviews)[:3]
    pairs = [
        replace(pair, summary=more + pair.summary, corrupted=more + pair.corrupted)
        for pair, more in zip(pairs, ["", "Well. ", "To be brief about it: "], strict=True)
    ]
    circuit = jl.find_circuit(jl.edge_scores(judge, pairs, **OPTIONS), 150)
    methods = [
        partial(jl.edge_scores, top=None, steps=2),
        partial(jl.faithfulness, circuits=circuit),
        partial(jl.score_without, groups={"two": ["a0.1", "m1"]}, at="all"),
    ]
    together = [method(judge, pairs, **OPTIONS) for method in methods]
    monkeypatch.setenv("JUDGELAB_CACHE", str(tmp_path / "empty"))
    for method, table in zip(methods, together, strict=True):
        alone = pd.concat([method(judge, pair, **OPTIONS) for pair in pairs], ignore_index=True)
        assert table.pair_id.nunique() == 3
        pd.testing.assert_frame_equal(table, alone, atol=1e-4, rtol=1e-3)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(1, 120))
def test_the_search_takes_the_strongest_edge_on_offer_each_time(seed, size):
    numbering, rng = Numbering(3, 2, positions=False), np.random.default_rng(seed)
    edges = numbering.codes(np.flatnonzero(rng.random(numbering.size) < 0.6))
    scores = dict(zip(edges.listed(), rng.standard_cauchy(len(edges.listed())), strict=True))
    inside, taken = {"logits"}, []
    while offered := [e for e in scores if e.receiver in inside and e not in taken]:
        taken.append(max(offered, key=lambda edge: abs(scores[edge])))
        inside.add(taken[-1].sender)
    assert list(Search(edges, 3, 2)(list(scores.values()), size).edges) == taken[:size]


def test_the_test_of_nodes_keeps_every_edge_among_them(judge):
    whole = every_edge(judge)
    few = whole.first(40).pruned()
    inside = {"embed", "logits", *few.nodes}
    among = {e: s for e, s in whole.edges.items() if {e.sender, e.receiver} <= inside}
    strict, expected = (
        jl.faithfulness(judge, PAIR, c, **OPTIONS).patched for c in (few, replace(few, edges=among))
    )
    found = jl.faithfulness(judge, PAIR, few, test="nodes", **OPTIONS).patched
    assert found.tolist() == pytest.approx(expected.tolist(), abs=1e-4)
    assert (found - strict).abs().min() > 1e-3


@pytest.mark.parametrize("typed", [("a0.1", "m1"), ("m0", "a1.2", "v"), ("m1", "logits")])
def test_restoring_one_edge_is_patching_it_on_the_other_side(judge, typed):
    whole, patch = every_edge(judge), jl.patch_edges(judge, PAIR, [typed], **OPTIONS)
    edge = tuple(patch.iloc[0][["sender", "receiver", "source", "target", "kind"]])
    one = replace(whole, edges={e: s for e, s in whole.edges.items() if e == edge})
    run = jl.faithfulness(judge, PAIR, one, test="restored", **OPTIONS)
    toward = (run.patched - run.ablated) * np.sign(run.model - run.ablated)
    assert len(one) == 1 and patch.exact.abs().min() > 1e-4
    assert toward.tolist() == pytest.approx((-patch.exact[::-1]).tolist(), abs=1e-5)


def test_a_typed_edge_into_a_head_is_its_three_inputs_and_a_wrong_one_is_refused(judge):
    assert set(jl.patch_edges(judge, PAIR, [("m0", "a1.2")], **OPTIONS).kind) == set("qkv")
    for wrong in ("m1", "a0.1"), ("m0", "m99"), ("m0", "m1", "q"):
        with pytest.raises(jl.JudgelabError, match="scores no"):
            jl.patch_edges(judge, PAIR, [wrong], **OPTIONS)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
def test_either_library_gives_each_product(monkeypatch):
    monkeypatch.setattr(products, "ONEDNN", True)
    rows, weights = torch.randn(3, 200, 128)[:, :128], torch.randn(3, 128, 96).mT
    found = products.each_product(rows, weights)
    torch.testing.assert_close(found, rows @ weights.mT, atol=1e-3, rtol=0)
    assert products._suits(rows, weights[0]) and not products._suits(rows, weights[0, :50])
