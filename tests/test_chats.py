"""Chats, chat formats and reward models, each against transformers and PEFT."""

from dataclasses import replace

import peft
import pytest
import torch
from test_exports import saved, turns
from test_kinds_of_judge import CHAT, after, plain_ids, save_reward_model
from tokenizers.processors import TemplateProcessing
from transformers import AutoModelForSequenceClassification

import judgelab as jl
from judgelab.judges.tiny import tiny_model, tiny_tokenizer

ENDED = CHAT.replace("\n{% endfor", "</s>{% endfor")
REJECTS = (
    "{% if messages[0].role == 'system' %}{{ raise_exception('No system.') }}{% endif %}" + CHAT
)
SKIPS = CHAT.replace("in messages", "in messages if m.role != 'system'")
EARLIER = {
    "one turn": [("user", "How many doors?")],
    "several turns": [("user", "Hello."), ("assistant", "Hi."), ("user", "How many doors?")],
    "a system turn": [("system", "Be brief."), ("user", "How many doors?")],
}


def tokenizer_with(chat):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "</s>", "pad_token": "<pad>"})
    tokenizer.chat_template = chat
    return tokenizer


def saved_reward_model(folder, tokenizer, as_adapter=False):
    """The library's own model, and the arguments with which we load it."""
    model = tiny_model(num_hidden_layers=2, vocab_size=4100, pad_token_id=tokenizer.pad_token_id)
    if not as_adapter:
        return save_reward_model(folder, model, tokenizer, model.lm_head.weight[7]), {}
    for part in model, tokenizer:
        part.save_pretrained(folder)
    torch.manual_seed(0)
    classifier = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    tuned = peft.get_peft_model(classifier, peft.LoraConfig(task_type="SEQ_CLS"))
    for weight in (weight for weight in tuned.parameters() if weight.requires_grad):
        weight.data.normal_(0, 0.2)
    tuned.save_pretrained(folder.parent / "lora")
    return tuned.eval(), {"adapter": folder.parent / "lora"}


@torch.no_grad()
def own_score(model, tokenizer, chat):
    return model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item()


@pytest.mark.parametrize("as_adapter", [False, True])
def test_a_reward_model_scores_the_whole_chat_as_its_library_does(tmp_path, as_adapter):
    tokenizer = tokenizer_with(ENDED)
    model, options = saved_reward_model(tmp_path / "model", tokenizer, as_adapter)
    endings = [[("assistant", text)] for text in ("It has 4 doors.", "It has 7.")]
    chats = [[turns(*earlier, *last) for last in endings] for earlier in EARLIER.values()]
    second = [("user", "Sure?"), ("assistant", "Yes.")]  # two chats that part before their end
    chats.append([turns(*EARLIER["one turn"], *last, *second) for last in endings])
    path = saved(tmp_path, "a.jsonl", [{"chosen": a, "rejected": b} for a, b in chats])
    audit = jl.audit(path, tmp_path / "model", out=tmp_path / "out", quick=True, **options).audit
    expected = [own_score(model, tokenizer, chat) for both in chats for chat in both]
    assert audit.scores[:4][["clean", "corrupt"]].to_numpy().ravel() == pytest.approx(
        expected, abs=1e-4
    )
    assert len({round(score, 3) for score in expected}) == 8

    plan = jl.audit(path, tmp_path / "model", dry_run=True, **options).audit
    cued = next(pair for pair in plan.cued if "Sure?" in pair.corrupted)
    assert audit.judge.prompts(cued)[1].text.count("</s>") == 4  # a cue leaves the turns apart
    assert plan.prompt == audit.prompt

    pairs = jl.load_pairs(saved(tmp_path, "b.jsonl", [{"messages": a} for a, _ in chats[:3]]))
    jl.save_pairs(pairs, tmp_path / "c.jsonl")
    for loaded in pairs, jl.load_pairs(tmp_path / "c.jsonl"):
        scores = jl.score(jl.load_judge(tmp_path / "model", **options), loaded).clean.unique()
        assert scores == pytest.approx(expected[:6:2], abs=1e-4)


def test_a_classifiers_adapter_can_be_repaired(tmp_path):
    _, options = saved_reward_model(tmp_path / "model", tokenizer_with(ENDED), as_adapter=True)
    rows = [{"question": f"Box {n}?", "answer": f"It holds {n + 11}."} for n in range(24)]
    path = saved(tmp_path, "a.csv", rows)
    done = jl.repair(path, tmp_path / "model", out=tmp_path / "out", steps=2, **options)
    assert (
        0 < (done.scores.after - done.scores.before).abs().mean() < 0.1 * done.scores.before.std()
    )


