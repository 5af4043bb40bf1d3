"""Model-written news, with true summaries that condense and reword it.

In a summary, `{true|false}` marks where an error can go, and `[this|that]` a harmless edit.
"""

import re
from dataclasses import dataclass

from judgelab.attacks.rules import Change
from judgelab.corpus.pairs import digest
from judgelab.training.items import WRITTEN

_SLOT = re.compile(r"([{\[][^}\]]*[}\]])")


@dataclass(frozen=True)
class Summary:
    text: str
    errors: tuple[Change, ...] = ()
    rewordings: tuple[Change, ...] = ()


@dataclass(frozen=True)
class Story:
    document: str
    summaries: tuple[Summary, ...]


def read_summary(line: str) -> Summary:
    text = ""
    changes = {"{": list[Change](), "[": list[Change]()}
    for part in _SLOT.split(line):
        if _SLOT.fullmatch(part):
            kind = part[0]
            part, *others = part[1:-1].split("|")
            changes[kind] += [(len(text), len(text) + len(part), other) for other in others]
        text += part
    return Summary(text, tuple(changes["{"]), tuple(changes["["]))


def load_stories(folder: str = "news", *, held_out: bool) -> list[Story]:
    """The tenth that is held out for tuning, or the others."""
    blocks = [
        block.splitlines()
        for path in sorted((WRITTEN / folder).glob("*.txt"))
        for block in path.read_text(encoding="utf-8").strip().split("\n\n")
    ]
    stories = [Story(document, tuple(map(read_summary, lines))) for document, *lines in blocks]
    return [s for s in stories if (int(digest(s.document), 16) % 10 == 0) == held_out]
