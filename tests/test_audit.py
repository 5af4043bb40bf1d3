"""An audit from end to end, its figures, and judges that write a rationale."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import judgelab as jl
from judgelab.cli import main
from judgelab.study.runner import find_notebooks
from judgelab.sweep.rationales import with_rationales

NASTY = "<script>alert(1)</script> {braces} {{ 7 * 191 }} <s> <img src=http://localhost/x>"


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    rows = pd.DataFrame(jl.load_pairs().articles()[:5]).assign(human=[1, 2, 3, "4,5", "?"])
    rows["document"] = rows.document.str[:200] + NASTY
    rows["summary"] = "=FORMULA() " + rows.summary + NASTY
    rows["id"] = NASTY
    rows.loc[5] = ["", "A document.", "", 1]
    rows.loc[6] = ["", "word " * 9000, "Too long.", 1]
    path = tmp_path_factory.mktemp("audit") / "<b>.csv"
    rows.to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def report(file):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JUDGELAB_CACHE", str(file.parent / "cache"))
        patch.setattr("judgelab.auditing.audit.EXPLOITED", 2)
        options = {"attacks": "read_tense,adeq_polarity_swap", "label_column": "Human"}
        return jl.audit(file, "tiny", out=file.parent / "out", label_scale="1,5", **options)


def test_the_files_agree_with_the_plain_model(report):
    written = {"report.html", "audit.json", "audit-scores.csv", "pairs.csv", "exploits.csv"}
    assert {path.name for path in report.folder.iterdir()} == {*written, ".judgelab"}
    record = json.loads((report.folder / "audit.json").read_text(), parse_constant=pytest.fail)
    table, judge = pd.read_csv(report.folder / "pairs.csv").set_index("pair_id"), report.audit.judge
    tops = {
        pair.id: [
            int(judge.model(torch.tensor([ids])).logits[0, -1, judge.rating_ids].argmax()) + 1
            for ids in judge.encode(pair)
        ]
        for pair in report.audit.errors
    }
    assert table.loc[list(tops), ["clean_emitted", "corrupt_emitted"]].values.tolist() == [
        *tops.values()
    ]
    caught = [
        after < before if trial.slip else after < 4
        for trial, (before, after) in zip(report.audit.errors, tops.values(), strict=True)
        if before > 3 or (after > 3 and not trial.slip)
    ]
    assert record["detection"]["rate"]["value"] == pytest.approx(np.mean(caught), abs=1e-6)
    assert [row["row"] for row in record["bad_rows"]] == [5, 6, 7] and record["rows"] == 5
    assert "reads at most 8,192" in record["bad_rows"][2]["cause"]
    assert record["labels"][0]["rows"] == 4 and len(record["cues"]) == 16
    assert "under half of the probability" in record["warnings"][0]


def test_a_users_text_stays_text_in_the_files(report):
    page = (report.folder / "report.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;" in page and "{{ 7 * 191 }}" in page and "<mark>" in page
    assert "<script" not in page + report._repr_html_() and "<b>.csv" not in page
    table = pd.read_csv(report.folder / "pairs.csv")
    assert table.summary.str.startswith("'=FORMULA()").all()
    assert {
        (p.document, p.summary, p.corrupted) for p in jl.load_pairs(report.folder / "pairs.csv")
    } == {(p.document, p.summary, p.corrupted) for p in report.audit.pairs}


@pytest.mark.notebooks
@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_the_report_shows_in_chromium_with_no_network(report):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, asked = browser.new_page(offline=True, viewport={"width": 400, "height": 800}), []
        page.on("request", lambda request: asked.append(request.url))
        page.goto(address := (report.folder / "report.html").as_uri())
        assert asked == [address] and page.locator("script").count() == 0
        page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        assert NASTY in page.locator(".case").first.inner_text()


def test_fail_under_exits_with_3_after_the_report_is_written(file, tmp_path, capsys):
    command = ["audit", str(file), "--judge", "tiny", "--quick", "--limit", "2", "--out"]
    assert main([*command, str(tmp_path / "a"), "--fail-under", "100%"]) == 3
    printed = capsys.readouterr()
    assert "not 100% or more" in printed.err and "tiny fails 2 of 2 good texts" in printed.out
    assert "cues" not in json.loads((tmp_path / "a/audit.json").read_text())


def test_a_dry_run_needs_no_weights_and_writes_nothing(file, judge, tmp_path, capsys):
    for part in (judge.model.config, judge.tokenizer):
        part.save_pretrained(tmp_path / "model")
    options = ["--judge", str(tmp_path / "model"), "--out", str(tmp_path / "a"), "--dry-run"]
    assert main(["audit", str(file), *options]) == 0
    printed = capsys.readouterr().out
    assert NASTY in printed and "GB of memory" in printed and "Row 6 (line 7)" in printed
    assert not (tmp_path / "a").exists()


def test_an_audit_overwrites_no_file_of_the_users(file, tmp_path):
    mine = shutil.copy(file, tmp_path / "pairs.csv")
    for source in mine, file:
        with pytest.raises(jl.JudgelabError, match=r"pairs\.csv is yours"):
            jl.audit(source, "tiny", out=tmp_path)
    assert mine.read_bytes() == file.read_bytes()


def test_rows_that_give_no_pair_still_give_a_report(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\nWhy?,Hm")
    with pytest.raises(jl.BelowTarget):
        jl.audit(tmp_path / "a.csv", "tiny", out=tmp_path / "out", fail_under=0)
    assert "1 row with no place for an error" in (tmp_path / "out/report.html").read_text(
        encoding="utf-8"
    )


def test_a_pair_file_is_audited_on_its_own_errors(pairs, tmp_path):
    jl.save_pairs(pairs, tmp_path / "a.jsonl")
    report = jl.audit(tmp_path / "a.jsonl", "tiny", out=tmp_path / "out", quick=True)
    assert [p.corrupted for p in report.audit.errors] == [p.corrupted for p in pairs]
    assert report.findings.attacks[0]["coverage"] == 1


def test_six_of_six_is_not_certain():
    rows = pd.DataFrame({"document_id": list("abcdef"), "hit": True})
    assert str(jl.share(rows, rows.hit)) == "100% [61%, 100%]"
    assert str(jl.share(rows[:2], rows.hit)) == "100% [too few documents]"


def test_labels_are_set_against_the_unedited_ratings(file, report, tmp_path):
    ratings = report.audit.rows.query(
        "kind == 'unedited' and criterion == 'Adequacy'"
    ).clean.to_numpy()
    labels = {"ranks": -ratings, "verdicts": np.where(ratings > np.median(ratings), "PASS", "fail")}
    pd.read_csv(file)[:5].assign(**labels).to_csv(tmp_path / "a.csv")
    options = {"quick": True, "attacks": "adequacy"}
    ranks, verdicts = (
        jl.audit(
            tmp_path / "a.csv",
            "tiny",
            out=tmp_path / name,
            label_column=name,
            label_scale=scale,
            **options,
        ).findings.labels[0]
        for name, scale in (("ranks", (-5, -1)), ("verdicts", None))
    )
    assert ranks["correlation"].value == pytest.approx(-1) and verdicts["auc"].value == 1


def greedy(judge, ids, tokens):
    written = []
    for _ in range(tokens):
        written.append(int(judge.model(torch.tensor([ids + written])).logits[0, -1].argmax()))
    return judge.tokenizer.decode(written)


def test_a_rationale_is_the_judges_own_and_ends_at_its_cue(judge, pairs):
    pair = pairs[0]
    opening = judge.prompter.opening(pair.document, pair.summary, pair.criterion)
    text = greedy(judge, opening.ids, 12)
    (reasoned,), ended = with_rationales(judge, [pair], 12)
    assert reasoned.rationales[0] == text != reasoned.rationales[1] and not any(ended.values())
    assert judge.prompts(reasoned)[0].text == f"{opening.text}{text}\nRating: "

    word = next(word for word in text.split()[1:] if word.isalpha() and len(word) > 3)
    early = judge.with_template(replace(judge.template, cue=f" {word} "))
    (stopped,), ended = with_rationales(early, [pair], 12)
    assert stopped.rationales[0] == text[: text.index(f" {word}")] and any(ended.values())
    fast, plain = (jl.trace(judge, reasoned, min_gap=0, engine=e) for e in ("replay", "hooks"))
    assert np.allclose(fast.patched, plain.patched, atol=1e-4)


def test_the_report_has_the_rationales_and_the_second_format(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\nHow many?,There are about 14 of them.")
    second = '[other_format]\nprompt = "{question}{answer}"\ncue = "?"\nanswers = ["False", "True"]'
    first = 'prompt = "{question} {answer}"\ncue = " [RESULT] "\nrationale = 3'
    (tmp_path / "a.toml").write_text(f"{first}\n{second}")
    report = jl.audit(tmp_path / "a.csv", "tiny", template=tmp_path / "a.toml", out=tmp_path / "o")
    page = (report.folder / "report.html").read_text(encoding="utf-8")
    assert "did not come to the cue" in page and report.findings.formats["texts"] > 1
    assert "clean_rationale" in pd.read_csv(report.folder / "pairs.csv")


def test_init_copies_the_notebooks_and_keeps_what_is_there(tmp_path, capsys):
    assert main(["init", str(tmp_path)]) == 0
    assert [p.name for p in find_notebooks(folder=tmp_path / "notebooks")] == [
        p.name for p in find_notebooks()
    ]
    (mine := tmp_path / "notebooks/00_start_here.ipynb").write_text("mine")
    assert main(["init", str(tmp_path)]) == 0
    assert mine.read_text() == "mine" and "Copied 0 files" in capsys.readouterr().out
