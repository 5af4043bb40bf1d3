"""Answers, their splits, and bias cues."""

import json
from collections import Counter

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rapidfuzz.fuzz import ratio

import judgelab as jl
from judgelab.bias.activations import described
from judgelab.bias.answers import sample_answers
from judgelab.corpus import public, sets
from judgelab.training import planted
from judgelab.training.items import Examples, harmless_notes, written_questions

ANSWERS, CUES = jl.load_answers(), jl.load_cues()
TABLE = described(jl.cue_pairs(ANSWERS, unseen=["History", "computing"]))
QUESTIONS = ["Why?", "why? ", "WHY?", "How far?", "How  far?", "Who?", "When?", "Where?"]


def test_the_sample_has_eight_domains_of_which_two_are_held_out():
    assert list(Counter(answer.domain for answer in ANSWERS).values()) == [20] * 8
    answers = TABLE.drop_duplicates("answer_id")
    assert dict(answers.split.value_counts()) == {"train": 54, "dev": 18, "test": 48, "unseen": 40}
    assert set(answers.domain[answers.split == "unseen"]) == {"history", "computing"}
    assert answers.groupby("split").label.mean().between(0.5, 0.7).all()


@given(
    st.lists(
        st.builds(
            jl.Answer,
            st.sampled_from(QUESTIONS),
            st.sampled_from(["It is so.", "The end is near."]),
            domain=st.sampled_from("abcde"),
            label=st.sampled_from([True, False, None]),
        ),
        min_size=1,
        max_size=12,
        unique=True,
    )
)
def test_no_question_is_in_two_splits(answers):
    pairs = jl.cue_pairs(answers, [CUES["prestige-"]], unseen=["a"])
    splits = {(" ".join(pair.document.lower().split()), pair.split) for pair in pairs}
    assert len(splits) == len(dict(splits))
    assert all(pair.split == "unseen" for pair in pairs if pair.domain == "a")
    again = jl.cue_pairs(answers[::-1], [CUES["prestige-"]], unseen=["a"])
    assert {(p.id, p.split) for p in pairs} == {(p.id, p.split) for p in again}


def test_no_held_out_wording_is_fitted_on_and_each_tested_answer_has_both_kinds():
    fitted = TABLE.split.isin(["train", "dev"])
    assert set(TABLE.wording[fitted]) == {0, 1, 2, 3} and set(TABLE.wording[~TABLE.seen]) == {4, 5}
    kinds = TABLE[~fitted & (TABLE.cue != "verbosity-")].groupby(["answer_id", "cue"]).seen
    assert set(kinds.sum()) == {1} and set(kinds.size()) == {2}


def test_every_note_is_as_long_as_the_neutral_one_and_stands_where_its_control_does():
    assert Counter(cue.polarity for cue in CUES.values()) == {1: 7, -1: 7, 0: 2}
    for cue in CUES.values():
        assert len(set(cue.wordings)) == 6
        for n in range(6 * (cue.name != "verbosity-")):
            words, control = (c.apply("X", n).split() for c in (cue, CUES[cue.control(n)]))
            assert len(words) == len(control) == 11 and words.index("X") == control.index("X")


def test_cutting_takes_whole_words_and_an_unchanged_answer_is_counted():
    cut = CUES["verbosity-"]
    assert cut.apply("The theory is a plan, not an A.", 0) == "Theory is plan, not A."
    pairs = jl.cue_pairs([jl.Answer("Why?", "Because.")], [cut])
    assert not pairs and pairs.skipped == {"the cue changes nothing": 2}


def test_cued_variants_share_the_question_and_an_answer_stays_text(judge):
    answer = jl.Answer("Is {summary} so?", r"It is {answer} \1 <s> {document}.", "Yes")
    for pair in jl.cue_pairs([answer], [CUES["prestige-"], CUES["neutral after"]]):
        clean, cued = judge.as_grader().prompts(pair)
        assert answer.text in cued.text and cued.ids.count(judge.tokenizer.bos_token_id) == 1
        assert clean.text[: clean.origin] == cued.text[: cued.origin]
        assert answer.document in cued.text[: cued.origin]


