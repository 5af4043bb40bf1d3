"""Files as other tools write them: which text the judge reads, in every reader."""

import json
from datetime import datetime, time, timedelta

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import judgelab as jl
from judgelab.auditing.scope import scope
from judgelab.corpus.edits import find_edits, respaced

ARTICLE = "The ferry left the port on Monday with 40 people. It came back at night."
SUMMARY = "The ferry left on Monday with 40 people."
ASKED, SAID, FOUND = "How many were on board?", "There were 40 on board.", ["It took 40.", "Boats"]
WITH_PASSAGES = f"Context: It took 40.\n\nBoats\nQuestion: {ASKED}\nReference: 40"


def saved(folder, name, rows):
    path = folder / name
    if path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    else:
        writer = {".csv": "to_csv", ".xlsx": "to_excel", ".parquet": "to_parquet"}[path.suffix]
        getattr(pd.DataFrame(rows), writer)(path, index=False)
    return path


def planned(path, **options):
    return jl.audit(path, "tiny", dry_run=True, **options).audit


def turns(*texts):
    return [{"role": role, "content": text} for role, text in texts]


EXPORTS = {
    "ragas": (
        {"user_input": ASKED, "retrieved_contexts": FOUND, "response": SAID, "reference": "40"},
        WITH_PASSAGES,
    ),
    "older ragas": (
        {"question": ASKED, "contexts": FOUND, "answer": SAID, "ground_truths": ["40"]},
        WITH_PASSAGES,
    ),
    "deepeval": (
        {"input": ASKED, "actual_output": SAID, "expected_output": "40"}
        | {"retrieval_context": FOUND, "context": None},
        WITH_PASSAGES,
    ),
    "deepeval with both contexts": (
        {"input": ASKED, "actual_output": SAID, "expected_output": "40"}
        | {"retrieval_context": FOUND[1:], "context": FOUND[:1]},
        WITH_PASSAGES,
    ),
    "alpaca": (
        {"instruction": ASKED, "input": "The ferry", "output": SAID, "text": f"{ASKED} {SAID}"},
        f"Question: {ASKED}\nThe ferry",
    ),
    "messages": (
        {
            "messages": turns(
                *[("system", "Be brief."), ("user", "Hello"), ("assistant", "Hi")],
                *[("user", ASKED), ("assistant", SAID), ("user", "Thanks")],
            )
        },
        f"Question: System: Be brief.\nUser: Hello\nAssistant: Hi\nUser: {ASKED}",
    ),
    "messages beside a response": (
        {"messages": turns(("user", ASKED)), "response": SAID},
        f"Question: {ASKED}",
    ),
    "sharegpt": (
        {"conversations": [{"from": "human", "value": ASKED}, {"from": "gpt", "value": SAID}]},
        f"Question: {ASKED}",
    ),
    "a source's name and a source": (
        {"source": "quiz", "passage": ARTICLE, "question": ASKED, "answer": SAID},
        f"Context: {ARTICLE}\nQuestion: {ASKED}",
    ),
}


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "xlsx", "parquet"])
@pytest.mark.parametrize("export", EXPORTS)
def test_an_export_gives_the_same_texts_in_every_reader(tmp_path, export, suffix):
    row, document = EXPORTS[export]
    path = saved(tmp_path, f"a.{suffix}", [row])
    assert f"\n{document}\nAnswer: {SAID}\n" in planned(path).prompt
    assert {(pair.document, pair.summary) for pair in jl.load_pairs(path)} == {(document, SAID)}
    assert [(answer.document, answer.text) for answer in jl.load_answers(path)] == [
        (document, SAID)
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"source": "BBC", "text": ARTICLE, "summary": SUMMARY},
        {"text": "a.txt", "source": ARTICLE, "summary": SUMMARY},
        {"document": "", "article": ARTICLE, "summary": SUMMARY, "corrupted": ""},
        {"article": ARTICLE, "highlights": "Gold.", "generated_summary": SUMMARY},
        {"doc": ARTICLE, "text": ARTICLE, "summary": SUMMARY, "output": SUMMARY},
    ],
)
def test_both_readers_take_the_evident_column(tmp_path, row):
    path = saved(tmp_path, "a.csv", [row])
    for pair in (jl.load_pairs(path)[0], planned(path).errors[0]):
        assert (pair.document, pair.summary) == (ARTICLE, SUMMARY)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"source": ARTICLE, "text": ARTICLE[::-1], "summary": SUMMARY}, "'text' or 'source'"),
        ({"source": "BBC News", "story": ARTICLE, "summary": SUMMARY}, "'source' or 'story'"),
        ({"document": "f.pdf", "passage": ARTICLE, "summary": SUMMARY}, "'document' or 'passage'"),
        ({"context": "boats", "body": ARTICLE, "summary": SUMMARY}, "'context' or 'body'"),
        ({"question": "No. 4", "query": ASKED, "answer": SAID}, "'question' or 'query'"),
        ({"question": ASKED, "text": f"{ASKED} {SAID}", "answer": SAID}, "'text'"),
        (
            {"article": ARTICLE, "highlights": SUMMARY, "prediction": "No.", "corrupted": "A."},
            "'prediction' or 'highlights'",
        ),
        ({"article": ARTICLE, "summary": SUMMARY, "output": "B."}, "'summary' or 'output'"),
        ({"prompt": "A?", "query": "B?", "answer": SAID}, "'prompt' or 'query'"),
    ],
)
def test_both_readers_ask_where_no_column_is_evident(tmp_path, row, message):
    for read in (jl.load_pairs, planned):
        with pytest.raises(jl.JudgelabError, match=f"{message} could be"):
            read(saved(tmp_path, "a.csv", [row]))


