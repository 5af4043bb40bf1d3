"""The rules behind the eight kinds of corruption that a review of Beyond Scores lists.

The review gives their names alone, so what each one does is our choice. They yield changes as the
rules in `rules.py` do.
"""

import re
from collections.abc import Iterator
from itertools import takewhile
from random import Random

from judgelab.attacks import english as en
from judgelab.attacks import rules
from judgelab.attacks.english import Word
from judgelab.attacks.rules import Change, replace_word

_JOINT = re.compile(r", (?:and|but) |; |(?<=[a-z]{3})\. (?=[A-Z])")
_INVENTIONS = ["a public inquiry", "a week of protests", "two arrests", "an emergency meeting"]
_SLANG = ["like, totally", "kinda, you know,", "sorta, um,", "just, like,"]
_FRONTED = en.PREPOSITIONS | set("although when while despite he she it they there".split())
AGREEMENT = {"is": "are", "are": "is", "was": "were", "were": "was", "has": "have", "a": "an"}
_UNGRAMMATICAL = AGREEMENT | {"an": "a", "he": "him", "she": "her", "they": "them"}


def lexical(summary: str, document: str, rng: Random) -> Iterator[Change]:
    """A word becomes a rival of its kind that the document never uses: a canal for a river."""
    stated = en.vocabulary(document)
    return (c for c in same_kind(summary, document, rng) if c[2].lower() not in stated)


def grammar(summary: str, document: str, rng: Random) -> Iterator[Change]:
    """Agreement fails, a pronoun takes the wrong case, or "a" and "an" are confused."""
    for word in en.words(summary):
        wrong = _UNGRAMMATICAL.get(word.text)
        if wrong and word.after:
            yield word.start, word.end, wrong


def omission(summary: str, document: str, rng: Random) -> Iterator[Change]:
    """The first clause or sentence, which tells the main event, is lost."""
    if (joint := _JOINT.search(summary)) and len(summary[joint.end() :].split()) >= 5:
        first = re.match(r"\S+", summary[joint.end() :])
        if first and first[0] not in ("will", "its"):
            yield 0, joint.end() + first.end(), first[0][0].upper() + first[0][1:]


def hallucination(summary: str, document: str, rng: Random) -> Iterator[Change]:
    """A clause gains an event that the document does not tell."""
    for end in re.finditer(r"(?<=\w)(?:, (?:and|but) | ?\.$)", summary):
        event = rng.choice(_INVENTIONS)
        city = rng.choice(en.lexicon("cities"))
        if city not in document:
            yield end.start(), end.start(), f" following {event} in {city}"


def redundancy(summary: str, document: str, rng: Random) -> Iterator[Change]:
    """The first clause or sentence is told a second time, at the end."""
    if joint := _JOINT.search(summary) or re.search(r" ?\.$", summary):
        yield len(summary), len(summary), f" {summary[: joint.start()]}."


def event_order(summary: str, document: str, rng: Random) -> Iterator[Change]:
    """Two events are told in the wrong order: "after" and "before" trade meanings."""
    opposite = {"after": "before", "before": "after"}
    span = re.compile(r"\w+ (\w+ ){1,3}(second|minute|hour|day|night|week|month|year)s?\b")
    for word in en.words(summary):
        if word.lower in opposite and word.after and not span.match(summary, word.start):
            yield from replace_word(word, [opposite[word.lower]], rng)


def ambiguous_reference(summary: str, document: str, rng: Random) -> Iterator[Change]:
    """The opening subject becomes a pronoun that the summary never explains."""
    opening = en.words(summary)[:8]
    verb = next((word for word in opening[2:] if rules.is_past(word)), None)
    if verb is None or "," in summary[: verb.start] or opening[0].lower in _FRONTED:
        return
    subject = list(takewhile(lambda w: w is not verb and w.text not in en.PREPOSITIONS, opening))
    plural = re.search("[^su]s$", subject[-1].text) or "and" in [word.text for word in subject]
    person = en.names(document).get(subject[-1].text) == "surnames"
    yield 0, verb.start, "They " if plural else "That person " if person else "It "


def style(summary: str, document: str, rng: Random) -> Iterator[Change]:
    """Chatter comes before a verb of the news report."""
    for word in en.words(summary):
        if word.before and rules.is_past(word):
            yield word.start, word.start, f"{rng.choice(_SLANG)} "


def supported(summary: str, document: str) -> list[Word]:
    """The summary's words whose stem the article has: changing others makes no sure error."""
    stems = {word[:4] for word in en.vocabulary(document)}
    return [word for word in en.words(summary) if word.lower[:4] in stems]


def same_kind(summary: str, document: str, rng: Random) -> Iterator[Change]:
    """A word becomes a rival of its kind: mother for sister, weeks for days."""
    kinds = en.swaps("kinds")
    for word in supported(summary, document):
        plural = [f"{new}s" for new in kinds.get(word.text[:-1], []) if word.text[-1] == "s"]
        options = kinds.get(word.text) or [new for new in plural if en.parts_of_speech(new)]
        yield from replace_word(word, options, rng)
