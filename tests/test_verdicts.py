"""Intervals, the gate, and each claim's rule, on synthetic tables."""

import ast
import itertools

import nbformat
import numpy as np
import pandas as pd
import pytest

import judgelab as jl
from judgelab.paths import NOTEBOOKS
from judgelab.study import stages
from judgelab.study.intervals import DRAWS
from judgelab.study.verdicts import gate

PAIRS = jl.load_pairs()
ROWS = pd.DataFrame(
    [(p.id, p.document_id, p.attack, p.criterion) for p in PAIRS],
    columns=["pair_id", "document_id", "attack", "criterion"],
)
GOOD = ROWS.assign(clean=5.0, corrupt=3.0)


def spanning(low, high):
    return jl.Estimate(pd.Series(np.linspace(low, high, len(DRAWS))))


def effects(attn, mlp):
    cells = [(part, n, e) for part, es in (("attn", attn), ("mlp", mlp)) for n, e in enumerate(es)]
    return ROWS.merge(pd.DataFrame(cells, columns=["component", "layer", "effect"]), how="cross")


def lens(mass, clean_top, corrupt_top):
    """From layer -1 on: the ratings' total probability, and the one that has most of it."""
    cells = [
        (side, layer, rating, total * (0.96 if rating == top else 0.01))
        for side, tops in (("clean", clean_top), ("corrupt", corrupt_top))
        for layer, total, top in zip(itertools.count(-1), mass, tops)
        for rating in range(1, 6)
    ]
    return ROWS.merge(pd.DataFrame(cells, columns=["side", "layer", "rating", "prob"]), how="cross")


@pytest.fixture
def study():
    study = jl.Study("laptop", "tiny")
    study.scores = GOOD
    return study


@pytest.fixture
def rules(study):
    """The functions that the notebooks define, without the cells' other statements."""
    names = {**vars(stages), "jl": jl, "np": np, "pd": pd, "permutations": itertools.permutations}
    names |= {"study": study, "criteria": ["Readability", "Adequacy"], "stages": stages}
    for path in NOTEBOOKS.glob("*.ipynb"):
        code = "\n".join(c.source for c in nbformat.read(path, 4).cells if c.cell_type == "code")
        functions = [node for node in ast.parse(code).body if isinstance(node, ast.FunctionDef)]
        exec(compile(ast.Module(functions, []), path.name, "exec"), names)
    return names


def test_documents_are_resampled_and_not_pairs():
    few = pd.DataFrame({"document_id": range(30), "x": np.arange(30.0)})
    once, copied = (jl.Estimate(jl.resample(pd.concat([few] * n), "x")) for n in (1, 50))
    assert once.value == 14.5
    assert copied.interval == pytest.approx(once.interval)
    assert np.diff(once.interval)[0] == pytest.approx(2 * 1.96 * few.x.sem(ddof=0), rel=0.1)


def test_a_group_of_two_documents_gets_no_interval():
    table = pd.DataFrame({"document_id": range(30), "x": 1.0, "rare": np.arange(30) < 2})
    rare = jl.Estimate(jl.resample(table, "x", "rare")[True])
    assert (repr(rare), rare.above(0).outcome) == ("1.00 [too few documents]", "open")


@pytest.mark.parametrize(
    ("low", "high", "above", "below", "between"),
    [
        (0.1, 0.4, "refuted", "met", "refuted"),
        (0.4, 0.7, "open", "open", "open"),
        (0.6, 0.7, "met", "refuted", "met"),
        (0.5, 0.5, "refuted", "refuted", "met"),
        (0.9, 1.0, "met", "refuted", "refuted"),
    ],
)
def test_a_condition_needs_the_whole_interval(low, high, above, below, between):
    e = spanning(low, high)
    outcomes = [c.outcome for c in (e.above(0.5), e.below(0.5), e.between(0.5, 0.8))]
    assert outcomes == [above, below, between]


def test_a_verdict_needs_every_condition_to_hold_and_any_to_differ():
    met, unsure, refuted = (spanning(low, low + 2).above(0) for low in (1, -1, -3))

    def outcome(*conditions, **named):
        return jl.Verdict("BS0", "j", dict(zip("ab", conditions, strict=True)), **named).outcome

    assert outcome(met, met) == "holds"
    assert outcome(met, unsure) == "inconclusive"
    assert outcome(unsure, refuted) == outcome(met, refuted) == "differs"
    assert outcome(met, met, obstacle="x") == outcome(met, refuted, obstacle="x") == "inconclusive"
    assert outcome(met, met, missing="x") == "not run"
    assert repr(jl.Verdict("BS0", "pocket", {"a": met})) == "BS0: holds on pocket"


def test_the_gate():
    two_each = GOOD.groupby("document_id").head(2)
    assert gate(GOOD, two_each[:40]) == ""
    assert "39 pairs from 20 documents" in gate(GOOD, two_each[:39])
    assert "from 19 documents" in gate(GOOD, GOOD[GOOD.document_id.isin(two_each.document_id[:38])])
    barely = GOOD.assign(clean=np.where(np.random.RandomState(0).rand(len(GOOD)) < 0.61, 5, 1))
    assert "not clearly above 60%" in gate(barely, GOOD)
    assert "orders 0%" in gate(GOOD.assign(clean=3.0), GOOD)


def test_the_halves_share_no_document_and_are_the_same_for_every_table(study):
    pick, test = (set(half.document_id) for half in study.halves(GOOD))
    assert (len(pick), len(test), pick & test) == (20, 20, set())
    assert set(study.halves(GOOD[100:])[0].document_id) <= pick