def test_a_column_that_the_judge_does_not_read_is_named(tmp_path, caplog):
    row = EXPORTS["ragas"][0] | {"notes": "From the log of the port.", "empty": ""}
    path, template = (
        saved(tmp_path, "a.jsonl", [row]),
        jl.Template("{question} {summary}", ": ", omits_document=True),
    )
    assert scope(planned(path)).endswith("Columns not used: notes.")
    report = jl.audit(path, "tiny", template=template, out=tmp_path / "out", quick=True)
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    for shown in (repr(report), page.partition("<h2>")[0]):
        assert "user_input as the question, response as the answer." in shown
        assert "not used: retrieved_contexts, reference, notes." in shown
    jl.load_pairs(path)
    assert "Not used: notes." in caplog.text


def test_tasks_and_facts_share_the_names(tmp_path):
    task = {"Instruction": "Add them.", "Input": "2 and 2", "Chosen": "4", "Rejected": "5"}
    (pair,) = jl.load_task_pairs("preference", saved(tmp_path, "a.xlsx", [task]))
    assert "Add them.\n2 and 2\n" in pair.summary and pair.corrupted.endswith("5")
    fact = {"Prompt": "Oslo is in", "attribute": "Norway", "prediction": "the north", "answer": ""}
    assert jl.load_facts(saved(tmp_path, "b.csv", [fact]))[0].answer == "Norway"


def test_ids_that_repeat_do_not_join_documents(tmp_path):
    rows = [{"document": f"{ARTICLE} {n}", "summary": SUMMARY, "id": n % 2} for n in range(6)]
    assert len(jl.load_pairs(saved(tmp_path, "a.csv", rows)).by_document()) == 6
    for name in "ab":
        own = [row | {"document": name + row["document"], "doc_id": row["id"]} for row in rows]
        saved(tmp_path, f"{name}.csv", own)
    assert len(jl.load_pairs(tmp_path).by_document()) == 4  # within a file, doc_id joins them


