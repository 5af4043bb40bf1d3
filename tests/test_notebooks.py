"""The committed notebooks, and the runner."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from queue import Queue
from threading import Event

import nbformat
import pandas as pd
import pytest
import torch
from nbformat.v4 import new_code_cell, new_notebook
from synthetic import run_notebook

import judgelab as jl
from judgelab.cli import main
from judgelab.errors import NotMeasurable
from judgelab.paths import ROOT
from judgelab.study.parallel import in_parallel
from judgelab.study.runner import find_notebooks, run_notebooks
from judgelab.study.runs import CLAIMS, read_estimates

every_notebook = pytest.mark.parametrize("path", find_notebooks(), ids=lambda path: path.stem)


def write_notebook(path, *sources):
    cells = [new_code_cell("profile = 'laptop'", metadata={"tags": ["parameters"]})]
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python", "language": "python"}}
    nbformat.write(
        new_notebook(cells=[*cells, *map(new_code_cell, sources)], metadata=metadata), path
    )
    return path


@every_notebook
def test_a_committed_notebook_was_run_in_order_and_is_clean(path):
    """nbval passes a notebook that was never run, and cannot see a long table's hidden rows."""
    notebook = nbformat.read(path, 4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    outputs = [output for cell in code for output in cell.outputs]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    for output in outputs:
        assert output.output_type != "error" and output.get("name") != "stderr"
        data = {
            kind: value for kind, value in output.get("data", {}).items() if "image" not in kind
        }
        shown = f"{data} {output.get('text')}"
        assert not re.search(r"widget|<td>\.\.\.</td>|id=\"T_|/(home|tmp|Users|work)/|it/s", shown)
        assert not re.search(r"\d\d computed here|Source: computed", shown), (
            "a shipped table no longer fits its key"
        )
    for cell in code:
        assert ("jl.widgets" in cell.source) == (
            "nbval-ignore-output" in cell.metadata.get("tags", [])
        )
    assert set(notebook.metadata) - {"judgelab"} == {"kernelspec", "language_info"}


def test_every_link_reaches_its_file_and_its_section():
    """JupyterLab keeps a heading's capitals, and GitHub drops them. Both follow an `<a id>`."""
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("data/**/*.md")]
    for page in [*pages, *find_notebooks()]:
        links = re.findall(r"\]\((?!http)([^)#]*)#?(.*?)\)", page.read_text(encoding="utf-8"))
        for name, section in links:
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            if section:
                heading = rf'^#+ (<a id="{section}"></a>|{section.replace("-", " ")}$)'
                assert re.search(heading, target.read_text(encoding="utf-8"), re.M), (page, section)


@pytest.mark.notebooks
@every_notebook
def test_nbval_gets_the_committed_numbers(path):
    settings = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    settings["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), str(ROOT)])
    options = ["--nbval", "--nbval-current-env", "-p", "nbval_settings", "-q", "-x"]
    command = [sys.executable, "-m", "pytest", *options, str(path)]
    run = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-4000:]


CACHED = Path(__file__).parent / "fixtures/cached_tables.json"


def sizes_of_cached_tables(cache):
    """For each cached function: its rows, and the mean size of each column of numbers."""
    tables = {}
    for path in sorted(cache.glob("cached-*/*.parquet")):
        tables.setdefault(path.parent.name.split("-")[1], []).append(pd.read_parquet(path))
    sizes = {}
    for name, table in ((name, pd.concat(parts)) for name, parts in tables.items()):
        sizes[f"{name}: rows"] = len(table)
        numbers = table.select_dtypes(["number", "bool"]).astype(float)
        if "vector" in table:
            numbers["vector"] = [vector[:8].sum() for vector in table.vector]
        sizes |= {f"{name}: {c}": size for c, size in numbers.abs().mean().fillna(0).items()}
    return sizes


@pytest.mark.notebooks
def test_the_notebooks_run_on_a_random_judge_and_their_cached_tables_are_as_they_were(
    tmp_path, cache, monkeypatch
):
    """nbval reads the shipped tables of `jl.cached`, so only this test sees their methods change.

    If a change is meant, delete the fixture, raise `cached.VERSION` and run `make publish`.
    """
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for path in find_notebooks():
        with suppress(NotMeasurable):
            run_notebook(path.stem[:2], tmp_path)
    out = tmp_path / "out"
    estimates = pd.concat(read_estimates(path.parent) for path in out.rglob("estimates.csv"))
    assert set(estimates.claim) == set(CLAIMS)
    assert estimates.outcome.str.startswith(("not measurable", "not run")).all()
    pictures, tables = ({p.stem for p in out.glob(f"figures/*.{kind}")} for kind in ("png", "csv"))
    assert pictures == tables >= {path.stem for path in ROOT.glob("figures/*")} - {"06_parts"}
    found = sizes_of_cached_tables(cache)
    if not CACHED.exists():
        CACHED.write_text(
            json.dumps({name: float(f"{x:.4g}") for name, x in found.items()}, indent=1)
        )
    assert found == pytest.approx(json.loads(CACHED.read_text()), rel=0.03, abs=1e-4)


@pytest.mark.notebooks
@pytest.mark.parametrize(
    ("number", "result", "changes"),
    [
        (
            "08",
            "[len(found[first]), len(circuits[first])]",
            ["SIZE = 200|SIZE = 60", "FAITHFUL = 0.8|FAITHFUL = 0.1"],
        ),
        ("12", "explained(own)[DEEP][0]", ["layer_at(0.78)|layer_at(0.5)"]),
        (
            "13",
            "[dose, attack[own][0]]",
            ["layer_at(0.78)|layer_at(0.5)", "PARSED = 0.93|PARSED = 0"],
        ),
    ],
)
def test_a_changed_setting_changes_the_result(tmp_path, number, result, changes):
    """All runs share one store, so a stale table would show."""
    runs = [[], *([change.split("|")] for change in changes)]
    names = (run_notebook(number, tmp_path, *each, skip=["secondary"]) for each in runs)
    assert len({str(eval(result, each)) for each in names}) == len(runs)


