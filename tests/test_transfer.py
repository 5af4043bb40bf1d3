"""Removing nodes, injecting them and reading states, against plain hooks on the model."""

from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
import torch

import judgelab as jl
from judgelab.circuits import controls as circuits
from judgelab.circuits.graph import Edge
from judgelab.judges.interventions import place
from judgelab.methods.sites import Groups
from judgelab.sweep import shipped
from judgelab.sweep.store import Store

NODES = ["m0", "a1.2", "m2"]
both_engines = pytest.mark.parametrize("engine", ["replay", "hooks"])


@contextmanager
def editing(judge, edit):
    """`edit(node, tensor)` changes the output of each of NODES in place."""
    layers = judge.model.model.layers
    hooks = [
        layers[0].mlp.register_forward_hook(lambda _, __, out: edit("m0", out[0]) and None),
        layers[2].mlp.register_forward_hook(lambda _, __, out: edit("m2", out[0]) and None),
        layers[1].self_attn.o_proj.register_forward_pre_hook(
            lambda _, inputs: edit("a1.2", inputs[0][0, :, 32:48]) and None
        ),
    ]
    yield lambda ids: judge.model(torch.tensor([ids])).logits[0, -1]
    for hook in hooks:
        hook.remove()


def zero(node, tensor):
    tensor.zero_()


def expected(judge, logits):
    return float(logits[judge.rating_ids].softmax(-1) @ torch.tensor(judge.ratings).float())


@both_engines
def test_removing_heads_and_mlps_everywhere(judge, reviews, engine):
    judge = judge.with_format("true-false")
    rows = jl.score_without(judge, reviews[0], {"mine": NODES}, "all", engine=engine)
    with editing(judge, zero) as run:
        plain = [expected(judge, run(ids)) for ids in judge.encode(reviews[0])]
    np.testing.assert_allclose(rows[["clean", "corrupt"]].iloc[0], plain, atol=1e-5)
    for groups, named, message in (
        ({"mine": ["m3"]}, {}, "Name nodes from a0.0 to m2"),
        ({"random": NODES}, {"controls": [NODES]}, "that of the controls"),
    ):
        with pytest.raises(jl.JudgelabError, match=message):
            jl.score_without(judge, reviews, groups, **named)


