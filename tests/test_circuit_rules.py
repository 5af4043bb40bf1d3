"""The rules of Judge Circuits, as their notebooks write them, on synthetic tables."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import rankdata
from synthetic import around, functions_of

import judgelab as jl
from judgelab.circuits import controls as circuits
from judgelab.circuits.graph import Edge
from judgelab.study.bootstrap import DRAWS
from judgelab.study.profiles import load_profile

FORMATS = pd.DataFrame({"format": ["rating", "true-false"], "clean": [5, 1.0], "corrupt": [1, 0.0]})
PAIRS = jl.load_task_pairs("sentiment")
ROWS = pd.DataFrame([(p.id, p.document_id) for p in PAIRS], columns=["pair_id", "document_id"])
SCORES = ROWS.merge(FORMATS, how="cross")
NOISE = np.random.RandomState()
outcomes = pytest.mark.parametrize("outcome", ["holds", "differs", "inconclusive"])


def curve(by_size):
    rows = pd.DataFrame({"edges": by_size.keys(), "mean": by_size.values()})
    return rows.assign(low=rows["mean"] - 0.05).merge(FORMATS[["format"]], how="cross")


@pytest.fixture
def study():
    """The sample's 120 sentiment pairs, with scores that pass the gate."""
    NOISE.seed(0)
    study = jl.TaskStudy("smoke")
    study.pairs, study.gated = {"sentiment": PAIRS}, (SCORES, SCORES)
    study.curve = curve({200: 0.9})
    return study


@pytest.fixture
def rules(study):
    names = {**vars(circuits), "rankdata": rankdata, "study": study}
    return functions_of("JC", names | {"first": "rating", "second": "true-false"})


@outcomes
def test_jc1(rules, study, outcome):
    runs = SCORES.merge(pd.DataFrame({"circuit": [200, "random"], "side": "clean"}), how="cross")
    back = (runs.circuit == 200) * around(runs, outcome, 0.7, 0.2)
    good = runs.assign(model=3.0, ablated=1.0, patched=1 + 2 * back)
    runs = pd.concat([good, good.assign(model=1.0, ablated=3.0, patched=3 - 2 * back)])
    assert rules["jc1"](study, runs).outcome == outcome
    assert rules["jc1"](study, runs.assign(patched=runs.model)).outcome == "differs"
    study.curve = curve({200: 0.1, 800: 0.9})
    assert rules["jc1"](study, runs).outcome == outcome
    study.curve = curve({200: 0.1, 800: 0.72})
    assert (
        "no circuit of up to 800 edges is faithful (at best 0.72)"
        in rules["jc1"](study, runs).reason
    )


def test_jc2(rules, study):
    def circuit(*links):
        return jl.Circuit({Edge(*link, "last", "last"): 1.0 for link in links}, 10, 8)

    def outcome(firsts, second):
        firsts = (firsts * len(DRAWS))[: len(DRAWS)]
        return rules["jc2"](study, firsts, [second] * len(DRAWS)).outcome

    middle, early = [("m5", "m6"), ("m6", "m7")], [("m0", "m1"), ("m1", "m7")]
    late, other = ("a9.1", "logits"), ("a9.2", "logits")
    assert outcome([circuit(*middle, late)], circuit(*middle, other)) == "holds"
    assert outcome([circuit(*early, late)], circuit(*early, other)) == "differs"
    assert outcome([circuit(*middle, early[0])], circuit(*middle, early[1])) == "differs"
    assert outcome([circuit(*middle, late), circuit()], circuit(*middle)) == "inconclusive"
    unsteady = [circuit(*middle, late), circuit(*middle, *early)]
    assert outcome(unsteady, circuit(*middle, other)) == "inconclusive"
    study.curve = curve({200: 0.1, 800: 0.9})
    assert outcome([circuit(*middle, late)], circuit(*middle, other)) == "inconclusive"


def known(count, evaluator, random):
    facts = pd.DataFrame({"document_id": range(count)})
    shares = {"evaluator": evaluator, "random": random}
    return pd.concat(facts.assign(group=g, right=NOISE.rand(count) < p) for g, p in shares.items())


def removed(evaluator, random):
    """The chance that a pair stays in order. The others tie."""
    rows = ROWS.assign(intact_clean=1.0, intact_corrupt=0.0, corrupt=0.0)
    shares = {"evaluator": evaluator, "random": random}
    return pd.concat(
        rows.assign(group=g, clean=1.0 * (NOISE.rand(120) < p)) for g, p in shares.items()
    )


