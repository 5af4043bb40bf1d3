"""Where two texts differ."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import accumulate, pairwise

from rapidfuzz.distance import Levenshtein

SHORT = 600
"""Words and spaces in both texts together."""
_WORD = r"\w+(?:['’.,]\w+)*"
_PIECE = re.compile(rf"{_WORD}|\s+|.")
_SPACED_PIECE = re.compile(rf"(\s*)({_WORD}|\S)")


@dataclass(frozen=True)
class Edit:
    """`summary[slice(*clean)]` became `corrupted[slice(*corrupt)]`. One span may be empty."""

    clean: tuple[int, int]
    corrupt: tuple[int, int]


def _opcodes(a: list[str], b: list[str]) -> Sequence[tuple[str, int, int, int, int]]:
    """difflib keeps phrases whole, but is quadratic. Levenshtein's is linear for few changes."""
    if len(a) + len(b) <= SHORT:
        return SequenceMatcher(None, a, b, autojunk=False).get_opcodes()
    return Levenshtein.opcodes(a, b, score_hint=32).as_list()


def find_edits(clean: str, corrupt: str) -> tuple[Edit, ...]:
    """The character spans, in whole words, in which two texts differ.

    Changes with nothing but white space between them are one edit, so two words that trade
    places are one span in each text.
    """
    a = _PIECE.findall(clean)
    b = _PIECE.findall(corrupt)
    in_clean, in_corrupt = (list(accumulate(map(len, pieces), initial=0)) for pieces in (a, b))
    edits: list[Edit] = []
    for tag, i, j, k, m in _opcodes(a, b):
        if tag == "equal":
            continue
        start = in_clean[i]
        end = in_clean[j]
        new_start = in_corrupt[k]
        new_end = in_corrupt[m]
        if edits:
            old, old_end = edits[-1].clean
            new, _ = edits[-1].corrupt
            moved = end - old < 200 and sorted(clean[old:end].split()) == sorted(
                corrupt[new:new_end].split()
            )
            if moved or not clean[old_end:start].strip():
                edits.pop()
                start = old
                new_start = new
        edits.append(Edit((start, end), (new_start, new_end)))
    return tuple(edits)


def respaced(clean: str, corrupt: str) -> str:
    """The corrupt text in the clean one's spacing, so that the two differ in their edit alone.

    It stays as it is if its spacing is the edit, or if it is another text altogether.
    """
    old, new = (_SPACED_PIECE.findall(text) for text in (clean, corrupt))
    a = [piece for _, piece in old]
    b = [piece for _, piece in new]
    blocks = _opcodes(a, b)
    kept = {k + n: i + n for tag, i, j, k, _ in blocks if tag == "equal" for n in range(j - i)}
    if a == b or 2 * len(kept) < min(len(a), len(b)):
        return corrupt
    gaps = [gap for gap, _ in new]
    anchors = [(-1, -1), *kept.items(), (len(b), len(a))]
    for (k, i), (m, j) in pairwise(anchors):
        theirs = [gap for gap, _ in old[i + 1 : j + 1]]
        places = range(k + 1, min(m + 1, len(b)))
        if (m - k, j - i) == (1, 1):
            gaps[m : m + 1] = theirs
        elif m - k == j - i:  # word for word; a gap that comes or goes is part of the edit
            for place, gap in zip(places, theirs, strict=True):
                gaps[place] = gap if gap and gaps[place] else gaps[place]
        elif "\n" not in corrupt and (breaks := [gap for gap in theirs if "\n" in gap]):
            spaced = [place for place in places if gaps[place]]
            for place in spaced[-1:] if "\n" in theirs[-1] else spaced[:1]:
                gaps[place] = breaks[0]
    return "".join(gap + piece for gap, piece in zip(gaps, b, strict=True))
