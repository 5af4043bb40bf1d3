"""Pairwise judges, reward models and wide scales, each against plain transformers."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForSequenceClassification

import judgelab as jl
from judgelab.judges.spelling import Spelling
from judgelab.judges.tiny import tiny_model

bare = partial(jl.Template, omits_document=True)
both_engines = pytest.mark.parametrize("engine", ["replay", "hooks"])
CHAT = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% if enable_thinking %} <think>{% endif %}"
    "{% endif %}"
)


def after(judge, ids):
    return judge.model(torch.tensor([ids])).logits[0, -1].double().softmax(-1)


def plain_ids(judge, text):
    return [0, *judge.tokenizer.encode(text, add_special_tokens=False)]


@both_engines
@pytest.mark.parametrize("answers", [["A", "B"], ["A", "B", "tie"], ["A", "tie", "B"]])
def test_a_pairwise_score_is_the_chance_of_the_first_in_each_order(judge, pairs, answers, engine):
    template = jl.Template("{document}\nA: {answer_a}\nB: {answer_b}", "\nBest:\n", answers=answers)
    scores = jl.score(judge.with_template(template), pairs, engine=engine)
    for pair, row in zip(pairs, scores.itertuples(), strict=True):
        texts = pair.summary, pair.corrupted
        for (a, b), ours in (texts, row.clean), (texts[::-1], row.corrupt):
            prob = after(judge, plain_ids(judge, f"{pair.document}\nA: {a}\nB: {b}\nBest:\n"))
            p = {word: prob[judge.tokenizer.encode(word)[0]].item() for word in answers}
            assert ours == pytest.approx((p["A"] + p.get("tie", 0) / 2) / sum(p.values()), abs=1e-4)


@pytest.mark.parametrize("at", ["last", "edit"])
def test_the_swap_is_traced_alike_on_both_engines(judge, pairs, at):
    judge = judge.with_template("pairwise")
    fast, plain = (jl.trace(judge, pairs, at, min_gap=0, engine=e) for e in ("replay", "hooks"))
    assert fast.patched.to_numpy() == pytest.approx(plain.patched, abs=1e-4, nan_ok=True)
    assert (fast.patched - fast.corrupt).abs().max() > 1e-3


def test_an_answer_that_looks_like_a_field_stays_text(judge):
    pair = jl.Pair("p", "d", "Q {answer_a}", "one {answer_b} <s>", "two {document}")
    prompt = judge.with_template("pairwise").prompts(pair)[0]
    assert "Q {answer_a}\n\nAnswer A: one {answer_b} <s>\n\nAnswer B: two {document}" in prompt.text
    assert prompt.ids.count(0) == 1


def whole_answer(judge, ids, word, onward):
    """Its tokens' joint probability, times that of a next token that is none of `onward`."""
    total = 1.0
    for token in judge.tokenizer.encode(word, add_special_tokens=False):
        total, ids = total * after(judge, ids)[token].item(), [*ids, token]
    return total * (1 - after(judge, ids)[onward].sum().item())


@pytest.fixture
def numeric(judge):
    """A random judge whose digits are often likely, so that what ends a number matters."""
    head, digits = judge.model.lm_head, judge.tokenizer.convert_tokens_to_ids([*"0123456789."])
    head.weight[[n for n in range(head.out_features) if n not in digits]] = 0
    head.weight[digits] *= 4
    return judge, digits


@both_engines
def test_a_scale_of_100_is_scored_by_whole_answers(numeric, pairs, engine):
    judge, digits = numeric
    judge = judge.with_template(bare("{summary}", "\nScore:\n", scale=[0, 100]))
    ids = plain_ids(judge, f"{pairs[0].summary}\nScore:\n")
    prob = np.array([whole_answer(judge, ids, str(n), digits[:10]) for n in range(101)])
    (row,) = jl.emitted(judge, pairs[0], engine=engine).itertuples()
    assert row.clean == pytest.approx(prob @ np.arange(101) / prob.sum(), abs=1e-4)
    assert row.clean_emitted == prob.argmax() and row.rating_mass <= prob.sum() * 1.0001


