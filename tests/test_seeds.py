"""pocket's other seeds: how their verdicts are stored, counted and told."""

import runpy

import nbformat
import pandas as pd
import pytest

import judgelab as jl
from judgelab.errors import JudgelabError
from judgelab.paths import DATA, ROOT
from judgelab.study import runs
from judgelab.study.outputs import Command
from judgelab.study.study import BaseStudy


@pytest.fixture(autouse=True)
def nothing_stored(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "FOLDER", tmp_path / "stored")


def store(name, judge, **verdicts):
    rows = [(claim, judge, *verdict.partition(" ")[::2]) for claim, verdict in verdicts.items()]
    table = pd.DataFrame(rows, columns=["claim", "judge", "verdict", "specific"])
    runs.store_run(runs.Run(name, "", table), [])


def three_seeds():
    store("laptop", "pocket", BS1="holds false", BS2="differs")
    store("seed-1", "pocket-seed-1", BS1="holds false", BS2="differs")
    store("seed-2", "pocket-seed-2", BS1="holds true", BS2="differs")


def test_the_scorecard_counts_the_seeds_that_agree():
    store("laptop", "pocket", BS1="holds false")
    assert set(jl.scorecard(jl.find_runs()).seeds) == {""}
    three_seeds()
    card = jl.scorecard(jl.find_runs())
    assert card.seeds[card.seeds != ""].tolist() == ["2 of 3", "3 of 3"]
    grid = jl.by_paper(card)["Beyond Scores"]
    assert grid.loc["BS1", "laptop: pocket"].startswith("holds, as does its control (2 of 3 seeds)")
    assert any(
        "(2 of 3 seeds)" in t.get_text() for t in jl.plot.verdict_grid(grid).get_axes()[0].texts
    )


def test_the_lessons_name_the_claims_that_a_seed_changes():
    def lessons():
        return jl.lessons(jl.scorecard(jl.find_runs()))

    store("laptop", "pocket", BS1="holds false", BS2="differs")
    assert "seed" not in lessons()
    store("seed-1", "pocket-seed-1", BS1="holds false", BS2="differs")
    assert "Every training seed gives these verdicts." in lessons()
    three_seeds()
    assert "Another training seed changes the verdict on BS1." in lessons()


@pytest.mark.parametrize(
    "other", [{}, {"judge": "themis"}, {"pairs": "xsum"}, {"profile": "small"}]
)
def test_findings_tell_of_other_seeds_only_where_the_study_is_theirs(tmp_path, monkeypatch, other):
    monkeypatch.setenv("JUDGELAB_OUT", str(tmp_path / "out"))
    three_seeds()
    study = BaseStudy()
    study.command = Command.of(**{"profile": "laptop"} | other)
    jl.Verdict("BS1", "a judge", obstacle="a reason", folder=study.folder).save()
    told = "holds on pocket-seed-1, as does its control; holds on pocket-seed-2."
    assert study.findings("BS1").endswith("a reason." if other else told)


def test_the_stored_seeds_met_the_rules_that_the_bundled_one_did(monkeypatch):
    def rules(run):
        rows = run.about("BS").verdicts.query("verdict != 'not run'")
        statistic = rows.statistic.str.replace(r"layer \d+", "a layer", regex=True)
        needed = rows.needed.where(rows.claim != "BS12")  # its bound is the judge's own layer
        return set(zip(rows.claim, statistic, needed.fillna(""), rows["null"], strict=True))

    monkeypatch.setattr(runs, "FOLDER", DATA / "stored")
    assert [rules(run) for run in runs.stored_seeds()] == 2 * [rules(runs.stored_run("laptop"))]


@pytest.mark.notebooks
def test_a_seed_is_judged_on_its_own_adapter_and_stored_under_its_name(tmp_path, monkeypatch):
    publish_seed = runpy.run_path(str(ROOT / "scripts/publish.py"))["publish_seed"]
    reads_the_weights = """
import judgelab as jl
from judgelab.judges.load import PRESETS, adapters_of
weights = open(adapters_of(PRESETS["pocket"], None)[0] + "/adapter_model.safetensors", "rb").read()
jl.Verdict("BS1", "pocket", obstacle=str(weights[:20])).save()
"""
    notebook = nbformat.read(ROOT / "notebooks/03_mlp_cascade.ipynb", 4)
    notebook.cells = [nbformat.v4.new_code_cell(reads_the_weights)]
    nbformat.write(notebook, tmp_path / "one.ipynb")
    (tmp_path / "judgelab").symlink_to(ROOT / "judgelab")
    stand_ins = {"ROOT": tmp_path, "WORK": tmp_path / "work", "refresh": list}
    stand_ins |= {"_findings": lambda: [tmp_path / "one.ipynb"], "record": lambda *_: None}
    for name, value in (stand_ins | {"_commit_and_hardware": lambda on_cpu: {}}).items():
        monkeypatch.setitem(publish_seed.__globals__, name, value)

    with pytest.raises(JudgelabError, match="make train SEED=7"):
        publish_seed(7)
    (adapter := tmp_path / "runs/train/pocket-seed-7").mkdir(parents=True)
    (adapter / "adapter_model.safetensors").write_text("seven")
    publish_seed(7)
    (run,) = runs.stored_seeds()
    assert run.verdicts[["judge", "reason"]].to_numpy().tolist() == [["pocket-seed-7", "b'seven'"]]
