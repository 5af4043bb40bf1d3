"""Which tokens an edit touches, and which clean token stands for each corrupt one."""

from difflib import SequenceMatcher
from os.path import commonprefix

from judgelab.corpus.pairs import Pair
from judgelab.judges.prompts import Prompt


def anchors(pair: Pair, clean: Prompt, corrupt: Prompt) -> list[int]:
    """Every token of an edited word; for a deletion, the token that follows it.

    None lies before the prompts first differ. The "1" of 14 -> 17 is the same in both runs, so
    its effect would be 0 by construction.
    """
    first = min(len(commonprefix([clean.ids, corrupt.ids])), len(corrupt.ids) - 1)
    spans = []
    for edit in pair.edits:
        start, end = edit.corrupt  # a space at the end belongs to the next word's token
        spans.append((start, start + len(pair.corrupted[start:end].rstrip())))
    return sorted({max(first, position) for span in spans for position in corrupt.tokens_in(*span)})


def counterparts(clean: list[int], corrupt: list[int]) -> list[int | None]:
    """For each corrupt position, the clean one, or None where the token was inserted.

    Prompts of one length match by index. Otherwise equal stretches match one to one, and a
    replaced stretch matches by offset, up to its last clean token.
    """
    if len(clean) == len(corrupt):
        return list(range(len(corrupt)))
    same = len(commonprefix([clean, corrupt]))
    ending = len(commonprefix([clean[same:][::-1], corrupt[same:][::-1]]))
    a, b = clean[same : len(clean) - ending], corrupt[same : len(corrupt) - ending]
    matches: list[int | None] = list(range(same))
    for tag, i, j, k, m in SequenceMatcher(None, a, b, autojunk=False).get_opcodes():
        matches += [None if tag == "insert" else same + min(i + n, j - 1) for n in range(m - k)]
    return [*matches, *range(len(clean) - ending, len(clean))]
