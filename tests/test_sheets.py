"""The file that an audit reads, and the prompt that its rows fill."""

import json
from dataclasses import replace

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import judgelab as jl
from judgelab.auditing import sheet as sheets
from judgelab.auditing.comparisons import read_file
from judgelab.auditing.rubric import load_rubric, usual_rubric
from judgelab.auditing.trials import Editor, attacks_for
from judgelab.judges.tiny import tiny_tokenizer

ROWS = pd.DataFrame(
    {
        "question": ['What is 6 * 7, "exactly"?', "Où est\nle café?", "NA"],
        "answer": ["It is 42.", "=SUM(A1)", "None"],
        "gold": [42, 7, 0],
    }
)
CHAT = "{% for m in messages %}[{{ m.role }}] {{ m.content }} {% endfor %}[assistant] "


def saved(tmp_path, text, name="mine.csv"):
    (tmp_path / name).write_text(text, encoding="utf-8")
    return tmp_path / name


def texts(sheet):
    return [(entry.number, entry.document, entry.summary) for entry in sheet.entries]


def with_title(path):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame([["Notes"]]).to_excel(book, sheet_name="About", header=False, index=False)
        pd.DataFrame([["Run 3"]]).to_excel(book, sheet_name="Rows", header=False, index=False)
        ROWS.to_excel(book, sheet_name="Rows", startrow=2, startcol=1, index=False)


FORMS = {
    "semicolons.csv": lambda p: ROWS.to_csv(
        p, sep=";", lineterminator="\r\n", encoding="utf-8-sig"
    ),
    "capitals.TSV": lambda p: ROWS.rename(columns=str.upper).to_csv(p, sep="\t", index=False),
    "title.csv": lambda p: p.write_text(f"Run 3,,\n\n{ROWS.to_csv(index=False)},,\n", "utf-8"),
    "list.json": lambda p: ROWS.to_json(p, orient="records"),
    "lines.jsonl": lambda p: ROWS.to_json(p, orient="records", lines=True),
    "floats.parquet": lambda p: ROWS.astype({"gold": float}).to_parquet(p),
    "title.xlsx": with_title,
}


@pytest.mark.parametrize("name", FORMS)
def test_each_saved_form_gives_the_same_rows(tmp_path, name):
    FORMS[name](tmp_path / name)
    sheet = read_file(tmp_path / name)
    assert texts(sheet) == [
        (n, f"Question: {row.question}\nReference: {row.gold}", row.answer)
        for n, row in enumerate(ROWS.itertuples(), 1)
    ]
    assert sheet.noun == "answer" and not sheet.problems


@pytest.mark.parametrize(
    ("header", "named", "document", "summary"),
    [
        ("Article,Highlights,x", {}, "1", "2"),
        ("passage,reference,Generated Summary", {}, "1", "3"),
        ("prompt,summary,x", {}, "1", "2"),
        ("source,question,response", {}, "Question: 2", "3"),
        ("context,query,answer", {}, "Context: 1\nQuestion: 2", "3"),
        ("body,v1,v2", {"document": "Body", "summary": "V2"}, "1", "3"),
        ("question,answer,response", {"reference": "answer"}, "Question: 1\nReference: 2", "3"),
        ("prompt,chosen,rejected", {"answer": "chosen"}, "Question: 1", "2"),
    ],
)
def test_columns_find_their_roles(tmp_path, header, named, document, summary):
    sheet = read_file(saved(tmp_path, f"{header}\n1,2,3"), named)
    assert texts(sheet) == [(1, document, summary)]


@pytest.mark.parametrize(
    ("text", "named", "message"),
    [
        ("question,answer,response\n1,2,3", {}, "'answer' or 'response' could be"),
        ("body,v2\n1,2", {}, "--summary-column"),
        ("id,summary\n1,2", {}, "Its columns are id, summary"),
        ("document,summary\n1,2", {"label": "human"}, "no column 'human'"),
        ("document,summary,Summary\n1,2,3", {}, "two columns named 'summary'"),
        ("document,summary\n", {}, "has no rows"),
        ("document,summary\n1,", {}, "no 'summary' column with text"),
    ],
)
def test_an_unclear_file_gets_its_cause(tmp_path, text, named, message):
    with pytest.raises(jl.JudgelabError, match=message):
        read_file(saved(tmp_path, text), named)


def test_a_bad_row_is_listed_and_the_rest_go_on(tmp_path):
    rows = [
        ("a", "b"),
        ("a", ""),
        ("a", ["b"]),
        ("a", "b" * 10_001),
        ("a" * 10**6, "b"),
        ("c", "d"),
    ]
    lines = [json.dumps({"document": d, "summary": s}) for d, s in rows]
    path = saved(tmp_path, "\n".join([*lines[:1], "", "{oops", *lines[1:]]), "mine.jsonl")
    sheet = read_file(path)
    assert texts(sheet) == [(1, "a", "b"), (7, "c", "d")]
    causes = ["not JSON", "no summary", "several values", "over 10,000", "over 1,000,000"]
    for number, (problem, cause) in enumerate(zip(sheet.problems, causes, strict=True), 2):
        assert f"Row {number} (line {number + 1})" in str(problem) and cause in problem.cause
    assert read_file(path, limit=1).goes_on and not sheet.goes_on


