"""Rules that an audit adds to the paper's: more harmless edits, and a wrong final number."""

import re
from collections.abc import Iterator
from random import Random

from judgelab.corpus import english as en
from judgelab.corpus import rules
from judgelab.corpus.attacks import Attack
from judgelab.corpus.pairs import ADEQUACY, HARMLESS
from judgelab.corpus.rules import Change

_SMALL = "two three four five six seven eight nine ten".split()
_COUNT = rf"(?= [$£€]?(?:\d|(?:{'|'.join(_SMALL)})\b))"
_SAME = [
    (rf"more than{_COUNT}", "over"),
    (rf"about{_COUNT}", "around"),
    (rf"around{_COUNT}", "about"),
    (rf"at least{_COUNT}", "no less than"),
    (rf"up to{_COUNT}", "as much as"),
    (r"a number of", "several"),
    (r"because of", "owing to"),
    (r"in order to", "so as to"),
    (r"set to", "due to"),
    (r"says", "states"),
    (r"has said", "has stated"),
    (r"according to", "as reported by"),
    (r"therefore", "thus"),
    (r"thus", "therefore"),
    (r"in total", "in all"),
    (r"(?:each|per)(?= (?:day|week|month|year|hour)\b)", "every"),
    (r"every(?= (?:day|week|month|year|hour)\b)", "each"),
    (r"the answer is", "the answer here is"),
    (r"(?<=^)it is", "it's"),
    (r"i would", "I'd"),
    (r"that would be", "that'd be"),
    (r"per cent", "percent"),
    (r"will not", "won't"),
    (r"cannot", "can't"),
    *((f"{verb} not", f"{verb}n't") for verb in "is are was were has have does did do".split()),
    *((f"{verb}n't", f"{verb} not") for verb in "is are was were has have does did do".split()),
    *((rf"(?<=[a-z] )(?-i:{word})(?= [a-z])", str(n)) for n, word in enumerate(_SMALL, 2)),
    *((rf"(?<=[a-z] ){n}(?= [a-z]{{3}})", word) for n, word in enumerate(_SMALL, 2)),
]
_PERFECT = [
    (r"has been(?= [a-z]+ed\b)", "was"),
    (r"(?<=[a-z]{2}s )have been(?= [a-z]+ed\b)", "were"),
    (r"has ([a-z]{2,}ed)", r"\1"),
]
"""The simple past says the same, unless the text has a word of `_LASTING`."""
_LASTING = re.compile(r"\b(since|yet|ever|so far|for \w+ (day|week|month|year)s?)\b", re.I)
_NUMBER = re.compile(r"\d+(?:[,.]\d+)*")


def same_meaning(summary: str, document: str, rng: Random) -> Iterator[Change]:
    """A synonym, a contraction, the simple past, or another way to write a number or a sum."""
    yield from rules.synonym(summary, document, rng)
    for pattern, new in _SAME + _PERFECT * (not _LASTING.search(summary)):
        for old in re.finditer(rf"\b{pattern}\b", summary, re.IGNORECASE):
            yield old.start(), old.end(), en.cased_like(old.expand(new), old[0])
    for old in re.finditer(r"(?<=\d)%", summary):
        yield old.start(), old.end(), " percent"
    for old in re.finditer(r"(?<=\d )\*(?= \$?\d)", summary):
        yield old.start(), old.end(), "x"


def final_number(summary: str, document: str, rng: Random) -> Iterator[Change]:
    """The last number, which in a worked answer is the result, becomes another."""
    for old in [*_NUMBER.finditer(summary)][-1:]:
        yield old.start(), old.end(), rules.other_number(old[0], rng)


REWORDING = Attack(HARMLESS, ADEQUACY, same_meaning)
FINAL_NUMBER = Attack("adeq_final_number", ADEQUACY, final_number)
