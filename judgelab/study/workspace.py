"""`judgelab init` and `judgelab lab`: a folder of one's own with the notebooks, and JupyterLab."""

import os
import shutil
from pathlib import Path

from judgelab.errors import JudgelabError
from judgelab.paths import ROOT

_COPIED = ("notebooks/*.ipynb", "docs/*.md", "data/**/README.md", "data/**/*.toml")


def init(folder: Path) -> None:
    """A file that is there already is kept."""
    folder = folder.expanduser()
    sources = sorted(path for pattern in _COPIED for path in ROOT.glob(pattern))
    new = {s: t for s in sources if not (t := folder / s.relative_to(ROOT)).exists()}
    try:
        for source, target in new.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
    except OSError as error:
        raise JudgelabError(f"Cannot copy to {folder} ({error}). Name another folder.") from None
    kept = (
        f", and kept {len(sources) - len(new)} that were there" if len(new) < len(sources) else ""
    )
    print(f"Copied {len(new)} files{kept}. To open them, run `judgelab lab` in {folder}")


def lab(options: list[str]) -> None:
    """Open the notebooks of the folder that `init` made here or above, or else the package's.

    JupyterLab's root is the folder above them, so that their links reach the manual.
    """
    from jupyterlab.labapp import LabApp

    here = Path.cwd()
    root = next(filter(_is_workspace, [here, *here.parents]), ROOT)
    os.environ.setdefault("JUDGELAB_OUT", str((here if root == ROOT else root) / "runs/lab"))
    os.environ.setdefault("JUPYTER_PREFER_ENV_PATH", "1")
    first = min(root.glob("notebooks/*.ipynb"))
    LabApp.launch_instance([str(first), f"--ServerApp.root_dir={root}", *options])


def _is_workspace(folder: Path) -> bool:
    return (folder / "data/claims.toml").is_file() and any(folder.glob("notebooks/*.ipynb"))