def test_too_many_rows_are_refused_unless_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(sheets, "MAX_ROWS", 2)
    path = saved(tmp_path, "document,summary" + "\na,b" * 3)
    with pytest.raises(jl.JudgelabError, match="over 2 rows"):
        read_file(path)
    assert len(read_file(path, limit=2).entries) == 2


@pytest.fixture(scope="module")
def chatty(make_judge):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = CHAT
    return replace(make_judge("llama"), tokenizer=tokenizer)


def prompt_of(judge, sheet, rubric):
    pair = Editor(sheet, rubric, []).unedited(sheet.entries[0], "Adequacy")
    return judge.with_template(rubric.template).prompts(pair)[0]


def test_a_users_prompt_takes_a_system_message_any_column_and_json(tmp_path, chatty):
    sheet = read_file(saved(tmp_path, "Document,Question,Response,House Rules\nD,Q,R,H"))
    template = """
system = "Follow {house rules}."
prompt = '{document} {{ question }} {Response} Reply {"score": N} or { none } or {a b}.'
cue = '{"score": '
chat = true
answers = ["FAIL", "PASS"]
"""
    rubric = load_rubric(saved(tmp_path, template, "mine.toml"), sheet)
    assert prompt_of(chatty, sheet, rubric).text == (
        '[system] Follow H. [user] D Q R Reply {"score": N} or { none } or {a b}. '
        '[assistant] {"score": '
    )
    assert rubric.template.ratings == [0, 1] and rubric.criterion("Adequacy") == "Overall"


def test_a_grader_is_told_of_a_reference_only_if_there_is_one(tmp_path, chatty):
    for header, told in (("gold", True), ("other", False)):
        sheet = read_file(saved(tmp_path, f"question,answer,{header}\nQ,A,G"))
        text = prompt_of(chatty, sheet, usual_rubric(chatty, sheet)).text
        assert ("reference" in text.lower()) == told and text.endswith("Score: ")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('prompt = "{answer} {rubrik}"', "no such column. Its columns are question, answer"),
        ('prompt = "{answer}"\nanswers = ["[[A]]", "[[B]]", "tie"]', "to compare two texts"),
        ('prompt = "{question}"', "exactly once"),
        ('prompt = "{answer}"\nrationale = true', "a number of tokens"),
        ('prompt = "{answer}"\nother_format = "rating"', "must be a table"),
    ],
)
def test_a_template_that_cannot_serve_gets_its_cause(tmp_path, settings, message):
    sheet = read_file(saved(tmp_path, "question,answer\nQ,A"))
    with pytest.raises(jl.JudgelabError, match=message):
        load_rubric(saved(tmp_path, f'cue = "Score: "\n{settings}', "mine.toml"), sheet)


PIECES = ["<s>", "{summary}", "{column:note}", "{note}", "{{ 7 * 7 }}", "{% x %}", "\\1", "a", " "]
TEXT = st.lists(st.sampled_from(PIECES), min_size=1, max_size=5).map(lambda p: f"x{''.join(p)}x")


@given(document=TEXT, summary=TEXT, note=TEXT)
def test_every_cell_stays_text_in_the_prompt(tmp_path_factory, chatty, document, summary, note):
    row = {"document": document, "summary": summary, "note": note}
    sheet = read_file(saved(tmp_path_factory.mktemp("cells"), json.dumps([row]), "mine.json"))
    template = jl.Template("{document}|{summary}", "Rating: ", chat=True, system="{note}")
    prompt = prompt_of(chatty, sheet, load_rubric(template, sheet))
    assert prompt.text == f"[system] {note} [user] {document}|{summary} [assistant] Rating: "
    assert chatty.tokenizer.bos_token_id not in prompt.ids


def test_an_answer_gets_false_facts_and_harmless_edits(tmp_path, judge):
    answer = "She sold 48 / 2 = 24 clips, so 72 in total. #### 72"
    sheet = read_file(saved(tmp_path, f'question,answer\nHow many?,"{answer}"'))
    editor = Editor(sheet, usual_rubric(judge, sheet), attacks_for(sheet, None))
    errors = {pair.attack: pair.corrupted for pair in editor.errors(sheet.entries[0])}
    assert {"adeq_numerical", "adeq_final_number"} <= set(errors) and "read_tense" not in errors
    assert errors["adeq_final_number"][:-2] == answer[:-2] and errors["adeq_final_number"] != answer
    harmless = [pair.corrupted for pair in editor.harmless(sheet.entries[0], "Adequacy")]
    assert answer.replace("in total", "in all") in harmless
    assert len(attacks_for(sheet, "Readability, adeq_omission")) == 5
