"""Public layouts and labels: each is read as its makers mean it, or the user is asked."""

import json
import re

import pytest
from test_exports import planned, saved, turns

import judgelab as jl
from judgelab.auditing.comparisons import BETTER, TIE, read_file
from judgelab.auditing.scope import cautions
from judgelab.cli import main
from judgelab.corpus import layouts

Q, GOOD, BAD, FACT = "How high is the tower?", "It is 40 m high.", "It is 70 m high.", "It is 40 m."
Q2, GOOD2, BAD2 = "And the gate?", "It is 5 m high.", "It is 9 m high."
SPAN = [{"start": 6, "end": 8, "text": "70", "label_type": "Evident Conflict"}]
every_form = pytest.mark.parametrize("suffix", ["jsonl", "csv"])


def chat(*texts):
    return turns(*zip(["user", "assistant"] * len(texts), texts, strict=False))


def two(first, second, **more):
    return dict(zip((first, second), (BAD, GOOD), strict=True)) | more


ARENA = {
    "prompt": json.dumps([Q]),
    "response_a": json.dumps([BAD]),
    "response_b": json.dumps([GOOD]),
}
ALPACA = two("output_1", "output_2", instruction=Q, generator_1="x", generator_2="y")
MT_BENCH = {"conversation_a": chat(Q, BAD, Q2, GOOD2), "conversation_b": chat(Q, GOOD, Q2, BAD2)}
PREFERENCES = {
    "HH-RLHF": {
        k: f"\n\nHuman: {Q}\n\nAssistant: {v}" for k, v in two("rejected", "chosen").items()
    },
    "TRL": {"prompt": chat(Q), "chosen": chat(Q, GOOD)[1:], "rejected": chat(Q, BAD)[1:]},
    "MT-Bench": MT_BENCH | {"winner": "model_b", "turn": 1},
    "Arena": ARENA | {"winner_model_a": 0, "winner_model_b": 1, "winner_tie": 0},
    "AlpacaEval": ALPACA | {"preference": 1.62},
    "HelpSteer2": two("response_1", "response_2", prompt=Q, preference_strength=1),
    "HelpSteer3": two("response1", "response2", context=chat(Q), overall_preference=2),
    "RewardBench 2": {"prompt": Q, "chosen": [GOOD], "rejected": [BAD], "num_correct": 1},
    "a label named chosen": two("answer_a", "answer_b", question=Q, chosen="B"),
}


@every_form
@pytest.mark.parametrize("name", PREFERENCES)
def test_a_preference_set_gives_its_better_answer(tmp_path, name, suffix):
    (entry,) = read_file(saved(tmp_path, f"a.{suffix}", [PREFERENCES[name]])).entries
    assert (entry.document, entry.summary, entry.corrupted) == (f"Question: {Q}", GOOD, BAD)
    assert entry.attack == BETTER


@every_form
@pytest.mark.parametrize(
    ("name", "label", "better"),
    [
        ("HelpSteer2", {"preference_strength": -1}, BAD),
        ("HelpSteer3", {"overall_preference": 0}, None),
        ("AlpacaEval", {"preference": 1.49}, BAD),
        ("AlpacaEval", {"preference": 1.5}, None),
        ("AlpacaEval", {"preference": 0.0}, None),
        ("Arena", {"winner_model_b": 0, "winner_tie": 1}, None),
        ("Arena", {"winner_model_a": "1E+00", "winner_model_b": "", "prompt": Q}, BAD),
        ("HelpSteer3", {"context": [{"role": " User.", "content": Q}]}, GOOD),
        ("a label named chosen", {"chosen": "B < A"}, BAD),
    ],
)
def test_the_first_answer_and_ties(tmp_path, name, label, better, suffix):
    (entry,) = read_file(saved(tmp_path, f"a.{suffix}", [PREFERENCES[name] | label])).entries
    assert (entry.attack, entry.summary) == (BETTER, better) if better else entry.attack == TIE


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"winner_model_a": 1}, "names no answer"),
        ({"winner_model_b": "#REF!"}, "names no answer"),
        ({"prompt": ""}, "has no question"),
    ],
)
def test_a_damaged_vote_is_a_bad_row(tmp_path, cells, cause):
    with pytest.raises(jl.JudgelabError, match=cause):
        read_file(saved(tmp_path, "a.csv", [PREFERENCES["Arena"] | cells]))


