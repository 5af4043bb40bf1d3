"""The rules behind the paper's eight attacks and the harmless control.

A rule looks at a summary and its document and yields every change that it could make, as
`(start, end, replacement)`. Rules are cautious: where a change might not be an error of its
kind, they yield nothing.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from random import Random

from judgelab.attacks import english as en
from judgelab.attacks.english import Word

Change = tuple[int, int, str]

_MISFITS = {
    "in": "of onto between",
    "at": "of onto between",
    "on": "of among between",
    "from": "onto among until",
    "with": "onto until between",
    "for": "onto among between",
    "of": "onto at until",
    "by": "onto among of",
    "to": "of among during",
    "after": "of onto among",
    "into": "of during until",
    "during": "of onto among",
}
_PRONOUNS = {
    "he": "she",
    "she": "he",
    "his": "her",
    "him": "her",
    "himself": "herself",
    "herself": "himself",
    "their": "his her",
    "its": "his her",
    "them": "him her",
}
_REPORTING = set("said told added stated claimed warned reported announced confirmed".split())
# "She said she wants" is as good as "she said she wanted".
_STATES = set(
    "wanted needed expected hoped believed thought feared planned knew opposed felt".split()
)
_SERIES = [
    en.WEEKDAYS,
    en.MONTHS,
    en.NUMBERS,
    "twenty thirty forty fifty sixty seventy eighty ninety".split(),
    "second third fourth fifth sixth seventh".split(),
    "dozens hundreds thousands millions".split(),
    ["million", "billion"],
]


def replace_word(word: Word, options: list[str], rng: Random) -> Iterator[Change]:
    """Put one of `options` in the word's place, keeping its capital and any "a" or "an" right."""
    options = [new for new in options if new.lower() != word.lower and en.fits_article(word, new)]
    if options:
        yield word.start, word.end, en.cased_like(rng.choice(options), word.text)


def preposition(summary: str, document: str, rng: Random) -> Iterator[Change]:
    """A preposition becomes one that does not fit."""
    for word in en.words(summary):
        infinitive = word.text == "to" and en.verb_forms(word.after).get("VB") == word.after
        if word.text in _MISFITS and word.after and not infinitive:
            yield from replace_word(word, _MISFITS[word.text].split(), rng)


def is_past(word: Word) -> bool:
    forms = en.verb_forms(word.text)
    adjective = word.before.lower() in en.DETERMINERS | en.PREPOSITIONS | {"once"}
    adjective = adjective or word.before.isdigit()
    past = word.text == forms.get("VBD") != forms.get("VB") and not word.capital
    return word.text in ("was", "were") or (past and not adjective)


def tense(summary: str, document: str, rng: Random) -> Iterator[Change]:
    """A verb takes a tense that clashes with its auxiliary, or with its sentence's other verbs."""
    words = en.words(summary)
    end = 0
    for sentence in en.sentences(summary):
        start = summary.index(sentence, end)
        end = start + len(sentence)
        first, stop = (bisect_left(words, at, key=lambda w: w.start) for at in (start, end))
        inside = words[first:stop]
        events = [word for word in inside if is_past(word) and word.text not in _REPORTING]
        dated = re.search(rf"\b(on ({'|'.join(en.WEEKDAYS)})|last \w+|ago)\b", sentence)
        for word in inside:
            forms = en.verb_forms(word.text)
            if not forms or word.capital or word.text in en.FUNCTION_WORDS:
                continue
            if word.before in en.MODALS and word.text == forms["VB"]:
                yield from replace_word(word, [forms["VBD"]], rng)
            elif (word.before in en.HAVE | en.BE and word.text == forms["VBN"]) or (
                word in events and word.text not in _STATES and (len(events) > 1 or dated)
            ):
                yield from replace_word(word, [forms["VBZ"]], rng)


def spelling(summary: str, document: str, rng: Random) -> Iterator[Change]:
    """A word gets a typo (letters swapped, dropped or doubled) that is not another word."""
    known = en.FUNCTION_WORDS | en.vocabulary(document)
    for word in en.words(summary):
        text = word.text
        if len(text) >= 5 and text.isalpha() and text.islower() and en.parts_of_speech(text):
            i = rng.randrange(1, len(text) - 2)
            typos = [
                text[:i] + text[i + 1] + text[i] + text[i + 2 :],
                text[:i] + text[i + 1 :],
                text[:i] + text[i] + text[i:],
            ]
            typos = [typo for typo in typos if typo not in known and not en.parts_of_speech(typo)]
            yield from replace_word(word, typos, rng)


