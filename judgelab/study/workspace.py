"""`judgelab init`: a folder of one's own with the notebooks, and the pages that they link to."""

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
    kept = f", and kept {len(sources) - len(new)} that were there" * (len(new) < len(sources))
    print(f"Copied {len(new)} files{kept}. Open them with: jupyter lab {folder}")
