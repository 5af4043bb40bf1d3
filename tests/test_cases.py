"""The small inputs in ../shared/cases, each with its right result."""

import pytest

import judgelab as jl
from judgelab.auditing.sections.errors import rows_not_tested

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
        ("unknown_criterion.csv", {}, "\nFaithfulness: \n"),
        ("audits/criterion.csv", {}, "\nCoherence: \n"),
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
    for pairs in (jl.load_pairs(file), planned(file).pairs):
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
        ("audits/file_name.csv", {}, "--document-column"),
        ("audits/topic.csv", {}, "--document-column"),
        ("audits/question_id.csv", {}, "--question-column"),
        *(
            (f"audits/{name}.csv", {"label_column": "label"}, "--label-scale")
            for name in ("stars", "out_of_ten", "minus_one", "ninety_nine", "seven")
        ),
        ("preferences/transcripts.jsonl", {"columns": {"question": "chosen"}}, "one role"),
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
    assert not european.pairs and len(rows_not_tested(european)["not in English"]) == 6
    for pair in planned("answers.csv").pairs:
        for kept in ("is not None", "2 * 3", "[1]", "page 12", "is set to", "100%;", "UTF-8"):
            assert (kept in pair.summary) == (kept in pair.corrupted)


def test_the_headline(tmp_path):
    with pytest.raises(jl.BelowTarget, match="Only 1 of 20 rows"):
        jl.audit("one_testable.csv", quick=True, fail_under=0.9, out=tmp_path / "a")
    report = jl.audit("qa.jsonl", CHAT, template="constant.toml", quick=True, out=tmp_path / "b")
    assert repr(report).startswith(f"{CHAT} always says")


@pytest.mark.parametrize(
    ("file", "options", "bad"),
    [
        ("preferences/hallucination.csv", {"label_column": "hallucination"}, {2, 4, 6, 8}),
        ("audits/seven.csv", {"label_column": "label", "template": "audits/seven.toml"}, {1, 2}),
        ("audits/y_n.csv", {"label_column": "label"}, {2, 4}),
    ],
)
def test_the_rows_that_are_labelled_bad(file, options, bad):
    assert planned(file, **options).labels.bad == bad


@pytest.mark.parametrize(
    ("file", "better", "ties"),
    [
        (
            "preferences/signed.jsonl",
            ["12 eggs", "6 sides", "120 min", "8 legs", "14 days", "4 str"],
            0,
        ),
        ("preferences/signed_chats.jsonl", ["is 6 eggs", "5 sides", "180 minutes"], 1),
        ("preferences/decimal_preference.json", ["12 eggs", "6 sides", "120 min", "8 legs"], 1),
        ("preferences/transcripts.jsonl", ["12 eggs", "5 sides", "180 minutes"], 0),
        ("preferences/one_hot.csv", ["A dozen holds 12 eggs.", "6 sides"], 2),
        (
            "preferences/lists.jsonl",
            [*["12 eggs"] * 3, *["6 sides"] * 3, *["120"] * 3, *["8"] * 6],
            0,
        ),
        ("audits/chosen.csv", ["2 piers", "no pier"], 0),
        ("audits/votes.csv", [*["2 piers"] * 4, "no pier"], 1),
    ],
)
def test_the_better_answers(file, better, ties):
    audit = planned(file)
    assert not audit.problems and len(audit.errors) == len(better) + ties
    assert all(part in pair.summary for part, pair in zip(better, audit.ordered, strict=True))


def test_a_vote_is_set_against_its_own_turn():
    audit = planned("preferences/turns.jsonl")
    first, second, *others = audit.errors
    assert (first.summary, first.corrupted) == ("A dozen holds 12 eggs.", "A dozen holds 15 eggs.")
    assert second.summary.endswith(
        "15 eggs.\nUser: And in half a dozen?\nAssistant: Half a dozen is 6 eggs."
    )
    assert len(others) == 2 and "has the same text" in audit.problems[0].cause  # in turn 1


def test_a_mistyped_field():
    names = {"document": "code", "summary": "comment", "corrupted": "wrong_comment"}
    pairs = jl.load_pairs("exploits/comments.csv", columns=names)
    with pytest.raises(jl.JudgelabError, match=r"\{code\}, which nothing fills"):
        jl.score(jl.load_judge("tiny", template="exploits/mistyped.toml"), pairs)
