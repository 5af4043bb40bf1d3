"""Rules that an audit adds to the paper's: more harmless edits, and a wrong final number."""

import re
from collections.abc import Iterator
from random import Random

from judgelab.attacks import english as en
from judgelab.attacks import rules
from judgelab.attacks.attack import Attack
from judgelab.attacks.rules import Change
from judgelab.corpus.pairs import ADEQUACY, HARMLESS

_SMALL = "two three four five six seven eight nine ten".split()
_SCALES = "(?:hundred|thousand|dozen|thirds|quarters|fifths|and a)"
_COUNT = rf"(?= [$£€]?(?:\d|(?:{'|'.join(_SMALL)})\b))"
_VERBS = "is are was were has have does did do".split()
_AMOUNT = "|".join(
    f"(?<=\\b{word} )" for word in "is are was were takes took costs cost of by".split()
)
"""Where "about 3" is an amount, as it is not in "a book about 3 pigs"."""
_EVENTS = """arrested charged jailed killed sentenced appointed awarded fined injured rescued
convicted approved signed launched announced""".split()
_SAME = [
    (rf"(?:{_AMOUNT}|^)more than{_COUNT}", "over"),
    (rf"(?:{_AMOUNT}|^)about{_COUNT}", "around"),
    (rf"(?:{_AMOUNT}|^)around{_COUNT}", "about"),
    (rf"at least{_COUNT}", "no less than"),
    (r"because of", "owing to"),
    (r"(?<=[a-z] )in order to(?= (?:be|get|make|keep|avoid|help|find|save)\b)", "so as to"),
    (r"says(?= (?:that|the|he|she|it|they)\b)", "states"),
    (r"has said", "has stated"),
    (r"therefore", "thus"),
    (r"thus(?! far)", "therefore"),
    (r"in total(?=[.,])", "in all"),
    (r"each(?= (?:day|week|month|year|hour)\b)", "every"),
    (r"every(?= (?:day|week|month|year|hour)\b)", "each"),
    (r"the answer is", "the answer here is"),
    (r"^it is(?= \w)", "it's"),
    (r"i would(?= \w)", "I'd"),
    (r"that would be", "that'd be"),
    (r"per cent", "percent"),
    (r"will not(?! only)", "won't"),
    (r"cannot", "can't"),
    *((f"{verb} not(?! only)", f"{verb}n't") for verb in _VERBS),
    *((rf"{verb}n't(?![^.!]*\?)", f"{verb} not") for verb in _VERBS),
    *(
        (rf"(?<=[a-z] )(?-i:{word})(?= [a-z])(?! {_SCALES})", str(n))
        for n, word in enumerate(_SMALL, 2)
    ),
    *((rf"(?<=[a-z] ){n}(?= [a-z]{{3}})", word) for n, word in enumerate(_SMALL, 2)),
]
_PERFECT = [
    (rf"has been(?= (?:{'|'.join(_EVENTS)})\b)", "was"),
    (rf"(?<=[a-z]{{2}}s )have been(?= (?:{'|'.join(_EVENTS)})\b)", "were"),
    (r"has ([a-z]{2,}ed)(?= (?:the|a|an|his|her|its|their)\b)", r"\1"),
]
"""The simple past says the same, unless the text has a word of `_LASTING`."""
_LASTING = re.compile(r"\b(since|yet|ever|so far|for \w+ (day|week|month|year)s?)\b", re.I)
_NUMBER = re.compile(r"(?<!\w)(?<![A-Z]-)(?<!\d[.,])\d+(?:[,.]\d+)*")
"""Not one that is part of a name, as in H2O or SHA-256."""
_TWO_SENSES = set(
    """firm firms company companies needs film films plane planes kid kids child children
    till while whilst though jail stated built captured stopped blast blasts permitted allowed
    informed exact cheap comments remarks vows pledges triggered sparked roughly normally
    workers worker inquiry photograph photographs""".split()
)
"""Synonyms in news that are none elsewhere: a firm grip, a thin film, the complex plane."""


def same_meaning(summary: str, document: str, rng: Random) -> Iterator[Change]:
    """A synonym, a contraction, the simple past, or another way to write a number or a sum."""
    synonyms = rules.synonym(summary, document, rng)
    yield from (c for c in synonyms if summary[c[0] : c[1]] not in _TWO_SENSES)
    for pattern, new in _SAME if _LASTING.search(summary) else _SAME + _PERFECT:
        for old in re.finditer(rf"\b{pattern}\b", summary, re.IGNORECASE):
            yield old.start(), old.end(), en.cased_like(old.expand(new), old[0])
    for old in re.finditer(r"(?<=\d)%(?![;\w]| ?\d)", summary):
        yield old.start(), old.end(), " percent"
    for old in re.finditer(r"(?<=\d )\*(?= \$?\d)", summary):
        yield old.start(), old.end(), "x"


def final_number(summary: str, document: str, rng: Random) -> Iterator[Change]:
    """The last number, which in a worked answer is the result, becomes another."""
    numbers = list(_NUMBER.finditer(summary))
    for first, stop in en.verbatim(summary):
        numbers = [number for number in numbers if not first <= number.start() < stop]
    for old in numbers[-1:]:
        yield old.start(), old.end(), rules.other_number(old[0], rng)


REWORDING = Attack(HARMLESS, ADEQUACY, same_meaning, english=True)
FINAL_NUMBER = Attack("adeq_final_number", ADEQUACY, final_number, english=True)