def test_a_reward_model_with_no_chat_format_gets_its_eos(tmp_path, pairs):
    tokenizer = tokenizer_with(None)
    ends = [("<s>", 0), ("</s>", tokenizer.eos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A </s>", None, ends)
    model, _ = saved_reward_model(tmp_path, tokenizer)
    ids = tokenizer(f"{pairs[0].document}\n\n{pairs[0].summary}", return_tensors="pt")
    assert ids.input_ids[0, -1] == tokenizer.eos_token_id
    ours = jl.score(jl.load_judge(tmp_path), pairs[0]).clean[0]
    assert ours == pytest.approx(model(**ids).logits.item(), abs=1e-4)


@pytest.mark.parametrize("chat", [REJECTS, SKIPS])
def test_a_system_text_reaches_a_judge_whose_format_has_no_place_for_it(judge, pairs, chat):
    judge = replace(judge, tokenizer=tokenizer_with(chat)).with_template("mt-bench")
    start = f"<s>user: {judge.template.system}\n\n[Request]"
    assert judge.prompts(pairs[0])[0].text.startswith(start)


def test_a_cue_leaves_the_last_token_of_the_chat_format_whole(judge, pairs):
    tokenizer = tokenizer_with("{{ messages[-1].content }} [/INST]")
    tokenizer.add_tokens(["]["])
    judge = replace(judge, tokenizer=tokenizer).with_template("prometheus-relative")
    prompt = judge.prompts(pairs[0])[0]
    own = tokenizer.encode(prompt.text.partition("[/INST]")[0] + "[/INST]")
    assert prompt.ids[: len(own)] == own


def test_a_think_tag_in_a_users_text_opens_no_thought(tmp_path, judge, monkeypatch):
    reply = torch.tensor([judge.tokenizer.encode(" Fine.\nRating: 5")])
    monkeypatch.setattr(judge.model, "generate", lambda ids, **_: torch.cat([ids, reply], 1))
    row = {"document": "A tag.", "summary": "It is <think>", "corrupted": "It is <b>"}
    (tmp_path / "t.toml").write_text(
        'prompt = "{document} {summary}"\ncue = "\\nRating: "\nrationale = 9'
    )
    plan = jl.audit(
        saved(tmp_path, "a.csv", [row]), judge, template=tmp_path / "t.toml", dry_run=True
    )
    assert plan.audit.pairs[0].rationales == (" Fine.", " Fine.")


PAIRWISE = "{document}\nA: {answer_a}\nB: {answer_b}"


@pytest.mark.parametrize(
    ("answers", "worst_first"),
    [
        (["A>B", "A=B", "B>A"], ["B>A", "A=B", "A>B"]),
        (["A<B", "A>B"], ["A<B", "A>B"]),
        (
            ["[[B>>A]]", "[[A>B]]", "[[B>A]]", "[[A>>B]]"],
            ["[[B>>A]]", "[[B>A]]", "[[A>B]]", "[[A>>B]]"],
        ),
        (["left", "right", "neither"], ["right", "neither", "left"]),
        (["0", "1"], ["1", "0"]),
    ],
)
def test_verdicts_mean_what_they_say(answers, worst_first):
    assert jl.Template(PAIRWISE, "=", answers=answers).words == worst_first


@pytest.mark.parametrize("answers", [["B", "A"], ["A", "C", "B"], ["A>>B", "B>A"], ["1", "0", "2"]])
def test_verdicts_in_a_doubtful_order_are_refused(answers):
    with pytest.raises(ValueError, match="in that order"):
        jl.Template(PAIRWISE, "=", answers=answers)


def test_graded_verdicts_are_scored_in_steps_and_count_for_their_side(tmp_path, judge, pairs):
    answers = ["A>>B", "A>B", "A=B", "B>A", "B>>A"]
    template, pair = jl.Template(PAIRWISE, "\n", answers=answers), pairs[0]
    prob = torch.ones(5).double()
    for n, word in enumerate(answers):
        ids = plain_ids(judge, f"{pair.document}\nA: {pair.summary}\nB: {pair.corrupted}\n")
        for token in judge.tokenizer.encode(word):
            prob[n] *= after(judge, ids)[token]
            ids.append(token)
    expected = (prob @ torch.linspace(1, 0, 5).double() / prob.sum()).item()
    assert jl.score(judge.with_template(template), pair).clean[0] == pytest.approx(
        expected, abs=1e-4
    )
    path = saved(tmp_path, "a.csv", [{"prompt": "Why?", "chosen": "Yes.", "rejected": "No."}])
    scores = jl.audit(path, judge, template=template, quick=True, out=tmp_path / "out").audit.scores
    assert scores.clean_emitted[0] == [1, 1, 0.5, 0, 0][answers.index(scores.clean_verdict[0])]
