"""Refresh a checkout's stored runs, shipped tables, notebooks, figures and pages of results."""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import nbformat
import pandas as pd

from judgelab.errors import JudgelabError
from judgelab.files import write_csv
from judgelab.judges.devices import hardware
from judgelab.judges.load import find_judge
from judgelab.paths import DATA, ROOT
from judgelab.study.estimates import NOT_RUN, as_table
from judgelab.study.outputs import folder_name, run_folder
from judgelab.study.profiles import Profile, load_profile
from judgelab.study.runner import SUMMARY, find_notebooks, paper_of, run_judges, run_notebooks
from judgelab.study.runs import (
    CLAIMS,
    FILE,
    PROFILES,
    STORED,
    merged,
    read_estimates,
    write_estimates,
)
from judgelab.sweep.shipped import SHIPPED, ship
from judgelab.sweep.store import Store

WORK = ROOT / "runs/publish"
PROVENANCE = DATA / "provenance.csv"
_CPU_ONLY = {"CUDA_VISIBLE_DEVICES": ""}


def publish(
    profile: str = "laptop",
    data: str | None = None,
    notebooks: str | None = None,
    skip: str | None = None,
) -> None:
    """Compute a profile and store it. A stopped run resumes from the results in runs/publish.

    `notebooks` renews a part of a stored run, and `skip` leaves out the cells with that tag. The
    sweeps of a larger profile than laptop ship too, so that its next part finds them anywhere.
    """
    if profile not in PROFILES:
        raise JudgelabError(f"Cannot publish {profile!r}. Use {', '.join(PROFILES)}.")
    settings = load_profile(profile)
    out = WORK / profile
    laptop = profile == "laptop"
    settings = replace(settings, skip=[*settings.skip, *filter(None, [skip])])
    if not (chosen := _findings(notebooks or settings.notebooks)):
        return  # the summary alone computes nothing
    made = _commit_and_hardware(laptop)
    parameters = {"profile": profile} | ({"data": data} if data else {})
    environment = {"JUDGELAB_CACHE": str(out / "store"), "JUDGELAB_SHIPPED": str(int(not laptop))}
    environment |= _CPU_ONLY if laptop else {}
    _stop_if(run_judges(chosen, out, settings, parameters, environment))
    if not profile.startswith("paper"):  # those are too large
        folder = SHIPPED if laptop else SHIPPED / profile
        is_part = bool(notebooks or skip) or not laptop
        written = ship(Store(out / "store"), folder, partial=is_part)
        record([path.relative_to(DATA).as_posix() for path in written], made)
    tables = [] if laptop else _tables(out, settings)
    store(settings, read_estimates(out, settings.in_folders), tables, made)
    _clear(out)


def _tables(out: Path, profile: Profile) -> list[Path]:
    """Those of each paper's first judge."""
    firsts = [out / folder_name(judges[0]) for judges in profile.casts.values()]
    return [path for folder in (out, *firsts) for path in folder.glob("tables/*.parquet")]


def _clear(out: Path) -> None:
    """A finished run's own files, so that the next one computes everything anew."""
    shutil.rmtree(out / "store", ignore_errors=True)
    for folder in map(run_folder, [*out.glob("*/"), out]):
        folder.remove(folder.written())
        for empty in (path for path in folder.path.glob("*/") if not any(path.iterdir())):
            empty.rmdir()


def store(profile: Profile, estimates: pd.DataFrame, tables: list[Path], made: dict) -> None:
    """Merge a run into the stored one. A claim of its notebooks that neither has is "not run"."""
    folder = STORED / profile.name
    found = merged(read_estimates(folder), estimates)
    papers = tuple(set(map(paper_of, _findings(profile.notebooks))) & set(profile.casts))
    lacking = as_table(
        {"claim": claim, "judge": find_judge(profile.casts[claim[:2]][0])["name"]}
        for claim in CLAIMS
        if claim.startswith(papers) and claim not in set(found.claim)
    )
    run = "confirmation" if profile.confirmation else "exploratory"
    write_estimates(merged(found, lacking.assign(outcome=NOT_RUN, run=run)), folder / FILE)
    for path in tables:
        shutil.copyfile(path, folder / path.name)
    claims = estimates.claim[~estimates.outcome.str.startswith(NOT_RUN)]
    names = [path.name for path in tables] + [f"{FILE}#{claim}" for claim in claims]
    record([f"stored/{profile.name}/{name}" for name in names], made)


