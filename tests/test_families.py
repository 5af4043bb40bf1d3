"""Families that replay does not know. benchmarks/families.py tries all that transformers has."""

import pytest
import torch
from conftest import OTHER_FAMILIES, family_model
from test_exports import saved

import judgelab as jl
from judgelab.judges.tiny import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:Using the slower hooks engine")
current = pytest.mark.parametrize("family", OTHER_FAMILIES)


@torch.no_grad()
def plain_rating(judge, ids):
    logits = judge.model(torch.tensor([ids]), use_cache=False).logits[0, -1, judge.rating_ids]
    return (logits.softmax(-1) @ torch.arange(1.0, 6)).item()


def without(judge, ids, module, change):
    """The plain model's rating, with a module's input changed."""
    hook = module.register_forward_pre_hook(lambda _, given: change(given[0].clone()))
    rating = plain_rating(judge, ids)
    hook.remove()
    return rating


@pytest.mark.parametrize("family", [*OTHER_FAMILIES, "mamba", "granite", "olmo2", "xglm"])
def test_a_score_is_the_plain_models_and_a_trace_is_right_or_refused(make_judge, pairs, family):
    judge = make_judge(family)
    clean, corrupt = (plain_rating(judge, ids) for ids in judge.encode(pairs[0]))
    (row,) = jl.score(judge, pairs[0]).itertuples()
    assert (row.clean, row.corrupt) == pytest.approx((clean, corrupt), abs=1e-4)
    try:
        top = jl.trace(judge, pairs[0], min_gap=0, layers=[2], components=["resid"])
    except jl.JudgelabError as error:
        assert family not in OTHER_FAMILIES and "\n" not in str(error)
    else:
        assert top.patched[0] == pytest.approx(clean, abs=1e-4)


@current
def test_a_knockout_is_that_of_a_plain_hook_in_every_layer_with_heads(make_judge, pairs, family):
    judge, pair = make_judge(family), pairs[0]
    exact = jl.knockout(judge, pair, "all", exact=True, min_gap=0)
    assert sorted(set(exact.layer)) == ([1] if family == "qwen3_5_text" else [0, 1, 2])
    for row in exact[exact["head"] == 3].itertuples():

        def zeroed(heads):
            heads.unflatten(-1, (judge.heads, -1))[..., 3, :] = 0
            return heads

        out = judge.model.model.layers[row.layer].self_attn.o_proj
        assert row.patched == pytest.approx(
            without(judge, judge.encode(pair)[1], out, zeroed), abs=1e-4
        )
    ranked = jl.knockout(judge, pairs[:2], "all", ablation="mean", top=1, min_gap=0)
    assert len(ranked) == 2 * len(exact) and ranked.estimate.abs().min() > 0


@current
def test_patches_and_readings_are_consistent(make_judge, pairs, family):
    judge, pair = make_judge(family), pairs[0]
    parts = ["attn", "mlp", "head", "resid"]
    table = jl.trace(judge, pair, "edit", components=parts, min_gap=0)
    assert set(table.component) == set(parts)
    assert (table.query("layer < 2 and component != 'resid'").effect != 0).any()
    prob = jl.lens(judge, pair, min_gap=0).query("layer == 2 and side == 'clean'").prob
    assert prob @ range(1, 6) / prob.sum() == pytest.approx(table.clean[0], abs=1e-4)
    weights = jl.attention(judge, pair).groupby(["side", "layer", "head"]).weight.sum()
    assert weights.to_numpy() == pytest.approx(1, abs=1e-4)
    assert len(jl.states(judge, pair)) == 6
    layer = judge.layers_with_heads[-1]
    size = judge.model.model.layers[layer].self_attn.head_dim
    edit = jl.Intervention(jl.Site(layer, "head", None, 1), "replace", torch.zeros(size))
    removed = jl.score_without(judge, pair, {"one": [(layer, 1)]}, "all").clean[0]
    assert jl.score(judge.with_edits(edit), pair).clean[0] == pytest.approx(removed, abs=1e-4)


def test_what_is_not_defined_is_refused_in_one_line(make_judge, pairs, reviews):
    judge = make_judge("qwen3_5_text")
    for refused, message in (
        (lambda: jl.knockout(judge, pairs, heads=[(0, 0)]), "linear attention has none"),
        (lambda: jl.trace(judge, pairs, layers=[0], components=["head"]), r"layers \[1\] alone"),
        (lambda: jl.edge_scores(judge.with_format("rating"), reviews), "."),
    ):
        with pytest.raises(jl.JudgelabError, match=message) as error:
            refused()
        assert "\n" not in str(error.value)


@pytest.mark.parametrize("family", [*OTHER_FAMILIES, "xglm"])
def test_a_saved_model_is_audited_whole(tmp_path, tokenizer, pairs, family):
    for part in family_model(family), tokenizer:
        part.save_pretrained(tmp_path / "model")
    path = saved(
        tmp_path, "a.csv", [{k: vars(pairs[0])[k] for k in ("document", "summary", "corrupted")}]
    )
    audit = jl.audit(path, tmp_path / "model", out=tmp_path / "out").audit
    expected = plain_rating(audit.judge, audit.judge.encode(audit.errors[0])[0])
    assert audit.scores.clean.iloc[0] == pytest.approx(expected, abs=1e-4)


def test_a_model_whose_logits_are_scaled_is_not_trained_on_other_logits(tmp_path, tokenizer):
    for part in tiny_model("granite", num_hidden_layers=2, logits_scaling=4.0), tokenizer:
        part.save_pretrained(tmp_path / "model")
    pairs = [jl.Pair(str(n), str(n), f"Box {n}.", "Yes.", "No.") for n in range(20)]
    with pytest.raises(jl.JudgelabError, match="cannot be trained here"):
        jl.tune(tmp_path / "model", pairs, out=tmp_path / "out", steps=1)