@pytest.mark.notebooks
def test_a_notebook_that_stops_has_not_failed_and_a_skipped_cell_does_not_run(tmp_path, capsys):
    stop = "import judgelab.errors as errors; raise errors.NotMeasurable('No cue.')"
    path = write_notebook(tmp_path / "01.ipynb", "1 / 0", stop, "1 / 0")
    notebook = nbformat.read(path, 4)
    notebook.cells[1].metadata.tags = ["ours"]
    nbformat.write(notebook, path)
    assert run_notebooks([path], tmp_path / "run", {"profile": "smoke"}, {}, skip=["ours"]) == []
    assert "No cue." in capsys.readouterr().out
    assert "ran with other parameters" in (tmp_path / "run/01.ipynb").read_text(encoding="utf-8")


@pytest.mark.notebooks
def test_a_failure_is_named_and_kept_and_the_others_run(tmp_path, capsys):
    bad = write_notebook(tmp_path / "01_bad.ipynb", "print('so far')", "1 / 0")
    good = write_notebook(
        tmp_path / "02_good.ipynb", "import sys; print('bar', file=sys.stderr); print(profile)"
    )
    portless = write_notebook(
        tmp_path / "03.ipynb", "assert get_ipython().kernel.parent.transport == 'ipc'"
    )
    failed = run_notebooks([bad, good, portless], tmp_path / "run", {"profile": "given"}, {})
    assert failed == ["01_bad"]
    assert "01_bad FAILED in cell [4]: ZeroDivisionError" in capsys.readouterr().out
    assert "so far\\n" in (tmp_path / "run/01_bad.ipynb").read_text(encoding="utf-8")
    outputs = nbformat.read(tmp_path / "run/02_good.ipynb", 4).cells[-1].outputs
    assert [output.text for output in outputs] == ["given\n"]


@pytest.mark.notebooks
def test_two_notebooks_run_at_once_on_half_the_cores_each(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 6)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    meet = """
import os, pathlib, time
out = pathlib.Path(os.environ["JUDGELAB_OUT"])
(out / f"{os.getpid()}.here").write_text(os.environ["OMP_NUM_THREADS"])
assert any(len([*out.glob("*.here")]) == 2 or time.sleep(0.1) for _ in range(1200))
"""
    notebooks = [write_notebook(tmp_path / f"{name}.ipynb", meet) for name in "ab"]
    notebooks.append(write_notebook(tmp_path / "c.ipynb", "1 / 0"))
    assert run_notebooks(notebooks, tmp_path / "run", {}, {}, jobs=2) == ["c"]
    assert [path.read_text() for path in tmp_path.glob("run/*.here")] == ["3", "3"]


def test_two_notebooks_of_one_paper_run_together_only_when_nothing_else_is_left():
    started = {item: Event() for item in ("a1", "a2", "a3", "b1", "b2")}

    def work(item):
        """a1 lasts until a3 has started."""
        started[item].set()
        assert started["a3" if item == "a1" else item].wait(30)
        return item

    done = list(in_parallel(work, list(started), 2, lambda item: item[0]))
    assert done[:3] == ["b1", "b2", "a2"] and sorted(done[3:]) == ["a1", "a3"]


def test_an_interrupt_ends_the_other_kernels_and_no_other_process():
    sleep, started = [sys.executable, "-c", "import time; time.sleep(120)"], Queue()

    def work(item):
        if item == "interrupt":
            started.put(started.get())
            raise KeyboardInterrupt
        started.put(kernel := subprocess.Popen(sleep))
        kernel.wait()

    with subprocess.Popen(sleep) as bystander:
        with pytest.raises(KeyboardInterrupt):
            list(in_parallel(work, ["kernel", "interrupt"], 2))
        assert started.get().returncode != 0 and bystander.poll() is None
        bystander.kill()


def test_an_unknown_notebook_parameter_is_refused(tmp_path):
    notebook = write_notebook(tmp_path / "01.ipynb")
    with pytest.raises(jl.JudgelabError, match=r"no parameter 'profil'\. Use profile"):
        run_notebooks([notebook], tmp_path / "run", {"profil": "smoke"}, {})


def test_notebooks_are_found_by_number_or_name():
    found = find_notebooks("3, 00 Crystallization.ipynb")
    assert [path.stem[:2] for path in found] == ["00", "03", "04"]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--nb", "Unknown notebook 'nope'"),
        ("--profile", "Unknown profile 'nope'"),
        ("--judge", "Unknown judge 'nope'"),
        ("--pairs", "There is no file nope"),
    ],
)
def test_bad_input_stops_the_run_with_one_line(tmp_path, capsys, option, message):
    assert main(["reproduce", option, "nope", "--out", str(tmp_path / "run")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "run").exists()


@pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")
def test_make_refuses_an_unknown_parameter_and_ignores_the_environment():
    def make(*words):
        settings = {"PATH": os.environ["PATH"], "DATA": "/elsewhere"}
        command = ["make", "-n", "reproduce", *words]
        return subprocess.run(command, cwd=ROOT, env=settings, capture_output=True, text=True)

    assert "Unknown parameter JUDG. Use one of NB" in make("JUDG=x").stderr
    assert "Unknown parameter STEPS" in make("STEPS=5").stderr
    assert make("NB=03").stdout.split()[-2:] == ["reproduce", '--nb="$NB"']
