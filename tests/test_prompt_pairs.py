"""Whole prompts, every kind of patch, and metrics: against hooks and against the plain model."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import FAMILIES
from matplotlib.figure import Figure
from test_engines import assert_engines_agree

import judgelab as jl

every_family = pytest.mark.parametrize("family", FAMILIES)
both_engines = pytest.mark.parametrize("engine", ["replay", "hooks"])
FERRY = "The ferry left the port on Monday with {} people, and it came back to"
PROMPTS = [
    jl.PromptPair("one", FERRY.format(40), FERRY.format(70), " the", " a"),
    jl.PromptPair("two", FERRY.format("12 or 3"), FERRY.format("52 or 8"), [" the", " of"], " and"),
]
LONGER = jl.PromptPair("longer", FERRY.format(4), FERRY.format("about 400"), " a", " the")
EVERY = ["attn", "mlp", "resid", "head"]


def plain_logits(judge, text):
    ids = [judge.tokenizer.bos_token_id, *judge.tokenizer.encode(text, add_special_tokens=False)]
    return judge.model(torch.tensor([ids])).logits[0, -1]


def token(judge, word):
    (only,) = judge.tokenizer.encode(word, add_special_tokens=False)
    return only


def entropy(logits):
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum()


@both_engines
@pytest.mark.parametrize("grader", [False, True])
def test_each_metric_is_that_of_the_plain_model_under_any_template(judge, engine, grader):
    judge, pair = judge.as_grader() if grader else judge, PROMPTS[1]
    z = plain_logits(judge, pair.corrupt)
    right, wrong = [token(judge, word) for word in pair.answer], token(judge, pair.foil)
    p = z.softmax(-1)
    known = {
        None: z[right].mean() - z[wrong],
        "prob_diff": p[right].sum() - p[wrong],
        entropy: entropy(z),
    }
    for metric, expected in known.items():
        (row,) = jl.score(judge, pair, metric=metric, engine=engine).itertuples()
        assert row.corrupt == pytest.approx(float(expected), rel=1e-3)
        assert (row.pair_id, row.document_id) == ("two", "two")


def test_a_prompt_has_one_bos_and_a_result_is_kept_by_answer_and_metric(judge):
    pair = PROMPTS[0]
    assert judge.encode(replace(pair, clean=f"<s>{pair.clean}")) == judge.encode(pair)
    first, swapped = (
        jl.score(judge, p).clean[0] for p in (pair, replace(pair, answer=" a", foil=" the"))
    )
    assert first == pytest.approx(-swapped) and abs(first) > 0.01
    assert list(jl.score(judge, pair).attrs["sources"]) == ["read from the result store"]
    one, two = (jl.score(judge, pair, metric=lambda z, n=n: z[n]).clean[0] for n in (5, 6))
    assert [one, two] == pytest.approx(plain_logits(judge, pair.clean)[5:7].tolist(), abs=1e-4)


@every_family
@pytest.mark.parametrize("at", ["last", "all", "edit"])
def test_every_component_at_every_position_equals_hooks(make_judge, family, at):
    judge = make_judge(family)
    pair = (
        replace(LONGER, clean="It left with 4 to", corrupt="It left with 2 or 9 to")
        if at == "all"
        else LONGER
    )
    pairs = [pair] if at == "all" else [pair, PROMPTS[1]]
    layers = [0, 2] if at == "all" else None
    rows, _ = assert_engines_agree(jl.trace, judge, pairs, at=at, components=EVERY, layers=layers)
    assert ((rows.patched - rows.corrupt).abs().groupby(rows.component).max() > 1e-3).all()
    assert rows["head"].isna().equals(rows.component != "head")


@pytest.mark.parametrize("metric", ["prob_diff", entropy])
def test_other_metrics_equal_hooks(judge, pairs, metric):
    assert_engines_agree(jl.trace, judge, PROMPTS, metric=metric, components=["head"])
    assert_engines_agree(jl.knockout, judge, PROMPTS, at="all", top=2, metric=metric)
    assert_engines_agree(
        jl.score_without, judge, PROMPTS, groups={"a": ["m1"]}, at="all", metric=metric
    )
    assert_engines_agree(jl.trace, judge.as_grader(), pairs[0], metric=entropy, layers=[1])


@both_engines
def test_patches_that_restore_everything_have_effect_1(judge, engine):
    top = jl.trace(
        judge, [*PROMPTS, LONGER], components="resid", layers=[2], min_gap=0, engine=engine
    )
    np.testing.assert_allclose(top.effect, 1, atol=1e-3)
    for block in judge.model.model.layers[:1]:  # then layer 0 moves nothing between positions
        block.self_attn.o_proj.weight.zero_()
    whole = jl.trace(
        judge, PROMPTS[1], "edit", components="resid", layers=[0], min_gap=0, engine=engine
    )
    assert whole.effect.item() == pytest.approx(1, abs=1e-3) and whole.on_edit.item()
    each = jl.trace(
        judge, PROMPTS[1], "all", components="resid", layers=[0], min_gap=0, engine=engine
    )
    clean, corrupt = judge.encode(PROMPTS[1])
    differing = [n for n in range(len(clean)) if clean[n] != corrupt[n]]
    assert (each.anchor + each.offset).tolist() == list(range(differing[0], len(clean)))
    assert (each.anchor + each.offset)[each.effect.abs() > 1e-3].tolist() == differing


@pytest.mark.parametrize("at", ["last", "all"])
@pytest.mark.parametrize("grader", [False, True])
def test_resampling_equals_hooks(judge, pairs, at, grader):
    judge, options = judge.as_grader() if grader else judge, {"at": at, "ablation": "resample"}
    assert_engines_agree(jl.knockout, judge, pairs[1:3], heads=[(0, 1), (2, 0)], top=1, **options)
    assert_engines_agree(jl.score_without, judge, pairs[1:3], groups={"a": [(1, 1)]}, **options)


def test_resampling_puts_in_another_documents_output(judge):
    pair, other = PROMPTS[0], FERRY.format(99)
    reference = [pair, jl.PromptPair("donor", other, other, " the", " a")]
    knocked = jl.knockout(judge, pair, ablation="resample", reference=reference, min_gap=0)
    patched = jl.trace(judge, replace(pair, clean=other), components="head", min_gap=0)
    np.testing.assert_allclose(knocked.patched, patched.patched, atol=1e-5)
    with pytest.raises(jl.JudgelabError, match="needs another document"):
        jl.knockout(judge, pair, ablation="resample")


@both_engines
def test_states_at_any_position_are_the_models(judge, engine):
    ids = judge.encode(LONGER)
    hidden = [
        judge.model(torch.tensor([x]), output_hidden_states=True).hidden_states[2][0] for x in ids
    ]
    first = next(n for n, both in enumerate(zip(*ids, strict=False)) if both[0] != both[1])
    for at, count in (3, 2), (-2, 2), ("edit", None), ("all", sum(map(len, ids)) - 2 * first):
        rows = jl.states(judge, LONGER, [1], at=at, engine=engine)
        assert len(rows) == (count or len(rows)) and set(rows.side) == {"clean", "corrupt"}
        for row in rows.itertuples():
            np.testing.assert_allclose(
                row.state, hidden[row.side == "corrupt"][row.position], rtol=1e-3, atol=1e-4
            )
    with pytest.raises(jl.JudgelabError, match="no position 99"):
        jl.states(judge, LONGER, at=99)


@every_family
def test_persistent_interventions_anywhere_equal_hooks(make_judge, family):
    judge, vector = make_judge(family), torch.linspace(-1, 2, 32)
    edited = judge.with_edits(
        jl.Intervention(jl.Site(0, "resid", None), "project", vector),
        jl.Intervention(jl.Site(0, "mlp", 2), "add", vector),
        jl.Intervention(jl.Site(1, "head", -3, 2), "zero"),
        jl.Intervention(jl.Site(1, "resid", -1), "add", 0.5),
    )
    # One prompt starts the other, so a token that is third from the end is not so in both.
    pair = jl.PromptPair(
        "a", "It left the port on Monday", "It left the port on Monday to", " a", " the"
    )
    assert_engines_agree(jl.trace, edited, [pair, PROMPTS[0]], components=EVERY)
    assert_engines_agree(jl.knockout, edited, pair, at="all", top=1)
    states = np.stack(jl.states(edited, PROMPTS[0], [0], at="all").state)
    assert np.abs(states @ vector.numpy()).max() < 1e-3 * np.abs(states).sum(1).max()


@pytest.mark.parametrize("position", [2, -3])
def test_a_persistent_intervention_acts_at_its_position_alone(judge, position):
    edited = judge.with_edits(jl.Intervention(jl.Site(1, "mlp", position), "add", 0.7))

    def push(module, args, out):
        out[0, position] += 0.7

    with judge.model.model.layers[1].mlp.register_forward_hook(push):
        z = plain_logits(judge, LONGER.corrupt)
    expected = float(z[token(judge, " a")] - z[token(judge, " the")])
    assert jl.score(edited, LONGER).corrupt[0] == pytest.approx(expected, abs=1e-4)
    with pytest.raises(jl.JudgelabError, match="edited at position 99"):
        jl.score(judge.with_edits(jl.Intervention(jl.Site(1, "mlp", 99), "zero")), LONGER)


def test_the_other_methods_take_prompt_pairs(judge):
    pair, intact = PROMPTS[1], jl.score(judge, PROMPTS[1]).iloc[0]
    top = (
        jl.lens(judge, pair, min_gap=0)
        .query("layer == 2 and side == 'clean'")
        .set_index("rating")
        .prob
    )
    assert top["answer"] - top["foil"] == pytest.approx(
        jl.score(judge, pair, metric="prob_diff").clean[0], rel=1e-3
    )
    assert "".join(jl.attention(judge, pair, [(0, 0)]).query("side == 'clean'").token) == pair.clean
    steered = jl.steer(judge, pair, jl.Direction("d", 1, np.ones(32)), [0, 9])
    assert steered.steered[0] == pytest.approx(intact.clean, abs=1e-4) != steered.steered[1]
    injected = jl.inject(judge, judge, pair, {"all": ["m2"]}).query("donor == recipient")
    np.testing.assert_allclose(injected.after, [intact.clean, intact.corrupt], atol=1e-4)
    assert jl.rounding_noise(judge, pair).patch[0] < 1e-4
    assert "<mark>52</mark>" in jl.show_pair(pair)._repr_html_()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda j, p: jl.score(j, replace(PROMPTS[0], answer=" zzqzz")),
            "' zzqzz' is not one token",
        ),
        (lambda j, p: replace(PROMPTS[0], foil=" the"), "' the' twice"),
        (lambda j, p: replace(PROMPTS[0], foil=[]), "an answer and a foil"),
        (lambda j, p: replace(PROMPTS[0], answer=7), "an answer and a foil"),
        (lambda j, p: jl.score(j, [PROMPTS[0], p[0]]), "Run each kind alone"),
        (lambda j, p: jl.score(j, [PROMPTS[0]] * 2), "2 pairs have the id 'one'"),
        (lambda j, p: jl.trace(j, PROMPTS, metric="expected"), "for a PromptPair"),
        (lambda j, p: jl.trace(j, p, metric="prob_diff"), "for ratings"),
        (lambda j, p: jl.trace(j, PROMPTS, metric=lambda z: z[:2]), "gives one number"),
        (lambda j, p: jl.score(j, PROMPTS, metric=lambda z: z[0] / 0), "must be finite"),
        (
            lambda j, p: jl.edge_scores(j, PROMPTS, metric=lambda z: z[0].item(), min_gap=0),
            "needs the metric's gradient",
        ),
        (lambda j, p: jl.emitted(j, PROMPTS), "no document, summary or rating"),
        (lambda j, p: jl.Pairs(PROMPTS).articles(), "no document, summary or rating"),
        (lambda j, p: jl.save_pairs(PROMPTS, "unwritten.jsonl"), "no document, summary or rating"),
        (
            lambda j, p: jl.widgets.playground(PROMPTS[0], None, []),
            "no document, summary or rating",
        ),
        (lambda j, p: jl.plot.ratings_by_layer(jl.lens(j, PROMPTS, min_gap=0)), "lens of ratings"),
        (lambda j, p: jl.attention(j, PROMPTS), "one Pair or PromptPair"),
        (lambda j, p: jl.score(j, PROMPTS, metric=lambda z: None), "gives one number"),
    ],
)
def test_a_mistake_is_named(judge, pairs, call, message):
    with pytest.raises(jl.JudgelabError, match=message):
        call(judge, pairs)


def test_the_hooked_model_has_a_tokenizer_of_its_own(judge):
    before = repr(judge.tokenizer)
    bridge = judge.hooked()
    assert bridge.to_string(bridge.to_tokens("The ferry", prepend_bos=False)[0]) == "The ferry"
    assert repr(judge.tokenizer) == before


def test_every_plot_draws_on_given_axes(judge, pairs):
    effects, lens = (
        jl.trace(judge, PROMPTS, components=EVERY, min_gap=0),
        jl.lens(judge, pairs, min_gap=0),
    )
    draws = jl.resample(effects, "effect", "layer")
    bands = jl.summarise(draws).assign(kind="a")
    texts = pd.DataFrame({"task": ["a", "b"], "side": "clean", "x": 0.2, "y": 0.4})
    edges = jl.edge_scores(judge, PROMPTS, positions=False, min_gap=0)
    calls = {
        "agreement": (effects, "clean", "patched", "Title"),
        "attention_on_text": (jl.attention(judge, pairs[0]), [(0, 0), (1, 1)]),
        "circuit": (jl.find_circuit(edges, 30),),
        "curves": ({"": {"a": draws}}, "Title", "label"),
        "effects_by_layer": (effects,),
        "head_map": (effects,),
        "heatmap": (effects,),
        "intervals": (bands, "layer", "kind", "Title", "label"),
        "lens_by_layer": (lens,),
        "matrix": (pd.DataFrame([[0.5]]), "Title", "label"),
        "ratings_by_layer": (lens,),
        "scores_by_attack": (jl.score(judge, pairs),),
        "trend": (bands, "layer", "kind", "Title", "label"),
        "two_formats": (texts, "x", "y", "Title"),
        "estimates": (jl.load_estimates().query("claim == 'BS1'"), "Title"),
        "mechanism": (
            {"heads": {"a": ""}, "MLPs": {"b": ""}},
            bands[:1].assign(source="a", target="b"),
            "Title",
        ),
    }
    assert set(calls) == set(jl.plot.__all__)
    for name, arguments in calls.items():
        figure = Figure()
        other, ax = figure.subplots(1, 2)
        assert getattr(jl.plot, name)(*arguments, ax=ax) is figure, name
        assert (
            (ax.has_data() or ax.texts)
            and ax.get_title()
            and not other.has_data()
            and len(figure.table)
        ), name
        assert not figure.get_suptitle() and not figure.legends, name
    wide = jl.plot.effects_by_layer(effects)
    narrow = wide.narrowed()
    assert narrow.png(30) and narrow.get_figwidth() == 3.3 < wide.get_figwidth()
    assert [len(chart.legends) for chart in (wide, narrow)] == [1, 1]
    with pytest.raises(jl.JudgelabError, match="has 4 panels"):
        jl.plot.heatmap(effects, ax=Figure().subplots(1, 2))


def test_a_donor_is_of_another_document_and_the_store_knows_it(judge):
    def knocked(*documents):
        pairs = [
            replace(p, document_id=d) for p, d in zip([*PROMPTS, LONGER], documents, strict=True)
        ]
        return jl.knockout(
            judge, pairs[0], heads=[(1, 1)], ablation="resample", reference=pairs, min_gap=0
        ).patched[0]

    assert knocked(0, 0, 1) != knocked(0, 1, 0)
    with pytest.raises(jl.JudgelabError, match="needs another document"):
        knocked(0, 0, 0)


def test_in_16_bits_the_logits_are_multiplied_out_in_float32(judge):
    judge.model.bfloat16()
    found = jl.score(judge, PROMPTS[0], metric=lambda logits: logits[7]).clean[0]
    assert found == pytest.approx(float(plain_logits(judge, PROMPTS[0].clean)[7]), abs=0.1)
    assert found != float(torch.tensor(found).bfloat16())


def test_a_metric_gets_its_own_float32_vector_in_every_method(judge):
    weights = torch.linspace(-1, 1, 4096)

    def metric(logits):
        logits[0] = 0
        return logits @ weights

    edges = jl.edge_scores(judge, PROMPTS, positions=False, metric=metric, min_gap=0)
    runs = jl.faithfulness(judge, PROMPTS, jl.find_circuit(edges, 10**6), metric=metric, min_gap=0)
    np.testing.assert_allclose(runs.patched, runs.model, atol=1e-2)
    assert len(jl.knockout(judge, PROMPTS, "all", top=1, metric=metric, min_gap=0)) == 24
    assert len(jl.trace(judge, PROMPTS[0], "window", width=np.int64(1), min_gap=0))


def test_the_head_picker_takes_a_trace_of_several_components(judge):
    effects = jl.trace(judge, PROMPTS, components=EVERY, min_gap=0)
    assert "layer, head" in repr(jl.widgets.head_picker(effects, jl.attention(judge, PROMPTS[0])))