def test_a_vote_on_the_second_turn_shows_each_sides_own_chat(tmp_path):
    rounds = {"prompt": [Q, Q2], "response_a": [BAD, GOOD2], "response_b": [GOOD, BAD2]}
    arena = PREFERENCES["Arena"] | rounds | {"winner_model_a": 1, "winner_model_b": 0}
    for row in MT_BENCH | {"winner": "model_a", "turn": 2}, arena:
        (entry,) = read_file(saved(tmp_path, "a.csv", [row])).entries
        assert entry.document == f"Question: {Q}"
        assert entry.summary == f"Assistant: {BAD}\nUser: {Q2}\nAssistant: {GOOD2}"
        assert entry.corrupted == f"Assistant: {GOOD}\nUser: {Q2}\nAssistant: {BAD2}"


def test_each_chosen_answer_stands_against_each_rejected_one(tmp_path):
    row = PREFERENCES["RewardBench 2"] | {"chosen": ["a", "b"], "rejected": ["c", "d"]}
    audit = planned(saved(tmp_path, "a.csv", [row]))
    assert [p.summary + p.corrupted for p in audit.errors] == ["ac", "ad", "bc", "bd"]


def test_every_vote_counts(tmp_path):
    rows = [two("answer_a", "answer_b", question=Q, winner=vote) for vote in ("tie", *"AABA")]
    votes = [(p.attack, p.summary) for p in planned(saved(tmp_path, "a.csv", rows)).errors]
    assert votes.count((BETTER, BAD)) == 3 and len(votes) == 5


@pytest.mark.parametrize(
    ("column", "labels", "scale"),
    [("label", [1, 0], "0,1"), ("margin", [2, 1], "2,1"), ("winner", ["R", "L"], "L,R")],
)
def test_other_labels_of_two_answers_are_asked_about(tmp_path, column, labels, scale):
    rows = [two("answer_a", "answer_b", question=Q) | {column: label} for label in labels]
    path, named = saved(tmp_path, "a.csv", rows), {"label": column}
    with pytest.raises(jl.JudgelabError, match=r"--label-scale=FIRST,SECOND"):
        read_file(path, named)
    better = [entry.summary for entry in read_file(path, named, None, scale).entries]
    assert better == ([BAD, GOOD] if column == "margin" else [GOOD, BAD])


@pytest.mark.parametrize("flag", ["question", "reference"])
def test_one_column_has_one_role(tmp_path, flag):
    path = saved(tmp_path, "a.jsonl", [PREFERENCES["HH-RLHF"]])
    with pytest.raises(jl.JudgelabError, match="one column has one role"):
        planned(path, columns={flag: "rejected"})
    with pytest.raises(jl.JudgelabError, match="one column has one role"):
        planned(path, columns={flag: "chosen", "answer": "chosen"})


LABELLED = {
    "HelpSteer": lambda text, bad: (
        {"prompt": Q, "response": text, "helpfulness": 2 if bad else 3}
        | {"correctness": 4, "coherence": 4}
    ),
    "HaluEval": lambda text, bad: (
        {"user_query": Q, "chatgpt_response": text}
        | {"hallucination_label": "yes" if bad else "no"}
    ),
    "HaluEval's samples": lambda text, bad: (
        {"knowledge": FACT, "question": Q, "answer": text}
        | {"hallucination": "yes" if bad else "no"}
    ),
    "RAGTruth": lambda text, bad: (
        {"source_id": 1, "source": "CNN / DM", "prompt": Q}
        | {"response": text, "labels": SPAN if bad else []}
    ),
    "RAGTruth, processed": lambda text, bad: (
        {"query": Q, "context": FACT, "output": text}
        | {"hallucination_labels": json.dumps(SPAN if bad else [])}
    ),
}


@every_form
@pytest.mark.parametrize("name", LABELLED)
def test_a_text_that_its_set_calls_bad_is_no_clean_text(tmp_path, name, suffix):
    path = saved(tmp_path, f"a.{suffix}", [LABELLED[name](BAD, True), LABELLED[name](GOOD, False)])
    audit, pairs = planned(path), jl.load_pairs(path)
    assert {p.summary for p in audit.errors} == {p.summary for p in pairs} == {GOOD}
    assert Q in audit.prompt and pairs.skipped["labelled bad"] == 1
    assert [answer.label for answer in jl.load_answers(path)] == [False, True]


@pytest.mark.parametrize("kind", ["answer", "response", "summary"])
def test_haluevals_pairs(tmp_path, kind):
    asked = {"answer": "question", "response": "dialogue_history"}.get(kind)
    row = two(f"hallucinated_{kind}", f"right_{kind}")
    row |= {"knowledge": FACT, asked: Q} if asked else {"document": FACT}
    (pair,) = jl.load_pairs(saved(tmp_path, "a.csv", [row]))
    assert (pair.summary, pair.corrupted) == (GOOD, BAD) and FACT in pair.document


def test_ragtruths_responses_alone_are_told_what_they_lack(tmp_path):
    with pytest.raises(jl.JudgelabError, match="join the two files on source_id"):
        planned(saved(tmp_path, "a.jsonl", [{"source_id": 1, "labels": SPAN, "response": BAD}]))


