"""Where a run's figures and estimates go. A folder holds the results of one command alone.

Its `run.json` names that command: the profile, the judge, the pairs and any other parameter, with
a hash of their files.
"""

import json
import os
import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from judgelab.corpus.pairs import Pairs, digest
from judgelab.files import save_json
from judgelab.folders import Folder, content_hash, numbered
from judgelab.judges.judge import Judge

RECORD = "run.json"
_RESULTS = ("estimates.csv", "figures", "tables", "circuits", "directions")


def folder_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", Path(name).name)


@dataclass(frozen=True)
class Command:
    """`parameters` tell one command from another. `inputs` changes when one of their files does."""

    parameters: dict[str, str]
    inputs: str

    @classmethod
    def of(cls, **parameters: object) -> "Command":
        given = {name: value for name, value in parameters.items() if value}
        paths = (_as_path(name, value) for name, value in given.items() if name != "data")
        named = {name: _named(name, value) for name, value in given.items()}
        return cls(named, digest([_content(path) for path in paths if path]))

    @property
    def label(self) -> str:
        names = (folder_name(name.removesuffix(".toml")) for name in self.parameters.values())
        return "+".join(names)[:120]

    def at(self, path: Path) -> Folder:
        return Folder(path, digest(self.parameters, self.inputs), f"a run of {self.label}")

    def obstacle(self, path: Path, names: Iterable[str] = ()) -> str:
        """Why its results, and those files, cannot go there without mixing with others. Or ""."""
        if not (path / RECORD).exists() and any((path / name).exists() for name in _RESULTS):
            return f"{path} holds results that this command did not write"
        return self.at(path).obstacle([RECORD, *names])

    def claim(self, path: Path) -> None:
        if not (path / RECORD).exists():
            with self.at(path).writing(RECORD) as draft:
                save_json(draft, {"command": self.parameters, "inputs": self.inputs})

    def folder(self) -> Path:
        """The base folder or, if another command's results are there, a folder inside it."""
        paths = chain([base_folder()], numbered(base_folder() / self.label))
        return next(path for path in paths if not self.obstacle(path))


def run_folder(path: Path) -> Folder:
    """As the command that has claimed it writes to it."""
    record = read_record(path)
    return Command(record.get("command") or {}, record.get("inputs", "")).at(path)


def read_record(folder: Path) -> dict[str, Any]:
    """Empty if there is none. A file of that name that is not ours counts as another command's."""
    try:
        return {"command": None, **json.loads((folder / RECORD).read_bytes())}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (ValueError, TypeError):
        return {"command": None}


def _as_path(name: str, value: object) -> Path | None:
    """A bundled name goes before a folder of that name, as it does when it is loaded."""
    from judgelab.judges.load import PRESETS

    if not isinstance(value, str | Path) or (name == "judge" and str(value).lower() in PRESETS):
        return None
    path = Path(value).expanduser()
    wanted = path.is_file() if name in ("profile", "task", "dtype") else path.exists()
    return path.resolve() if wanted else None


def _named(name: str, value: object) -> str:
    if isinstance(value, Judge):
        return f"{value.name} {digest(value.fingerprint(), value.template.key)[:6]}"
    if isinstance(value, Pairs):
        return f"pairs {digest([(p.document, p.summary, p.corrupted) for p in value])[:6]}"
    if isinstance(value, list | tuple):
        return ",".join(_named(name, part) for part in value)
    if not isinstance(value, str | Path):  # a profile that is loaded, or a dtype
        return f"{value.name} {digest(repr(value))[:6]}" if hasattr(value, "name") else str(value)
    return str(_as_path(name, value) or str(value).strip().lower())


def _content(path: Path) -> list[str]:
    """Weights are too large to read again, and go by their size and date."""
    hashes = []
    for file in sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]:
        size = file.stat().st_size
        date = file.stat().st_mtime_ns
        hashes.append(f"{size} {date}" if size > 10**8 else content_hash(file))
    return hashes


def base_folder() -> Path:
    return Path(os.environ.get("JUDGELAB_OUT") or "runs/lab")


_current: Command | None = None


def begin(command: Command | None) -> None:
    """From here on, figures go to this command's folder."""
    global _current
    _current = command


def output_folder(command: Command | None = None) -> Path:
    """That of the last study that was made. With none, `JUDGELAB_OUT` or runs/lab."""
    if not (command := command or _current):
        return base_folder()
    folder = command.folder()
    command.claim(folder)
    return folder


def output_file(name: str, folder: Path | None = None) -> AbstractContextManager[Path]:
    """A path to write to in a `with` block, which then becomes that file of the output folder."""
    return run_folder(folder or output_folder()).writing(name)
