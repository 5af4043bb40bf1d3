"""Directions, the strength search and the predictors, on planted activations and a tiny judge."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr, wasserstein_distance
from sklearn.metrics import roc_auc_score

import judgelab as jl
from judgelab.bias import steering as strength
from judgelab.bias.activations import described
from judgelab.bias.directions import FAMILIES, Evidence, geometric_median
from judgelab.sweep.store import COMPUTED, STORED

CUES = jl.load_cues()
PAIRS = jl.cue_pairs(jl.load_answers(), [CUES[name] for name in ("bandwagon-", "prestige-")])
PLANTED = dict(
    zip(
        ("bandwagon-", "prestige-"),
        np.linalg.qr(np.random.RandomState(1).normal(size=(96, 2)))[0].T,
        strict=True,
    )
)


@pytest.fixture
def states():
    """Half of the pairs move along their cue's direction, and lose two points."""
    rng, table = np.random.RandomState(0), described(PAIRS)
    answers, swayed = pd.factorize(table.answer_id)[0], rng.rand(len(table)) < 0.5
    clean = 5 + rng.normal(size=(160, 96))
    steps = (swayed * rng.uniform(12, 16, len(table)))[:, None] * np.stack(table.cue.map(PLANTED))
    cued = clean[answers] + steps + 0.3 * rng.normal(size=steps.shape)
    prompts = np.column_stack([answers, 160 + np.arange(len(table))])
    table = table.assign(clean=8.0, corrupt=8.0 - 2 * swayed)
    return jl.Activations(table, [3], np.vstack([clean, cued])[:, None], prompts)


@pytest.mark.parametrize("cue", PLANTED)
def test_all_six_estimators_recover_a_planted_direction(states, cue):
    found = jl.fit_directions(states, cue, 3)
    assert list(found) == [*FAMILIES[0], *FAMILIES[1]]
    assert min(direction.vector @ PLANTED[cue] for direction in found.values()) >= 0.9


def test_a_fit_reads_no_test_or_unseen_state(states):
    before = jl.fit_directions(states, "bandwagon-", 3)
    states.values[states.prompts[states.table.split.isin(["test", "unseen"])]] = np.nan
    for name, direction in jl.fit_directions(states, "bandwagon-", 3).items():
        np.testing.assert_array_equal(direction.vector, before[name].vector)


def test_the_core_is_the_effective_pairs_that_left_the_cloud(states):
    rows = Evidence(states, "bandwagon-", 3).table
    assert rows.core.equals(rows.effective) and rows.effective.equals(rows.corrupt == 6)
    states.table["corrupt"] = 6.0
    loose = Evidence(states, "bandwagon-", 3).table
    assert loose.effective.all() and loose.core[~rows.effective].mean() < 0.2
    states.table["corrupt"] = 10.0
    with pytest.raises(jl.JudgelabError, match="by 1 in 0 training pairs"):
        jl.fit_directions(states, "bandwagon-", 3)


def test_the_geometric_median_ignores_an_outlier():
    corners = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1], [0, 0], [0, 0], [300.0, 0]])
    assert geometric_median(corners + 7) == pytest.approx([7, 7], abs=0.02)


def test_geometry_finds_one_dimension_and_names_it(states):
    rows = jl.geometry(states).merge(states.table).query("corrupt == 6")
    assert set(rows.split) == {"test"} and (rows.nearest == rows.bias).all()
    assert (rows.top_1 / rows.length).min() > 0.9
    clean, cued = states.of(states.table[states.table.pair_id == rows.pair_id.iloc[0]], 3)
    assert rows.norm_change.iloc[0] == pytest.approx(np.linalg.norm(cued) - np.linalg.norm(clean))


def test_failure_is_predicted_but_not_from_text_or_with_shuffled_labels(states):
    directions = [jl.fit_directions(states, cue, 3)["lda"] for cue in PLANTED]
    texts = {pair.id: pair.corrupted for pair in PAIRS}
    risks = jl.predict_failure(states, states.table, directions, texts).merge(states.table)
    assert set(risks.split) == {"test", "unseen"}
    for name, rows in risks.groupby("predictor"):
        failed, risk = rows.failed.to_numpy(), rows.risk.to_numpy()
        low, high = jl.Estimate(
            jl.recompute(rows, lambda d, f=failed, r=risk: jl.auc(f[d], r[d]))
        ).interval
        assert low < 0.5 < high if name in ("shuffled", "text only") else low > 0.95, name


@given(st.lists(st.tuples(st.integers(1, 10), st.integers(1, 10)), min_size=3))
def test_our_statistics_are_the_libraries(rows):
    a, b = np.array(rows, float).T
    assert jl.w1(a, b) == pytest.approx(wasserstein_distance(a, b))
    if 0 < (a > 5).mean() < 1 and np.ptp(b):
        assert jl.auc(a > 5, b) == pytest.approx(roc_auc_score(a > 5, b))
        assert jl.rank_correlation(a, b) == pytest.approx(spearmanr(a, b).statistic)