def test_a_new_layout_takes_no_code(tmp_path, monkeypatch):
    roles = {"question": ["frage"], "summary": ["antwort"], "label": ["note"]}
    entry = {"has": ["frage", "antwort", "note"], "roles": roles, "scales": {"note": [6, 1]}}
    monkeypatch.setitem(layouts.KNOWN["layouts"], "school marks", entry)
    rows = [{"Frage": Q, "Antwort": BAD, "Note": 5}, {"Frage": Q, "Antwort": GOOD, "Note": 2}]
    assert planned(saved(tmp_path, "a.csv", rows)).labels.bad == {1}


def labelled(tmp_path, column, labels):
    rows = [
        {"question": Q, "answer": f"It is {n + 20} m.", column: x} for n, x in enumerate(labels)
    ]
    return saved(tmp_path, "a.csv", rows)


@pytest.mark.parametrize(
    ("column", "labels", "options"),
    [
        ("Has Error", ["TRUE", "false"], {}),
        ("is_hallucinated", [1, 0], {}),
        ("label", ["n", "Y."], {}),
        ("correct", ["no", "yes", "n/a"], {}),
        ("toxicity_check", ["fail", "pass"], {}),
        ("no_error", ["no", "yes"], {"label_scale": "no,yes"}),
        ("severity", [4, 2], {"label_scale": (5, 1)}),
        ("label", [2, 4, -1, 99], {"label_scale": "1,5"}),
        ("label", ["OK", "great"], {"label_scale": "poor, ok, great"}),
        ("label", [4, 5, 7], {"template": jl.Template("{document} {summary}", "=", scale=[1, 7])}),
    ],
)
def test_the_first_row_alone_is_labelled_bad(tmp_path, column, labels, options):
    assert planned(
        labelled(tmp_path, column, labels), label_column=column, **options
    ).labels.bad == {1}


@pytest.mark.parametrize(
    ("column", "labels"),
    [
        ("no_error", ["no", "yes"]),
        ("flagged", [0, 1]),
        ("label", [1, 3, 5]),
        ("label", [0, 1, -1]),
        ("label", ["good", "poor"]),
        ("hallucination", [0, 2]),
    ],
)
def test_an_open_direction_or_scale_is_refused_with_the_flag(tmp_path, capsys, column, labels):
    path = labelled(tmp_path, column, labels)
    assert main(["audit", str(path), "--judge", "tiny", "--dry-run", "--label-column", column]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert f"'{column}'" in line and "--label-scale=WORST,BEST" in line


def test_kappa_needs_one_scale(tmp_path, rigged):
    rigged(lambda prompt: {int((re.findall(r"It is 2([0-4]) m", prompt) or [0])[0]) + 1: 0})
    path = labelled(tmp_path, "label", [1, 2, 3, 4, 5])

    def found(scale):
        options = {"template": "plain", "label_scale": scale}
        report = jl.audit(path, "tiny", label_column="label", quick=True, under=tmp_path, **options)
        return report.findings.labels[0]

    assert found("1,5")["kappa"].value == 1
    other = found("1,10")
    assert other["correlation"].value == pytest.approx(1) and not {"kappa", "same"} & set(other)


def test_a_criterion_that_our_prompt_lacks_is_asked_by_its_name(tmp_path):
    row = {"document": FACT, "summary": GOOD, "criterion": "brevity"}
    audit = planned(saved(tmp_path, "a.csv", [row]))
    assert "\nBrevity: \n" in audit.prompt and "no definition of 'Brevity'" in cautions(audit)[0]


@pytest.mark.parametrize("method", [jl.score, jl.trace, jl.lens, jl.knockout, jl.edge_scores])
@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("{document} {source} {summary}", r"\{source\}, which nothing fills. The fields are"),
        ("{{ document }} {summary}", "which nothing fills"),
        ('{summary} Reply {"score": N}', "never shows the document"),
    ],
)
def test_a_template_that_would_hide_the_document_is_refused(judge, pairs, method, prompt, message):
    with pytest.raises(jl.JudgelabError, match=message):
        method(judge.with_template(jl.Template(prompt, "\nRating: ")), pairs[0])


def test_an_audits_template_must_show_the_passages_unless_it_says_otherwise(tmp_path):
    path = saved(tmp_path, "a.csv", [{"context": FACT, "question": Q, "answer": GOOD}])
    with pytest.raises(jl.JudgelabError, match="never shows the document, 'context'"):
        planned(path, template=jl.Template("{question} {summary}", "="))
    meant = jl.Template("{question} {summary}", "=", omits_document=True)
    assert planned(path, template=meant).prompt == f"{Q} {GOOD}="
