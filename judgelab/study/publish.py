"""Refresh a checkout's committed notebooks, shipped tables and figures from a laptop run."""

import platform
import shutil
import subprocess
import tempfile

from judgelab.errors import JudgelabError
from judgelab.paths import NOTEBOOKS, ROOT
from judgelab.store.shards import Store
from judgelab.store.shipped import ship
from judgelab.study.runner import find_notebooks, run_notebooks

WORK = ROOT / "runs/publish"


def publish() -> None:
    """Compute everything, ship it, then run the notebooks again as a reader first sees them.

    A stopped run goes on from the results in runs/publish.
    """
    if not (ROOT / ".git").exists():
        raise JudgelabError("Publishing changes a git checkout of judgelab. Run it in one.")
    describe = ["git", "describe", "--always", "--dirty"]
    commit = subprocess.check_output(describe, cwd=ROOT, text=True).strip()
    _run(cache=str(WORK / "store"), shipped="0")
    ship(Store(WORK / "store"), f"make publish at commit {commit}, on an {platform.machine()} CPU")
    shutil.rmtree(WORK / "figures")
    with tempfile.TemporaryDirectory() as empty:
        _run(cache=empty, shipped="1")
    for notebook in find_notebooks():
        shutil.copy(WORK / notebook.name, NOTEBOOKS)
    shutil.rmtree(ROOT / "figures", ignore_errors=True)
    shutil.copytree(WORK / "figures", ROOT / "figures", ignore=shutil.ignore_patterns("*.pdf"))
    shutil.rmtree(WORK)


def _run(cache: str, shipped: str) -> None:
    settings = {"JUDGELAB_CACHE": cache, "JUDGELAB_SHIPPED": shipped, "CUDA_VISIBLE_DEVICES": ""}
    if failed := run_notebooks(find_notebooks(), WORK, {}, settings):
        raise JudgelabError(f"Publishing stopped: {', '.join(failed)} failed. The cause is above.")
