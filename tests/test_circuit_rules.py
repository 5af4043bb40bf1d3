"""The rules of Judge Circuits, as their notebooks write them, on synthetic tables."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from synthetic import around, functions_of, specificities

import judgelab as jl
from judgelab.circuits import experiments
from judgelab.circuits.graph import Edge
from judgelab.study.bootstrap import DRAWS
from judgelab.study.profiles import load_profile
from judgelab.study.verdicts import MIN_PAIRS

FORMATS = pd.DataFrame({"format": ["rating", "true-false"], "clean": [5, 1.0], "corrupt": [1, 0.0]})
PAIRS = jl.load_task_pairs("sentiment")
ROWS = pd.DataFrame([(p.id, p.document_id) for p in PAIRS], columns=["pair_id", "document_id"])
SCORES = ROWS.merge(FORMATS, how="cross")
NOISE = np.random.RandomState()
outcomes = pytest.mark.parametrize("outcome", ["holds", "differs", "inconclusive"])


@pytest.fixture
def study():
    """The sample's 120 sentiment pairs, with scores that pass the gate and faithful circuits."""
    NOISE.seed(0)
    study = jl.TaskStudy("smoke")
    study.pairs, study.gated = {"sentiment": PAIRS}, (SCORES, SCORES)
    study.sizes, study.runs = dict.fromkeys(study.formats, 3000), runs(0.0, 0.9)
    return study


@pytest.fixture
def rules(study):
    return functions_of("JC", {"study": study, "first": "rating", "second": "true-false"})


def runs(small, selected, random=0.0):
    """Circuits that recover those shares of the gap. `small` may be a function of the rows."""
    rows = SCORES.merge(pd.DataFrame({"circuit": ["200", "selected", "random"]}), how="cross")
    back = rows.circuit.map({"selected": selected, "random": random})
    back = back.fillna(pd.Series(small(rows) if callable(small) else small, rows.index))
    good = rows.assign(model=3.0, ablated=1.0, patched=1 + 2 * back)
    return pd.concat([good, good.assign(model=1.0, ablated=3.0, patched=3 - 2 * back)])


@outcomes
def test_jc1(rules, study, outcome):
    verdict = rules["jc1"](study, runs(lambda rows: around(rows, outcome, 0.7, 0.2), 0.9))
    assert (verdict.outcome, verdict.specific) == (outcome, "true" if outcome == "holds" else "")
    assert rules["jc1"](study, runs(0.9, 0.9, 0.95)).outcome == "differs"


@pytest.mark.parametrize(
    ("size", "selected", "reason"),
    [(0, 0.9, "no circuit of up to a tenth"), (3000, 0.65, "on the test half is 0.65")],
)
def test_no_verdict_rests_on_an_unfaithful_circuit(rules, study, size, selected, reason):
    study.sizes["true-false"], study.runs = size, runs(0.1, selected)
    assert reason in rules["jc1"](study, study.runs).reason
    assert reason in rules["jc3"](study, removed(0, 1), known(200, 1, 1)).reason


def test_the_smallest_size_that_reaches_enough_is_selected(study):
    tried = pd.DataFrame({"edges": [25, 38, 56.0], "faithfulness": [0.79, 0.81, 0.9]})
    study.selection = pd.concat(
        [tried.assign(format="rating"), tried[:1].assign(format="true-false")]
    )
    del study.sizes
    assert study.sizes == {"rating": 38, "true-false": 0}


@pytest.mark.parametrize(
    ("pilot", "faithful_from", "tried"),
    [(None, 56, [25, 38, 56]), (6, 56, [56]), (2, 56, [25, 38, 56]), (6, 1000, [84])],
)
def test_a_pilot_leaves_out_only_sizes_that_clearly_fall_short(
    study, monkeypatch, pilot, faithful_from, tried
):
    """Two pairs give no interval, and so rule nothing out."""

    def sized_runs(judge, pairs, found, sizes, min_gap):
        rows = [
            (pair.id, pair.id, size, 1.0, 0.0, (0.9 if size >= faithful_from else 0.3) + n / 1000)
            for n, pair in enumerate(pairs)
            for size in sizes
        ]
        return pd.DataFrame(rows, columns=experiments.RUN_COLUMNS)

    monkeypatch.setattr(experiments, "sized_runs", sized_runs)
    table = experiments.selection(study.judge, study.half("pick"), range(100), 0, pilot)
    assert table.edges.tolist() == tried


