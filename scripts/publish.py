"""Refresh a checkout's stored runs, shipped tables, notebooks, figures and README scorecard."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from judgelab.errors import JudgelabError
from judgelab.paths import NOTEBOOKS, ROOT
from judgelab.study.outputs import folder_name
from judgelab.study.profiles import load_profile
from judgelab.study.runner import SCORECARD, find_notebooks, paper_of, run_judges, run_notebooks
from judgelab.study.runs import Run, read_verdicts, store_run
from judgelab.study.scorecard import PROFILES, as_markdown, by_paper, find_runs, scorecard
from judgelab.sweep.shipped import ship
from judgelab.sweep.store import Store

WORK = ROOT / "runs/publish"
_CPU_ONLY = {"CUDA_VISIBLE_DEVICES": ""}


def publish(profile: str = "laptop", data: str | None = None, notebooks: str | None = None) -> None:
    """Compute a profile and store it, then run the notebooks again as a reader first sees them.

    A stopped run goes on from the results in runs/publish. `notebooks` renews a part of a stored
    run, and keeps the rest.
    """
    if profile not in PROFILES:
        raise JudgelabError(f"Cannot publish {profile!r}. Use {', '.join(PROFILES)}.")
    settings, out, laptop = load_profile(profile), WORK / profile, profile == "laptop"
    chosen = _findings(notebooks)
    papers = set(map(paper_of, chosen))
    if laptop and chosen != [each for each in _findings() if paper_of(each) in papers]:
        raise JudgelabError(
            "Under laptop, a paper's notebooks share their tables. Name them all, or leave NB out."
        )
    note = _provenance(profile, data, chosen if notebooks else [])
    parameters = {"profile": profile} | ({"data": data} if data else {})
    environment = {"JUDGELAB_CACHE": str(out / "store"), "JUDGELAB_SHIPPED": "0"}
    environment |= _CPU_ONLY if laptop else {}
    _stop_if(run_judges(chosen, out, settings, parameters, environment))
    if laptop:
        ship(Store(out / "store"), note, partial=bool(notebooks))
    firsts = [out / folder_name(judges[0]) for judges in settings.casts.values()]
    folders = [] if laptop else firsts if settings.in_folders else [out]
    tables = [path for folder in folders for path in folder.glob("tables/*.parquet")]
    store_run(Run(profile, note, read_verdicts(out, settings.in_folders)), tables, bool(notebooks))
    refresh()
    shutil.rmtree(out)


def refresh() -> None:
    """Bring the committed notebooks, figures and README in line with the stored results."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder)
        environment = {"JUDGELAB_CACHE": str(out / "store"), "JUDGELAB_SHIPPED": "1", **_CPU_ONLY}
        _stop_if(run_notebooks(_findings(), out, {}, environment, load_profile("laptop").jobs))
        shutil.rmtree(out / "verdicts")  # a reader who opens the scorecard first has none
        _stop_if(run_notebooks([SCORECARD], out, {}, environment))
        for notebook in find_notebooks():
            shutil.copy(out / notebook.name, NOTEBOOKS)
        shutil.rmtree(ROOT / "figures", ignore_errors=True)
        shutil.copytree(out / "figures", ROOT / "figures", ignore=shutil.ignore_patterns("*.pdf"))
    readme, tables = ROOT / "README.md", by_paper(scorecard(find_runs()))
    table = "\n\n".join(f"### {name}\n\n{as_markdown(rows)}" for name, rows in tables.items())
    between = re.compile(r"(?<=<!-- scorecard -->\n).*(?=<!-- end of scorecard -->)", re.DOTALL)
    text = between.sub(lambda _: f"{table}\n", readme.read_text(encoding="utf-8"))
    readme.write_text(text, encoding="utf-8")


def _findings(wanted: str | None = None) -> list[Path]:
    return [notebook for notebook in find_notebooks(wanted) if notebook != SCORECARD]


def _provenance(profile: str, data: str | None, part: list[Path]) -> str:
    """The command, the commit and the hardware."""
    describe = ["git", "describe", "--always", "--dirty"]
    commit = subprocess.check_output(describe, cwd=ROOT, text=True).strip()
    command = "make publish" + (f" PROFILE={profile}" if profile != "laptop" else "")
    command += f" NB={','.join(notebook.stem[:2] for notebook in part)}" if part else ""
    on_gpu = profile != "laptop" and torch.cuda.is_available()
    hardware = torch.cuda.get_device_name() if on_gpu else torch.cpu.get_capabilities()["cpu_name"]
    return f"{command}{' DATA=folder' if data else ''} at commit {commit}, on {hardware}"


def _stop_if(failed: list[str]) -> None:
    if failed:
        raise JudgelabError(f"Publishing stopped: {', '.join(failed)} failed. The cause is above.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", default="laptop", help="laptop (default), small or paper")
    parser.add_argument("--data", help="a folder of public sets, in place of the hub")
    parser.add_argument(
        "--nb", dest="notebooks", help="renew only these; under laptop, a whole paper's"
    )
    try:
        publish(**vars(parser.parse_args()))
    except JudgelabError as error:
        sys.exit(str(error))