def test_removals_that_pairs_share_out_equal_those_on_hooks(judge, reviews):
    """More groups than the engines that are kept open, so some are opened twice."""
    judge = judge.with_format("rating")
    controls = [[f"m{n % 3}", (n // 4, n % 4)] for n in range(12)]
    named = {"groups": {"mine": NODES, "none": []}, "at": "all", "controls": controls, "each": 7}
    replay, hooks = (
        jl.score_without(judge, reviews[:3], engine=engine, **named)
        for engine in ("replay", "hooks")
    )
    pd.testing.assert_frame_equal(replay, hooks, atol=1e-4)
    assert replay.clean.round(3).nunique() > 9


@both_engines
def test_a_fact_counts_if_the_intact_judge_knows_it(judge, engine):
    facts, plain = [jl.Fact("wrong", "", "The ferry left the", "port")], {}
    for n, word in enumerate(jl.load_pairs()[0].document.split()):
        ids, _ = judge.prompter.cloze(word, "a")
        top = judge.model(torch.tensor([ids])).logits[0, -1].argmax().item()
        answer = judge.tokenizer.decode(top)
        if (
            answer[1:].isalpha()
            and judge.prompter.cloze(word, answer[1:]) == (ids, top)
            and len(plain) < 4
        ):
            facts.append(jl.Fact(str(n), "", word, answer[1:]))
            with editing(judge, zero) as run:
                plain[str(n)] = float(run(ids).softmax(-1)[top])
    rows = jl.know_without(judge, facts, {"none": [], "mine": NODES}, engine=engine)
    assert rows.query("group == 'none'").right.tolist() == [True] * 4
    mine = rows.query("group == 'mine'")
    assert dict(zip(mine.document_id, mine.prob, strict=True)) == pytest.approx(plain, rel=1e-3)
    assert not mine.right.all() and "Kept 4 facts, of 5. Dropped: 1 because" in jl.account(rows)


@both_engines
def test_injection_copies_the_last_position(judge, reviews, engine):
    donor, recipient = (judge.with_format(form) for form in ("rating", "true-false"))
    rows = jl.inject(donor, recipient, reviews[1], {"mine": NODES}, engine=engine)
    assert len(rows) == 4
    for row in rows.itertuples():
        kept = {}
        with editing(judge, lambda node, tensor, kept=kept: kept.update({node: tensor[-1]})) as run:
            given = expected(donor, run(donor.encode(reviews[1])[row.donor == "corrupt"]))

        def paste(node, tensor, kept=kept):
            tensor[-1] = kept[node]

        ids = recipient.encode(reviews[1])[row.recipient == "corrupt"]
        before = expected(recipient, judge.model(torch.tensor([ids])).logits[0, -1])
        with editing(judge, paste) as run:
            plain = given, before, expected(recipient, run(ids))
        assert (row.given, row.before, row.after) == pytest.approx(plain, abs=1e-5)


def test_states_are_the_blocks_outputs(judge, reviews):
    judge = judge.with_format("rating")
    rows = jl.states(judge, reviews, [1, 0]).set_index(["pair_id", "side", "layer"])
    ids = torch.tensor([judge.encode(reviews[2])[1]])
    plain = judge.model(ids, output_hidden_states=True)
    row = rows.loc[reviews[2].id, "corrupt", 1]
    np.testing.assert_allclose(row.state, plain.hidden_states[2][0, -1], rtol=3e-4, atol=1e-5)
    assert len(rows) == 12 and row.rating == pytest.approx(expected(judge, plain.logits[0, -1]))
    assert jl.states(judge, reviews, min_gap=99).empty


def test_the_pairs_share_out_the_controls_evenly():
    groups = Groups({"mine": 0}, list(range(30)), each=5)
    met = pd.Series([groups.met_by(str(n)) for n in range(600)])
    assert met.map(lambda places: places[0] == 0 and len(set(places)) == 6).all()
    assert met.explode().value_counts().drop(0).between(60, 140).sum() == 30
    assert Groups({"mine": 0}, [1, 2]).met_by("a") == [0, 1, 2]


def test_controls_match_in_size(judge, reviews):
    groups = circuits.random_nodes(judge, NODES)
    assert len(groups) == 30 and len(set(map(frozenset, groups))) > 15
    assert {"".join(node[0] for node in group) for group in groups} == {"amm"}
    deep = circuits.random_nodes(judge, NODES[:2], deeper_than=0.5)
    assert {place(node)[0] for group in deep for node in group} == {
        *range(judge.layers // 2, judge.layers)
    }
    scores = jl.edge_scores(judge.with_format("rating"), reviews, min_gap=0)
    found, drawn = jl.find_circuit(scores, 30), circuits.random_circuits(scores, 30)
    assert all(len(circuit) >= 30 for circuit in drawn) and np.median([*map(len, drawn)]) <= 33
    assert len({frozenset(circuit.edges) for circuit in drawn}) == 30

    def layers(links):
        return sorted((place(a)[0], place(b)[0], a == b) for a, b in links)

    for links in circuits.random_links(found):
        assert layers(links) == layers(found.links) and links != found.links


def test_a_resampled_circuit_is_that_of_the_resampled_documents():
    """Edge a has the larger mean only where document 0 is drawn."""
    edges = [Edge(sender, "logits", "last", "last", "in") for sender in ("embed", "m0")]
    rows = [
        (n, n, *edge, x)
        for n in range(10)
        for edge, x in zip(edges, (30.0 * (n == 0), 1.0), strict=True)
    ]
    table = pd.DataFrame(rows, columns=["pair_id", "document_id", *Edge._fields, "score"])
    table.attrs = {"layers": 1, "heads": 1}
    scores, found = table[table.sender == "embed"], jl.circuits.resampled_links(table, 1)
    drawn = jl.recompute(scores, lambda places: 0 in places)
    links = [own for _, own in found]
    assert [own.at["embed", "logits"] > 0 for own in links] == drawn.tolist()
    assert 0.58 < drawn.mean() < 0.68
    assert links[0].at["embed", "logits"] == links[0].sum().sum() == 3
    pd.testing.assert_series_equal(
        jl.recompute(scores, lambda places: scores.score.to_numpy()[places].mean()),
        jl.resample(scores, "score"),
        check_names=False,
    )


def test_shipped_edge_scores_are_used_only_if_a_pair_matches(judge, reviews, tmp_path, monkeypatch):
    judge, folder = judge.with_format("rating"), tmp_path / "shipped"

    def source(store):
        monkeypatch.setenv("JUDGELAB_CACHE", str(tmp_path / store))
        return next(iter(jl.edge_scores(judge, reviews, top=9, min_gap=0).attrs["sources"]))

    assert source("first") == "computed here"
    shipped.ship(Store.default(), folder)
    monkeypatch.setattr(shipped, "SHIPPED", folder)
    assert source("second") == "precomputed, and spot-checked here"
    (path,) = folder.glob("edges-*")
    table = pd.read_parquet(path)
    shipped.write_table(table.assign(score=2 * table.score), path)
    with pytest.warns(match="shipped edges table does not match"):
        assert source("third") == "computed here"


def test_the_smallest_faithful_circuit_grows_with_the_limit_up_to_the_whole_model(judge, reviews):
    judge = judge.with_format("rating")
    table = jl.edge_scores(judge, reviews, top=None, steps=2, min_gap=0)
    found = {limit: jl.circuits.smallest(judge, reviews, table, limit) for limit in (0.7, 0.999, 9)}
    assert not found.pop(9) and len(found[0.7]) < len(found[0.999])
    for limit, circuit in found.items():
        tried = {"own": circuit, "smaller": circuit.first(round(len(circuit) / 1.5))}
        reached = jl.recovered(jl.faithfulness(judge, reviews, tried, min_gap=0), "circuit").iloc[0]
        assert reached["smaller"] < limit <= reached["own"]


@pytest.mark.parametrize("at", ["last", "all"])
def test_an_mlps_mean_and_the_probability_left_are_those_of_a_plain_pass(judge, reviews, at):
    judge, seen = judge.with_format("rating"), []
    mlp, where = judge.model.model.layers[1].mlp, slice(-1 if at == "last" else 0, None)
    table = jl.score_without(judge, reviews, {"mlp": ["m1"]}, at, ablation="mean", mass=True)
    with mlp.register_forward_hook(lambda _, __, out: seen.append(out[0, where].clone())):
        for ids in (ids for pair in reviews for ids in judge.encode(pair)):
            judge.model(torch.tensor([ids]))

    def averaged(_, __, out):
        out[:, where] = torch.cat(seen).mean(0)

    with mlp.register_forward_hook(averaged):
        logits = judge.model(torch.tensor(judge.encode(reviews[0]))).logits[:, -1]
    prob = logits.softmax(-1)[:, judge.rating_ids]
    expected = prob @ torch.arange(1.0, 6) / prob.sum(1)
    assert table.loc[0, ["clean", "corrupt"]].tolist() == pytest.approx(expected.tolist(), abs=1e-4)
    assert table.rating_mass[0] == pytest.approx(prob.sum(1).min().item(), rel=1e-3)
