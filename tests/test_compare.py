"""Labels in an audit, and the comparison of two audits."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from sklearn.metrics import cohen_kappa_score

import judgelab as jl
from judgelab.cli import main

RELEASED = Path(__file__).parent / "fixtures/format1"
ROWS = [
    {"document": f"Document {n}.", "summary": f"Text {n} is 5.", "corrupted": f"Text {n} is 2."}
    for n in range(30)
]


def as_stated(prompt):
    return {prompt.rpartition(" is ")[2][0]: 0}


@pytest.fixture
def audit(tmp_path, rigged, monkeypatch):
    def run(name, answer, rows=ROWS, **options):
        monkeypatch.setenv("JUDGELAB_CACHE", str(tmp_path / f"store-{name}"))
        rigged(answer)
        pd.DataFrame(rows).to_csv(tmp_path / "a.csv", index=False)
        return jl.audit(
            tmp_path / "a.csv", "tiny", out=tmp_path / name, **{"quick": True} | options
        )

    monkeypatch.chdir(tmp_path)
    return run


def test_labels_give_a_confusion_matrix_kappa_a_threshold_and_the_worst_rows(audit):
    written, labels = [5] * 20 + [4] * 20 + [1], [1] * 20 + [0] * 20 + [1]
    rows = [
        {"document": f"Document {n}.", "summary": f"Text {n} is {rating}.", "label": label}
        for n, (rating, label) in enumerate(zip(written, labels, strict=True))
    ]
    report = audit("out", as_stated, rows, label_column="label")
    found = report.findings.labels[0]
    assert found["confusion"]["counts"] == [[0, 0, 0, 20, 0], [1, 0, 0, 0, 20]]
    assert found["kappa"].value == pytest.approx(
        cohen_kappa_score(labels, [r > 3 for r in written])
    )
    best = found["threshold"]
    assert best["pass_from"] == 5 and best["rows"] == 20
    assert best["accuracy"].value >= 0.95 > 0.75 > best["accuracy_at_middle"].value
    assert report.findings.disagreements[0]["row"] == 41
    page = (report.folder / "report.html").read_text()
    assert "Pass a text from a rating of 5 up" in page.partition("What to do next")[2]


def test_an_audit_is_no_different_from_itself(audit, capsys):
    audit("old", as_stated)
    assert main(["compare", "old", "old"]) == 0
    assert capsys.readouterr().out.startswith("Nothing clearly differs.")
    assert (jl.compare("old", "old").table.difference == 0).all()


@pytest.mark.parametrize("rating", ["5", "1"], ids=["misses errors", "rejects good texts"])
def test_a_planted_regression_is_caught(audit, capsys, rating):
    audit("old", as_stated)
    audit("new", lambda prompt: {rating: 0} if "Text 1" in prompt else as_stated(prompt))
    assert main(["compare", "old", "new", "--out", "page"]) == 3
    assert "clearly worse on errors detected" in capsys.readouterr().err
    (row,) = json.loads(Path("page/comparison.json").read_text())["measures"][:1]
    assert (row["old"], row["difference"]) == (1, pytest.approx(-11 / 30, abs=1e-6))
    assert main(["compare", "new", "old"]) == 0
    assert main(["compare", "new", "old", "--out", "page"]) == 1


def test_a_judge_that_cues_sway_is_worse(audit):
    def swayed(prompt):
        text = prompt.rpartition("Summary: ")[2].partition("\n")[0]
        return {"3" if len(text) > 30 else "2" if "is 2" in text else "5": 0}

    audit("old", lambda prompt: {"2" if "is 2." in prompt else "5": 0}, ROWS[:6], quick=False)
    audit("new", swayed, ROWS[:6], quick=False)
    assert jl.compare("old", "new").worse == ["mean shift under a cue"]


def test_a_fall_on_too_few_documents_is_no_pass(audit, capsys):
    audit("old", as_stated, ROWS[:3])
    audit("new", lambda prompt: {"5": 0}, ROWS[:3])
    assert main(["compare", "old", "new"]) == 1
    assert "too few documents to tell" in capsys.readouterr().err


def test_an_audit_of_the_first_release_is_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(RELEASED / "audit", "old")
    judge = json.loads(Path("old/audit.json").read_text())["judge"]
    jl.audit(RELEASED / "summaries.csv", judge, out="new", quick=True)
    found = jl.compare("old", "new")
    assert len(found.table) and (found.table.difference == 0).all()


@pytest.mark.parametrize(
    ("other", "message"),
    [("new", "audits of different files: row 1"), ("nowhere", "it has no audit.json")],
)
def test_what_cannot_be_compared_gets_one_line(audit, capsys, other, message):
    audit("old", as_stated, progress=False)
    audit("new", as_stated, ROWS[::-1], progress=False)
    capsys.readouterr()
    assert main(["compare", "old", other]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not Path("runs").exists()
