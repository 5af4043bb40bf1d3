"""Write a file whole or not at all, and keep users' text in it as text."""

import json
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from judgelab.errors import JudgelabError

_FORMULA = re.compile(r"'*\s*[=+@-]")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write to, which takes the place of `path` unless the block raises."""
    draft = path.with_suffix(f".{uuid.uuid4().hex}.part")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def save_json(path: str | Path, content: object) -> None:
    try:
        with replacing(Path(path).expanduser()) as draft:
            draft.write_text(json.dumps(content, indent=1), encoding="utf-8")
    except OSError as error:
        raise JudgelabError(f"Cannot write {path} ({error.strerror}). Name a file.") from None


def write_csv(table: Any, path: Path, encoding: str = "utf-8") -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def guarded(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell

    with replacing(path) as draft:
        table.map(guarded).to_csv(draft, index=False, encoding=encoding)


def unguarded(cell: Any) -> Any:
    """A cell as it was before `write_csv`."""
    return cell.removeprefix("'") if isinstance(cell, str) and _FORMULA.match(cell) else cell
