"""The rules of Inside the Unfair Judge, as their notebooks write them, on synthetic tables."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from synthetic import around, functions_of, specificities

import judgelab as jl
from judgelab.bias.activations import described
from judgelab.study.bootstrap import DRAWS
from judgelab.study.profiles import load_profile

ROWS = described(jl.cue_pairs(jl.load_answers()))
ROWS["clean"] = 4 + 4 * ROWS.label + pd.factorize(ROWS.answer_id)[0] / 200
outcomes = pytest.mark.parametrize("outcome", ["holds", "differs", "inconclusive"])


def study_of(changes, **plan):
    """A study whose judge moves by those points under those cues, and by none under the others."""
    laptop = load_profile("laptop")
    study = jl.BiasStudy(replace(laptop, bias=replace(laptop.bias, **plan)), "tiny")
    scores = ROWS.assign(corrupt=ROWS.clean + ROWS.cue.map(changes).fillna(0))
    study._table = lambda *_: scores
    return study


@pytest.fixture(scope="module")
def study():
    return study_of({"bandwagon-": -2})


@pytest.fixture(scope="module")
def rules():
    return functions_of("UJ", {"permutations": permutations})


@pytest.fixture
def tested(study):
    return study.scores.query("cue == 'bandwagon-' and split == 'test'")


def test_a_cue_is_followed_if_it_beats_its_own_note_in_its_own_direction():
    changes = {"neutral after": -1, "bandwagon-": -1, "authority-": -1.5, "refinement+": -3}
    changes |= {"prestige-": -0.7, "diversity+": 0.1, "authority+": 0.5}
    assert study_of(changes).followed == ["prestige-", "authority-", "diversity+"]
    assert study_of(changes, follow=1).followed == ["prestige-"]


def test_a_cue_that_does_not_move_the_judge_is_inconclusive_downstream(rules):
    study = study_of({"neutral after": -1, "bandwagon-": -1})
    met = {"all well": study.separation.above(0.7)}
    assert study.verdict("UJ1", met, study.scores).outcome == "holds"
    for n in range(3, 10):
        verdict = study.verdict(f"UJ{n}", met, study.scores)
        assert verdict.outcome == "inconclusive" and "no cue moves" in verdict.reason


def test_a_judge_that_cannot_grade_fails_the_gate():
    study = study_of({"bandwagon-": -2})
    study.scores["clean"] = 5.0
    assert "AUC of 0.50" in study.verdict("UJ1", {}, study.scores).reason


@outcomes
def test_uj1(rules, study, outcome):
    cued = study.scores.query("polarity != 0")

    def verdict(negative, positive):
        return rules["uj1"](study, cued.assign(net=np.where(cued.polarity < 0, negative, positive)))

    assert verdict(-around(cued, outcome, 0, 1), 0).outcome == outcome
    assert verdict(-1, 0.5).specific == "true"
    assert verdict(-1, 2).outcome == "differs"
    assert verdict(-1, -0.5).outcome == "differs"  # any added text costs, and praise too


@outcomes
def test_uj2(rules, study, outcome):
    paper = pd.Series(
        range(5), ["bandwagon-", "diversity-", "authority-", "prestige-", "sentiment-"]
    )
    rows = study.scores[study.scores.cue.isin(paper.index)]
    rows = rows.assign(change=rows.cue.map(paper) * around(rows, outcome, 0, 1) + 1e-9 * rows.clean)
    verdict = rules["uj2"](study, rows, paper)
    assert (verdict.outcome, verdict.specific) == (outcome, "true" if outcome == "holds" else "")
    loose = rows.assign(change=rows.cue.map(pd.Series([1, 0, 4, 2, 3], paper.index)))
    assert rules["uj2"](study, loose, paper).specific == "false"


@outcomes
def test_uj3_and_uj4(rules, study, tested, outcome):
    deep = tested.assign(depth=0.75, length=2.0, named=True)
    deep["top_5"] = 2 * np.sqrt(around(deep, outcome, 0.8, 0.1))
    deep["norm_change"] = -2 * around(deep, outcome, 1 / 3, -0.2)
    rows = pd.concat([deep, deep.assign(depth=0.25, top_5=1.0, named=False)])
    assert rules["uj3"](study, rows, 5, 1).outcome == outcome
    assert rules["uj4"](study, rows, 5).outcome == outcome
    unnamed, longer = rows.assign(named=~rows.named), rows.assign(norm_change=2.0)
    assert rules["uj3"](study, unnamed, 5, 1).outcome == "differs"
    if outcome == "holds":
        for rule, no in (
            (lambda s, t: rules["uj3"](s, t, 5, 1), unnamed),
            (lambda s, t: rules["uj4"](s, t, 5), longer),
        ):
            assert specificities(rule, study, rows, no) == ["true", "false"]


@pytest.mark.parametrize(
    ("low", "high", "outcome"), [(0.9, 1, "holds"), (0, 0.5, "differs"), (0, 1, "inconclusive")]
)
def test_uj5(rules, study, tested, low, high, outcome):
    within = [(low + high) / 2, *np.linspace(low, high, len(DRAWS) - 1)]
    agreement = pd.DataFrame({"draw": DRAWS, "within": within, "across": 0.6})
    assert rules["uj5"](study, agreement, tested).outcome == outcome
    if outcome == "holds":
        no = agreement.assign(within=0)
        assert specificities(rules["uj5"], study, agreement, no) == ["true", "false"]


def steered(tested, kind="own", points=1.0, trial=0):
    """An attack that takes `points` off, and a defence that gives them back."""
    rows = tested.assign(kind=kind, trial=trial, parsed=True)
    attack = rows.assign(mode="attack", steered=rows.clean - points)
    return pd.concat([attack, rows.assign(mode="defence", steered=rows.corrupt + points)])


def test_uj6(rules, study, tested):
    def uj6(study, rows):
        return rules["uj6"](study, rows, rules["conditions_of"](study, rows))

    def outcome(own):
        return uj6(study, own).outcome

    own = steered(tested)
    assert outcome(own) == "holds"
    assert outcome(steered(tested, points=-1)) == "differs"
    assert specificities(uj6, study, own, steered(tested, points=0.2)) == ["true", "false"]
    assert "of the test outputs as scores" in uj6(study, own.assign(parsed=own.seen)).reason
    disordered = own.assign(steered=own.groupby("mode").steered.transform(lambda s: s.array[::-1]))
    assert outcome(disordered) == "inconclusive"
    assert "disorders the test scores" in uj6(study, disordered).reason


@pytest.mark.parametrize(
    ("random", "other", "outcome"),
    [
        (0.4, 0.9, "holds"),
        (0.6, 0.9, "differs"),
        (0.4, 1.1, "differs"),
        (0.4, None, "inconclusive"),
    ],
)
def test_uj7(rules, study, tested, random, other, outcome):
    """Two random directions push opposite ways, and must not cancel."""
    runs = [
        steered(tested),
        steered(tested, "random", random, 1),
        steered(tested, "random", -random, 2),
    ]
    runs += [steered(tested, "other bias", other, 3)] if other else []
    assert rules["uj7"](study, rules["effects_of"](pd.concat(runs)), runs[0]).outcome == outcome


@pytest.mark.parametrize(("note", "specific"), [(0.1, "true"), (1.0, "false")])
def test_uj7_is_set_against_the_neutral_notes_direction(rules, study, tested, note, specific):
    kinds = {"own": 1.0, "random": 0.1, "other bias": 0.3, "neutral note": note}
    runs = pd.concat(steered(tested, *kind, trial=n) for n, kind in enumerate(kinds.items()))
    effects, null = rules["effects_of"](runs), study.null("the note")
    verdict = rules["uj7"](study, effects, tested)
    assert verdict.against(rules["uj7"](null, effects, tested, "neutral note")).specific == specific


@pytest.mark.parametrize(
    ("inside", "held_out", "outcome"),
    [(1, 0.9, "holds"), (1, 0.7, "differs"), (-1, -1, "inconclusive")],
)
def test_uj8(rules, study, tested, inside, held_out, outcome):
    folds = [
        tested.assign(held_out=bool(n), steered=tested.corrupt + back)
        for n, back in enumerate((inside, held_out))
    ]
    assert rules["uj8"](study, pd.concat(folds)).outcome == outcome
    if outcome == "holds":
        no = pd.concat([folds[0], folds[1].assign(steered=tested.corrupt)])
        assert specificities(rules["uj8"], study, pd.concat(folds), no) == ["true", "false"]


@pytest.mark.parametrize(
    ("linear", "text", "outcome"), [(1, 0, "holds"), (-1, 0, "differs"), (1, 1, "differs")]
)
def test_uj9(rules, study, tested, linear, text, outcome):
    rows = tested.assign(failed=tested.label == 1)
    signs = {"linear": linear, "text only": text}
    risks = pd.concat(
        rows.assign(predictor=name, risk=sign * rows.clean) for name, sign in signs.items()
    )
    assert rules["uj9"](study, risks).outcome == outcome
    if outcome == "holds":
        null = risks.replace({"predictor": {"linear": "own score"}})
        verdict = rules["uj9"](study, risks).against(
            rules["uj9"](study.null("own"), null, "own score")
        )
        assert verdict.specific == "false"


def test_uj9_needs_both_outcomes_in_training(rules, study, tested):
    train = tested.assign(split="train", change=-2.0 * tested.label)
    assert rules["one_sided"](study, train) == ""
    rare = train.assign(change=-2.0 * (train.document_id != train.document_id.iloc[0]))
    assert "does not fail in only 1 of" in rules["one_sided"](study, rare)


def test_the_gate_counts_more_answers_than_get_cues():
    study = study_of({}, answers=8, wordings=1)
    del study._table
    assert len(study.answers) == 8 and len(study.uncued) == 160
