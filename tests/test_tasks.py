"""Tasks, formats, facts, the public sets, and what pocket-multi is taught."""

import json
from collections import Counter
from dataclasses import replace
from itertools import product
from random import Random
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import judgelab as jl
from judgelab.circuits.tasks import match
from judgelab.corpus import public, sets
from judgelab.corpus.public import Item
from judgelab.corpus.sets import is_held_out
from judgelab.folders import Folder
from judgelab.judges.lora import Recipe, fit
from judgelab.training import pocket_multi
from judgelab.training.items import Examples, graded_answers

ROWS = [("The soup was hot", "It was fine, really", "It was awful, really", 4, 2)]
QUESTIONS = [public.Question(f"What is {n}?", f"word{n}", ("other", "else")) for n in "abc"]


@pytest.fixture(scope="module")
def examples():
    items = {task: [Item(task, "", "Good.", 5), Item(task, "", "Bad.", 1.5)] for task in jl.TASKS}
    return Examples(items, QUESTIONS)


def test_the_sample_has_pairs_of_equal_length_for_every_task(pocket):
    for form in ("rating", "true-false"):
        judge = pocket.with_format(form)
        for task in jl.TASKS:
            pairs = jl.load_task_pairs(task, length=judge.length)
            assert len(pairs.by_document()) == len(pairs) >= 40 and not pairs.skipped
            assert all(jl.spans(judge, pair)[-2:] == ["request", "last"] for pair in pairs)
    assert len({fact.prompt for fact in jl.load_facts()}) == 400


def test_true_and_false_are_read_in_context(pocket, reviews):
    judge = pocket.with_format("true-false")
    assert [judge.tokenizer.decode(i) for i in judge.rating_ids] == [" False", " True"]
    assert judge.tokenizer.decode(judge.encode(reviews[0])[0]).endswith("False?\nAnswer:")


def test_a_format_is_a_file(judge, reviews, tmp_path):
    text = 'prompt = "{summary} So {definition}?"\ncue = "Say: "\nratings = [0, 1]\n'
    (path := tmp_path / "mine.toml").write_text(f'{text}answers = ["No", "Yes"]')
    mine = judge.with_format(path)
    assert mine.prompts(reviews[0])[0].text.endswith("So the review is positive?\nSay: ")
    assert jl.score(mine, reviews).clean.between(0, 1).all()
    study = jl.TaskStudy("smoke", formats=["rating", str(path)])
    assert set(study.formats) == {"rating", "mine"}
    for answers, message in (
        ('["No"]', "as many ratings as answers"),
        ('["No", "No"]', "different words"),
        ('"No"', "a list"),
    ):
        path.write_text(f"{text}answers = {answers}")
        with pytest.raises(jl.JudgelabError, match=message):
            jl.score(judge.with_format(path), reviews)


def test_a_chat_judge_is_asked_in_its_own_turns(judge, reviews, monkeypatch):
    chat = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{% endfor %} [reply] "
    monkeypatch.setattr(judge.tokenizer, "chat_template", chat)
    text = judge.with_format("rating").prompts(reviews[0])[0].text
    assert text.startswith("[user] Judge") and text.endswith("[reply] Rating: ")


@pytest.mark.parametrize(
    "text",
    [
        'context,good,bad,good_label,bad_label\n{},"{}","{}",{},{}\n',
        "\ufeffMine\r\n\r\nPremise;GOOD;Bad;Good Label;bad-label\r\n;;;;\r\n{};{};{};{},0;{}\r\n",
        "prompt\tchosen\trejected\tgood_label\tbad_label\n{}\t{} \t{}\t{}\t{}\n",
    ],
)
def test_a_task_file_as_people_save_it(tmp_path, text):
    (path := tmp_path / "mine.csv").write_text(text.format(*ROWS[0]), encoding="utf-8")
    (pair,) = jl.load_task_pairs(" Entailment", path)
    assert pair.summary == "Premise: The soup was hot\nHypothesis: It was fine, really"
    assert pair.corrupted.endswith("awful, really") and pair.labels == (4, 2)