def test_jc3(rules, study):
    jc3 = rules["jc3"]
    assert jc3(study, removed(0, 1), known(200, 0.99, 0.5)).outcome == "holds"
    assert jc3(study, removed(0.5, 1), known(200, 0, 0)).outcome == "differs"
    assert jc3(study, removed(0.8, 0), known(200, 1, 1)).outcome == "differs"
    assert jc3(study, removed(0.5, 1), known(200, 0.5, 1)).outcome == "inconclusive"
    assert jc3(study, removed(0, 1), known(200, 1, 1), "no nodes").reason == "no nodes"
    wrecked = removed(0, 1).assign(corrupt=lambda rows: 0.5 * (rows.group == "evaluator"))
    assert jc3(study, wrecked, known(200, 0, 0)).outcome == "differs"
    assert "at the ceiling" in jc3(study, removed(0, 0), known(200, 0, 0)).reason
    assert "at the floor" in jc3(study, removed(1, 1), known(200, 1, 1)).reason
    assert "knows 199 facts" in jc3(study, removed(0, 1), known(199, 1, 1)).reason
    study.curve = curve({200: 0.1, 800: 0.9})
    assert "200-edge circuit is not faithful" in jc3(study, removed(0, 1), known(200, 1, 1)).reason


def test_jc4_needs_its_model(rules, study):
    assert rules["jc4"](study, known(300, 0.2, 0.9)).outcome == "not run"
    study.judge = replace(
        study.judge, name=jl.judges.load.find_judge("google/gemma-3-12b-it")["name"]
    )
    found = [rules["jc4"](study, known(300, p, 0.6)).outcome for p in (0.2, 0.9, 0.6)]
    assert found == ["holds", "differs", "inconclusive"]


@outcomes
def test_jc5(rules, study, outcome):
    groups = pd.DataFrame({"group": ["evaluator", "random"], "sign": [1, -1]})
    rows = ROWS.merge(groups, how="cross").assign(donor="clean", recipient="corrupt", before=0.1)
    rows = rows.assign(
        rating_mass=0.9, given=4.5, after=0.5 + rows.sign * around(rows, outcome, 0, 0.3)
    )
    assert rules["jc5"](study, rows, SCORES).outcome == outcome
    mute = rows.assign(rating_mass=0.01)
    assert "under half of the probability" in rules["jc5"](study, mute, SCORES).reason
    assert "at the floor" in rules["jc5"](study, rows.assign(after=0.1), SCORES).reason
    low = SCORES.assign(clean=SCORES.clean.clip(upper=4))
    assert "0 pairs from 0 documents" in rules["jc5"](study, rows, low).reason
    study.gated = SCORES, SCORES[:0]
    assert rules["jc5"](study, rows, SCORES).outcome == "inconclusive"
    assert rules["flips"](study, rows.assign(given=4.0)).empty


def states(angle, noise, answer_noise=0.0):
    """Labels lie along one axis as a rating, and at `angle` degrees to it as True/False."""
    rows = SCORES.merge(pd.DataFrame({"side": ["clean", "corrupt"]}), how="cross")
    label = np.where(rows.side == "clean", 4, 1) + NOISE.randint(2, size=len(rows))
    turn = np.radians(angle) * (rows.format == "true-false").to_numpy()
    vectors = noise * NOISE.randn(len(rows), 16)
    vectors[:, :2] += label[:, None] * np.stack([np.cos(turn), np.sin(turn)], 1)
    rating = label + answer_noise * NOISE.randn(len(rows))
    return rows.assign(label=label, rating=rating, state=list(vectors))


def test_jc6(rules, study):
    cases = (20, 0.1), (80, 0.1), (0, 1.2), (60, 0.2)
    found = [rules["jc6"](study, states(*case)).outcome for case in cases]
    assert found == ["holds", "differs", "differs", "inconclusive"]


def test_jc7(rules, study):
    cases = (0, 0.1, 1), (90, 1, 0.1), (0, 1, 0.85)
    found = [rules["jc7"](study, states(*case)).outcome for case in cases]
    assert found == ["holds", "differs", "inconclusive"]


def test_a_direction_is_fitted_on_one_half_and_tested_on_the_other(rules, study):
    (pick, _), (_, test) = study.halves(states(0, 0.1)), study.halves(states(90, 0.1))
    assert rules["jc6"](study, pd.concat([pick, test])).outcome == "differs"


def test_the_gate_must_pass_in_both_formats(rules, study):
    study.gated = SCORES.assign(clean=SCORES.clean * (SCORES.format == "rating")), SCORES
    assert "as true-false, the judge orders 0%" in rules["jc6"](study, states(0, 0.1)).reason


def test_sharing_gets_no_verdict_on_a_task_trained_in_both_formats(judge):
    met = {"x": jl.Estimate(pd.Series(1.0, DRAWS)).above(0)}
    for task, outcome in (("sentiment", "holds"), ("entailment", "inconclusive")):
        study = jl.TaskStudy("laptop", replace(judge, name="base+pocket-multi"), task=task)
        study.gated = SCORES, SCORES
        found = [study.verdict(claim, met).outcome for claim in ("JC1", "JC2", "JC5", "JC6", "JC7")]
        assert found == ["holds", *[outcome] * 4]


@pytest.mark.parametrize("name", ["laptop", "small", "paper"])
def test_each_half_of_the_task_is_above_the_gate(name):
    plan = load_profile(name).circuits
    assert plan.pairs >= 80 and plan.facts >= 200