@pytest.mark.parametrize(
    ("value", "code", "shown"),
    [
        (7, "000", "007"),
        (1200, '"$"#,##0.00', "$1,200.00"),
        (-1200.5, "[$€-407]#,##0.00_);[Red]\\([$€-407]#,##0.00\\)", "(€1,200.50)"),
        (0, '#,##0;-#,##0;"-"', "-"),
        (-2.5, "0", "-3"),
        (0.5, "#.##", ".5"),
        (5, '0"%"', "5%"),
        (5, "0\\%", "5%"),
        (0.125, "0.0%", "12.5%"),
        (1.75, "# ?/?", "1 3/4"),
        (12345, "0.00E+00", "1.23E+04"),
        (2500000, '0.0,," m"', "2.5 m"),
        (5551234, "000-0000", "555-1234"),
        (0.1 + 0.2, "General", "0.3"),
        (42.0, "General", "42"),
        (True, "General", "TRUE"),
        (datetime(2024, 3, 1), "mmm-yy", "Mar-24"),
        (datetime(2024, 3, 1), "mm-dd-yy", "2024-03-01"),
        (datetime(2024, 3, 1, 14, 5), "d mmmm yyyy, h:mm AM/PM", "1 March 2024, 2:05 PM"),
        (time(14, 30), "h:mm", "14:30"),
        (timedelta(hours=26, minutes=5), "[h]:mm", "26:05"),
    ],
)
def test_an_excel_cell_is_what_it_shows(tmp_path, value, code, shown):
    book = openpyxl.Workbook()
    book.active.append(["question", "answer"])
    book.active.append(["What?", value])
    book.active["B2"].number_format = code
    book.create_sheet("Legend").append(["id", "criterion", "score"])
    book.save(tmp_path / "a.xlsx")
    assert planned(tmp_path / "a.xlsx").entries[0].summary == shown


def test_a_lone_quote_merges_no_rows_of_a_tsv(tmp_path):
    answers = ['"6 feet', "12 inches", 'It is 3"', '"Emma"', '"Emma" is the book']
    (tmp_path / "a.tsv").write_text("\n".join(["question\tanswer", *(f"Q\t{a}" for a in answers)]))
    assert [answer.text for answer in jl.load_answers(tmp_path / "a.tsv")] == answers
    (tmp_path / "a.tsv").write_text('question\tanswer\nA\t"6 feet\nB\t3"\nC\t"two\nlines"')
    with pytest.raises(jl.JudgelabError, match="line 2 has a stray quote, and runs to line 3"):
        jl.load_answers(tmp_path / "a.tsv")


def test_bytes_are_text_and_damaged_text_is_one_bad_row(tmp_path):
    rows = [
        {"document": ARTICLE, "summary": text} for text in (SUMMARY, "Cut \ud83d", "Zoë has 2.")
    ]
    raw = [{k: v.encode(errors="surrogatepass") for k, v in row.items()} for row in rows]
    images = [row | {"image": b"\xff"} for row in raw]
    for path in (saved(tmp_path, "a.jsonl", rows), saved(tmp_path, "a.parquet", images)):
        audit, pairs = planned(path), jl.load_pairs(path)
        assert [entry.summary for entry in audit.entries] == [SUMMARY, "Zoë has 2."]
        assert [problem.row for problem in audit.problems] == [2]
        assert pairs[0].summary == SUMMARY and pairs.skipped["a text is not UTF-8"] == 1


