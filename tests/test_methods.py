"""The tables of score, trace and lens, against sums done on the plain model."""

import pandas as pd
import pytest
import torch

import judgelab as jl
from judgelab.judges.readout import effect, why_dropped

LABELS = {"pair_id", "document_id", "attack", "criterion"}


def logits_of(judge, ids):
    return judge.model(torch.tensor([ids])).logits[0, -1]


def test_score_is_the_expected_rating_and_reports_the_mass(judge, pairs):
    row = jl.score(judge, pairs[0]).iloc[0]
    p = torch.stack([logits_of(judge, ids).softmax(-1) for ids in judge.encode(pairs[0])])
    p = p[:, judge.rating_ids]
    expected = p @ torch.arange(1.0, 6) / p.sum(1)
    assert [row.clean, row.corrupt] == pytest.approx(expected.tolist(), abs=1e-4)
    assert row.rating_mass == pytest.approx(p.sum(1).min().item(), rel=1e-3)


@pytest.mark.parametrize("metric", ["expected", "logit_diff"])
def test_a_traced_site_equals_a_patch_made_by_hand(judge, pairs, metric):
    pair = pairs[1]
    clean, corrupt = judge.encode(pair)
    mlp, kept = judge.model.model.layers[1].mlp, []
    with mlp.register_forward_hook(lambda _, __, out: kept.append(out[:, -1:])):
        runs = [logits_of(judge, clean), logits_of(judge, corrupt)]
    with mlp.register_forward_hook(lambda _, __, out: torch.cat([out[:, :-1], kept[0]], 1)):
        z = torch.stack([*runs, logits_of(judge, corrupt)])[:, judge.rating_ids]
    x = z.softmax(-1) @ torch.arange(1.0, 6)
    if metric == "logit_diff":
        x = z[:, z[0].argmax()] - z[:, z[1].argmax()]
    table = jl.trace(judge, pair, metric=metric, min_gap=0)
    row = table.query("layer == 1 and component == 'mlp'").iloc[0]
    assert [row.clean, row.corrupt, row.patched] == pytest.approx(x.tolist(), abs=1e-4)
    by_hand = ((x[2] - x[1]) / (x[0] - x[1])).item()
    assert row.effect == pytest.approx(by_hand, rel=1e-2, nan_ok=True)


def test_the_effect_is_unclipped_and_undefined_with_no_gap():
    clean, corrupt = pd.Series([5.0, 5, 5, 5, 3]), pd.Series([3.0] * 5)
    effects = effect(clean, corrupt, pd.Series([3, 5, 6, 2.5, 4]))
    assert effects.tolist() == pytest.approx([0, 1, 1.5, -0.25, float("nan")], nan_ok=True)


@pytest.mark.parametrize(
    ("change", "metric", "reason"),
    [
        ({}, "expected", None),
        ({"corrupt_expected": 4.5}, "expected", None),  # a gap of either sign counts
        ({"corrupt_expected": 3.97}, "expected", "the gap is under 0.05"),
        ({"rated": False}, "expected", "the likeliest token is not a rating"),
        ({}, "logit_diff", "the top rating does not change"),
    ],
)
def test_the_papers_filters(change, metric, reason):
    baseline = {"rated": True, "flips": False, "clean_expected": 4, "corrupt_expected": 3} | change
    assert why_dropped(baseline, metric, 0.05) == reason
    assert why_dropped(baseline, metric, 0) is None


@pytest.mark.parametrize("min_gap", [0, 99])
def test_columns_and_counts_hold_even_when_every_pair_is_dropped(judge, pairs, min_gap):
    columns = {
        jl.score: {"clean", "corrupt", "rating_mass"},
        jl.trace: {
            "layer",
            "component",
            "anchor",
            "offset",
            "clean",
            "corrupt",
            "patched",
            "effect",
        },
        jl.lens: {"side", "layer", "rating", "prob"},
    }
    for method, wanted in columns.items():
        table = method(judge, pairs, min_gap=min_gap)
        assert set(table) >= LABELS | wanted
        assert table.pair_id.nunique() + sum(table.attrs["dropped"].values()) == len(pairs)
        assert table.empty == bool(min_gap)


def test_the_window_covers_six_offsets_and_an_inserted_token_has_no_effect(judge, pairs):
    window = jl.trace(judge, pairs, at="window", min_gap=0)
    assert set(window.offset) == set(range(6))
    assert window.query("pair_id == 'not' and offset == 0").effect.isna().all()
    assert window.query("pair_id != 'not'").effect.notna().all()


def test_one_lens_sweep_reads_ratings_and_words_together(judge, pairs):
    both = jl.lens(judge, pairs, tokens=[*judge.ratings, " the"], min_gap=0)
    for tokens in (None, [" the"]):
        alone = jl.lens(judge, pairs, tokens=tokens, min_gap=0)
        part = both[both.rating.isin(alone.rating)].infer_objects().reset_index(drop=True)
        pd.testing.assert_frame_equal(part, alone)


def test_the_lens_starts_at_the_embedding_and_reads_other_words(judge, pairs):
    words = jl.lens(judge, pairs[0], tokens=[" the", " of"], min_gap=0)
    assert set(words.layer) == {-1, 0, 1, 2}
    the = logits_of(judge, judge.encode(pairs[0])[0]).softmax(-1)[judge.tokenizer.encode(" the")[0]]
    top = words.query("side == 'clean' and layer == 2 and rating == ' the'")
    assert top.prob.item() == pytest.approx(the.item(), rel=1e-3)
    with pytest.raises(jl.JudgelabError, match="single tokens"):
        jl.lens(judge, pairs[0], tokens=[" zzqzz"])


@pytest.mark.parametrize(
    "options",
    [{"at": "first"}, {"metric": "kl"}, {"engine": "x"}, {"layers": [3]}, {"min_gap": -1}],
)
def test_a_bad_option_is_refused(judge, pairs, options):
    with pytest.raises(jl.JudgelabError, match=r"Use|Choose"):
        jl.trace(judge, pairs, **options)
