"""The user's own labels of their rows. Higher is better."""

import math
from collections.abc import Iterable
from contextlib import suppress

from judgelab.corpus.cells import as_keyword
from judgelab.corpus.columns import LABEL_WORDS
from judgelab.corpus.sheet import Entry
from judgelab.judges.template import Template


class Labels:
    """`values` by row. A label is a number, one of the judge's answers, or a word such as "pass".

    A row is *bad* if its label is at or below the middle of the labels' scale.
    """

    def __init__(self, entries: Iterable[Entry], template: Template) -> None:
        answers = dict(zip(map(as_keyword, template.answers), template.ratings, strict=False))
        self.values: dict[int, float] = {}
        in_answers = False
        for entry in entries:
            label = as_keyword(entry.label)
            with suppress(ValueError):
                value = (LABEL_WORDS | answers).get(label)
                value = float(label.replace(",", ".").rstrip("%")) if value is None else value
                if math.isfinite(value):
                    self.values[entry.number] = value
                    in_answers |= label in answers
        self.middle = template.middle if in_answers else _middle(set(self.values.values()))
        self.bad = {row for row, value in self.values.items() if value <= self.middle}


def _middle(labels: set[float]) -> float:
    """Of the smallest usual scale that holds them, or of their own range if none lies above that.

    So labels of 4 and 5 are both good, and of 1 and 2 the lower is bad.
    """
    low, high = min(labels, default=0), max(labels, default=0)
    if low < 0:
        return 0
    top = next((top for top in (1, 5, 10, 100) if high <= top), high)
    middle = (top + (1 if top in (5, 10) and low >= 1 else 0)) / 2
    return (low + high) / 2 if low < high <= middle and top > 1 else middle
