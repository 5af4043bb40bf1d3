"""Run the notebooks with papermill, each in a fresh kernel."""

import json
import logging
import os
import re
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote

import nbformat

from judgelab.bias.cues import load_cues
from judgelab.corpus.sets import SETS
from judgelab.engine import prefixes
from judgelab.environment import environment
from judgelab.errors import JudgelabError, NotMeasurable
from judgelab.folders import numbered
from judgelab.judges.devices import describe_device, find_device
from judgelab.judges.load import check_judge, find_judge
from judgelab.judges.template import load_format, load_template
from judgelab.paths import NOTEBOOKS
from judgelab.study.estimates import NOT_RUN, as_table
from judgelab.study.outputs import Command, folder_name, run_folder
from judgelab.study.parallel import in_parallel, share_cores
from judgelab.study.profiles import Profile, load_profile
from judgelab.study.runs import CLAIMS, FILE, PAPERS, read_estimates, save_estimates
from judgelab.sweep.cluster import cluster_settings

SUMMARY = NOTEBOOKS / "16_summary.ipynb"
KNOWN = "known answers"
SWAP = "position bias"
OTHER_RUN = (
    "**This copy ran with other parameters.** Its outputs are yours, while its prose and its "
    "opening figure describe the saved run."
)


def find_notebooks(wanted: str | None = None, folder: Path = NOTEBOOKS) -> list[Path]:
    """All notebooks, or those named by number or name in a list such as "01,3"."""
    notebooks = sorted(folder.glob("*.ipynb"))
    chosen = set()
    for word in re.findall(r"[^,\s]+", wanted or ""):
        name = Path(word).stem.lower().zfill(2)
        found = [path for path in notebooks if name in (path.stem, *path.stem.split("_", 1))]
        if not found:
            known = ", ".join(path.stem for path in notebooks)
            raise JudgelabError(f"Unknown notebook {word!r}. Use a number or name from: {known}.")
        chosen.update(found)
    return sorted(chosen) or notebooks


def paper_of(notebook: Path) -> str:
    """The letters of the claims that its metadata says it tests, "known answers" or the like."""
    return json.loads(notebook.read_bytes())["metadata"].get("judgelab", {}).get("paper", "")


def tidy(path: Path) -> None:
    """Strip what differs from run to run: progress bars, stderr, timings and widget state."""
    notebook = nbformat.read(path, as_version=4)
    notebook.metadata = {
        k: v for k, v in notebook.metadata.items() if k in ("kernelspec", "judgelab")
    }
    notebook.metadata["language_info"] = {"name": "python"}
    for cell in notebook.cells:
        cell.metadata = {"tags": cell.metadata.tags} if cell.metadata.get("tags") else {}
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
            for output in cell.outputs:
                output.get("data", {}).pop("application/vnd.jupyter.widget-view+json", None)
    nbformat.write(notebook, path)


def _prepared(path: Path, out: Path, is_usual: bool, skip: Sequence[str]) -> nbformat.NotebookNode:
    """Without the cells that have a tag in `skip`, and with links that work from `out`."""
    notebook = nbformat.read(path, as_version=4)
    notebook.cells = [c for c in notebook.cells if set(skip).isdisjoint(c.metadata.get("tags", ()))]
    with suppress(ValueError):  # they are on different drives
        root = quote(Path(os.path.relpath(path.resolve().parents[1], out.resolve())).as_posix())
        for cell in notebook.cells:
            if cell.cell_type == "markdown":
                cell.source = cell.source.replace("](../", f"]({root}/")
    if not is_usual:
        notebook.cells.insert(0, nbformat.v4.new_markdown_cell(OTHER_RUN))
    return notebook


def _execute(
    notebook: nbformat.NotebookNode, copy: Path, parameters: Mapping[str, str], bar: bool
) -> str:
    """Run one notebook into `copy`. Gives what went wrong, if anything did."""
    import papermill
    from nbclient.exceptions import DeadKernelError
    from traitlets.config import Config

    try:
        with TemporaryDirectory() as folder:
            # A free TCP port may be taken before the kernel binds it. Windows has no other choice.
            sockets = {"transport": "ipc", "ip": f"{folder}/kernel"} if os.name == "posix" else {}
            papermill.execute_notebook(
                notebook,
                copy,
                dict(parameters),
                progress_bar=bar and {"leave": False, "disable": None},
                stderr_file=sys.stderr,
                extra_arguments=["--IPKernelApp.log_level=CRITICAL"],
                config=Config(KernelManager=sockets),
            )
    except papermill.PapermillExecutionError as error:
        if error.ename == NotMeasurable.__name__:
            print(error.evalue, flush=True)
            return ""
        return f"in cell [{error.exec_count}]: {error.ename}: {error.evalue}"
    except DeadKernelError:
        cell = max(c.get("execution_count") or 0 for c in nbformat.read(copy, 4).cells)
        return f"near cell [{cell}]: the kernel died, most often for want of memory."
    if any(c.metadata.papermill.status != "completed" for c in nbformat.read(copy, 4).cells):
        raise KeyboardInterrupt  # papermill swallows it
    tidy(copy)
    return ""