def circuit(*links, scores=()):
    given = dict(zip(links, scores, strict=False))
    return jl.Circuit({Edge(*link, "last", "last"): given.get(link, 1.0) for link in links}, 10, 8)


def test_what_two_circuits_share():
    class Fixed:
        def __init__(self, found):
            self.resampled = lambda size: [found] * 3

    shared, own = [("m5", "m6"), ("m0", "m1")], [("a9.1", "logits"), ("a7.2", "logits")]
    a, b = circuit(*shared, own[0], scores=[-3, 1]), circuit(*shared, own[1])
    row = experiments.sharing(map(Fixed, (a, b)), [3, 3]).iloc[2]
    expected = [2 / 4, (3 / 4 + 1 / 2) / 2, (1 + 0.8) / 2 - (0.6 + 0.1) / 2, 2 / 4]
    assert row[["jaccard", "deep_mlps", "extra_depth", "strict_chance"]].tolist() == pytest.approx(
        expected
    )


def test_the_evaluator_is_the_shared_deep_nodes_strongest_first(study):
    links = [("embed", "m0"), ("m0", "m5"), ("m5", "m6"), ("m6", "m7"), ("m7", "logits")]
    found = {"rating": circuit(*links, scores=[9, 9, 1, 5, 2]), "true-false": circuit(*links[:4])}
    found["true-false"] = circuit(*links[:3], ("m6", "logits"))
    study.circuit = found.get
    assert study.doses == {1: ["m6"], 2: ["m6", "m5"]}


def test_jc2(rules, study):
    def shared(jaccard=0.4, deep_mlps=0.7, extra_depth=0.1):
        given = {"jaccard": jaccard, "deep_mlps": deep_mlps, "extra_depth": extra_depth}
        return pd.DataFrame(given | {"chance": 0.1}, DRAWS)

    tables = shared(), shared(0.05), shared(deep_mlps=0.3), shared(extra_depth=-0.1)
    assert [rules["jc2"](study, t).outcome for t in tables] == ["holds", *["differs"] * 3]
    assert rules["jc2"](study, shared(np.linspace(0, 0.2, len(DRAWS)))).outcome == "inconclusive"
    assert specificities(rules["jc2"], study, shared(), shared(0.05)) == ["true", "false"]


def known(count, evaluator, random):
    facts = pd.DataFrame({"document_id": range(count)})
    shares = {"evaluator": evaluator, "random": random}
    return pd.concat(facts.assign(group=g, right=NOISE.rand(count) < p) for g, p in shares.items())


def removed(evaluator, random):
    """The chance that a pair stays in order. The others tie."""
    rows = ROWS.assign(intact_clean=1.0, intact_corrupt=0.0, corrupt=0.0, rating_mass=0.9)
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
    assert jc3(study, wrecked, known(200, 0, 0)).outcome == "inconclusive"  # both lose all
    mute = removed(0, 1).assign(rating_mass=0.2)
    assert "leaves only 20% of the probability" in jc3(study, mute, known(200, 1, 1)).reason
    assert "at the ceiling" in jc3(study, removed(0, 0), known(200, 0, 0)).reason
    assert "at the floor" in jc3(study, removed(1, 1), known(200, 1, 1)).reason
    assert "knows 199 facts" in jc3(study, removed(0, 1), known(199, 1, 1)).reason