def test_a_decimal_counts_in_each_way_to_write_it(numeric, pairs):
    judge, digits = numeric
    judge = judge.with_template(bare("{summary}", "\n=", scale=[0.0, 1.0], step=0.25))
    ways = [["0", "0.0", "0.00"], ["0.25"], ["0.5", "0.50"], ["0.75"], ["1", "1.0", "1.00"]]
    ids = plain_ids(judge, f"{pairs[0].summary}\n=")
    prob = np.array(
        [sum(whole_answer(judge, ids, w, digits[: 10 + (len(w) == 1)]) for w in x) for x in ways]
    )
    expected = prob @ [0, 0.25, 0.5, 0.75, 1] / prob.sum()
    assert jl.score(judge, pairs[0]).clean[0] == pytest.approx(expected, abs=1e-5)


def test_labels_that_share_a_first_token_are_told_apart_and_stored_apart(judge, pairs):
    def scored(*answers):
        asked = judge.with_template(bare("{summary}", "\n", False, [0, 1, 2], answers=[*answers]))
        return jl.score(asked, pairs[0]).clean[0]

    words = "not good", "not bad", "fine"
    ids = plain_ids(judge, f"{pairs[0].summary}\n")
    prob = np.array([whole_answer(judge, ids, word, []) for word in words])
    assert scored(*words) == pytest.approx(prob @ [0, 1, 2] / prob.sum(), abs=1e-4)
    assert scored("not bad", "not good", "fine") != scored(*words)


@given(st.sets(st.lists(st.integers(0, 3), min_size=1, max_size=3).map(tuple), min_size=2))
def test_whole_answers_and_the_rest_share_all_the_probability(answers):
    spelling = Spelling([[tokens] for tokens in sorted(answers)])
    logits = torch.randn(len(spelling.prefixes), 6, generator=torch.Generator().manual_seed(0))
    assert spelling.log_probs(logits).exp().sum() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("method", [jl.trace, jl.lens, jl.knockout, jl.edge_scores, jl.attention])
def test_patches_refuse_a_wide_scale(judge, reviews, method):
    judge = judge.with_template(bare("{summary}", "=", scale=[0, 100]))
    with pytest.raises(jl.JudgelabError, match="serves scores and audits alone"):
        method(judge, reviews[0], **({} if method is jl.attention else {"min_gap": 0}))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scale": [100, 0]}, "must rise"),
        ({"scale": [0, 10**9]}, "up to 1,001"),
        ({"scale": [0, 1], "step": 0.3}, "equal steps"),
        ({"scale": "0-100"}, "lowest and its highest"),
        ({"scale": [0, 100], "ratings": [0, 1]}, "not both"),
        ({"thinking": True}, "needs chat"),
    ],
)
def test_a_bad_scale_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        bare("{summary}", "=", **settings)


