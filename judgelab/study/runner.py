"""Run the notebooks with papermill, each in a fresh kernel."""

import logging
import os
import re
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from unittest.mock import patch

import nbformat
import pandas as pd

from judgelab.corpus.load import load_pairs
from judgelab.corpus.news import NEWS
from judgelab.errors import JudgelabError
from judgelab.judges.load import check_judge
from judgelab.paths import NOTEBOOKS
from judgelab.study.outputs import write_csv
from judgelab.study.profiles import load_profile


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


def tidy(path: Path) -> None:
    """Strip what differs from run to run: progress bars, stderr, timings and widget state."""
    notebook = nbformat.read(path, as_version=4)
    notebook.metadata = {key: notebook.metadata[key] for key in ("kernelspec",)}
    notebook.metadata["language_info"] = {"name": "python"}
    for cell in notebook.cells:
        cell.metadata = {"tags": cell.metadata.tags} if cell.metadata.get("tags") else {}
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    nbformat.write(notebook, path)


def run_notebooks(
    notebooks: list[Path], out: Path, parameters: Mapping[str, str], environment: Mapping[str, str]
) -> list[str]:
    """Write executed copies to `out`, and give the names of those that failed."""
    import papermill
    from nbclient.exceptions import DeadKernelError

    logging.getLogger("papermill").setLevel(logging.ERROR)
    for notebook in notebooks:
        known = papermill.inspect_notebook(str(notebook))
        if unknown := set(parameters) - set(known):  # papermill itself would only warn
            raise JudgelabError(
                f"{notebook.stem} has no parameter {min(unknown)!r}. Use {', '.join(known)}."
            )
    out.mkdir(parents=True, exist_ok=True)
    settings = {
        "JUDGELAB_OUT": str(out.resolve()),
        "JUPYTER_PREFER_ENV_PATH": "1",  # this Python's kernel, not another named python3
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TQDM_MININTERVAL": "1" if sys.stderr.isatty() else "60",
    }
    failed = []
    for number, notebook in enumerate(notebooks, 1):
        label, copy = f"[{number}/{len(notebooks)}] {notebook.stem}", out / notebook.name
        print(f"{label} ...", flush=True)
        start = time.monotonic()
        try:
            with patch.dict(os.environ, {**settings, **environment}):
                papermill.execute_notebook(
                    notebook,
                    copy,
                    dict(parameters),
                    progress_bar={"leave": False, "disable": None},
                    stderr_file=sys.stderr,
                    extra_arguments=["--IPKernelApp.log_level=CRITICAL"],
                )
            if any(
                c.metadata.papermill.status != "completed" for c in nbformat.read(copy, 4).cells
            ):
                raise KeyboardInterrupt  # papermill swallows it
        except papermill.PapermillExecutionError as error:
            problem = f"in cell [{error.exec_count}]: {error.ename}: {error.evalue}"
        except DeadKernelError:
            cell = max(c.get("execution_count") or 0 for c in nbformat.read(copy, 4).cells)
            problem = f"near cell [{cell}]: the kernel died, most often for want of memory."
        else:
            tidy(copy)
            print(f"{label} took {time.monotonic() - start:.0f} s", flush=True)
            continue
        failed.append(notebook.stem)
        print(f"{label} FAILED {problem}\nIts partial copy is {copy}", flush=True)
    return failed


def reproduce(
    notebooks: str | None = None,
    profile: str = "laptop",
    judge: str | None = None,
    pairs: str | None = None,
    data: str | None = None,
    out: Path | None = None,
) -> Path:
    """Run the notebooks with no shipped table, and give the folder of their outputs.

    Finished pairs stay in the result store (runs/store, unless `JUDGELAB_CACHE` names another),
    so a stopped run goes on where it was.
    """
    chosen, settings = find_notebooks(notebooks), load_profile(profile)
    load_pairs(pairs or settings.pairs, data=data)  # bad input stops the run before it starts
    check_judge(judge or settings.judge)
    if data and (pairs or settings.pairs) not in NEWS:
        print(f"DATA is not read: it serves PAIRS={' and PAIRS='.join(NEWS)} alone.")
    changed = [re.sub(r"[^\w.-]+", "-", Path(name).name) for name in (judge, pairs) if name]
    out = out or Path("runs", settings.name, "+".join(changed))
    given = {"profile": profile, "judge": judge, "pairs": pairs, "data": data}
    store = os.environ.get("JUDGELAB_CACHE") or str(Path("runs/store").resolve())
    for stale in (out / "verdicts").glob("*.csv") if notebooks is None else ():
        stale.unlink()
    start = time.monotonic()
    failed = run_notebooks(
        chosen,
        out,
        {name: value for name, value in given.items() if value},
        {"JUDGELAB_CACHE": store, "JUDGELAB_SHIPPED": "0"},
    )
    _gather_verdicts(out)
    print(f"Took {(time.monotonic() - start) / 60:.1f} min. Notebooks and figures are in {out}")
    if failed:
        raise JudgelabError(f"Failed: {', '.join(failed)}. The causes are above.")
    return out


def _gather_verdicts(out: Path) -> None:
    def claim_order(path: Path) -> list[str]:
        return [part.zfill(3) for part in re.split(r"(\d+)", path.stem)]

    paths = sorted((out / "verdicts").glob("*.csv"), key=claim_order)
    if paths:
        table = pd.concat(pd.read_csv(path, dtype=str, keep_default_na=False) for path in paths)
        write_csv(table, out / "verdicts.csv")
        for row in table.drop_duplicates(["claim", "judge"]).itertuples():
            print(
                f"{row.claim}: {row.verdict} on {row.judge}" + f" ({row.reason})" * bool(row.reason)
            )
