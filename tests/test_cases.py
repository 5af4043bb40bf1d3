"""The small inputs in ../shared/cases, each with its right result."""

import pytest

import judgelab as jl

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def cases(shared, monkeypatch):
    if not (shared.parent / "cases").is_dir():
        pytest.skip("the small inputs are not in ../shared/cases")
    monkeypatch.chdir(shared.parent / "cases")


pytestmark = pytest.mark.usefixtures("cases")


def planned(file, judge="tiny", **options):
    return jl.audit(file, judge, dry_run=True, **options).audit


@pytest.mark.parametrize(
    ("file", "options", "text"),
    [
        ("deepeval.csv", {}, "Context: Sunday hours: the pool opens at 9"),
        ("ragas.jsonl", {}, "closes at 17.\n\n| Day | Opens |"),
        (
            "messages.jsonl",
            {},
            "desk.\nUser: When does the pool open on Sundays?\nAnswer: The pool",
        ),
        ("alpaca.csv", {}, "Question: Multiply the two numbers.\n6 and 7\n"),
        ("row_criterion.csv", {"template": "criterion.toml"}, "Criterion: The answer gives the"),
        ("ragas.jsonl", {"template": "letters.toml", "judge": CHAT}, "Submission: The pool"),
        (
            "two_turns.jsonl",
            {"template": "two_turns.toml", "judge": CHAT}
            | {"columns": {"question": "question_2", "answer": "answer_2"}},
            "Helper: On Mondays it opens at 7.",
        ),
    ],
)
def test_the_prompt(file, options, text):
    assert text in planned(file, **options).prompt


@pytest.mark.parametrize(
    ("file", "documents"),
    [
        *[("source_text.csv", 10), ("gen.csv", 3), ("dupids.csv", 10), ("bytes.parquet", 3)],
        *[("surrogate.jsonl", 2), ("lines.json", 3), ("legend.xlsx", 3)],
    ],
)
def test_both_readers_get_the_sample_articles(file, documents):
    known = {(article.document, article.summary) for article in jl.load_pairs().articles()}
    for pairs in (jl.load_pairs(file), planned(file).errors):
        assert {(pair.document, pair.summary) for pair in pairs} <= known
        assert len(pairs.by_document()) == documents


def test_cells_and_quotes():
    shown = "007 1.50 $1,200.00 0.33 0.3 Mar-24 14:30 3/4 13% TRUE NA None =6*7 02134 5%"
    assert [entry.summary for entry in planned("formats.xlsx").entries] == shown.split()
    assert [entry.summary for entry in planned("raw.tsv").entries][2:] == [
        '"6 feet',
        "12 inches",
        'It is 3"',
        "4",
    ]


def test_line_breaks():
    (pair,) = jl.load_pairs("line_breaks.json")
    assert pair.corrupted == pair.summary.replace("died", "dies") and len(pair.edits) == 1


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        ("unknown_criterion.csv", {}, "Use Readability or Adequacy"),
        ("ragas.jsonl", {"template": "decimal.toml"}, "asks for decimals"),
    ],
)
def test_a_refusal(file, options, message):
    with pytest.raises(jl.JudgelabError, match=message):
        planned(file, **options)


def test_which_rows_are_edited():
    labelled = planned("labelled.csv", label_column="label")
    right = {entry.summary for entry in labelled.entries if entry.label == "1"}
    assert {pair.summary for pair in labelled.errors} == right and len(labelled.good) == 19
    european = planned("european.csv")
    assert not european.pairs and len(european.unattacked["not in English"]) == 6
    for pair in planned("answers.csv").pairs:
        for kept in ("is not None", "2 * 3", "[1]", "page 12", "is set to", "100%;", "UTF-8"):
            assert (kept in pair.summary) == (kept in pair.corrupted)


def test_the_headline(tmp_path):
    with pytest.raises(jl.BelowTarget, match="Only 1 of 20 rows"):
        jl.audit("one_testable.csv", quick=True, fail_under=0.9, out=tmp_path / "a")
    report = jl.audit("qa.jsonl", CHAT, template="constant.toml", quick=True, out=tmp_path / "b")
    assert repr(report).startswith(f"{CHAT} gives every text the same rating")
