"""The bootstrap, the pooled effect, and the notebooks' own statistics on tables of known shape."""

from random import Random

import numpy as np
import pandas as pd
import pytest
from synthetic import GOOD, ROWS, effects, functions_of, lens, spanning

import judgelab as jl
from judgelab.circuits.graph import Edge

ATTN, MLP = [0, 0.2, 0, 0.6, 0, 0, 0, 0], [0.01, -0.01, 0.01, 0.01, 0.1, -0.2, 0.4, 0.1]
STAGED = effects(attn=ATTN, mlp=MLP, resid=[0, 0.2, 0.2, 0.4, 0.8, 0.9, 1, 1])


def values(found):
    return [draws[0] for draws in found]


@pytest.mark.parametrize("documents", range(1, 7))
def test_a_few_documents_give_a_value_and_no_interval(documents):
    table = pd.DataFrame({"document_id": range(documents), "x": 1.0})
    expected = "1.00 [too few documents]" if documents < 5 else "1.00 [1.00, 1.00]"
    assert repr(jl.Estimate(jl.resample(table, "x"))) == expected
    assert repr(jl.Estimate(jl.recompute(table, lambda drawn: table.x[drawn].mean()))) == expected


def test_documents_are_resampled_and_not_pairs():
    few = pd.DataFrame({"document_id": range(30), "x": np.arange(30.0)})
    once, copied = (jl.Estimate(jl.resample(pd.concat([few] * n), "x")) for n in (1, 50))
    assert once.value == 14.5
    assert copied.interval == pytest.approx(once.interval)
    assert np.diff(once.interval)[0] == pytest.approx(2 * 1.96 * few.x.sem(ddof=0), rel=0.1)


def test_the_intervals_cover_the_true_mean_about_as_often_as_they_say():
    values = np.random.RandomState(0).normal(size=(40, 400))
    table = pd.DataFrame(values).rename_axis("document_id").reset_index().melt("document_id")
    found = jl.summarise(jl.resample(table, "value", "variable"))
    assert 0.92 < ((found.low < 0) & (found.high > 0)).mean() < 0.98


def test_two_tables_stay_paired_when_one_lacks_a_document():
    table = pd.DataFrame({"document_id": range(40), "x": np.random.RandomState(0).normal(0, 2, 40)})
    for other, width in (table, 1e-9), (table[1:], 0.4):
        raised = jl.resample(other.assign(x=other.x + 0.3).iloc[::-1], "x")
        low, high = jl.Estimate(raised - jl.resample(table, "x")).interval
        assert 0.3 - width < low <= high < 0.3 + width


def test_a_summary_gives_each_group_its_own_estimate_and_a_rare_one_no_interval():
    table = pd.DataFrame({"document_id": range(30), "x": np.arange(30.0)})
    draws = jl.resample(table.assign(rare=table.x < 4), "x", "rare")
    common = jl.Estimate(draws[False])
    expected = [[16.5, common.low, common.high], [1.5, np.nan, np.nan]]
    np.testing.assert_array_equal(jl.summarise(draws)[["mean", "low", "high"]], expected)
    assert jl.summarise(pd.DataFrame()).empty


def test_a_share_of_all_has_an_interval():
    assert jl.accuracy(GOOD.drop_duplicates("document_id")[:6]).low == pytest.approx(
        0.61, abs=0.005
    )


def test_centred_draws_keep_their_value_and_their_spread():
    shifted = spanning(2, 4).mask(lambda draws: draws.index == 0, 0)
    before, after = jl.Estimate(shifted), jl.Estimate(jl.centred(shifted))
    assert after.low < after.value == 0 < after.high
    assert after.high - after.low == pytest.approx(before.high - before.low)


def test_a_crossing_is_the_first_column_and_not_the_highest():
    draws = pd.DataFrame([[0.1, 0.6, 0.9], [0.1, 0.2, 0.3]], columns=[10, 20, 30])
    np.testing.assert_array_equal(jl.crossing(draws, 0.5), [20, np.nan])