def take_in(archive: str) -> None:
    """Store a run that `judgelab pack` zipped elsewhere, if it is a bundled profile's own."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            with ZipFile(archive) as zipped:
                zipped.extractall(folder)
            made = json.loads(Path(folder, "made.json").read_bytes())
            command = made.pop("command")
        except (OSError, ValueError, KeyError, BadZipFile):
            raise JudgelabError(f"Cannot read {archive}. Name a file from judgelab pack.") from None
        others = [name for name in PROFILES if name != "laptop"]
        if set(command) - {"profile", "data", "dtype"} or command["profile"] not in others:
            raise JudgelabError(
                f"{archive} was run with {command}. Only {', '.join(others)} can be stored, "
                "with their own judges and pairs."
            )
        settings = load_profile(command["profile"])
        estimates = read_estimates(Path(folder), settings.in_folders)
        store(settings, estimates, _tables(Path(folder), settings), made)


def refresh(wanted: str | None = None) -> None:
    """Run the notebooks as a reader first sees them, and keep their outputs and shown figures."""
    notebooks = find_notebooks(wanted)
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder)
        environment = {"JUDGELAB_CACHE": str(out / "store"), "JUDGELAB_SHIPPED": "1", **_CPU_ONLY}
        _stop_if(run_notebooks(notebooks, out, {}, environment, load_profile("laptop").jobs))
        for path in notebooks:
            saved = nbformat.read(path, 4)
            ran = nbformat.read(out / path.name, 4)
            for cell, own in zip(ran.cells, saved.cells, strict=True):
                cell.source = own.source  # with its links as they were
            nbformat.write(ran, path)
        pages = [ROOT / "README.md", *find_notebooks()]
        shown = re.findall(r"figures/(\w+\.png)", "".join(p.read_text("utf-8") for p in pages))
        for figure in out.glob("figures/*.png"):
            if figure.name in shown:
                shutil.copy(figure, ROOT / "figures")


def record(tables: list[str], made: dict[str, str]) -> None:
    """Note where those tables were made, and forget the ones that are gone."""
    new = pd.DataFrame({"table": tables, **made})
    rows = pd.concat([pd.read_csv(PROVENANCE, dtype=str), new]).drop_duplicates(
        "table", keep="last"
    )
    there = [(DATA / name.partition("#")[0]).is_file() for name in rows.table]
    write_csv(rows[there].sort_values("table"), PROVENANCE)


def _findings(wanted: str | None = None) -> list[Path]:
    return [notebook for notebook in find_notebooks(wanted) if notebook != SUMMARY]


def _commit_and_hardware(on_cpu: bool) -> dict[str, str]:
    describe = ["git", "describe", "--always", "--dirty"]
    commit = subprocess.check_output(describe, cwd=ROOT, text=True).strip()
    return {"commit": commit, "hardware": hardware(on_cpu)}


def _stop_if(failed: list[str]) -> None:
    if failed:
        raise JudgelabError(f"Publishing stopped: {', '.join(failed)} failed. The cause is above.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", default="laptop", help=f"one of {', '.join(PROFILES)}")
    parser.add_argument("--data", help="a folder of public sets, in place of the hub")
    parser.add_argument("--nb", dest="notebooks", help="compute only these")
    parser.add_argument("--skip", help="leave out the cells with this tag, such as secondary")
    parser.add_argument("--run", help="in place of computing, a file from judgelab pack")
    options = vars(parser.parse_args())
    try:
        if archive := options.pop("run"):
            take_in(archive)
        else:
            publish(**options)
        refresh()
    except JudgelabError as error:
        sys.exit(str(error))
