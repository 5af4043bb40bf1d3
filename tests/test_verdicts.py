"""Intervals, the gate, the split and the shared statistics."""

import numpy as np
import pandas as pd
import pytest
from synthetic import GOOD, effects, lens, spanning

import judgelab as jl
from judgelab.study import stages
from judgelab.study.verdicts import gate


@pytest.mark.parametrize("documents", range(1, 7))
def test_a_few_documents_give_a_value_and_no_interval(documents):
    table = pd.DataFrame({"document_id": range(documents), "x": 1.0})
    shown = repr(jl.Estimate(jl.resample(table, "x")))
    assert shown == ("1.00 [too few documents]" if documents < 5 else "1.00 [1.00, 1.00]")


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


def test_a_summary_gives_each_group_its_own_estimate():
    table = pd.DataFrame({"document_id": range(30), "x": np.arange(30.0)})
    draws = jl.resample(table.assign(rare=table.x < 2), "x", "rare")
    common = jl.Estimate(draws[False])
    expected = [[15.5, common.low, common.high], [0.5, np.nan, np.nan]]
    np.testing.assert_array_equal(jl.summarise(draws)[["mean", "low", "high"]], expected)
    assert jl.summarise(pd.DataFrame()).empty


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


def test_a_verdict_names_the_condition_that_had_no_pairs():
    empty, one = (jl.Estimate(pd.Series([value] * 5)) for value in (float("nan"), 1.0))
    conditions = {"typos": empty.above(0), "names": one.above(0)}
    assert jl.Verdict("X", "j", conditions).reason == "too few pairs pass the filters for typos"
    assert jl.Verdict("X", "j", conditions | {"numbers": one.above(2)}).reason == ""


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


@pytest.mark.parametrize(
    ("null", "obstacle", "specific"),
    [
        ((-3, -1), "", "true"),
        ((0.5, 1.5), "", "true"),
        ((-1, 1), "", "true"),
        ((1, 3), "", "false"),
        ((5, 6), "", "false"),
        ((-1, 3), "", "unclear"),
        ((-3, -1), "at the floor", "unclear"),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_a_claim_is_specific_if_its_null_differs_or_is_clearly_behind(
    null, obstacle, specific, sign
):
    def verdict(ends, **why):
        estimate = spanning(*(sign * end for end in ends))
        return jl.Verdict(
            "BS1", "j", {"a": estimate.above(0) if sign > 0 else estimate.below(0)}, **why
        )

    found = verdict((2, 4)).against(verdict(null, obstacle=obstacle))
    (row,) = jl.scorecard(jl.find_runs("laptop")[:1]).query("claim == 'BS1'").to_dict("records")
    assert found.specific == row["specific"] == specific
    assert row["null [95%]"] == str(found.null.conditions["a"].estimate)
    cell = jl.side_by_side(jl.scorecard(jl.find_runs("laptop")[:1])).iloc[0, -1]
    assert cell.startswith("holds, as does its control") == (specific == "false")
    assert verdict((2, 4)).specific == "unclear" and verdict((-1, 1)).specific == ""


def test_a_null_has_no_gate_and_is_not_saved(study):
    study.scores, met = GOOD.assign(clean=1.0), {"a": spanning(1, 2).above(0)}
    assert study.null("a null").verdict("BS1", met, GOOD[:1]).outcome == "holds"
    assert not (study.folder / "verdicts").exists()
    assert study.control.min_gap == 0 and study.control.null_name == "the digit task"


def test_a_share_that_ties_with_its_bound_decides_nothing():
    none, all_six = pd.Series([0.0] * 1001), GOOD.drop_duplicates("document_id")[:6]
    assert jl.Estimate(none, ".0%").above(0).outcome == "open"
    assert jl.accuracy(all_six).low == pytest.approx(0.61, abs=0.005)


def test_every_stored_verdict_that_holds_has_its_null():
    card = jl.scorecard(jl.find_runs())
    held = card[(card.verdict == "holds") & (card.claim != "BS8")]
    assert len(held) and (held.null != "").all() and (held.specific != "").all()


def test_a_null_that_differs_shows_the_figure_that_refutes_it():
    high, low = spanning(2, 4).above(0), spanning(-4, -2).above(0)
    null = jl.Verdict("BS1", "a null", {"a": high, "b": low})
    rows = jl.Verdict("BS1", "j", {"a": high, "b": high}).against(null).rows
    assert set(rows["null statistic"]) == {"b"} and set(rows["null [95%]"]) == {str(low.estimate)}


def test_centred_draws_keep_their_value_and_their_spread():
    shifted = spanning(2, 4).draws.copy()
    shifted.iloc[0] = 0
    before, after = jl.Estimate(shifted), jl.Estimate(jl.centred(shifted))
    assert after.low < after.value == 0 < after.high
    assert after.high - after.low == pytest.approx(before.high - before.low)
