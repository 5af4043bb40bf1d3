"""Write a file whole or not at all."""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from judgelab.errors import JudgelabError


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
