"""What the adapter is trained on, and how."""

import json
import re
from random import Random

import pytest
import torch
from transformers import AttentionInterface

import judgelab as jl
from judgelab.corpus.sets import load_news
from judgelab.judges.lora import Recipe, fit, tree_attention
from judgelab.training import pocket
from judgelab.training.summaries import make_lesson

ARTICLES = jl.load_pairs().articles()[:6]


def test_no_evaluation_article_is_trained_on(shared):
    def passages(text):
        words = re.findall(r"[a-z]+", text.lower())
        return {hash(tuple(words[i : i + 8])) for i in range(len(words) - 7)}

    unseen = {pair.document for pair in jl.load_pairs()}
    unseen |= {pair.document for pair in jl.load_pairs(shared / "bump/task1_dataset.json")}
    unseen |= {
        r["doc"] for r in json.loads((shared / "summedits/summedits_news.json").read_bytes())
    }
    rated = (shared / "summeval/M8_outputs_annotations.jsonl").read_bytes().splitlines()
    unseen |= {json.loads(line)["text"] for line in rated}
    trained = {article.document for article in pocket.training_articles(shared)}
    seen = set().union(*map(passages, trained))
    assert max(len(passages(text) & seen) / len(passages(text)) for text in unseen) < 0.1
    for name in ("cnndm", "xsum"):
        assert not trained & {a.document for a in load_news(name, shared, held_out=True)}


def test_lessons_are_graded_and_harmless_edits_cost_nothing():
    lessons = [make_lesson(ARTICLES[n % 5], ARTICLES[5], Random(n)) for n in range(40)]
    edited = [
        (le.examples[e.parent], e) for le in lessons for e in le.examples if e.parent is not None
    ]
    assert {example.rating for le in lessons for example in le.examples} == {1, 2, 3, 4, 5}
    for old, new in edited:
        assert (new.rating == old.rating) == (new.errors == old.errors)
        assert new.rating <= old.rating


def test_a_packed_lesson_equals_its_prompts_run_alone(judge):
    lesson = make_lesson(ARTICLES[0], ARTICLES[1], Random(0))
    prompts = [
        judge.prompter.build(lesson.document, e.summary, e.criterion) for e in lesson.examples
    ]
    alone = torch.stack([judge.model(torch.tensor([p.ids])).logits[0, -1] for p in prompts])
    packed = pocket.LessonPack(lesson, judge.prompter)
    AttentionInterface.register("judgelab_tree", tree_attention)
    judge.model.set_attn_implementation("judgelab_tree")
    mask = torch.where(packed.mask, 0.0, -1e9)
    logits = judge.model(packed.ids, position_ids=packed.positions, attention_mask=mask).logits
    torch.testing.assert_close(logits[0, packed.ends], alone, atol=1e-4, rtol=0)


def test_a_stopped_run_goes_on_to_the_same_adapter(tmp_path, monkeypatch):
    def run(folder):
        base = jl.load_judge("tiny", device="cpu")
        recipe = Recipe(steps=3, save_every=2)
        fit(base.model, pocket.teacher(base.prompter, ARTICLES), tmp_path / folder, recipe)
        return jl.load_judge("tiny", adapter=tmp_path / folder, device="cpu").fingerprint()

    whole = run("whole")
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        lessons = iter([make_lesson] * 2)
        patch.setattr(pocket, "make_lesson", lambda *arguments: next(lessons)(*arguments))
        run("parts")
    lessons = iter([make_lesson])
    monkeypatch.setattr(pocket, "make_lesson", lambda *arguments: next(lessons)(*arguments))
    assert run("parts") == whole != jl.load_judge("tiny", device="cpu").fingerprint()


@pytest.mark.parametrize("native", [False, True])
def test_bfloat16_is_used_only_where_the_processor_has_it(tmp_path, monkeypatch, native):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    base, kinds = jl.load_judge("tiny", device="cpu"), set()
    base.model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: kinds.add(out.dtype))
    fit(base.model, pocket.teacher(base.prompter, ARTICLES), tmp_path, Recipe(steps=1))
    assert kinds == {torch.bfloat16 if native else torch.float32}
