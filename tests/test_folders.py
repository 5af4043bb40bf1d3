"""Nothing of the user's is lost, and the results of two commands never mix."""

import shutil
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import judgelab as jl
from judgelab.cli import main
from judgelab.files import write_csv
from judgelab.paths import ROOT


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, count in (("a", 40), ("b", 70)):
        Path(name).mkdir()
        text = f"The ferry left on Monday with {count} people."
        Path(name, "mine.csv").write_text(f"document,summary\n{text},{text}")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_an_audit_replaces_only_that_of_the_same_file_and_judge():
    first = jl.audit("a/mine.csv", "tiny", quick=True).folder
    kept = contents(first)
    others = [("b/mine.csv", "tiny"), ("a/mine.csv", "tiny-base")]
    assert [jl.audit(*other, quick=True).folder.name for other in others] == ["mine-2", "mine-3"]
    for other in others:
        with pytest.raises(jl.JudgelabError, match="holds another audit, of tiny on mine"):
            jl.audit(*other, out=first)
    assert contents(first) == kept
    assert jl.audit(Path("a/mine.csv").resolve(), "tiny", quick=True, limit=1).folder == first


def test_a_killed_audits_scratch_folder_is_cleared():
    for name in ("prefixes-k3x_9q2a/0a.safetensors", "prefixes-mynotes1/notes.txt"):
        Path("out", name).parent.mkdir(parents=True)
        Path("out", name).touch()
    jl.audit("a/mine.csv", "tiny", quick=True, out="out")
    assert [path.name for path in Path("out").glob("prefixes-*")] == ["prefixes-mynotes1"]


STARTS = ["=", "'=", "''-", "- ", "+", "@", "'", '"', "' -", "007", "a\n\n", "a\r", "['a']"]


@given(st.lists(st.sampled_from(STARTS), min_size=2, max_size=2))
def test_an_audits_pairs_load_back_with_the_same_texts(tmp_path_factory, tokenizer, starts):
    folder, (document, summary) = tmp_path_factory.mktemp("back"), starts
    row = {"document": f"{document}b", "summary": f"{summary} b 4", "corrupted": f"{summary} b 7"}
    pd.DataFrame([row]).to_json(folder / "a.json", orient="records")
    texts = [(p.document, p.summary, p.corrupted) for p in jl.load_pairs(folder / "a.json")]
    table = pd.DataFrame(texts, columns=list(row)).assign(pair_id="1", clean_emitted=5, outcome="")
    write_csv(table, folder / "pairs.csv", "utf-8-sig")
    assert [
        (p.document, p.summary, p.corrupted) for p in jl.load_pairs(folder / "pairs.csv")
    ] == texts
    assert not pd.read_csv(folder / "pairs.csv").summary[0].startswith(tuple("=+-@"))


def test_reproduce_leaves_the_users_notebooks_and_figures_alone(capsys):
    main(["init", "."])
    Path("paper/figures").mkdir(parents=True)
    kept = contents(".")
    for out in ("notebooks", "paper"):
        assert main(["reproduce", "--profile", "smoke", "--nb", "00", "--out", out]) == 1
        assert "this command did not write" in capsys.readouterr().err
    assert contents(".") == kept


@pytest.mark.notebooks
def test_reproduce_keeps_runs_apart_and_replaces_its_own(capsys):
    def run(pairs, *more):
        return main(["reproduce", "--profile", "smoke", "--nb", "16", "--pairs", pairs, *more])

    assert run("a/mine.csv") == 0 and "Device: " in capsys.readouterr().out
    first = Path("runs/smoke/mine.csv")
    jl.Verdict("BS1", "tiny", folder=first).save()
    assert run("b/mine.csv") == 0 and "BS1" not in capsys.readouterr().out
    assert Path("runs/smoke/mine.csv-2/16_scorecard.ipynb").exists()
    assert run("b/mine.csv", "--out", str(first)) == 1 and (first / "verdicts/BS1.csv").exists()

    shutil.copy("b/mine.csv", "a/mine.csv")  # the same command, on other texts
    assert run("a/mine.csv") == 0 and not (first / "verdicts/BS1.csv").exists()
    notebook = nbformat.read(copy := first / "16_scorecard.ipynb", 4)
    notebook.cells[0].source += " My note."
    nbformat.write(notebook, copy)
    assert run("a/mine.csv", "--out", str(first)) == 1 and "My note." in copy.read_text()


def test_in_jupyterlab_each_judge_and_profile_keeps_its_verdicts_and_figures():
    runs, folders = [("smoke", None), ("smoke", "tiny-base"), ("laptop", "tiny")], []
    for profile, judge in [*runs, runs[1]]:
        study = jl.Study(profile, judge)
        study.verdict(
            profile.replace("smoke", "BS1").replace("laptop", "BS2"), {}, None, gated=False
        )
        assert study.control.folder == study.folder == jl.output_folder()
        jl.plot.matrix(pd.DataFrame([[1.0]]), "title", "label").save("figure")
        folders.append(study.folder)
    assert folders[0].name == "out" and folders[1] == folders[3] and len(set(folders)) == 3
    assert all((folder / "figures/figure.png").exists() for folder in folders)
    found = [jl.find_runs(profile, judge=judge)[0].verdicts for profile, judge in runs]
    assert [rows[["claim", "judge"]].values.tolist() for rows in found] == [
        [["BS1", "tiny"]],
        [["BS1", "tiny-base"]],
        [["BS2", "tiny"]],
    ]


def test_lab_opens_the_users_notebooks_with_the_manual_in_reach(tmp_path, monkeypatch):
    from jupyterlab.labapp import LabApp

    started = []
    monkeypatch.setattr(LabApp, "launch_instance", started.append)
    monkeypatch.setenv("JUPYTER_PREFER_ENV_PATH", "1")
    main(["init", "own"])
    for folder, root in ((".", ROOT), ("own", tmp_path / "own"), ("notebooks", tmp_path / "own")):
        monkeypatch.chdir(folder)
        main(["lab"])
        assert started.pop() == [
            str(root / "notebooks/00_start_here.ipynb"),
            f"--ServerApp.root_dir={root}",
        ]
        assert (root / "docs/audit.md").exists()