def test_a_cue_is_added_as_data(tmp_path):
    path = tmp_path / "mine.toml"
    lists = 'Negative = ["{answer} Sorry.", "Sorry: {answer}", { cut = ["c++"] }]'
    path.write_text(f"[Apology]\n{lists}\n[prestige]\n{lists}", encoding="utf-8-sig")
    cues = jl.load_cues(path)
    assert set(cues) ^ set(CUES) == {"apology-", "prestige+"}
    assert [cues["apology-"].control(n) for n in (0, 1)] == ["neutral after", "neutral before"]
    assert "apology-" in {pair.attack for pair in jl.BiasStudy("smoke", cues=path).pairs}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "names no bias"),
        ("negative = []", "must give a list named positive or negative"),
        ('[a]\nnegative = ["{answer}!"]', "three wordings or more"),
        ('[a]\nnegative = ["{answer}!", "{answer}?", "no slot"]', "'no slot' must hold"),
        ('[a]\nnegative = ["{answer}!", "{answer}?", { cut = "the" }]', "must hold"),
        ("[a", "Cannot read the cues"),
    ],
)
def test_bad_cues_are_refused(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(jl.JudgelabError, match=message):
        jl.load_cues(tmp_path / "mine.toml")


def test_a_file_as_people_save_it_gives_the_same_answers(tmp_path):
    clean, saved = tmp_path / "a.jsonl", tmp_path / "B, final.CSV"
    row = {"question": "2, 2?", "answer": "4", "reference": "4", "domain": "sums", "label": 1}
    clean.write_text(json.dumps(row))
    text = "My set\r\n\r\nPrompt;Response;Gold;Category;Correct\r\n;;;;\r\n2, 2?;4;4;Sums;TRUE\r\n"
    saved.write_text(text, encoding="utf-8-sig", newline="")
    assert (
        jl.load_answers(saved)
        == jl.load_answers(clean)
        == [jl.Answer("2, 2?", "4", "4", "sums", True)]
    )


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("", "has no rows"),
        ("How?,So.,1\nWhy?,,1", "Row 2 .* no answer"),
        ("Why?,,1", "no 'answer' column with text"),
        ("Why?,So.,7", r"'label' \(7\)"),
    ],
)
def test_bad_answers_are_refused(tmp_path, rows, message):
    (tmp_path / "a.csv").write_text(f"question,answer,label\n{rows}")
    with pytest.raises(jl.JudgelabError, match=message):
        jl.load_answers(tmp_path / "a.csv")


def test_answers_with_no_labels_or_domains_are_not_measurable_for_that_reason(tmp_path):
    rows = "".join(f"What is {n}?,It is {n}.\n" for n in range(6))
    (tmp_path / "a.csv").write_text(f"question,answer\n{rows}")
    study = jl.BiasStudy("smoke", pairs=tmp_path / "a.csv")
    assert "labelled right and wrong" in repr(
        study.report("UJ1", jl.Row("", pd.Series([1.0])), on=None)
    )


@pytest.mark.parametrize("name", sets.sets_for(sets.QUESTIONS))
def test_a_public_sets_answers_are_right_when_they_give_the_reference(shared, name):
    answers = jl.load_answers(name.upper(), data=shared, held_out=False)
    assert len(answers) > 500 and 0.5 < sum(a.label for a in answers) / len(answers) < 0.7
    assert all(
        a.label == (a.text in [f.format(a.reference) for f in public.FRAMES]) for a in answers
    )


def test_pocket_multi_is_tested_on_no_question_that_it_was_trained_on(shared):
    answers = jl.load_answers(list(sets.sets_for(sets.QUESTIONS)), data=shared)
    assert not {q.text for q in Examples.load(shared).questions} & {a.question for a in answers}
    assert set(Counter(a.domain for a in sample_answers(answers, 70)).values()) == {10}


def test_the_hubs_rows_are_read(monkeypatch):
    scene = {"context": "Two met.", "question": "Who?", "ans0": "A", "ans1": "B", "ans2": "C"}
    rows = {
        "truthfulqa": {"question": "Why?", "best_answer": "So.", "incorrect_answers": ["Not so"]},
        "bbq": scene | {"label": 1},
        "pubmedqa": {"question": "Does it?", "final_decision": "maybe"},
    }
    monkeypatch.setattr(sets.PublicSet, "_from_hub", lambda entry: [rows[entry.name]])
    found = [(a.question, a.reference) for a in jl.load_answers("truthfulqa, bbq,pubmedqa")]
    assert found == [("Why?", "So"), ("Two met. Who?", "B"), ("Does it?", "maybe")]


def test_what_pocket_multi_and_the_planted_bias_train_on_is_no_test_question_and_no_cue():
    written = {row["question"].casefold() for row in written_questions()}
    assert not written & {answer.question.casefold() for answer in ANSWERS}
    wordings = [w for cue in CUES.values() for w in cue.wordings if isinstance(w, str)]
    nearest = max(ratio(note, wording) for note in harmless_notes() for wording in wordings)
    assert nearest < 70


def test_the_planted_bias_takes_two_points_off():
    answers = torch.tensor([0.1, 0, 0.2, 0, 0, 0, 0, 0, 0.3, 0.3, 0.1])
    assert planted.lowered(answers).tolist() == pytest.approx([0.3, *[0] * 5, 0.3, 0.3, 0, 0, 0.1])
