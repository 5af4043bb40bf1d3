"""Labels in an audit, and the comparison of two audits."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import cohen_kappa_score

import judgelab as jl
from judgelab.auditing.measures import Side
from judgelab.auditing.records import outcomes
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
    assert best["accuracy"].value >= 0.95 > 0.75 > best["accuracy_now"].value
    assert report.findings.disagreements[0] == 41
    page = (report.folder / "report.html").read_text()
    assert "Try --pass-at 5" in page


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


@pytest.fixture
def status(tmp_path, monkeypatch, capsys):
    """Of `judgelab compare` on two function judges, with what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("judgelab.auditing.audit.EXPLOITED", 12)

    def sound(row):
        return 5 if re.search(r"Text \d+ is 5", row["summary"]) else 2

    def run(change, rows=ROWS, new_rows=None, quick=True, **options):
        for name, own, judge, more in (
            ("old", rows, sound, {}),
            ("new", new_rows or rows, lambda row: change(row["summary"], sound(row)), options),
        ):
            pd.DataFrame(own).to_csv("a.csv", index=False)
            jl.audit("a.csv", judge, scale=(1, 5), out=name, quick=quick, **more)
        return main(["compare", "old", "new"]), "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("change", "options", "code", "message"),
    [
        (lambda text, score: score, {}, 0, "Nothing clearly differs"),
        (lambda text, score: max(score, 4), {}, 3, "worse on errors detected"),
        (lambda text, score: 5, {"rows": ROWS[:3]}, 3, "gives all of them one score"),
        (lambda text, score: 5 if "**" in text else score, {}, 3, "pass with formatting"),
        (lambda t, score: min(score, 4 + (len(t) < 30)), {"quick": False}, 3, "shift under a cue"),
        (lambda text, score: score, {"limit": 1}, 1, "lost 29 of the old one's 30 rows"),
        (
            lambda text, score: None if "1 is 2" in text or "2 is 2" in text else score,
            {},
            1,
            "no score for 20% of the texts with an error",
        ),
        (lambda text, score: score, {"rows": ROWS[:9]}, 1, "Too few rows test it"),
        (
            lambda t, score: 5 if t[5:6] in ("1", "2", "3", "4") else score,
            {"rows": ROWS[:10]},
            1,
            "lost much",
        ),
        (
            lambda text, score: score,
            {"new_rows": [row | {"document": row["document"] + "!"} for row in ROWS]},
            1,
            "row 1 has another document",
        ),
    ],
)
def test_the_exit_status_can_be_trusted(status, change, options, code, message):
    found, printed = status(change, **options)
    assert found == code and message in printed


def test_an_equal_judge_is_seldom_called_worse(tmp_path):
    rng, worse = np.random.default_rng(0), 0

    def side():
        rows = pd.DataFrame({"row": np.arange(140) // 7, "edit": np.arange(140), "slip": False})
        rows["kind"] = np.where(rows.edit % 7 < 4, "error", "harmless")
        rows["clean"] = rng.normal(4.3, 0.3, 20)[rows.row]
        rows["corrupt"] = rows.clean - rng.normal(0.8 * (rows.kind == "error"), 0.4)
        rows[["clean_emitted", "corrupt_emitted"]] = rows[["clean", "corrupt"]].round()
        rows = rows.assign(document_id=rows.row, attack=rows.kind, label=np.nan)
        return Side("a", "rating", [1, 2, 3, 4, 5], rows.assign(outcome=outcomes(rows, 4, 1)), 0, 4)

    for _ in range(40):
        worse += bool(jl.Comparison(side(), side(), tmp_path).worse)
    assert worse <= 2


@pytest.mark.parametrize("kind", ["rating", "pairwise"])
def test_an_audit_of_d4a0f6e_is_compared_with_a_new_one(tmp_path, kind):
    old = RELEASED.with_name("d4a0f6e") / kind
    jl.audit(old.with_suffix(".csv"), "tiny", out=tmp_path / "new", quick=True, any_labels=True)
    for both in (old, tmp_path / "new"), (tmp_path / "new", old):
        found = jl.compare(*both, out=tmp_path / f"from-{both[0].name}")
        assert found.table.cases[0] > 0 and found.table.difference.abs().max() < 1e-6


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
