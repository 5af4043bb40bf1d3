"""Write a file whole or not at all, and keep users' text in it as text."""

import json
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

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


def listed(names: str | list[str]) -> list[str]:
    return [names] if isinstance(names, str) else names


Count = Annotated[int, Field(gt=0, strict=True)]
Amount = Annotated[float, Field(ge=0, strict=True)]
Names = Annotated[list[str], BeforeValidator(listed)]
"""One name will do for a list."""
Kind = TypeVar("Kind")


def validated(kind: type[Kind], content: object) -> Kind:
    """A file's content as a dataclass. A ValueError names the first thing that is wrong."""
    try:
        return TypeAdapter(kind).validate_python(content)
    except ValidationError as error:
        first = error.errors()[0]
    key = ".".join(str(part) for part in first["loc"])
    if first["type"] == "missing":
        raise ValueError(f"it has no {first['loc'][-1]!r}")
    if first["type"] == "unexpected_keyword_argument":
        raise ValueError(f"it has the unknown key {key!r}")
    if first["type"] == "value_error":
        raise ValueError(first["ctx"]["error"])
    raise ValueError(f"{key or 'it'} {first['msg'].removeprefix('Input ')}")


def load_json(kind: type[Kind], path: str | Path, newest: int) -> Kind:
    """What `save_json` wrote, if its `format` is not above `newest`."""
    content = json.loads(Path(path).expanduser().read_bytes())
    if (version := validated(_Versioned, content).format) > newest:
        raise ValueError(f"it has format {version}, which needs a later judgelab")
    return validated(kind, content)


@dataclass
class _Versioned:
    format: int


def write_csv(table: Any, path: Path, encoding: str = "utf-8") -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def guarded(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell

    with replacing(path) as draft:
        table.map(guarded).to_csv(draft, index=False, encoding=encoding)


def unguarded(cell: Any) -> Any:
    """A cell as it was before `write_csv`."""
    return cell.removeprefix("'") if isinstance(cell, str) and _FORMULA.match(cell) else cell