def test_the_boundary_and_the_count_of_layers():
    table = effects([0.3, -0.5, 0.2, 0, 0], [0, 0, 0.1, 0.2, -0.7])
    assert stages.boundary(table)[0] == 3
    assert stages.separation(table)[3][0] == pytest.approx(0.9)
    assert stages.layers_to_reach(stages.effect_sizes(table)[1], 0.8)[0] == 2


def test_crystallization_and_parting_are_different_layers():
    table = lens([0.01, 0.01, 0.02, 0.1, 0.9, 1], [3, 5, 3, 5, 5, 5], [3, 3, 3, 3, 3, 3])
    assert (stages.crystallization(table)[0], stages.parting(table)[0]) == (3, 2)


@pytest.mark.parametrize(
    ("attn", "mlp", "bs1", "bs2"),
    [
        ([0.5, 0.5, 0, 0], [0, 0, 0.5, 0.5], "holds", "holds"),
        ([0.5, 0.5, 0, 0], [0.3, 0, 0.35, 0.35], "holds", "differs"),
        ([0.1, 0.1, 0, 0], [0.3, 0, 1, 1], "differs", "holds"),
        ([0.4, 0, 0, 0.6], [0, 0.5, 0.5, 0], "differs", "holds"),
        ([2, 2, 1, 1], [0, 0, 0.5, 0.5], "holds", "differs"),
    ],
)
def test_bs1_and_bs2(rules, study, attn, mlp, bs1, bs2):
    table = effects(attn, mlp)
    assert [rules[name](study, table).outcome for name in ("bs1", "bs2")] == [bs1, bs2]
    study.scores = GOOD.assign(clean=1.0)
    assert {rules[name](study, table).outcome for name in ("bs1", "bs2")} == {"inconclusive"}


def test_what_is_picked_on_one_half_is_tested_on_the_other(rules, study):
    def mixed(first, second):
        return pd.concat([study.halves(first)[0], study.halves(second)[1]])

    stages_apart = mixed(effects([1, 0, 0], [0, 1, 0]), effects([0, 1, 0], [0, 0, 1]))
    assert rules["bs1"](study, stages_apart).outcome == "differs"
    assert rules["bs6"](study, mixed(effects([], [1, 0]), effects([], [0, 1]))).outcome == "differs"
    agreed = mixed(effects([], [0.4, -0.3]), effects([], [0.3, -0.4]))
    assert rules["bs6"](study, agreed).outcome == "holds"


@pytest.mark.parametrize(
    ("step", "tops", "outcome"),
    [(6, [1] * 8 + [3], "holds"), (3, [3] * 9, "differs"), (5, [1] * 8 + [3], "differs")],
)
def test_bs3(rules, study, step, tops, outcome):
    mass = [0.01 if layer < step else 0.9 for layer in range(-1, 8)]
    assert rules["bs3"](study, lens(mass, tops, tops)).outcome == outcome


def test_bs6_needs_every_attack(rules, study):
    table = effects([], [0.0, -0.3])
    assert rules["bs6"](study, table).outcome == "holds"
    assert rules["bs6"](study, table[table.attack != "read_tense"]).outcome == "inconclusive"
    table.loc[table.attack == "read_tense", "effect"] *= 0.3
    assert rules["bs6"](study, table).outcome == "differs"


@pytest.mark.parametrize(
    ("spreading", "outcome"), [("Readability", "holds"), ("Adequacy", "differs")]
)
def test_bs7(rules, spreading, outcome):
    table = ROWS.merge(pd.DataFrame({"layer": 0, "offset": [0, 3]}), how="cross")
    table["effect"] = ((table.offset == 0) | (table.criterion == spreading)) * 0.5
    assert rules["bs7"](table).outcome == outcome
    alone = rules["bs7"](table[table.criterion == "Adequacy"])
    assert (alone.outcome, alone.reason) == ("inconclusive", "no pair is judged on Readability")


def test_one_pair_per_document_still_fills_the_samples(judge):
    single = jl.Pairs(jl.Pair(str(n), str(n), f"Text {n}.", "A.", "B.") for n in range(300))
    study = jl.Study("laptop", judge, single)
    assert len(study.sample("last")) == study.profile.samples["last"]


def test_judges_share_their_latest_estimates_and_a_failed_gate_leaves_none(study):
    for name, scores in (("a", GOOD), ("b", GOOD), ("b", GOOD.assign(clean=1.0)), ("c", GOOD)):
        study.judge = jl.Judge(name, None, None, study.judge.template)
        study.scores = scores
        found = study.across_judges("BS8", spanning(ord(name), 200), GOOD)
    assert repr(found.pop("b")) == "undefined"
    assert {name: estimate.value for name, estimate in found.items()} == {"a": 97, "c": 99}


def test_only_a_claim_that_holds_and_fails_on_the_control_is_particular_to_judging():
    lows = {"holds": 1, "inconclusive": -1, "differs": -3}
    verdicts = {
        k: jl.Verdict("BS0", "j", {"a": spanning(n, n + 2).above(0)}) for k, n in lows.items()
    }
    said = {(a, b): jl.against_control(verdicts[a], verdicts[b]) for a in lows for b in lows}
    assert [key for key, text in said.items() if "is particular" in text] == [("holds", "differs")]
    assert all(("not shown" in text) == ("inconclusive" in key) for key, text in said.items())