def test_jc4_needs_its_model(rules, study):
    assert rules["jc4"](study, known(300, 0.2, 0.9)).outcome == "not run"
    study.judge = replace(
        study.judge, name=jl.judges.load.find_judge("google/gemma-3-12b-it")["name"]
    )
    found = [rules["jc4"](study, known(300, p, 0.6)).outcome for p in (0.2, 0.9, 0.6)]
    assert found == ["holds", "differs", "inconclusive"]


def injected(outcome, donor="clean", given=4.5):
    groups = pd.DataFrame({"group": ["evaluator", "random"], "sign": [1, -1]})
    rows = ROWS.merge(groups, how="cross").assign(donor=donor, recipient="corrupt", before=0.1)
    after = 0.5 + rows.sign * around(rows, outcome, 0, 0.3)
    return rows.assign(rating_mass=0.9, given=given, after=after)


@outcomes
def test_jc5(rules, study, outcome):
    def verdict(rows, eligible=SCORES):
        return rules["jc5"](study, rules["flips"](study, rows), eligible)

    rows = injected(outcome)
    assert verdict(rows).outcome == outcome
    assert "leaves only 1% of the probability" in verdict(rows.assign(rating_mass=0.01)).reason
    assert "at the floor" in verdict(rows.assign(after=0.1)).reason
    assert "0 pairs from 0 documents" in verdict(rows, SCORES[:0]).reason
    assert rules["flips"](study, rows.assign(given=4.0)).empty


def test_an_injection_that_flips_whatever_its_donor_is_not_specific(rules, study):
    verdict = rules["jc5"](study, rules["flips"](study, injected("holds")), SCORES)
    low = injected("holds", "corrupt", 1.5)
    nulls = (rules["flips"](study, rows, "corrupt") for rows in (low.assign(after=0.1), low))
    found = [verdict.against(rules["jc5"](study.null("low"), rows)).specific for rows in nulls]
    assert found == ["true", "false"]


def states(angle, noise, answer_noise=0.0, other_task=0):
    """Labels lie along one axis as a rating, and at `angle` degrees to it as True/False."""
    rows = SCORES.merge(pd.DataFrame({"side": ["clean", "corrupt"]}), how="cross")
    label = np.where(rows.side == "clean", 4, 1) + NOISE.randint(2, size=len(rows))
    turn = np.radians(angle) * (rows.format == "true-false").to_numpy()
    vectors = noise * NOISE.randn(len(rows), 16)
    vectors[:, :2] += label[:, None] * np.stack([np.cos(turn), np.sin(turn)], 1)
    rating = label + answer_noise * NOISE.randn(len(rows))
    own = rows.assign(task="sentiment", label=label, rating=rating, state=list(vectors))
    other = own.assign(task="entailment", state=list(np.roll(vectors, other_task, 1)))
    return pd.concat([own, other], ignore_index=True)


def test_jc6(rules, study):
    cases = (20, 0.1), (80, 0.1), (0, 1.2), (60, 0.2)
    found = [rules["jc6"](study, states(*case)).outcome for case in cases]
    assert found == ["holds", "differs", "differs", "inconclusive"]
    assert rules["jc6"](study, states(0, 0.1, other_task=3)).outcome == "differs"
    assert specificities(rules["jc6"], study, states(20, 0.1), states(80, 0.1)) == ["true", "false"]


def test_jc7(rules, study):
    cases = (0, 0.1, 1), (90, 1, 0.1), (0, 1, 0.85)
    found = [rules["jc7"](study, states(*case)).outcome for case in cases]
    assert found == ["holds", "differs", "inconclusive"]
    assert specificities(rules["jc7"], study, *(states(*c) for c in cases[:2])) == ["true", "false"]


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


@pytest.mark.parametrize(("name", "least"), [("laptop", 120), ("small", 88), ("paper", 120)])
def test_each_half_of_the_task_is_above_the_gate(name, least):
    plan = load_profile(name).circuits
    assert plan.pairs >= least > 2 * MIN_PAIRS and plan.facts * 3 / 4 >= 200