def run_notebooks(
    notebooks: list[Path],
    out: Path,
    parameters: Mapping[str, str],
    variables: Mapping[str, str],
    jobs: int = 1,
    skip: Sequence[str] = (),
) -> list[str]:
    """Write executed copies to `out`, and give the names of those that failed.

    On a CPU, up to `jobs` of them run at once. The summary waits for the others.
    """
    import papermill

    logging.getLogger("papermill").setLevel(logging.ERROR)
    for notebook in notebooks:
        known = papermill.inspect_notebook(str(notebook))
        if unknown := set(parameters) - set(known):  # papermill itself would only warn
            raise JudgelabError(
                f"{notebook.stem} has no parameter {min(unknown)!r}. Use {', '.join(known)}."
            )
    folder = run_folder(out).check(notebook.name for notebook in notebooks)
    is_usual = set(parameters.values()) <= {"laptop"}
    findings = [notebook for notebook in notebooks if notebook != SUMMARY]
    kernels, cores = share_cores(min(jobs, len(findings)))
    settings = cores | {
        "JUDGELAB_OUT": str(out.resolve()),
        "JUPYTER_PREFER_ENV_PATH": "1",  # this Python's kernel, not another named python3
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TQDM_MININTERVAL": "1" if sys.stderr.isatty() else "60",
    }

    def tell(notebook: Path, news: str) -> None:
        number = notebooks.index(notebook) + 1
        print(f"[{number}/{len(notebooks)}] {notebook.stem} {news}\n", end="", flush=True)

    def run(notebook: Path) -> tuple[Path, str, float]:
        tell(notebook, "...")
        start = time.monotonic()
        with folder.writing(notebook.name) as draft:
            problem = _execute(
                _prepared(notebook, out, is_usual, skip), draft, parameters, bar=kernels == 1
            )
        return notebook, problem, time.monotonic() - start

    failed = []
    last = [SUMMARY] if SUMMARY in notebooks else []
    with folder.scratch() as scratch, environment(_shared(scratch) | settings | dict(variables)):
        results = chain(in_parallel(run, findings, kernels, paper_of), map(run, last))
        for notebook, problem, seconds in results:
            if problem:
                failed.append(notebook.stem)
                tell(notebook, f"FAILED {problem}\nIts partial copy is {out / notebook.name}")
            else:
                tell(notebook, f"took {seconds:.0f} s")
    return sorted(failed)


def _shared(scratch: Path) -> dict[str, str]:
    """A run's notebooks share their articles' keys and values there."""
    return {prefixes.VARIABLE: os.environ.get(prefixes.VARIABLE, str(scratch))}


def _command(parameters: Mapping[str, str]) -> Command:
    return Command.of(**{name: value for name, value in parameters.items() if name != "device"})


def _obstacle(out: Path, notebooks: list[Path], parameters: Mapping[str, str]) -> str:
    """What a run would replace in `out` that it did not write itself, or ""."""
    command = _command(parameters)
    names = [notebook.name for notebook in notebooks]
    results = (name for name in command.at(out).written() if not name.endswith(".ipynb"))
    return command.obstacle(out, [*names, FILE, *results])


def _claim(out: Path, notebooks: list[Path], parameters: Mapping[str, str]) -> None:
    if obstacle := _obstacle(out, notebooks, parameters):
        raise JudgelabError(f"{obstacle}. Move that, or name another folder with --out.")
    _command(parameters).claim(out)


def run_judges(
    notebooks: list[Path],
    out: Path,
    profile: Profile,
    parameters: Mapping[str, str],
    variables: Mapping[str, str],
) -> list[str]:
    """As `run_notebooks`. Several judges run in turn, each its paper's notebooks, into a folder.

    The claims of one that is gated or does not fit are "not run". The summary comes last.
    """
    _claim(out, notebooks, parameters)
    if not profile.in_folders:
        return run_notebooks(notebooks, out, parameters, variables, profile.jobs, profile.skip)
    failed = []
    tried = []
    loadable = False
    for judge in profile.in_folders:
        papers = tuple(paper for paper, judges in profile.casts.items() if judge in judges)
        own = [n for n in notebooks if n != SUMMARY and (paper_of(n) or "BS") in papers]
        if not own:
            continue
        tried.append(judge)
        folder = out / folder_name(judge)
        print(f"Judge: {judge}", flush=True)
        given = {**parameters, "judge": judge}
        _claim(folder, own, given)
        try:
            check_judge(judge, profile.device, profile.dtype)
        except JudgelabError as error:
            print(f"Not run. {error}", flush=True)
            rows = as_table({"claim": claim} for claim in CLAIMS if claim.startswith(papers))
            save_estimates(rows.assign(judge=judge, outcome=f"{NOT_RUN}: {error}"), folder)
            continue
        loadable = True
        names = run_notebooks(own, folder, given, variables, profile.jobs, profile.skip)
        failed += [f"{name} on {judge}" for name in names]
    if once := [n for n in notebooks if n == SUMMARY or paper_of(n) in (KNOWN, SWAP)]:
        failed += run_notebooks(once, out, parameters, variables)
    return failed if loadable else failed + tried