def test_the_pooled_effect_weighs_a_pair_by_its_gap_whichever_its_sign():
    table = pd.DataFrame({"clean": [5, 3, 3.001], "corrupt": [3, 4, 3], "patched": [4, 3, 3.1]})
    table["effect"] = (table.patched - table.corrupt) / (table.clean - table.corrupt)
    table["document_id"] = "a"
    assert jl.mean_effect(table)[0] == pytest.approx((1 + 1 + 0.1) / (2 + 1 + 0.001))
    assert jl.mean_effect(jl.in_points(table))[0] == pytest.approx((1 - 1 + 0.1) / 3)


def test_an_absolute_effect_does_not_count_noise():
    table = effects(mlp=[0] * 60 + [-0.5])
    table["effect"] += np.random.RandomState(0).normal(size=len(table))
    plain, held_out = (
        jl.mean_effect(t, "layer").iloc[0] for t in (table, jl.absolute(table, "layer"))
    )
    assert abs(held_out[:60].mean()) < 0.015 < 0.035 < plain[:60].abs().mean()
    assert held_out[60] == pytest.approx(-plain[60])


def test_the_halves_share_no_document_and_are_the_same_for_every_table(study):
    pick, test = (set(half.document_id) for half in study.halves(GOOD))
    assert (len(pick), len(test), pick & test) == (20, 20, set())
    assert set(study.halves(GOOD[100:])[0].document_id) <= pick
    assert set(study.halves(study.pairs)[0].by_document()) == pick


def test_crystallization_and_parting_are_different_layers():
    table = lens([0.01, 0.01, 0.02, 0.1, 0.9, 1], [3, 5, 3, 5, 5, 5], [3, 3, 3, 3, 3, 3])
    assert (jl.stages.crystallization(table)[0], jl.stages.parting(table)[0]) == (3, 2)


def test_the_strongest_early_layer_is_picked_on_the_other_half(study):
    strongest = functions_of("01", study=study)["strongest"]
    assert jl.mean_effect(strongest(effects(mlp=[0.1, -0.3])))[0] == pytest.approx(0.3)
    lucky = effects(mlp=[0.1, 0.0])
    lucky.loc[(lucky.layer == 1) & lucky.document_id.isin(study.picking), "effect"] = 9
    assert jl.mean_effect(strongest(lucky))[0] == pytest.approx(0.05, abs=0.005)


def test_routing(study):
    found = functions_of("02", study=study, BOUNDARY=15 / 32)["routing"](STAGED)
    mlp_depth = np.average(np.arange(1, 9) / 8, weights=np.abs(MLP))
    assert values(found.values()) == pytest.approx([5 / 8, 0.25, 0.4375, mlp_depth])


def test_the_spread_to_neighbours_and_its_control(study):
    names = functions_of("02", study=study, CRITERIA=["Readability", "Adequacy"], Random=Random)
    window = effects(attn=[0.3]).merge(pd.DataFrame({"offset": range(6)}), how="cross")
    window.loc[(window.offset > 0) & (window.criterion == "Adequacy"), "effect"] = 0
    assert names["extra_spread"](window)[0] == pytest.approx(5 / 6)
    dealt = jl.pooled([names["extra_spread"](names["dealt"](window, n)) for n in range(30)])
    assert abs(dealt[0]) < 0.1


def test_the_cascade(study):
    names = functions_of("03", study=study, BOUNDARY=15 / 32)
    found = values(names["statistics"](STAGED).values())
    assert found == pytest.approx([0.01, 0.81 / 5, 0.01, 0.2, 0.8])
    assert names["layers_needed"](STAGED)[0] == 3


def test_the_share_after_crystallization(study):
    read = lens([0] * 6 + [0.9] * 3, [5] * 9, [3] * 9)
    found = functions_of("04", study=study)["share_after"](STAGED, read)
    assert found[0] == pytest.approx(0.5 / (0.8 + 0.84))


def test_specialists_are_found_only_where_the_criteria_have_their_own_heads(study):
    names = functions_of("05", study=study, CRITERIA=["Readability", "Adequacy"], Random=Random)
    table = effects(head=[0, 0]).merge(pd.DataFrame({"head": range(10)}), how="cross")
    table["effect"] = 1.0 * ((table.layer == 0) == (table.criterion == "Adequacy"))
    assert list(names["specialists"](table).iloc[0]) == pytest.approx([1, 1])
    assert names["specialists"](names["shuffled"](table, 0)).iloc[0].abs().max() < 0.2


