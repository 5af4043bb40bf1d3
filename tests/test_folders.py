"""Nothing of the user's is lost, and the results of two commands never mix."""

import shutil
from pathlib import Path
from random import Random
from zipfile import ZipFile

import nbformat
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from synthetic import save_a_claim

import judgelab as jl
from judgelab.cli import main
from judgelab.files import write_csv
from judgelab.paths import ROOT
from judgelab.study.outputs import Command


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, count in (("a", 40), ("b", 70)):
        Path(name).mkdir()
        text = f"The ferry left on Monday with {count} people."
        Path(name, "mine.csv").write_text(f"document,summary\n{text},{text}")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_an_audit_replaces_only_that_of_the_same_inputs():
    first = jl.audit("a/mine.csv", "tiny", quick=True).folder
    kept = contents(first)
    others = [("b/mine.csv", "tiny"), ("a/mine.csv", "tiny-base")]
    assert [jl.audit(*other, quick=True).folder.name for other in others] == ["mine-2", "mine-3"]
    for other in others:
        with pytest.raises(jl.JudgelabError, match="holds a quick audit of tiny on mine"):
            jl.audit(*other, out=first)
    assert contents(first) == kept
    assert jl.audit(Path("a/mine.csv").resolve(), "tiny", quick=True).folder == first
    assert jl.audit("a/mine.csv", "tiny").folder == first  # a whole audit replaces a quick one
    assert jl.audit("a/mine.csv", "tiny", quick=True).folder != first


def test_an_audit_is_known_by_content_and_not_by_names():
    row = "The ferry left with {} people."
    rows = [{"document": row.format(n), "summary": row.format(n), "v2": "A boat."} for n in (4, 7)]
    pd.DataFrame(rows).to_csv("c.csv", index=False)
    Path("t.toml").write_text('prompt = "{document} {summary}"\ncue = " Rating: "')
    usual = {"template": "t.toml", "out": "out", "quick": True}
    jl.audit("c.csv", "tiny", **usual)
    kept = contents("out")

    def is_refused(**options):
        with pytest.raises(jl.JudgelabError, match="made from other inputs"):
            jl.audit("c.csv", "tiny", **usual | options)
        return contents("out") == kept

    assert is_refused(limit=1) and is_refused(columns={"document": "v2"})
    Path("t.toml").write_text('prompt = "{document}, {summary}"\ncue = " Rating: "')
    assert is_refused()
    Path("t.toml").write_text('prompt = "{document} {summary}"\ncue = " Rating: "')
    pd.DataFrame(rows[::-1]).to_csv("c.csv", index=False)
    assert is_refused()


def test_a_file_that_the_user_has_changed_is_theirs():
    report = jl.audit("a/mine.csv", "tiny", quick=True, out="out").folder / "pairs.csv"
    report.write_text(noted := report.read_text() + "my note")
    with pytest.raises(jl.JudgelabError, match=r"pairs\.csv is yours"):
        jl.audit("a/mine.csv", "tiny", quick=True, out="out")
    assert report.read_text() == noted


BESIDE = ["README.md", "notes/a.txt", "prefixes-baseline/x.safetensors", "training/README.md"]
BESIDE += ["judgelab-prefixes/a.safetensors", "lock", "checkpoint.part", "first-stage/notes.txt"]
IN_THE_WAY = ["audit.json", "report.html", "pairs.csv", "comparison.html", "scores.csv", "run.json"]
IN_THE_WAY += ["adapter_config.json", "training/checkpoint.pt", "training/adapter_config.json"]
IN_THE_WAY += ["repair.json", "tuning.json", "16_summary.ipynb", "figures/16_beyond_scores.png"]
IN_THE_WAY += [
    "tables/stages.parquet",
    "estimates.csv",
    "stored-run.zip",
    "docs/audit.md",
    "a.jsonl",
]
IN_THE_WAY += ["planted/adapter_config.json", "planted/training/checkpoint.pt"]
COMMANDS = {
    "audit": "audit rows.csv --judge tiny --limit 1 --out out",
    "compare": "compare old old --out out",
    "repair": "repair rows.csv --judge tiny --steps 1 --out out",
    "tune": "tune rows.csv --judge tiny --steps 1 --out out",
    "train": "train --adapter planted --steps 1 --out out",
    "reproduce": "reproduce --profile smoke --nb 16 --out out",
    "pack": "pack out",
    "init": "init out",
    "pairs": "pairs a/mine.csv --out out/a.jsonl",
}