def _check_input(profile: Profile, papers: set[str], pairs: str | None, data: str | None) -> None:
    """Bad input stops a run before it starts."""
    if "BS" in papers:
        profile.load_pairs(pairs, data)
        for methods in profile.templates.values():
            for template in methods.values():
                load_template(template)
    sources: list[str | None] = [pairs or profile.pairs] if "BS" in papers else []
    if "JC" in papers:
        sets = profile.circuits.sources(pairs)
        for task in sets:
            profile.circuits.load(task, pairs, data, profile.held_out)
        for form in profile.circuits.formats:
            load_format(form, chat=True)
        sources += sets.values()
    if "UJ" in papers:
        profile.bias.load(pairs, data, profile.held_out)
        load_cues(profile.bias.cues)
        load_template(profile.bias.template or "grade")
        sources += re.findall(r"[^,\s]+", pairs.lower()) if pairs else profile.bias.sets
    for paper in papers if not profile.in_folders else ():
        check_judge(profile.casts[paper][0], profile.device, profile.dtype)
    if data and not set(sources) & set(SETS):
        print("DATA is not read: it serves public sets alone, such as PAIRS=cnndm.")


def reproduce(
    notebooks: str | None = None,
    profile: str = "laptop",
    judge: str | None = None,
    pairs: str | None = None,
    data: str | None = None,
    out: Path | None = None,
    workers: int | None = None,
    ray: str | None = None,
    dtype: str | None = None,
    device: str | None = None,
) -> Path:
    """Run the notebooks with no shipped table, and give the folder of their outputs.

    Finished pairs stay in the result store (runs/store, unless `JUDGELAB_CACHE` names another),
    so a stopped run resumes. `workers` starts a Ray cluster here, and `ray` joins one.
    """
    settings = load_profile(profile, dtype, device)
    chosen = find_notebooks(notebooks or settings.notebooks)
    if cluster := cluster_settings(workers, ray):
        settings = replace(settings, jobs=1)  # one notebook keeps all the workers busy
    if pairs and notebooks is None:
        print("With PAIRS, notebooks 07 to 14, 18 and 19 are left out. To run one, name it in NB.")
        chosen = [notebook for notebook in chosen if paper_of(notebook) not in ("JC", "UJ", SWAP)]
    if (judge or pairs) and notebooks is None:  # they are about GPT-2 and its own prompts
        chosen = [notebook for notebook in chosen if paper_of(notebook) != KNOWN]
    if judge:  # another judge may not fit in memory twice
        circuits = replace(settings.circuits, judge=judge)
        bias = replace(settings.bias, judge=judge)
        settings = replace(settings, judge=judge, jobs=1, circuits=circuits, bias=bias)
    papers = set(map(paper_of, chosen)) & set(PAPERS)
    names = {key: [find_judge(j)["name"] for j in judges] for key, judges in settings.casts.items()}
    _check_input(settings, papers, pairs, data)
    named = {"profile": profile, "judge": judge, "pairs": pairs, "data": data}
    given = {k: v for k, v in (named | {"dtype": dtype, "device": device}).items() if v}
    changed = "+".join(folder_name(name) for name in (judge, pairs, dtype) if name)
    usual = numbered(Path("runs", settings.name, changed))
    out = out or next(folder for folder in usual if not _obstacle(folder, chosen, given))
    _claim(out, chosen, given)
    print(f"Device: {describe_device(find_device(settings.device))}. Output: {out}", flush=True)
    store = os.environ.get("JUDGELAB_CACHE") or str(Path("runs/store").resolve())
    start = time.monotonic()
    failed = run_judges(
        chosen,
        out,
        settings,
        given,
        {"JUDGELAB_CACHE": store, "JUDGELAB_SHIPPED": "0", **cluster},
    )
    departures = settings.departs(names["BS"], pairs) if "BS" in papers else []
    departures += settings.circuits.departures.values() if "JC" in papers else []
    departures += settings.bias.departures.values() if "UJ" in papers else []
    if len(found := read_estimates(out, settings.in_folders)):
        save_estimates(found, out)
        print(f"The estimates are in {out / FILE}")
    for departure in departures:
        print(f"Departs from the paper: {departure}.")
    print(f"Took {(time.monotonic() - start) / 60:.1f} min. Notebooks and figures are in {out}")
    if failed:
        raise JudgelabError(f"Failed: {', '.join(failed)}. The causes are above.")
    return out