def test_an_audit_on_a_wide_scale_skips_what_needs_patches(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\nHow many?,There are 12 in all.")
    (tmp_path / "a.toml").write_text('prompt = "{question} {answer}"\ncue = "="\nscale = [0, 20]')
    report = jl.audit(tmp_path / "a.csv", "tiny", template=tmp_path / "a.toml", out=tmp_path / "o")
    assert report.audit.judge.is_spelled_out and report.findings.pass_at == 11
    assert json.loads((report.folder / "audit.json").read_text())["template"]["ratings"][-1] == 20


def test_a_judge_thinks_only_if_its_template_says_so(judge, pairs, monkeypatch):
    judge = replace(judge, tokenizer=jl.load_judge("tiny").tokenizer)
    judge.tokenizer.chat_template = CHAT
    thought = judge.tokenizer.encode(" It says 3.</think> Score: 9", add_special_tokens=False)

    def generate(prompt, stopping_criteria, **_):
        for token in thought:
            prompt = torch.cat([prompt, torch.tensor([[token]])], 1)
            if stopping_criteria[0](prompt):
                return prompt

    monkeypatch.setattr(judge.model, "generate", generate)
    for thinking, middle in (False, ""), (True, " <think> It says 3.</think>\n\n"):
        asked = judge.with_template(bare("{summary}", "Score:\n", True, thinking=thinking))
        ids = judge.tokenizer.encode(f"<s>user: {pairs[0].summary}\n<s>assistant:{middle}Score:\n")
        prob = after(judge, ids)[asked.rating_ids]
        expected = (prob @ torch.arange(1.0, 6).double() / prob.sum()).item()
        assert jl.score(asked, pairs[0]).clean[0] == pytest.approx(expected, abs=1e-4)


def save_reward_model(folder, model, tokenizer, head):
    config = type(model.config).from_dict(model.config.to_dict() | {"num_labels": 1})
    config.num_labels, config.pad_token_id = 1, tokenizer.pad_token_id
    classifier = AutoModelForSequenceClassification.from_config(config, dtype=torch.float32)
    classifier.base_model.load_state_dict(model.base_model.state_dict())
    classifier.score.weight.data = head[None].clone()
    for part in classifier, tokenizer:
        part.save_pretrained(folder)
    return classifier.eval()


@both_engines
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3"])
@pytest.mark.parametrize("chat", [None, CHAT, CHAT.replace("\n{% endfor", "<s>{% endfor")])
def test_a_reward_models_score_is_that_of_transformers(tmp_path, pairs, family, chat, engine):
    tokenizer, model = jl.load_judge("tiny").tokenizer, tiny_model(family, num_hidden_layers=2)
    tokenizer.chat_template, tokenizer.pad_token = chat, "<s>"  # so a chat may end in padding
    classifier = save_reward_model(tmp_path, model, tokenizer, model.lm_head.weight[7])
    pair, judge = pairs[0], jl.load_judge(tmp_path)
    turns = [{"role": "user", "content": pair.document}]
    turns.append({"role": "assistant", "content": pair.summary})
    text = f"{pair.document}\n\n{pair.summary}"
    text = tokenizer.apply_chat_template(turns, tokenize=False) if chat else text
    expected = classifier(**tokenizer(text, return_tensors="pt")).logits.item()
    assert jl.score(judge, pair, engine=engine).clean[0] == pytest.approx(expected, abs=1e-4)


def test_a_head_of_two_unembedding_rows_is_traced_as_their_logit_difference(tmp_path, pocket):
    low, *_, high = pocket.rating_ids
    rows = pocket.model.lm_head.weight
    save_reward_model(tmp_path, pocket.model, pocket.tokenizer, rows[high] - rows[low])
    reward = jl.load_judge(tmp_path, template="pocket", device="cpu")
    pair = jl.Pair("p", "d", "It shuts for six weeks.", "It is six weeks.", "It is nine weeks.")
    for method in jl.trace, jl.knockout:
        ours = method(reward, pair, min_gap=0)
        theirs = method(pocket, pair, metric=lambda z: z[high] - z[low], min_gap=0)
        assert ours.patched.to_numpy() == pytest.approx(theirs.patched, abs=1e-4)
    assert ours.clean[0] - ours.corrupt[0] > 0.5


@pytest.fixture
def reward(tmp_path, tokenizer):
    model = tiny_model(num_hidden_layers=2)
    save_reward_model(tmp_path / "reward", model, tokenizer, model.lm_head.weight[7])
    return tmp_path / "reward"


def test_a_reward_model_detects_what_outdoes_95_percent_of_harmless_edits(tmp_path, reward):
    articles = jl.load_pairs().articles()[:12]
    rows = [{"document": a.document[:200], "summary": a.summary} for a in articles]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    report = jl.audit(tmp_path / "a.json", reward, out=tmp_path / "out")
    errors, harmless, found = (
        *map(report.audit.of, ("error", "harmless")),
        report.findings.detection,
    )
    bar = np.quantile((harmless.clean - harmless.corrupt).abs(), 0.95, method="higher")
    drops = (errors.clean - errors.corrupt > bar).sum()
    assert found["tested"] == len(errors) > found["dropped"] == drops > 0


def test_a_reward_model_reads_the_bare_question_and_each_of_two_answers(tmp_path, reward):
    row = {"prompt": "How many are there?", "chosen": "There are 12.", "rejected": "No\nidea."}
    (tmp_path / "a.json").write_text(json.dumps([row]))
    audit = jl.audit(tmp_path / "a.json", reward, out=tmp_path / "out", quick=True).audit
    texts = [prompt.text for prompt in audit.judge.prompts(audit.errors[0])]
    assert texts == [f"How many are there?\n\n{row[side]}" for side in ("chosen", "rejected")]


def test_what_a_reward_model_cannot_do_is_refused(reward, judge, pairs):
    model = jl.load_judge(reward)
    with pytest.raises(jl.JudgelabError, match="no tokens for a lens"):
        jl.lens(model, pairs)
    with pytest.raises(jl.JudgelabError, match="scores one text at a time"):
        jl.score(model.with_template("pairwise"), pairs)
    with pytest.raises(jl.JudgelabError, match="is for a reward model"):
        jl.score(judge.with_template("reward"), pairs)