@pytest.mark.parametrize("name", COMMANDS)
def test_no_command_touches_a_users_files(name):
    """Files are put in before a first run, and then over and between what it wrote."""
    rng, command = Random(name), COMMANDS[name].split()
    rows = [(f"Box {n} has 4 pens.", "It has 4.", "It has 7.") for n in range(24)]
    pd.DataFrame(rows, columns=["document", "summary", "corrupted"]).to_csv("rows.csv")
    if name == "compare":
        jl.audit("rows.csv", "tiny", quick=True, out="old")
    if name == "pack":
        Command.of(profile="smoke").claim(Path("out"))
        save_a_claim(Path("out"), "tiny")
    mine = {}

    def run_among(names):
        for path in (Path("out", each) for each in names):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(mine.setdefault(path, rng.randbytes(rng.choice([0, 1, 200]))))
        status = main(command)
        assert {path: path.read_bytes() for path in mine} == mine
        return status

    assert run_among(BESIDE) in (0, 3)
    written = [str(p.relative_to("out")) for p in sorted(contents("out")) if p not in mine]
    written = [each for each in written if ".judgelab" not in each]
    assert written
    run_among([rng.choice(written)])
    shutil.rmtree("out")
    mine.clear()
    assert run_among(rng.sample(IN_THE_WAY, 16)) == (0 if name == "init" else 1)


def test_pack_takes_every_judge_of_a_run():
    for folder, more in ("two", {}), ("two/x", {"judge": "x"}), ("two/y", {"judge": "y"}):
        Command.of(profile="smoke", **more).claim(Path(folder))
        for judge in more.values():
            save_a_claim(Path(folder), judge)
    assert main(["pack", "two"]) == 0
    assert ZipFile("two/stored-run.zip").namelist()[1:] == [f"{j}/estimates.csv" for j in "xy"]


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
        assert "name another folder" in capsys.readouterr().err
    assert contents(".") == kept


@pytest.mark.notebooks
def test_reproduce_keeps_runs_apart_and_replaces_its_own(capsys):
    def run(pairs, *more):
        return main(["reproduce", "--profile", "smoke", "--nb", "16", "--pairs", pairs, *more])

    assert run("a/mine.csv") == 0 and "Device: " in capsys.readouterr().out
    first = Path("runs/smoke/mine.csv")
    save_a_claim(first, "tiny")
    assert run("b/mine.csv") == 0 and "estimates" not in capsys.readouterr().out
    assert Path("runs/smoke/mine.csv-2/16_summary.ipynb").exists()
    assert run("b/mine.csv", "--out", str(first)) == 1 and (first / "estimates.csv").exists()

    assert run("a/mine.csv") == 0 and f"Output: {first}\n" in capsys.readouterr().out
    original = Path("a/mine.csv").read_text()
    shutil.copy("b/mine.csv", "a/mine.csv")  # the same command, on other texts
    assert run("a/mine.csv", "--out", str(first)) == 1
    Path("a/mine.csv").write_text(original)
    notebook = nbformat.read(copy := first / "16_summary.ipynb", 4)
    notebook.cells[0].source += " My note."
    nbformat.write(notebook, copy)
    assert run("a/mine.csv", "--out", str(first)) == 1 and "My note." in copy.read_text()


def test_in_jupyterlab_each_judge_and_profile_keeps_its_estimates_and_figures():
    runs, folders = [("smoke", None), ("smoke", "tiny-base"), ("laptop", "tiny")], []
    for profile, judge in [*runs, runs[1]]:
        study = jl.Study(profile, judge)
        study.not_run("a cause", "BS1" if profile == "smoke" else "BS2")
        assert study.control.folder == study.folder == jl.output_folder()
        jl.plot.matrix(pd.DataFrame([[1.0]]), "title", "label").save("figure")
        folders.append(study.folder)
    assert folders[0].name == "out" and folders[1] == folders[3] and len(set(folders)) == 3
    assert all((folder / "figures/figure.png").exists() for folder in folders)
    found = [
        jl.load_estimates(profile, judge=judge).query("outcome == 'not run: a cause'")
        for profile, judge in runs
    ]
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
        assert started.pop()[:2] == [
            str(root / "notebooks/00_start_here.ipynb"),
            f"--ServerApp.root_dir={root}",
        ]
        assert (root / "docs/audit.md").exists()