def test_a_wider_gap_lowers_the_share_and_leaves_the_points(study):
    names = functions_of("06", study=study)
    tuned = STAGED.assign(clean=11.0, size=8.0)
    tuned.loc[(tuned.component == "mlp") & (tuned.layer < 3), "effect"] /= 4
    sizes = [names["stages"](table, tuned) for table in (STAGED, tuned)]
    found = values(names["changes"](sizes, STAGED, tuned))
    assert found == pytest.approx([2, 8, 0.01, 0.0025, -0.0075, 0, 6 * 0.162])
    assert values(names["ratios"](sizes, "paper")) == pytest.approx([16.2, 64.8, 0.0075 / 0.162])


def circuit(**scores):
    links = {tuple(name.split("_")): score for name, score in scores.items()}
    return jl.Circuit({Edge(*link, "last", "last", ""): x for link, x in links.items()}, 10, 2)


def test_what_two_circuits_share():
    depth = pd.Series({"embed": 0, "m1": 0.2, "m6": 0.7, "m8": 0.9, "logits": 1})
    ours, theirs = (pd.DataFrame(0.0, depth.index, depth.index) for _ in range(2))
    for link, strength in {("m8", "logits"): 3, ("m1", "m8"): 0.5, ("embed", "m1"): 0.5}.items():
        ours.loc[link], theirs.loc[link] = strength, 1
    ours.loc["m6", "logits"] = 5
    found = functions_of("08")["shared_by"](ours, theirs, depth)
    assert found == pytest.approx({"jaccard": 0.75, "upper": 0.75, "deeper": 0.7 - 1.1 / 3})


def test_shared_nodes_are_deep_and_reached_and_strongest_first():
    first = circuit(embed_m1=9, m1_m5=1, m1_m8=1, m5_logits=1, m8_logits=2, m7_logits=9)
    second = circuit(embed_m1=9, m1_m5=1, m1_m8=1, m5_logits=1, m8_logits=2, m1_m7=1)
    assert jl.circuits.shared_nodes([first, second]) == ["m8", "m5"]
    assert jl.circuits.shared_nodes([first, second], deeper_than=0.1) == ["m1", "m8", "m5"]


def test_the_losses_under_a_removal():
    removed = ROWS.assign(group="evaluator", intact_clean=5, intact_corrupt=1, clean=3, corrupt=2)
    known = ROWS.assign(group="evaluator", right=ROWS.index % 2 == 0)
    gap, knowledge = functions_of("09")["losses"](removed, known).values()
    assert values([gap.evaluator, knowledge.evaluator]) == pytest.approx([0.75, 0.5])


def test_a_judge_that_dislikes_any_note_has_no_more_asymmetry_than_its_control():
    scores = pd.concat(ROWS.assign(polarity=sign, change=-1.0, neutral=-1.0) for sign in (-1, 1))
    statistic = functions_of("11", scores=scores)["loss_minus_gain"]
    row = jl.Row("", statistic("change"), statistic("neutral"), above=0)
    assert (row.estimate.value, row.outcome) == (2, "same direction, as in the control")


def test_a_cue_sways_if_it_beats_its_note_its_own_way_and_moves_enough_pairs():
    cues = {
        "strong": (-3, -1),
        "weaker": (-2, 0),
        "noted": (-2, 2),
        "back": (2, 0),
        "small": (-0.5, 0),
    }
    scores = pd.concat(
        ROWS.assign(cue=cue, polarity=-1, change=change - 0.1 * (cue == "strong"), neutral=note)
        for cue, (change, note) in cues.items()
    )
    assert jl.swaying_cues(scores.assign(split="train")) == ["strong", "weaker"]
    assert jl.swaying_cues(scores.assign(split="train"), delta=0.4)[-1] == "small"
    assert jl.swaying_cues(scores.assign(split="test")) == []
