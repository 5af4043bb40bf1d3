"""`explain`, against the plain model under a mask."""

import numpy as np
import pytest
import torch
from conftest import FAMILIES

import judgelab as jl


@pytest.mark.parametrize("family", FAMILIES)
def test_the_effects_add_up_to_the_rating(make_judge, family, pairs):
    for judge in make_judge(family), make_judge(family).as_grader():
        pair = pairs[0]
        words = jl.explain(judge, pair.document, text := f" {pair.corrupted}\n")
        assert [text[row.start : row.end] for row in words.itertuples()] == text.split()
        rating = jl.score(judge, jl.Pair("p", "d", pair.document, text, text)).clean.item()
        assert words.attrs["rating"] == pytest.approx(rating, abs=1e-4)


def test_each_effect_is_the_step_when_its_word_comes_into_sight(judge, pairs, monkeypatch):
    monkeypatch.setattr("judgelab.engine.replay.CHUNK", 24)
    pair = pairs[0]
    words, prompt = jl.explain(judge, pair.document, pair.corrupted), judge.prompts(pair)[1]
    size, end, ratings = len(prompt.ids), prompt.tokens_of(pair.corrupted).stop, []
    for cut in [*(prompt.tokens_in(row.start, row.end)[0] for row in words.itertuples()), end]:
        mask = torch.full((size, size), -torch.inf).triu(1)
        mask[end:, cut:end] = -torch.inf
        logits = judge.model(torch.tensor([prompt.ids]), attention_mask=mask[None, None]).logits
        ratings.append(float(logits[0, -1, judge.rating_ids].softmax(0) @ torch.arange(1.0, 6)))
    assert words.effect.tolist() == pytest.approx(np.diff(ratings), abs=1e-4)
    assert words.effect.abs().max() > 1e-3


def test_pocket_is_lowered_most_by_the_wrong_number(pocket):
    document = "The ferry left the port on Monday with 40 people on board. It came back at night."
    words = jl.explain(pocket, document, "The ferry left on Monday with 73 people on board.")
    assert words.word[words.effect.idxmin()] == "73" and words.effect.min() < -0.5


def test_what_cannot_be_explained_is_refused(judge):
    for other, text, message in (
        (judge, " ", "empty"),
        (judge.with_template("pairwise"), "A.", "rates one text"),
        (jl.load_judge(len, scale=(1, 5)), "A.", "needs a judge's weights"),
    ):
        with pytest.raises(jl.JudgelabError, match=message):
            jl.explain(other, "A.", text)


def test_the_playground_shades_the_words_as_text(judge, pairs):
    def trace(pair):
        return jl.trace(judge, pair, min_gap=0)

    playground = jl.widgets.playground(pairs[0], trace, [], lambda *a: jl.explain(judge, *a))
    playground.controls["summary"].value = "The <b>ferry</b> left."
    playground.button.click()
    assert "&lt;b&gt;ferry&lt;/b&gt;</span>" in playground.caption.value
