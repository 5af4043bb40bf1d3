"""The one way into an output folder.

A manifest lists each file that judgelab wrote, with a hash of its content and one of the inputs
that made it. A file is replaced or removed only if both still match. All else is left alone.
"""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock, Timeout

from judgelab.errors import JudgelabError, is_full_disk
from judgelab.files import save_json

OWN = ".judgelab"
"""Holds the manifest, and what a command needs only while it runs."""


def content_hash(path: Path) -> str:
    return xxhash.xxh3_128_hexdigest(path.read_bytes())


def numbered(first: Path) -> Iterator[Path]:
    """runs/a, runs/a-2, runs/a-3 and so on."""
    yield first
    yield from (first.with_name(f"{first.name}-{number}") for number in count(2))


@dataclass(frozen=True)
class Folder:
    """`inputs` is a hash of all that decides the files, and `about` says that in a few words.

    It may also replace what was written for the inputs that it `includes`, such as a quick run's.
    """

    path: Path
    inputs: str
    about: str
    includes: tuple[str, ...] = ()

    def obstacle(self, names: Iterable[str]) -> str:
        """Why one of those files cannot be written, or ""."""
        manifest = self._manifest()
        for name in names:
            path = self.path / name
            entry = manifest.get(name)
            if not os.path.lexists(path):
                continue
            is_file = path.is_file() and not path.is_symlink()
            if not (entry and is_file and content_hash(path) in entry["hashes"]):
                return f"{path} is yours: judgelab has no record of writing it as it is now"
            if entry["inputs"] not in (self.inputs, *self.includes):
                return f"{self.path} holds {entry['about']}, made from other inputs"
        return ""

    def check(self, names: Iterable[str]) -> "Folder":
        if obstacle := self.obstacle(names):
            raise JudgelabError(f"{obstacle}. Move that, or name another folder with --out.")
        return self

    def or_next(self, names: Iterable[str]) -> "Folder":
        """The first of `numbered` in which those files can be written."""
        wanted = list(names)
        folders = (replace(self, path=path) for path in numbered(self.path))
        return next(folder for folder in folders if not folder.obstacle(wanted))

    def inside(self, name: str) -> "Folder":
        return replace(self, path=self.path / name)

    def written(self) -> list[str]:
        """The files that it wrote for these inputs, whatever has become of them."""
        return [name for name, entry in self._manifest().items() if entry["inputs"] == self.inputs]

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """A draft to write to, which becomes the file `name` unless the block raises."""
        self.check([name])
        target = self.path / name
        draft = self.path / OWN / (uuid.uuid4().hex + Path(name).suffix)
        with self._explained():
            draft.parent.mkdir(parents=True, exist_ok=True)
            try:
                yield draft
                with FileLock(self.path / OWN / "manifest.lock"):
                    self.check([name])
                    # The old hash stays too, so that a kill between the two steps loses neither.
                    hashes = [content_hash(path) for path in (draft, target) if path.exists()]
                    entry = {"inputs": self.inputs, "about": self.about, "hashes": hashes}
                    files = self._manifest() | {name: entry}
                    save_json(self.path / OWN / "manifest.json", {"format": 1, "files": files})
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(draft, target)
            finally:
                draft.unlink(missing_ok=True)

    def copy(self, sources: Iterable[Path]) -> None:
        """Take in files that a library wrote elsewhere, all of them or none."""
        named = {source.name: source for source in sources}
        self.check(named)
        for name, source in named.items():
            with self.writing(name) as draft:
                shutil.copyfile(source, draft)

    def remove(self, names: Iterable[str]) -> None:
        """Those of them that it may replace."""
        for name in names:
            if not self.obstacle([name]):
                (self.path / name).unlink(missing_ok=True)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Room for a cache, which is deleted at the end. A stopped run leaves it for the next."""
        yield (folder := self.path.resolve() / OWN / "scratch")
        shutil.rmtree(folder, ignore_errors=True)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Refuse a second run in this folder for as long as the block lasts."""
        lock = FileLock(self.path / OWN / "run.lock", blocking=False)
        with self._explained():
            try:
                lock.acquire()
            except Timeout:
                raise JudgelabError(f"Another run is using {self.path}. Name another.") from None
        try:
            yield
        finally:
            lock.release()

    def _manifest(self) -> dict[str, Any]:
        try:
            return json.loads((self.path / OWN / "manifest.json").read_bytes())["files"]
        except (OSError, ValueError, LookupError, TypeError):
            return {}

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if is_full_disk(error):
                raise
            raise JudgelabError(
                f"Cannot write to {self.path} ({error}). Name another folder."
            ) from None
