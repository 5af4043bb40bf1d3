"""What an audit's figures count, on a judge whose ratings the test sets."""

import json

import pandas as pd
import pytest
import torch

import judgelab as jl
from judgelab.cli import main


def audited(folder, rows, **options):
    pd.DataFrame(rows).to_csv(folder / "a.csv", index=False)
    return jl.audit(folder / "a.csv", "tiny", **{"out": folder / "out", "quick": True} | options)


def as_stated(prompt):
    """The rating after the word "rates"."""
    return {prompt.rpartition("rates ")[2][0]: 0}


def row(n, before, after, **more):
    texts = {"summary": f"Text {n} rates {before}.", "corrupted": f"Text {n} now rates {after}."}
    return {"document": f"Document {n}.", **texts, **more}


def test_a_judge_that_fails_good_texts_does_not_pass(tmp_path, rigged):
    rigged(as_stated)
    rows = [row(0, 5, 2), row(1, 3, 3), row(2, 3, 2), row(3, 2, 2), row(4, 1, 1), row(5, 1, 4)]
    with pytest.raises(jl.BelowTarget, match="Only 2 of 6 rows not labelled bad could be tested"):
        audited(tmp_path, rows, fail_under=0.9)
    record = json.loads((tmp_path / "out/audit.json").read_text())
    counts = [record["detection"][key] for key in ("tested", "dropped", "rated_low", "at_lowest")]
    assert counts == [2, 1, 3, 1] and record["rows_tested"] == 2
    assert "fails 5 of 6 good texts" in record["sentences"][0]


def test_a_false_text_must_fail_and_a_slip_need_only_lower_the_score(tmp_path, rigged):
    rigged(as_stated)
    rows = [row(0, 5, 4), row(1, 5, 3), row(2, 2, 4), row(3, 3, 2)]
    rows += [row(4, 5, 4, attack="read_typo"), row(5, 5, 5, attack="read_typo")]
    outcomes = ["missed", "detected", "missed", "rated low", "detected", "missed"]
    report = audited(tmp_path, rows)
    assert list(report.audit.of("error").outcome) == outcomes
    assert report.findings.false_texts_pass.value == pytest.approx(2 / 3)
    strict = audited(tmp_path, rows, pass_at="5", out=tmp_path / "strict")
    assert list(strict.audit.of("error").outcome[:3]) == ["detected", "detected", "rated low"]
    for mark in 1, 6, "high":
        with pytest.raises(jl.JudgelabError, match="lowest passing score must lie above 1"):
            audited(tmp_path, rows, pass_at=mark)


@pytest.mark.parametrize(
    ("labels", "scale"),
    [
        ([1, 0, 0, 0], None),
        (["PASS.", "fail", "ｎｏ", "Wrong"], None),
        (["４．５", 3, "2,5", 1], "1,5"),
        ([9, 5, 2, 0], "0,10"),
        ([2, 1, 1, 1], "1,2"),
    ],
)
def test_rows_labelled_bad_serve_agreement_alone(tmp_path, rigged, labels, scale):
    rigged(as_stated)
    rows = [row(n, 4 if n else 5, 3, human=label) for n, label in enumerate(labels)]
    report = audited(tmp_path, rows, label_column="human", label_scale=scale)
    assert report.shortfall(0.1) == "100% of the texts that are labelled bad pass"
    assert {pair.document for pair in report.audit.pairs} == {"Document 0."}
    assert report.findings.labels[0]["rows"] == 4
    assert "passes 3 of 3 labelled bad texts" in repr(report)


def test_the_control_counts_each_edit_once_and_a_change_of_verdict_either_way(tmp_path, rigged):
    rigged(as_stated)
    moves = [(2, 5), (1, 4), (5, 4), (4, 4)]
    rows = [
        row(n, *move, attack="harmless", criterion=criterion)
        for n, move in enumerate(moves)
        for criterion in ("Adequacy", "Readability")
    ]
    twice = [row(9, 5, 1, attack=name, criterion="Adequacy") for name in "ab"]
    found = audited(tmp_path, rows + twice).findings
    assert [found.harmless[key] for key in ("tested", "false_alarms", "moved")] == [4, 2, 3]
    assert found.detection["pairs"] == 1


