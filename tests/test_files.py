"""`load_pairs` on files as people save them."""

import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import judgelab as jl
from judgelab.corpus import tables

ROWS = [
    {
        "document": 'Zoë said "no", twice;\nthen left.',
        "summary": "Zoë left.",
        "corrupted": "Zoë sat.",
    },
    {"document": "It rained on 3 days.", "summary": "NA", "corrupted": "007"},
]


def as_csv(rows, delimiter=",", header=None):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerows([header or rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def texts(pairs):
    return [{name: getattr(pair, name) for name in ROWS[0]} for pair in pairs]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps(ROWS)),
        ("a.jsonl", "\n\n".join(map(json.dumps, ROWS)) + "\n"),
        ("a.csv", as_csv(ROWS)),
        ("A.CSV", "\ufeff" + as_csv(ROWS, ";").replace("\n", "\r\n")),
        ("a.tsv", as_csv(ROWS, "\t")),
        ("a.csv", "My pairs, May\n\n" + as_csv(ROWS) + ",,\n\n"),
        ("a.csv", as_csv(ROWS, header=[" Article", "SUMMARY ", "Corrupted Summary"])),
    ],
)
def test_every_way_of_saving_gives_the_same_pairs(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    pairs = jl.load_pairs(tmp_path / name)
    assert texts(pairs) == ROWS
    assert {(pair.attack, pair.criterion) for pair in pairs} == {("unnamed", "Adequacy")}


@given(st.text('ab ,;"\n\t=é', min_size=1).map(lambda t: f"x{t}x"), st.sampled_from(",;\t"))
def test_any_text_survives_a_csv_file(tmp_path_factory, text, delimiter):
    path = tmp_path_factory.mktemp("csv") / "a.csv"
    rows = [{"document": text, "summary": text, "corrupted": text + "!"}]
    path.write_text(as_csv(rows, delimiter), encoding="utf-8")
    assert texts(jl.load_pairs(path)) == rows


def test_a_file_with_no_corrupted_column_is_attacked(tmp_path):
    article = jl.load_pairs().articles()[0]
    path = tmp_path / "a.json"
    path.write_text(json.dumps([vars(article)]))
    assert jl.load_pairs(path) == jl.make_pairs([article])


def test_the_authors_files_are_read_and_failed_records_counted(tmp_path):
    for attack in ("read_tense", "adeq_numerical"):
        bare = {"document": "She won 2 cups.", "summary": "She won 2."}
        good = bare | {"perturbed_summary": "She wins 3.", "perturbation_type": attack}
        good |= {"original_tokens": ["wrong"], "new_tokens": ["words"], "intensity": 1}
        failed = [bare, bare | {"perturbed_summary": "JSON_ERROR"}, good | {"new_tokens": []}]
        failed.append(good | {"perturbation_type": "read_spelling"})
        (tmp_path / f"xsum_{attack}_int1_200_17.json").write_text(json.dumps([good, *failed]))
    pairs = jl.load_pairs(tmp_path)
    assert [pair.criterion for pair in pairs] == ["Adequacy", "Readability"]
    assert pairs.skipped == {"failed record": 8}
    assert pairs[0].corrupted[slice(*pairs[0].edits[0].corrupt)] == "wins 3"
    assert len(pairs.by_document()) == 1


def test_bump(shared):
    pairs = jl.load_pairs(shared / "bump/task1_dataset.json")
    assert len(pairs) + sum(pairs.skipped.values()) == 693
    assert (len(pairs.by_document()), len({pair.attack for pair in pairs})) == (99, 7)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", None, "There is no file"),
        ("a.xls", b"", "Save it as .json"),
        ("a.xlsx", b"", "not a zip file"),
        ("a.json", b"[{", "Cannot read a.json"),
        ("a.json", b"{}", "list of objects"),
        ("a.json", b"[]", "it is empty"),
        ("a.json", b'[{"document": "x"}]', "no 'summary' column"),
        ("a.json", b'[{"document": "x", "summary": ["y"]}]', "Row 1 of a.json has several values"),
        ("a.jsonl", b'{"document": "x", "summary": "y"}\nnope', "line 2 is not JSON"),
        ("a.csv", b"left,right\n1,2", "no header row"),
        ("a.csv", b"document,summary\nx,y,z", "line 2 has more cells"),
        ("a.csv", b"document,summary,Summary\nx,y,z", "two columns"),
        ("a.csv", "document,summary\né,y".encode("latin-1"), "Save it as UTF-8"),
        ("a.csv", b"document,summary\nx," + b"y" * 10_001, "over 10,000 characters"),
        ("a.csv", b"x" * 20_001, "Use a part of it"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_gets_its_cause(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(tables, "MAX_BYTES", 20_000)
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(jl.JudgelabError, match=message):
        jl.load_pairs(tmp_path / name)