ROWS = [{"document": ARTICLE, "summary": SUMMARY}, {"document": "It rained.", "summary": "Rain."}]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize(
    "text",
    [
        "\n".join(map(json.dumps, ROWS)),
        json.dumps(ROWS, indent=2),
        json.dumps({"version": 2, "data": ROWS}),
        pd.DataFrame(ROWS).to_json(),
        json.dumps(pd.DataFrame(ROWS).to_dict("list")),
    ],
)
def test_json_in_any_shape(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert [entry.summary for entry in planned(tmp_path / name).entries] == [SUMMARY, "Rain."]


@pytest.mark.parametrize("nested", [False, True])
def test_the_size_limit_counts_what_a_parquet_file_unpacks_to(tmp_path, nested):
    texts = pa.DictionaryArray.from_arrays([0] * 6000, ["word " * 200_000])
    documents = pa.ListArray.from_arrays([0, 6000], texts) if nested else texts
    table = pa.table({"document": documents, "summary": [SUMMARY] * len(documents)})
    pq.write_table(table, tmp_path / "a.parquet", compression="zstd", store_schema=False)
    assert (tmp_path / "a.parquet").stat().st_size < 10**6
    with pytest.raises(jl.JudgelabError, match="holds over 200 MB"):
        jl.load_pairs(tmp_path / "a.parquet")


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_a_limit_leaves_the_rest_of_the_file_unread(tmp_path, suffix):
    path = saved(tmp_path, f"a.{suffix}", ROWS * 2000)
    path.write_bytes(path.read_bytes() + b"\xff")
    assert "more lie past the limit" in scope(planned(path, limit=5))
    with pytest.raises(jl.JudgelabError, match="not UTF-8"):
        planned(path)


def test_the_two_prompts_differ_in_the_edit_alone(tmp_path, judge):
    lines = "A pier opened .\nIt cost 4 million .\nA driver died there ."
    row = {"document": ARTICLE, "summary": lines}
    path = saved(
        tmp_path, "a.jsonl", [row | {"corrupted": " ".join(lines.replace("died", "dies").split())}]
    )
    for pair in (jl.load_pairs(path)[0], planned(path).errors[0]):
        assert pair.corrupted == lines.replace("died", "dies")
        rows = jl.trace(judge, pair, "window", width=1, layers=[0], components="mlp", min_gap=0)
        assert judge.tokenizer.decode([judge.encode(pair)[1][a] for a in rows.anchor]) in " dies"
    spaced = saved(tmp_path, "b.jsonl", [row | {"corrupted": lines.replace("\n", "  ")}])
    assert jl.load_pairs(spaced)[0].corrupted == lines.replace("\n", "  ")


GAPS = st.lists(st.sampled_from([" ", " ", "\n", "  ", "\n\n"]), min_size=7, max_size=7)


@given(GAPS, st.integers(0, 6), st.booleans())
def test_any_spacing_comes_back(gaps, place, swap):
    def joined(words):
        return "".join(word + gap for word, gap in zip(words, [*gaps, ""], strict=True))

    words = "one two three four five six seven eight".split()
    edited = list(words)
    edited[place : place + 2] = (
        words[place : place + 2][::-1] if swap else ["new", words[place + 1]]
    )
    found = respaced(joined(words), " ".join(edited))
    assert found.split() == edited and (swap or found == joined(edited))
    assert len(find_edits(joined(words), found)) == 1


def test_edits_far_apart_in_a_long_and_repetitive_text():
    clean = "It rose by 4 and fell. " * 2000
    corrupt = f"It sank{clean[7:-6]}rose. "
    assert [corrupt[slice(*edit.corrupt)] for edit in find_edits(clean, corrupt)] == [
        "sank",
        "rose",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "Der Verein gewann am Samstag in Kiel, also feierte man.",
        "Le club a gagné, et on attend la coupe en mars.",
        "Das war in Berlin.",
        "球队在周六以 3 比 1 获胜。",
    ],
)
def test_english_rules_leave_other_languages_alone(tmp_path, text):
    path = saved(tmp_path, "a.csv", [{"document": text, "summary": text}, ROWS[0]])
    report = jl.audit(path, "tiny", dry_run=True)
    for pairs in (report.audit.pairs, jl.load_pairs(path)):
        assert {pair.summary for pair in pairs} == {SUMMARY}
    assert "1 row not in English (1)" in repr(report) and "--corrupted-column" in repr(report)


@pytest.mark.parametrize(
    ("answer", "kept"),
    [
        (
            "It has 5 lines:\n```\nif x is not None:\n    y = 2 * 3\n```",
            "x is not None:\n    y = 2 * 3",
        ),
        ("Test 5 times that x is not None.", "is not None"),
        ("Use 5 rules, as in `width: 100%;`.", "`width: 100%;`"),
        ("It has 5 gates [1], [2, 3].", "[1], [2, 3]"),
        ("It has 5 gates (Reyl et al., 2019).", "2019"),
        ("It has 5 gates.\n\nSource: Port Guide, page 12", "page 12"),
        ("It has 5 gates, see https://example.org/gates/7", "/7"),
        ("There are 5 steps:\n1. Open it.\n2. Close it.", "\n2. "),
        ("Run 5 rounds of SHA-256.", "SHA-256"),
        ("The timeout is set to 5 seconds.", "set to"),
        ("The plan has limited storage for 5 files.", "has limited"),
        ("It is a book about 5 pigs, sorted according to size.", "book about"),
    ],
)
def test_edits_keep_off_code_citations_and_words_with_two_senses(tmp_path, answer, kept):
    audit = planned(saved(tmp_path, "a.csv", [{"question": "How many?", "answer": answer}]))
    assert all(kept in pair.corrupted for pair in audit.pairs)
    assert any("5" not in pair.corrupted.replace(kept, "") for pair in audit.errors)