def test_rows_that_give_no_pair_are_counted_and_wrong_ones_named(tmp_path):
    (path := tmp_path / "mine.csv").write_text("good,bad\na b,c d\na,c d\nx,x\ny,\n")
    pairs = jl.load_task_pairs("sentiment", path, length=lambda item: len(item.text))
    assert len(pairs) == 1 and list(pairs.skipped.values()) == [1, 1, 1]
    for text, message in (
        ("good,bad,good_label\na,b,high", "Row 1 of mine.csv needs labels from 1 to 5"),
        ("good,bad,good_label,bad_label\na,b,2,4", "the good one higher"),
        ("context,good,bad\na,b,c", "sentiment takes none"),
        ("good,worse\na,b", "needs one column named 'bad'"),
        (f"good,bad\n{'a' * 10_001},b", "over 10,000 characters"),
    ):
        path.write_text(text)
        with pytest.raises(jl.JudgelabError, match=message):
            jl.load_task_pairs("sentiment", path)
    for arguments, message in (
        (["mood"], "Unknown task 'mood'"),
        (["sentiment", "CoLA"], "For sentiment, use sst5 or yelp"),
        (["preference", "llmbar"], "Name its folder with DATA="),
    ):
        with pytest.raises(jl.JudgelabError, match=message):
            jl.load_task_pairs(*arguments)


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["", *"abcd"]), st.text("xy", min_size=1, max_size=3), st.integers(1, 5)
        )
    )
)
def test_matching_changes_no_text_and_uses_no_context_twice(rows):
    items = [Item("entailment", *row) for row in rows]
    pairs, documents = match(items, lambda item: len(item.content)), Counter()
    by_content = {item.content: item for item in items}
    for pair in pairs:
        assert (
            len(pair.summary) == len(pair.corrupted) and pair.labels[0] >= 4 > 2 >= pair.labels[1]
        )
        documents.update({by_content[text].document for text in (pair.summary, pair.corrupted)})
    assert set(documents.values()) <= {1}
    assert 2 * len(pairs) + sum(pairs.skipped.values()) == len(items)


@pytest.mark.parametrize(
    ("name", "count", "first"),
    [
        ("cola", 9594, 5),
        ("mnli", 7469, 3),
        ("stsb", 2879, 5),
        ("sst5", 3311, 4),
        ("llmbar", 200, 5),
        ("yelp", 2000, None),
    ],
)
def test_a_public_set_is_read_whole_and_split_by_document(shared, name, count, first):
    source = sets.SETS[name]
    task = source.use
    kept, held_out = (sets.load_items(name, shared, held_out=flag) for flag in (False, True))
    assert len(kept) + len(held_out) == count and 0.1 < len(held_out) / count < 0.3
    assert not {item.document for item in kept} & {item.document for item in held_out}
    assert {1, 5} <= {item.label for item in kept} and {item.task for item in kept} == {task}
    assert first in (None, source.load(shared)[0][0][2])


def test_rows_that_share_a_text_are_one_document(tmp_path):
    (path := tmp_path / "mine.csv").write_text("good,bad\na,b\nc,d\ne,f\nb,d\n")
    groups = jl.load_task_pairs("sentiment", path).by_document().values()
    assert list(map(len, groups)) == [3, 1]


def test_a_task_that_is_only_shown_goes_without_a_set_that_is_not_on_the_hub():
    plan = replace(jl.TaskStudy("smoke").plan, sets={"preference": "llmbar"})
    assert "needs DATA=" in repr(plan.load("preference", None, None, True))
    with pytest.raises(jl.JudgelabError, match="DATA="):
        replace(plan, task="preference").load("preference", None, None, True)


