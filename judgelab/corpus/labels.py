"""What a column's labels mean. Their direction and their scale are known, or the user is asked."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from judgelab.corpus.cells import as_keyword
from judgelab.corpus.layouts import KNOWN
from judgelab.errors import JudgelabError

WORDS = KNOWN["words"]
COLUMNS = KNOWN["labels"]
_YES_NO = dict.fromkeys(WORDS["yes"], 1.0) | dict.fromkeys(WORDS["no"], 0.0)
_VERDICT = re.compile(r"(?:[a-z]+[ _]?)??[(\[]*(?<![a-z])([ab12])[)\]]*(?: ?(>>?|<<?) ?[ab12])?")
_TIE = re.compile(r"(?:tie|draw|equal|same|both|neither|[ab] ?= ?[ab])\b.*")


def as_number(label: str) -> float | None:
    text = label.replace(",", ".").replace("−", "-").removesuffix("%")
    return float(text) if re.fullmatch(r"(?i)[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d\d?)?", text) else None


def lean_of(verdict: str) -> int | None:
    """Above 0 for the first of two answers ("A", "A>B", and 2 for "A>>B"), and 0 for a tie."""
    word = as_keyword(verdict).strip("[] ")
    if not (found := _VERDICT.fullmatch({"first": "a", "second": "b"}.get(word, word))):
        return 0 if _TIE.fullmatch(word) else None
    signs = found[2] or ">"
    return len(signs) if (found[1] in "a1") == (signs[0] == ">") else -len(signs)


@dataclass(frozen=True)
class Scale:
    """From the `worst` label to the `best`. `words` gives the number of those that are words."""

    worst: float
    best: float
    words: Mapping[str, float]

    @classmethod
    def of(cls, ends: str | Sequence) -> Scale:
        """Two numbers, or all the words in order, as a sequence or with commas between."""
        parts = ends.split(",") if isinstance(ends, str) else ends
        names = [as_keyword(str(part).strip()) for part in parts]
        numbers = [_YES_NO.get(name, as_number(name)) for name in names]
        if len(set(names)) < max(2, len(names)) or (len(set(numbers)) == 1 and None not in numbers):
            raise JudgelabError(f"A label scale runs from one end to the other, as in 1,5: {ends}.")
        if numbers[0] is None or numbers[-1] is None or None in numbers:
            return cls(0, len(names) - 1, {name: place for place, name in enumerate(names)})
        worst = numbers[0]
        best = numbers[-1]
        words = _YES_NO | dict.fromkeys(WORDS["good"], best) | dict.fromkeys(WORDS["bad"], worst)
        return cls(worst, best, words if {worst, best} == {0, 1} else {})

    @property
    def middle(self) -> float:
        """A text is *bad* if its value is at or below this."""
        return (self.worst + self.best) / 2

    def value(self, label: str) -> float | None:
        """Higher is better, so a falling scale is turned round. None for what is not on it."""
        number = self.words.get(key := as_keyword(label), as_number(key))
        if number is None or (number - self.worst) * (number - self.best) > 0:
            return None
        return number if self.worst < self.best else self.worst + self.best - number


def scale_of(column: str, labels: Iterable[str], remedy: str, judges: Scale | None = None) -> Scale:
    """For a column of which nobody has told it. `judges` is the scale of the user's own prompt."""
    keys = set(map(as_keyword, labels)) - set(WORDS["missing"])
    numbers = {number for key in keys if (number := _YES_NO.get(key, as_number(key))) is not None}
    rising = column in COLUMNS["rating"]
    options = []
    if judges and keys and keys <= set(judges.words) and (rising or not numbers):
        options.append(judges)
    if numbers <= {0, 1} and (rising or not numbers or column in COLUMNS["merit"]):
        options.append(Scale.of([0, 1]))
    if numbers <= {0, 1} and column in COLUMNS["fault"]:
        options.append(Scale.of([1, 0]))
    if judges and rising and judges.best in numbers:
        options.append(judges)
    for scale in options:
        if None not in map(scale.value, keys):
            return scale
    seen = sorted(keys, key=lambda key: (_YES_NO.get(key, as_number(key)) or 0, key))
    raise JudgelabError(
        f"The labels in {column!r} ({', '.join(seen[:8])[:200]}{', ...' if seen[8:] else ''}) do "
        f"not say which is the worst that a text can get, and which the best. {remedy}."
    )
