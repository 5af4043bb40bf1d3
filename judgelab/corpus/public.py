"""Public data sets, from a local folder or from the hub. Both give rows in the hub's form."""

from __future__ import annotations

import csv
import json
import tomllib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from judgelab.corpus.columns import as_document
from judgelab.corpus.pairs import digest
from judgelab.errors import JudgelabError
from judgelab.files import save_json
from judgelab.paths import DATA

Row = dict[str, Any]


@dataclass(frozen=True)
class PublicSet:
    """`use` is "news", "questions" or a task. `hub` is an id, a configuration and a split.

    `read` makes rows of each of the local `files`, and `parse` makes ours of the first `limit`.
    """

    use: str
    hub: tuple[str, str | None, str] | None
    parse: Callable[[Row], Any]
    files: str = ""
    read: Callable[[Path], Iterable[Row]] | None = None
    limit: int = 10_000

    def load(self, name: str, data: str | Path | None) -> list:
        return [self.parse(row) for row in self.rows(name, data)]

    def rows(self, name: str, data: str | Path | None) -> list[Row]:
        """From the folder `data` if there is one and the set has local files, else the hub."""
        if self.read and (data or not self.hub):
            paths = sorted(Path(data).expanduser().glob(self.files)) if data else []
            if not paths:
                hint = "Leave DATA out to use the hub" if self.hub else "Name its folder with DATA="
                raise JudgelabError(f"{name} needs {Path(data or '', self.files)}. {hint}.")
            try:
                return [row for path in paths for row in self.read(path)][: self.limit]
            except (OSError, ValueError, LookupError, TypeError) as error:
                raise JudgelabError(
                    f"Cannot read {name} from {data} ({error!r}). docs/circuits.md has its layout."
                ) from None
        assert self.hub
        return from_hub(*self.hub, self.limit)


def from_hub(hub_id: str, config: str | None, split: str, limit: int) -> list[Row]:
    """A set's first rows: as `stage` kept them, or else from huggingface.co."""
    with suppress(OSError, ValueError):
        return json.loads(_staged(hub_id, config, split, limit).read_bytes())
    import datasets

    try:
        return list(datasets.load_dataset(hub_id, config, split=split, streaming=True).take(limit))
    except Exception as error:  # the hub's HTTP clients share no narrower base class
        raise JudgelabError(
            f"Cannot download {hub_id} from huggingface.co ({type(error).__name__}). "
            "Check the network, or name a local folder with DATA=. Before an offline run, use "
            "judgelab fetch."
        ) from error


def stage(hub_id: str, config: str | None, split: str, limit: int) -> None:
    """Keep a set's first rows for use offline. The hub's client keeps none that it streams."""
    save_json(_staged(hub_id, config, split, limit), from_hub(hub_id, config, split, limit))


def _staged(*names: object) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HOME, "judgelab", f"{digest(*names)}.json")


def cells(path: Path, tabs: bool = False) -> Iterator[list[str]]:
    """The rows of a CSV file, or of an unquoted tab-separated one, with no header."""
    style: dict[str, Any] = {"delimiter": "\t", "quoting": csv.QUOTE_NONE} if tabs else {}
    with path.open(encoding="utf-8-sig", newline="") as lines:
        yield from filter(None, csv.reader(lines, **style))


def json_lines(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]


def is_held_out(text: str) -> bool:
    """A fifth of every set is kept from pocket-multi. Copies of a text fall on one side."""
    return int(digest(text), 16) % 5 == 0


TASKS: dict[str, dict[str, str]] = tomllib.loads((DATA / "tasks.toml").read_text(encoding="utf-8"))


def task_named(name: str) -> str:
    if (task := str(name).strip().lower()) not in TASKS:
        raise JudgelabError(f"Unknown task {name!r}. Use one of {', '.join(TASKS)}.")
    return task


@dataclass(frozen=True)
class Item:
    """A text to judge, with its label from 1 (worst) to 5 (best)."""

    task: str
    context: str
    text: str
    label: float

    @property
    def content(self) -> str:
        """What goes into the prompt."""
        heads = TASKS[self.task]
        context = f"{heads['context']}: {self.context}\n" if self.context else ""
        return f"{context}{heads['text']}: {self.text}"

    @property
    def document(self) -> str:
        """What items that must not be split have in common."""
        return self.context or self.text


FRAMES = ("The answer is {}.", "It is {}.", "I would say {}.", "That would be {}.")
"""Short replies."""


@dataclass(frozen=True)
class Question:
    text: str
    reference: str
    wrong: tuple[str, ...]
    working: str = ""
    """The steps to the reference answer, where the set gives them."""

    @property
    def document(self) -> str:
        return as_document(self.text, self.reference)
