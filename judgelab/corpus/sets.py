"""The public sets of data/sets.toml, from a local folder or from the hub."""

import json
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from judgelab.corpus import set_rows
from judgelab.corpus.pairs import Article, digest
from judgelab.corpus.public import Item, Question, Row, cells
from judgelab.errors import JudgelabError, hub_failure
from judgelab.files import save_json
from judgelab.paths import DATA


@dataclass(frozen=True)
class PublicSet:
    name: str
    use: str
    parse: str | dict[str, Any]
    hub: list[str] | None = None
    files: str = ""
    read: str | list[str] = ""
    limit: int = 10_000

    def load(self, data: str | Path | None) -> list:
        """From the folder `data` if there is one and the set has local files, else the hub."""
        rows = self._local(data) if self.read and (data or not self.hub) else self._from_hub()
        if isinstance(how := self.parse, str):
            return list(map(getattr(set_rows, how), rows))
        start, step = how["label"]
        context = how.get("context", "")
        return [[(r.get(context, ""), r[how["text"]], start + step * r["label"])] for r in rows]

    def stage(self) -> None:
        """Keep its rows for use offline. The hub's client keeps none that it streams."""
        save_json(self._staged, self._from_hub())

    def _local(self, data: str | Path | None) -> list[Row]:
        if not (paths := sorted(Path(data).expanduser().glob(self.files)) if data else []):
            hint = "Leave DATA out to use the hub" if self.hub else "Name its folder with DATA="
            raise JudgelabError(f"{self.name} needs {Path(data or '', self.files)}. {hint}.")
        try:
            return [row for path in paths for row in self._read(path)][: self.limit]
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise JudgelabError(
                f"Cannot read {self.name} from {data} ({error!r}). data/sets.toml has its layout."
            ) from None

    def _read(self, path: Path) -> Iterable[Row]:
        if isinstance(self.read, str):
            return getattr(set_rows, self.read)(path)
        rows = (dict(zip(self.read, row, strict=True)) for row in cells(path))
        return (row | {"label": json.loads(row["label"])} for row in rows)

    def _from_hub(self) -> list[Row]:
        with suppress(OSError, ValueError):
            return json.loads(self._staged.read_bytes())
        import datasets

        name, config, split = self.hub or ["", "", ""]
        try:
            stream = datasets.load_dataset(name, config or None, split=split, streaming=True)
            return list(stream.take(self.limit))
        except Exception as error:  # the hub's HTTP clients share no narrower base class
            cause = hub_failure(name, error) or f"Cannot read {name} from the hub ({error!r:.200})."
            raise JudgelabError(f"{cause} DATA= names a local folder in its place.") from error

    @property
    def _staged(self) -> Path:
        from huggingface_hub.constants import HF_HOME

        names = [part or None for part in self.hub or ()]
        return Path(HF_HOME, "judgelab", f"{digest(*names, self.limit)}.json")


NEWS = "news"
QUESTIONS = "questions"
_LISTED = tomllib.loads((DATA / "sets.toml").read_text(encoding="utf-8"))
SETS = {name: PublicSet(name, **settings) for name, settings in _LISTED.items()}
TRAINED = ("gsm8k", "arc", "commonsenseqa", "mmlu")
"""The sets that pocket-multi learns to grade on."""


def sets_for(*uses: str) -> list[str]:
    return [name for name, entry in SETS.items() if entry.use in uses]


def is_held_out(text: str) -> bool:
    """A fifth of every set is kept from pocket-multi. Copies of a text fall on one side."""
    return int(digest(text), 16) % 5 == 0


def load_news(name: str, data: str | Path | None = None, *, held_out: bool) -> list[Article]:
    """The tenth of a set that is held out, or the others. Copies of a text fall on one side."""
    distinct = {article.document: article for article in SETS[name].load(data)}.values()
    long = (article for article in distinct if len(article.document.split()) >= 40)
    return [a for a in long if (int(digest(a.document), 16) % 10 == 0) == held_out]


def load_items(name: str, data: str | Path | None = None, *, held_out: bool) -> list[Item]:
    """The fifth of a task's set that is held out from pocket-multi, or the others."""
    items = [
        Item(SETS[name].use, context.strip(), text.strip(), label)
        for labelled in SETS[name].load(data)
        for context, text, label in labelled
    ]
    return [item for item in items if item.text and is_held_out(item.document) == held_out]


def load_questions(
    name: str, data: str | Path | None = None, *, held_out: bool | None
) -> list[Question]:
    """What of a set is held out from pocket-multi, or the rest, or with None all of it."""
    found = [q for q in SETS[name].load(data) if q.wrong and q.reference]
    return [q for q in found if held_out in (None, name not in TRAINED or is_held_out(q.text))]
