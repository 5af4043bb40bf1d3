"""Where a run's figures and verdicts go. A folder holds the results of one command alone.

Its `run.json` names that command: the profile, the judge, the pairs and any other parameter.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import xxhash

from judgelab.corpus.pairs import Pairs, digest
from judgelab.files import save_json
from judgelab.judges.judge import Judge

RECORD = "run.json"
_RESULTS = ("verdicts", "verdicts.csv", "figures", "tables", "circuits", "directions")


def folder_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", Path(name).name)


def numbered_folders(first: Path) -> Iterator[Path]:
    """runs/a, runs/a-2, runs/a-3 and so on."""
    yield first
    yield from (first.with_name(f"{first.name}-{number}") for number in count(2))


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

    def may_write(self, folder: Path) -> bool:
        """Whether the folder has this command's results, or none."""
        used = any((folder / name).exists() for name in _RESULTS)
        record = read_record(folder)
        return record.get("command") == self.parameters if record else not used

    def claim(self, folder: Path, notebooks: Mapping[str, str] | None = None) -> None:
        """Verdicts that came from an earlier version of its files are no longer this command's."""
        old = read_record(folder)
        if old and old.get("inputs") != self.inputs:
            for stale in [*folder.glob("verdicts/*.csv"), *folder.glob("verdicts.csv")]:
                stale.unlink(missing_ok=True)
        record = {"command": self.parameters, "inputs": self.inputs}
        new = record | {"notebooks": old.get("notebooks", {}) | dict(notebooks or {})}
        if new != old:
            save_json(folder / RECORD, new)

    def folder(self) -> Path:
        """The base folder or, if another command's results are there, a folder inside it."""
        base = base_folder()
        if self.may_write(base):
            return base
        return next(filter(self.may_write, numbered_folders(base / self.label)))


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
        size, date = file.stat().st_size, file.stat().st_mtime_ns
        hashes.append(
            f"{size} {date}" if size > 10**8 else xxhash.xxh3_64_hexdigest(file.read_bytes())
        )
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