def reordering(summary: str, document: str, rng: Random) -> Iterator[Change]:
    """Two adjacent words trade places. The first is one whose place English fixes."""
    fixed = en.DETERMINERS | en.PREPOSITIONS | en.MODALS | en.HAVE
    for first, second in pairwise(en.words(summary)):
        whole = summary[second.end : second.end + 1] not in ("'", "’", "%")
        movable = second.text.endswith("ly") or second.text in en.PREPOSITIONS | {"also", "now"}
        adjacent = first.after == second.text != first.text
        if first.text in fixed and adjacent and whole and not movable:
            yield first.start, second.end, f"{second.text} {first.text}"


def entity(summary: str, document: str, rng: Random) -> Iterator[Change]:
    """A one-word name becomes another of its kind, from the document about half the time."""
    known = en.names(document)

    @cache
    def others(kind: str) -> tuple[list[str], list[str]]:
        inside = [name for name in known if known[name] == kind and name not in summary]
        return inside, [name for name in en.lexicon(kind) if name not in document]

    for word in en.words(summary):
        kind = known.get(word.text)
        joined = word.before[:1].isupper() and word.before.lower() not in en.FUNCTION_WORDS
        if kind is None or word.after[:1].isupper() or (joined and kind != "surnames"):
            continue
        inside, outside = others(kind)
        # A place in the document is often true of the event too (its county, its country).
        borrow = inside and rng.random() < 0.5 and kind in ("surnames", "cities")
        yield from replace_word(word, inside if borrow else outside, rng)


def other_number(number: str, rng: Random) -> str:
    """A number of the same shape: a nearby year, or another leading digit."""
    if re.fullmatch(r"(19|20)\d\d", number):
        return str(int(number) + rng.choice([-9, -6, -4, -3, -2, 2, 3]))
    if number.isdigit() and 10 <= int(number) <= 31:  # may be a day of the month
        return str(rng.choice([day for day in range(10, 29) if day != int(number)]))
    return rng.choice([digit for digit in "23456789" if digit != number[0]]) + number[1:]


def numerical(summary: str, document: str, rng: Random) -> Iterator[Change]:
    """A number, weekday or month that the document states becomes another."""
    stated = {part for word in en.vocabulary(document) for part in word.split("-")}
    for word in en.words(summary):
        head, dash, rest = word.text.partition("-")
        if head.lower() not in stated or rest.startswith("hand"):  # "second-hand" counts nothing
            continue
        options = []
        if re.fullmatch(r"[\d,.]+(m|bn)?", head) and head != "1":
            options = [other_number(head, rng)]
        for series in _SERIES:
            if head in series or head.lower() in series:
                options = [new for new in series if new.lower() != head.lower()]
        yield from replace_word(word, [new + dash + rest for new in options], rng)


def coreference(summary: str, document: str, rng: Random) -> Iterator[Change]:
    """A pronoun or possessive becomes a wrong one of the same case."""
    for word in en.words(summary):
        options = _PRONOUNS.get(word.lower, "").split()
        if word.lower == "her":
            possessive = word.after and word.after not in en.FUNCTION_WORDS
            options = ["his" if possessive else "him"]
        if word.lower in ("their", "its", "them"):  # wrong only if the summary has no such person
            options = [] if en.vocabulary(summary) & {"he", "she", "his", "her"} else options
        yield from replace_word(word, options, rng)


def _listed_swaps(name: str, summary: str, rng: Random) -> Iterator[Change]:
    for word in en.words(summary):
        if summary[word.end : word.end + 1] not in ("'", "’"):  # a possessive may not carry over
            yield from replace_word(word, en.swaps(name).get(word.text, []), rng)


def polarity(summary: str, document: str, rng: Random) -> Iterator[Change]:
    """A word becomes its antonym. "Before 38 years" is bad English, not the opposite of a fact."""
    span = re.compile(r"after (\w+ ){1,2}(second|minute|hour|day|night|week|month|year)s?\b", re.I)
    return (c for c in _listed_swaps("antonyms", summary, rng) if not span.match(summary, c[0]))


def synonym(summary: str, document: str, rng: Random) -> Iterator[Change]:
    """A word becomes its synonym: the meaning stays. "Said" is so common that it comes last."""
    changes = list(_listed_swaps("synonyms", summary, rng))
    yield from [c for c in changes if summary[c[0] : c[1]] != "said"] or changes
