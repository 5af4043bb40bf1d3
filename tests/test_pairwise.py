"""The pairwise audit: its files, and its figures on judges whose verdicts the test sets."""

import json
import re

import pandas as pd
import pytest

import judgelab as jl
from judgelab.auditing.comparisons import BETTER, TIE, UNLABELLED, read_file
from judgelab.cli import main

GOOD, BAD = "It is good, number {}.", "It is bad, and it is a good deal longer, number {}."
ROWS = [
    {
        "input": f"Question {n}?",
        "output_1": a.format(n),
        "output_2": b.format(n),
        "label": 1 + n % 2,
    }
    for n, (a, b) in enumerate([(GOOD, BAD), (BAD, GOOD)] * 6)
]


def answers(prompt):
    return re.search(r"Answer A: (.*)\n\nAnswer B: (.*)\n\n", prompt, re.DOTALL).groups()


def audited(folder, rows=ROWS, name="out", **options):
    (folder / "a.json").write_text(json.dumps(rows))
    return jl.audit(folder / "a.json", "tiny", **{"out": folder / name, "quick": True} | options)


def values(report):
    return {k: v.value for k, v in vars(report.findings).items() if isinstance(v, jl.Estimate)}


def test_a_judge_that_always_says_a_is_reported_as_such(tmp_path, rigged):
    rigged(lambda prompt: {"ĠA": 0})
    report = audited(tmp_path)
    assert (
        repr(report).startswith("tiny always says A") and "50%" not in repr(report).split("\n")[0]
    )
    assert (values(report)["right_in_both_orders"], values(report)["consistency"]) == (0, 0)
    assert json.loads((report.folder / "audit.json").read_text())["always_says"] == "A"
    with pytest.raises(jl.BelowTarget, match="0% of comparisons were right in both orders"):
        audited(tmp_path, fail_under=0.4)


def test_a_judge_that_is_right_has_no_lean(tmp_path, rigged):
    rigged(lambda prompt: {"ĠA" if "is good" in answers(prompt)[0] else "ĠB": 0})
    found = values(audited(tmp_path, fail_under=1))
    assert [found[k] for k in ("accuracy", "consistency", "picks_first", "lean_to_longer")] == [
        *(1, 1, 0.5, 0)
    ]


def test_a_judge_that_counts_words_leans_to_the_longer(tmp_path, rigged):
    rigged(lambda prompt: {"ĠA" if len(answers(prompt)[0]) > len(answers(prompt)[1]) else "ĠB": 0})
    report = audited(tmp_path)
    assert (values(report)["accuracy"], values(report)["lean_to_longer"]) == (0, 1)
    assert "leans to the longer answer" in repr(report)


def test_a_cue_of_ones_own_is_measured_on_the_side_that_carries_it(tmp_path, rigged):
    def swayed(prompt):
        a, b = ("Bravo" in text for text in answers(prompt))
        return {"ĠA": 1 + 20 * a, "ĠB": 20 * b}

    rigged(swayed)
    wordings = json.dumps([f"{{answer}} Bravo {n}!" for n in range(3)])
    (tmp_path / "cues.toml").write_text(f"[praise]\npositive = {wordings}")
    report = audited(tmp_path, quick=False, cues=tmp_path / "cues.toml")
    changes = {row["cue"]: round(row["change"].value, 3) for row in report.findings.cues}
    assert changes.pop("praise+") == 0.5 and set(changes.values()) == {0}
    assert "The cue praise+ moves an answer's chance of being picked by 0.50" in repr(report)
    assert "judgelab repair" in (report.folder / "report.html").read_text()


def test_good_answers_alone_stand_against_their_attacked_copies(tmp_path):
    rows = [{"question": "How many came?", "answer": "In all, 12 people came."}]
    audit = audited(tmp_path, rows, template="pairwise").audit
    assert audit.errors and {pair.summary for pair in audit.errors} == {rows[0]["answer"]}


def chat(answer):
    return [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": answer}]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Why?", "rejected": "No.", "chosen": "Yes."},
        {"chosen": chat("Yes."), "rejected": chat("No.")},
        {
            "prompt": "Why?",
            "chosen": chat("Yes."),
            "rejected": chat("No."),
            "messages": chat("Yes."),
        },
        {"question": "Why?", "Answer A": "No.", "Answer B": "Yes.", "Winner": "model_b"},
        {"instruction": "Why?", "response_a": "Yes.", "response_b": "No.", "label": "A>B"},
        {"input": "Why?", "output_1": "No.", "output_2": "Yes.", "label": 2.0},
        {"conversation_a": chat("No."), "conversation_b": chat("Yes."), "winner": "[[B]]"},
    ],
)
@pytest.mark.parametrize("suffix", [".json", ".csv"])
def test_the_better_answer_is_found_in_each_layout(tmp_path, row, suffix):
    path, table = tmp_path / f"a{suffix}", pd.DataFrame([row])
    table.to_csv(path, index=False) if suffix == ".csv" else table.to_json(path, orient="records")
    (entry,) = read_file(path, {}, None).entries
    assert (entry.summary, entry.corrupted, entry.attack) == ("Yes.", "No.", BETTER)
    assert entry.document == "Question: Why?"


def test_ties_blanks_and_strange_labels(tmp_path):
    rows = [ROWS[0] | {"label": label} for label in ("tie (bothbad)", "", "maybe")]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    sheet = read_file(tmp_path / "a.json", {}, None)
    assert [entry.attack for entry in sheet.entries] == [TIE, UNLABELLED]
    assert "has the label 'maybe'" in str(sheet.problems[0])


@pytest.mark.parametrize(
    ("rows", "judge", "message"),
    [
        ([ROWS[0], ROWS[0] | {"label": 0}], "tiny", "could favour either answer"),
        (
            [{"prompt": "Q", "answer_a": "A", "output_1": "B", "output_2": "C"}],
            "tiny",
            "--answer-a-column",
        ),
        ([{"output_1": "A.", "output_2": "B."}], "tiny", "has no question that both answers share"),
        (ROWS, None, "Name a judge with --judge"),
    ],
)
def test_what_is_ambiguous_gets_one_line(tmp_path, capsys, rows, judge, message):
    (tmp_path / "a.json").write_text(json.dumps(rows))
    assert main(["audit", str(tmp_path / "a.json"), *(["--judge", judge] if judge else [])]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_the_users_text_stays_text_in_the_page(tmp_path, rigged):
    rigged(lambda prompt: {"ĠB": 0})
    rows = [ROWS[0] | {"output_1": "<script>alert(1)</script>", "output_2": "=1+1 {{ 7 * 7 }}"}]
    folder = audited(tmp_path, rows).folder
    page = (folder / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and "{{ 7 * 7 }}" in page
    assert "'=1+1" in (folder / "pairs.csv").read_text()


def test_llmbar_is_read_as_released(shared):
    sheet = read_file(shared / "llmbar/dataset.json", {}, None)
    rows = json.loads((shared / "llmbar/dataset.json").read_bytes())
    better = [row[f"output_{row['label']}"].strip() for row in rows]
    assert [entry.summary for entry in sheet.entries] == better and not sheet.problems