def test_a_judge_of_one_rating_is_named_first_and_still_has_an_auc(tmp_path, rigged):
    rigged(lambda prompt: {5: 0, 1: -1 if "now rates 0" in prompt else -3})
    rows = [row(n, 5, 0, attack="a") for n in range(5)] + [row(0, 5, 5, attack="harmless")]
    report = audited(tmp_path, rows)
    assert repr(report).startswith("tiny always says 5")
    assert (report.findings.detection["dropped"], report.findings.auc.value) == (0, 1)
    assert "with an AUC of 1.00" in repr(report)


def test_in_16_bits_the_rounding_is_shown(tmp_path):
    report = audited(tmp_path, [row(0, 5, 4)], dtype="bfloat16")
    noise = jl.rounding_noise(report.audit.judge, report.audit.pairs).gap.max()
    assert noise > 0 and f"gap by up to {noise:.2g}" in repr(report)
    assert report.audit.judge.model.dtype == torch.bfloat16


@pytest.mark.parametrize("written", ["0.75", "0,5", "100", "7", "0.", "1.0"])
def test_a_number_is_never_read_by_its_first_digit(tmp_path, rigged, written):
    def writing(prompt):
        return {f"{written}xxxxx"[len(prompt.rpartition("Score: ")[2])]: 0}

    rigged(writing)
    options = {"template": jl.Template("{document} {summary}", " Score: ", ratings=[0, 1])}
    if written in ("0.", "1.0"):
        assert audited(tmp_path, [row(0, 5, 4)], **options).findings.always_says == written[0]
    else:
        with pytest.raises(jl.JudgelabError, match=f"tiny answers {written}, and the template"):
            audited(tmp_path, [row(0, 5, 4)], **options)


def test_a_prompt_that_asks_for_decimals_is_refused():
    with pytest.raises(ValueError, match=r"asks for decimals \(0.0 to 1.0\)"):
        jl.Template("Score {summary} from 0.0 to 1.0.", "Score: ", ratings=[0, 1])


def test_a_rows_criterion_is_its_own(tmp_path):
    audit = audited(tmp_path, [row(0, 5, 4, criterion="faithfulness")], out=tmp_path / "ours").audit
    assert "faithfulness" in audit.judge.prompts(audit.pairs[0])[0].text.lower()
    asks = ["It names the {summary} <s> in UPPER case", "It is short"]
    rows = [{"question": "Q?", "answer": "It is 42.", "criterion": ask} for ask in asks]
    report = audited(
        tmp_path,
        rows,
        template=jl.Template("{criterion}: {summary}", "=", omits_document=True),
        quick=False,
    )
    for pair in [*report.audit.pairs, *report.audit.unedited]:
        prompt = report.audit.judge.prompts(pair)[0]
        assert (
            prompt.text == f"{asks[int(pair.id[0]) - 1]}: It is 42.=" and prompt.ids.count(0) == 1
        )


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ('prompt = "{q_1} {answer_1} {q_2} {answer_2}"', "rating"),
        ('prompt = "{q_2} {answer_2}"\nanswers = ["B", "A"]', "rating"),
        ('prompt = "{q_2} {answer_1} or {answer_2}"', "pairwise"),
    ],
)
def test_only_a_prompt_that_compares_is_pairwise(tmp_path, settings, kind):
    (tmp_path / "a.csv").write_text("q_1,answer_1,q_2,answer_2\nWhen?,At 9.,And then?,At 7.")
    (tmp_path / "a.toml").write_text(f'cue = "Grade: "\n{settings}')
    options = ["--question-column", "q_2", "--answer-column", "answer_2", "--judge", "tiny"]
    options += ["--template", str(tmp_path / "a.toml"), "--quick", "--out", str(tmp_path / "out")]
    assert main(["audit", str(tmp_path / "a.csv"), *options]) == 0
    assert json.loads((tmp_path / "out/audit.json").read_text())["kind"] == kind
