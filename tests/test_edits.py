"""Scores of two tokens and persistent interventions, against the plain model with plain hooks."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import FAMILIES

import judgelab as jl
from judgelab.circuits.graph import Edge, Numbering
from judgelab.engine import Hooks, Replay
from judgelab.engine.network import Network
from judgelab.sweep.store import COMPUTED

DIRECTION = jl.Direction("planted", 1, np.random.RandomState(0).normal(size=32))


@pytest.fixture
def grader(judge):
    return leaning_to_ten(judge)


def leaning_to_ten(judge):
    """A random model gives "0" no weight, and a wrong 10 would go unseen."""
    grader = judge.as_grader()
    ids = [*grader.prompter.build("", "It is.", "").ids, grader.prompter.fork.first]
    normed = grader.model(torch.tensor([ids]), output_hidden_states=True).hidden_states[-1][0, -1]
    grader.model.lm_head.weight[grader.prompter.fork.second] = 12 * normed / normed.square().sum()
    return grader


@contextmanager
def pushed(judge, position, strength):
    def push(module, args, out):
        out[0, position] += strength * torch.tensor(DIRECTION.vector).float()

    with Network(judge).family.layers()[DIRECTION.layer].register_forward_hook(push):
        yield


def plain_score(judge, ids, strength=0.0):
    """From the probabilities of the ten strings."""
    digit = {n: judge.tokenizer.convert_tokens_to_ids(str(n)) for n in range(10)}
    with pushed(judge, len(ids) - 1, strength):
        first, second = judge.model(torch.tensor([[*ids, digit[1]]])).logits[0, -2:].softmax(-1)
    p = [first[digit[n]] for n in range(1, 10)] + [first[digit[1]] * second[digit[0]]]
    p[0] = p[0] - p[-1]
    return float(sum(n * share for n, share in enumerate(p, 1)) / sum(p)), float(sum(p))


@pytest.mark.parametrize("family", [*FAMILIES, "gemma3"])
def test_a_steered_score_of_two_tokens_is_the_plain_models(make_judge, pairs, family):
    grader, strengths = leaning_to_ten(make_judge(family)), [0, -3, 8]
    plain = [
        plain_score(grader, ids, strength)[0]
        for pair in pairs[:2]
        for ids in grader.encode(pair)
        for strength in strengths
    ]
    assert np.ptp(plain[:3]) > 0.01
    for engine in ("replay", "hooks"):
        rows = jl.steer(grader, pairs[:2], DIRECTION, strengths, engine=engine)
        assert list(rows.steered) == pytest.approx(plain, abs=1e-4)
        lasting = jl.score(grader.steered(DIRECTION, 8), pairs[:2], engine=engine)
        assert lasting[["clean", "corrupt"]].to_numpy().ravel() == pytest.approx(
            plain[2::3], abs=1e-4
        )


def test_ten_takes_its_share_of_the_token_one(grader, pairs):
    rows = jl.lens(grader, pairs[0], min_gap=0).query("layer == 2 and side == 'clean'")
    score, mass = plain_score(grader, grader.encode(pairs[0])[0])
    assert list(rows.rating) == list(range(1, 11))
    assert rows.prob.iloc[-1] > 0.05 * rows.prob.iloc[0] > 0
    assert rows.prob.sum() == pytest.approx(mass, rel=1e-4)
    assert rows.rating @ rows.prob / mass == pytest.approx(score, abs=1e-4)


EDITS = [
    jl.Intervention(jl.Site(0, "head", None, 2), "zero"),
    jl.Intervention(jl.Site(1, "attn", -1), "replace", 0.5),
    jl.Intervention(jl.Site(2, "mlp", None), "add", torch.linspace(-1, 1, 32)),
    jl.Intervention(jl.Site(2, "attn", -1), "add", torch.linspace(2, -2, 32)),
]


@pytest.mark.parametrize(
    "method",
    [
        lambda *given, **named: jl.trace(*given, "last", **named),
        lambda *given, **named: jl.trace(*given, "window", **named),
        lambda *given, **named: jl.knockout(*given, "last", **named),
        lambda *given, **named: jl.knockout(*given, "all", **named),
        lambda *given, **named: jl.score_without(*given, {"some": ["m1", (0, 1)]}, "all", **named),
        lambda judge, pairs, **named: jl.inject(
            judge, judge.with_template("pocket"), pairs, {"some": ["m1"]}, **named
        ),
        jl.lens,
    ],
)
def test_every_method_gives_the_same_on_both_engines(grader, pairs, method):
    edited = grader.steered(DIRECTION, 4).with_edits(*EDITS)
    replay, hooks, intact = (
        method(judge, pairs[0], min_gap=0, engine=engine).drop(columns="effect", errors="ignore")
        for judge, engine in ((edited, "replay"), (edited, "hooks"), (grader, "replay"))
    )
    pd.testing.assert_frame_equal(replay, hooks, atol=1e-4)
    assert not replay.equals(intact)


def test_gradients_pass_through_edits_and_the_second_token(grader, pairs):
    edited, ids = grader.steered(DIRECTION, 4).with_edits(*EDITS), grader.encode(pairs[0])[0]
    replay, hooks = (
        e(edited).gradients(ids, edited.rating_ids, lambda z: z[-1] - z[0]) for e in (Replay, Hooks)
    )
    torch.testing.assert_close(replay, hooks, atol=1e-4, rtol=1e-3)
    assert replay.shape[1] == len(ids) and replay.any() and not replay[0, :, 2].any()


def test_circuits_follow_a_steered_grader(grader, pairs):
    grader.model.double()
    steered = grader.steered(DIRECTION, 4)
    scores = jl.edge_scores(steered, pairs[0], top=10**6, min_gap=0)
    strongest = scores.loc[scores.score.abs().nlargest(20).index]
    exact = jl.patch_edges(steered, pairs[0], strongest, distance=1e-3, min_gap=0)
    assert list(exact.score) == pytest.approx(list(exact.exact), rel=0.05, abs=1e-6)
    numbering = Numbering(3, 4)
    every = {Edge(*numbering.edge(n)[:4]): 1.0 for n in range(numbering.size)}
    circuits = {"all": jl.Circuit(every, 3, 4), "none": jl.Circuit({}, 3, 4)}
    rows = jl.faithfulness(steered, pairs[0], circuits, min_gap=0)
    clean, corrupt = (plain_score(grader, ids, 4)[0] for ids in grader.encode(pairs[0]))
    assert list(rows.patched) == pytest.approx([clean, corrupt, corrupt, clean], abs=1e-4)
    with pytest.raises(jl.JudgelabError, match="no persistent interventions but those that add"):
        jl.edge_scores(grader.with_edits(*EDITS), pairs[0])


@pytest.mark.parametrize("template", ["grade", "pocket"])
def test_a_prompt_inside_another_is_not_steered_there(
    grader, pairs, template, tmp_path, monkeypatch
):
    monkeypatch.setenv("JUDGELAB_PREFIXES", str(tmp_path / "prefixes"))
    steered = grader.with_template(template).steered(DIRECTION, 8)
    short = (steered.encode(pairs[0])[0] * 9)[:128]
    prompts, engine = [short, short + short[:20], short], Replay(steered)
    for expected in (prompts, []):
        engine.expect(expected)
        for ids in prompts:
            found, oracle = (e.read(ids, len(ids) - 1).logits for e in (engine, Hooks(steered)))
            torch.testing.assert_close(found, oracle, atol=1e-4, rtol=1e-4)


def test_a_steered_judge_never_gets_anothers_stored_results(grader, pairs):
    others = [replace(DIRECTION, layer=0), replace(DIRECTION, vector=DIRECTION.vector[::-1])]
    judges = [grader, grader.steered(DIRECTION, 2), grader.steered(DIRECTION, 2.001)]
    judges += [judges[1].steered(DIRECTION, 2), *(grader.steered(d, 2) for d in others)]
    cued = jl.cue_pairs(jl.load_answers()[:1])[:2]
    for judge in judges:
        tables = jl.score(judge, pairs[:2]), jl.activations(judge, cued).table
        assert [table.attrs["sources"] for table in tables] == [{COMPUTED: 2}] * 2
        assert judge.model is grader.model
    assert COMPUTED not in jl.score(grader.steered(DIRECTION, 2), pairs[:2]).attrs["sources"]
    assert not grader.edits and judges[1].with_format("rating").edits == judges[1].edits


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda j: j.steered(jl.Direction("wide", 1, np.ones(40)), 1), "needs 32 finite numbers"),
        (lambda j: j.steered(DIRECTION, np.nan), "finite strength"),
        (lambda j: j.steered(replace(DIRECTION, layer=3), 1), "Cannot add at"),
        (lambda j: j.with_edits(jl.Intervention(jl.Site(0, "head", None), "zero")), "Cannot zero"),
        (lambda j: j.with_edits(jl.Intervention(jl.Site(0, "mlp", 0.5), "zero")), "whole number"),
        (lambda j: j.with_edits(jl.Intervention(jl.Site(0, "mlp", 5), "project")), "not all 0"),
    ],
)
def test_an_edit_that_does_not_fit_is_refused(judge, edit, message):
    with pytest.raises(jl.JudgelabError, match=message):
        edit(judge)