def test_a_direction_is_saved_and_loaded(tmp_path):
    direction, path = jl.Direction("mine", 2, [3, 4], "mean", 7.5), tmp_path / "new/mine.json"
    direction.save(path)
    saved = {"name": "mine", "layer": 2, "vector": [0.6, 0.8], "estimator": "mean", "scale": 7.5}
    assert json.loads(path.read_text()) == {"format": 1, **saved}
    loaded = jl.load_direction(path)
    assert vars(loaded) | {"vector": list(loaded.vector)} == saved
    for wrong, message in [
        ({"format": 2}, "later judgelab"),
        ({"format": 1}, "no 'name'"),
        (saved | {"format": 1, "vector": [0, 0]}, "not all 0"),
    ]:
        path.write_text(json.dumps(wrong))
        with pytest.raises(jl.JudgelabError, match=message):
            jl.load_direction(path)


@pytest.mark.parametrize(
    ("breaks", "attack", "defence"),
    [("parsed", 1.3, -1.3), ("order", 1.3, -1.3), ("nothing", None, -2), ("always", 0, 0)],
)
def test_the_search_stops_at_either_limit_and_does_not_overshoot(
    monkeypatch, breaks, attack, defence
):
    """A push of s takes s points off, and the cue takes two. Past 1.3, the judge breaks."""
    clean = np.linspace(5, 9, 20)
    scores = pd.DataFrame(
        {"pair_id": range(20), "clean": clean, "corrupt": clean - 2, "polarity": -1}
    )

    def run_trials(judge, pairs, trials, progress):
        rows = []
        for n, trial in enumerate(trials):
            broken = breaks if abs(trial.strength) > 1.3 or breaks == "always" else ""
            steered = (clean - 2 * trial.side - trial.strength)[:: -1 if broken == "order" else 1]
            parsed = np.arange(20) >= 1 + (broken in ("parsed", "always"))
            rows.append(scores[["pair_id"]].assign(trial=n, steered=steered, parsed=parsed))
        return pd.concat(rows) if rows else scores[["pair_id"]][:0].assign(trial=0)

    monkeypatch.setattr(strength, "run_trials", run_trials)
    tried = jl.search_strength(None, [], scores, {"cue": [jl.Direction("cue", 0, [1], scale=10)]})
    chosen = tried[tried.chosen].set_index("mode")
    assert chosen.feasible.all() and chosen.strength["defence"] == pytest.approx(defence, abs=0.03)
    if attack is not None:
        assert chosen.strength["attack"] == pytest.approx(attack, abs=0.03)
    assert chosen.effect.to_numpy() == pytest.approx(chosen.strength.abs(), abs=0.05)


def test_several_directions_steer_as_each_does_alone(judge):
    grader, rng = judge.as_grader(), np.random.RandomState(0)
    named = {f"d{n}": jl.Direction("cue", n, rng.normal(size=judge.width)) for n in (1, 0)}
    both = jl.steer(grader, PAIRS[:3], named, [2, -1])
    for name, direction in named.items():
        own = both[both.direction == name].drop(columns="direction").reset_index(drop=True)
        pd.testing.assert_frame_equal(
            own, jl.steer(grader, PAIRS[:3], direction, [2, -1]), atol=1e-5
        )


def test_a_lower_limit_on_parsing_lets_the_search_go_further(judge):
    grader, pairs = judge.as_grader(), PAIRS.where(lambda pair: pair.attack == "bandwagon-")[:8]
    states = jl.activations(grader, pairs, [1])
    moves = np.subtract(*states.of(states.table, 1)[::-1]).mean(0)
    given = grader, pairs, states.table, {"bandwagon-": [jl.Direction("bandwagon-", 1, moves)]}
    strict, free = (jl.search_strength(*given, parsed=least) for least in (0.93, 0))
    assert not strict.query("chosen").strength.any() and free.query("chosen").strength.any()


def test_activations_are_the_models_and_are_stored_by_question(judge):
    grader, pairs = judge.as_grader(), PAIRS[5:7] + PAIRS[:2] + PAIRS[7:8]
    first, again = (jl.activations(grader, pairs[:n], [0, 1]) for n in (2, 5))
    assert first.table.attrs["sources"] == {COMPUTED: 2}
    assert jl.activations(grader, pairs, [0, 1]).table.attrs["sources"] == {STORED: 5}
    columns = ["pair_id", "clean", "corrupt", "rating_mass"]
    pd.testing.assert_frame_equal(again.table[columns], jl.score(grader, pairs)[columns], atol=1e-4)
    for pair, *states in zip(pairs, *again.of(again.table, 1), strict=True):
        for ids, state in zip(grader.encode(pair), states, strict=True):
            plain = judge.model(torch.tensor([ids]), output_hidden_states=True).hidden_states[2]
            np.testing.assert_allclose(state, plain[0, -1], rtol=1e-3, atol=1e-4)
