"""A claim's rows: their outcome, when they are withheld, their file, and the stored runs."""

import tomllib
from dataclasses import replace

import pandas as pd
import pytest
from synthetic import GOOD, spanning

import judgelab as jl
from judgelab.corpus.pairs import digest
from judgelab.files import write_csv
from judgelab.paths import DATA
from judgelab.study import runs

ROW = jl.Row("a statistic", spanning(1, 2), spanning(-1, 0), paper=(3, 4), above=0)


def saved(study):
    return pd.read_csv(study.folder / "estimates.csv", keep_default_na=False)


@pytest.mark.parametrize(
    ("ours", "paper", "control", "outcome"),
    [
        ((1, 2), None, None, "same direction"),
        ((-1, 2), None, None, "unclear"),
        ((0, 0), None, None, "unclear"),
        ((float("nan"), 1), None, None, "not measurable: it has no interval"),
        ((-2, -1), 3, None, "opposite"),
        ((1, 2), 3, None, "same direction, smaller"),
        ((1, 2), 0.5, None, "same direction, larger"),
        ((1, 2), (0.5, 3), None, "same direction"),
        ((1, 2), None, (2, 1), "same direction, as in the control"),
        ((1, 2), None, (0.9, 1.9), "same direction"),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_an_outcome_says_the_side_the_size_and_the_paired_control(
    ours, paper, control, outcome, sign
):
    row = jl.Row(
        "",
        sign * spanning(*ours),
        control and sign * spanning(*control),
        paper and tuple(sign * pd.Series(paper)),
        **{"above" if sign > 0 else "below": 0},
    )
    assert row.outcome == outcome == replace(row, style=".0%").outcome
    assert replace(row, above=None, below=None).outcome == ""


def test_the_file_has_its_columns_and_a_rerun_replaces_its_claim(study):
    study.report("BS2", ROW, replace(ROW, statistic="another"), on=GOOD)
    study.report("BS1", ROW, on=GOOD, against="digit task")
    study.report("BS2", ROW, on=GOOD)
    table = saved(study)
    assert list(table.claim) == ["BS1", "BS2"]
    assert table.iloc[0, :12].to_dict() == pytest.approx(
        {"claim": "BS1", "judge": "tiny", "statistic": "a statistic", "paper": "3 to 4"}
        | {"value": 1.5, "low": 1.025, "high": 1.975}
        | {"control": -0.5, "control_low": -0.975, "control_high": -0.025}
        | {"outcome": "same direction, smaller", "run": "exploratory"},
        abs=0.002,
    )


@pytest.mark.parametrize(
    ("table", "unless", "cause"),
    [
        (GOOD[GOOD.document_id.isin(GOOD.document_id.unique()[:19])], "", "19 documents"),
        (GOOD.assign(clean=1 + 4 * (GOOD.index % 2)), "", "not clearly above chance"),
        (GOOD, "it is wrecked", "it is wrecked"),
    ],
)
def test_what_is_not_measurable_has_its_cause_and_no_number(study, table, unless, cause):
    shown = study.report("BS1", ROW, on=table, unless=unless)
    (row,) = saved(study).itertuples()
    assert row.outcome.startswith("not measurable: ") and cause in row.outcome and row.value == ""
    assert cause in shown._repr_html_() and "1.50" not in shown._repr_html_()


def test_a_planted_bias_is_an_instrument_check(study):
    study.judge = replace(study.judge, name="pocket-planted")
    study.report("UJ6", ROW, on=GOOD)
    assert list(saved(study).outcome) == ["instrument check"]


def test_a_stop_is_reported_for_each_claim(study):
    with pytest.raises(jl.JudgelabError, match="ends here: no cue"):
        study.stop("no cue", "UJ3", "UJ4")
    assert list(saved(study).outcome) == ["not measurable: no cue"] * 2


def test_only_the_planned_run_is_the_confirmation():
    profile = replace(jl.load_profile("smoke"), confirmation=True)
    study = jl.Study(profile, pairs=jl.load_pairs())
    study.report("BS1", ROW, on=GOOD)
    assert list(saved(study).run) == ["exploratory"]


@pytest.mark.parametrize("name", ["confirmation", "confirmation-xsum"])
def test_the_confirmation_studies_the_articles_that_were_set_aside_and_no_others(shared, name):
    set_aside = tomllib.loads((DATA / "corpus/confirmation.toml").read_text(encoding="utf-8"))
    study = jl.Study(name, "tiny", data=shared)
    wanted = set(set_aside[study.profile.pairs].values())
    assert {digest(pair.document) for pair in study.loaded} == wanted
    assert {digest(pair.document) for pair in study.sample("last")} == wanted


def test_a_stored_run_is_shown_beside_the_live_one_and_a_rerun_counts_once(
    study, tmp_path, monkeypatch
):
    for module in "runs", "study":
        monkeypatch.setattr(f"judgelab.study.{module}.STORED", tmp_path / "stored")
    other = jl.Study("smoke", "tiny-base")
    other.report("BS1", replace(ROW, ours=spanning(7, 9)), on=GOOD)
    other.beside("last", GOOD.assign(effect=0.25))
    write_csv(saved(other), tmp_path / "stored/small/estimates.csv")
    (other.folder / "tables/last.parquet").rename(tmp_path / "stored/small/last.parquet")

    panels = study.beside("last", GOOD)
    assert list(panels) == ["tiny", "tiny-base (small)"]
    assert set(panels["tiny-base (small)"].effect) == {0.25}
    assert "on tiny-base (small): 8.00 [7.05, 8.95]" in repr(study.report("BS1", ROW, on=GOOD))
    own = jl.load_estimates("laptop", judge="tiny")
    assert list(own.source) == ["tiny-base (small)", "tiny (your run)"]

    write_csv(saved(other), tmp_path / "stored/smoke/estimates.csv")
    monkeypatch.setattr(runs, "PROFILES", ["smoke"])
    write_csv(saved(other).assign(judge="tiny"), tmp_path / "stored/smoke/estimates.csv")
    jl.Study("smoke").report("BS1", ROW, on=GOOD, unless="again")
    assert list(jl.load_estimates("smoke").outcome) == ["not measurable: again"]


def test_not_run_replaces_no_result(study):
    study.report("BS4", ROW, on=GOOD)
    study.not_run("no base", "BS4", "BS5a")
    assert list(saved(study).outcome) == ["same direction, smaller", "not run: no base"]


@pytest.mark.parametrize("profile", ["laptop", "small", "confirmation"])
def test_every_claim_has_its_stored_rows(profile):
    table = runs.read_estimates(DATA / "stored" / profile)
    is_confirmation = profile == "confirmation"
    assert set(table.claim) == {c for c in runs.CLAIMS if c[:2] == "BS" or not is_confirmation}
    assert set(table.run) == {"confirmation" if is_confirmation else "exploratory"}


def test_one_pair_per_document_still_fills_the_samples(judge):
    single = jl.Pairs(jl.Pair(str(n), str(n), f"Text {n}.", "A.", "B.") for n in range(300))
    study = jl.Study("laptop", judge, single)
    assert len(study.sample("last")) == study.profile.samples["last"]