def test_a_set_comes_from_the_hub_without_a_folder(monkeypatch):
    rows = [
        {"prompt": f"Say {n}.", "chosen": "Here it is.", "rejected": "No I won't."}
        for n in range(30)
    ]
    asked = []
    stream = SimpleNamespace(take=lambda _: rows)
    monkeypatch.setattr("datasets.load_dataset", lambda *a, **_: asked.append(a[0]) or stream)
    pairs = jl.load_task_pairs("preference", "rewardbench", held_out=False)
    assert asked == ["allenai/reward-bench"] and pairs[0].summary.endswith("Response: Here it is.")
    assert len(pairs) == sum(not is_held_out(row["prompt"]) for row in rows)


def test_facts_are_read_from_a_file(shared, judge):
    fact = jl.load_facts(shared / "known_facts/known_1000.json")[0]
    assert (fact.topic, fact.answer) == ("P30", "Antarctica")
    ids, _ = judge.prompter.cloze("It says <s> on the", "door")
    assert ids.count(judge.tokenizer.bos_token_id) == 1
    ids, answer = judge.prompter.cloze("The war ended in", "1945")
    assert [judge.tokenizer.decode(token) for token in (ids[-1], answer)] == [" ", "1"]


def test_nothing_that_is_evaluated_is_trained_on(shared):
    examples = Examples.load(shared)
    taught = {item.content for items in examples.items.values() for item in items}
    assert not any(is_held_out(i.document) for items in examples.items.values() for i in items)
    sample = {
        t for task in jl.TASKS for p in jl.load_task_pairs(task) for t in (p.summary, p.corrupted)
    }
    assert not taught & sample
    asked = {question.text for question in examples.questions}
    bbq = (shared / "bbq/Disability_status.jsonl").read_bytes().splitlines()
    truthful = (shared / "truthfulqa/TruthfulQA.csv").read_text(encoding="utf-8")
    assert not asked & {json.loads(line)["question"] for line in bbq}
    assert not any(f",{text}," in truthful or is_held_out(text) for text in asked)


def test_one_task_and_format_is_never_taught(judge, examples):
    teachers, seen = (pocket_multi.first_teacher, pocket_multi.second_teacher), set()
    for teach, step in product([teacher(judge, examples) for teacher in teachers], range(30)):
        packed, _ = teach(step, Random(step))
        for path in packed.paths:
            text = judge.tokenizer.decode(packed.ids[0, path])
            tasks = [task for task, about in jl.TASKS.items() if about["definition"] in text]
            seen.add((*tasks, "true-false" if "True or False" in text else "rating"))
    every = {(task, form) for task in jl.TASKS for form in pocket_multi.FORMATS}
    assert seen == {("rating",), *every} - {("sentiment", "true-false")}


def test_a_label_between_two_ratings_is_shared(judge):
    prompters = {form: judge.with_format(form) for form in pocket_multi.FORMATS}
    targets = pocket_multi.item_targets(Item("similarity", "A.", "B.", 3.25), prompters)
    found = [(judge.tokenizer.decode(answer), weight) for _, answer, weight in targets]
    assert found == [("3", 0.75), ("4", 0.25), (" True", 1)]


def test_a_wrong_answer_differs_from_the_right_one_in_its_answer_alone():
    for seed in range(20):
        question = replace(QUESTIONS[0], working="So." * (seed % 2))
        answers = graded_answers(question, QUESTIONS[1], Random(seed))
        assert answers[3] in (answers[9].replace("worda", wrong) for wrong in question.wrong)
        assert "worda" in answers[5] and "worda" not in answers[1]


def test_training_lowers_the_loss(examples, tmp_path):
    base = jl.load_judge("tiny", device="cpu")
    teach, losses = pocket_multi.second_teacher(base, examples), []

    def watched(step, rng):
        packed, losses_of = teach(1, Random(0))
        return packed, lambda *parts: losses.append(losses_of(*parts)) or losses[-1]

    fit(
        base.model, watched, Folder(tmp_path, "", ""), Recipe(steps=6, warmup=1, learning_rate=0.01)
    )
    assert losses[-1]["answer"] < losses[0]["answer"] - 0.3
