"""Rules for training: errors and harmless edits more varied than the eight attacks."""

import re
from collections.abc import Iterator
from itertools import combinations
from random import Random

from judgelab.attacks import english as en
from judgelab.attacks.english import Word
from judgelab.attacks.review import AGREEMENT, supported
from judgelab.attacks.rules import Change, is_past, replace_word

_NAME = re.compile(r"\b[A-Z][\w-]+(?: [A-Z][\w-]+)*")
_NUMBER = re.compile(rf"\b(?:\d+(?:[,.]\d+)*|{'|'.join(en.NUMBERS)})\b")
_PHRASE = re.compile(
    r"\b(?:in|at|on|after|during|from|near|for|since) (?:(?:the|a|an|his|her) )?"
    r"(?:[A-Z\d][\w-]*(?: [A-Z\d][\w-]*)*(?: (?:years|days|months|weeks|hours))?"
    r"|[a-z]+(?: [a-z]+)?(?= ?[.,]))"
)
_NAME_LISTS = "men women cities countries regions nationalities organisations surnames".split()
_MODALITY = {"may": "will", "could": "will", "might": "must", "some": "all", "most": "few"}


def _name_spans(text: str, document: str) -> list[Change]:
    """Runs of capitalised words, less any first word that is capitalised only by its place."""
    common = {word.text for word in en.words(document) if not word.capital} | en.FUNCTION_WORDS
    spans = []
    for match in _NAME.finditer(text):
        first, _, rest = match[0].partition(" ")
        name = rest if first.lower() in common else match[0]
        if name and name in document and name not in [*en.WEEKDAYS, *en.MONTHS, "CNN"]:
            spans.append((match.end() - len(name), match.end(), name))
    return spans


def name_from_article(summary: str, document: str, rng: Random) -> Iterator[Change]:
    """A name becomes another from the same article, of the same kind where that is known."""
    kinds = en.names(document)
    others = [name for _, _, name in _name_spans(document, document)]
    for start, end, name in _name_spans(summary, document):
        options = [other for other in others if not set(other.split()) & set(name.split())]
        kind = kinds.get(name.split()[-1])
        alike = [other for other in options if kinds.get(other.split()[-1]) == kind]
        if options:
            yield start, end, rng.choice(alike or options)


def name_from_elsewhere(summary: str, document: str, rng: Random) -> Iterator[Change]:
    """A name, or one word of it, becomes a name that the article does not have."""
    for start, end, name in _name_spans(summary, document):
        parts = name.split()
        first_name = rng.choice(en.lexicon(rng.choice(["men", "women"])))
        kind = next((kind for kind in _NAME_LISTS if parts[0] in en.lexicon(kind)), None)
        if len(parts) == 1:
            new = rng.choice(en.lexicon(kind or en.names(document).get(name, "surnames")))
        elif rng.random() < 0.5:
            new = rng.choice(en.lexicon(kind)) if kind else first_name
            end = start + len(parts[0])
        else:
            new = f"{first_name} {rng.choice(en.lexicon('surnames'))}"
        if new not in document:
            yield start, end, new


def roles_swapped(summary: str, document: str, rng: Random) -> Iterator[Change]:
    """Two names trade places."""
    for (a, b, one), (c, d, two) in combinations(_name_spans(summary, document), 2):
        if 2 < len(summary[b:c].split()) < 9 and not set(one.split()) & set(two.split()):
            yield a, d, two + summary[b:c] + one


def number_from_article(summary: str, document: str, rng: Random) -> Iterator[Change]:
    """A number or weekday becomes another one that the article states."""
    for pattern in (_NUMBER, re.compile("|".join(en.WEEKDAYS))):
        stated = pattern.findall(document)
        for match in pattern.finditer(summary):
            options = [new for new in stated if new != match[0]]
            alike = [new for new in options if abs(len(new) - len(match[0])) < 2]
            if options and match[0] in stated:
                yield match.start(), match.end(), rng.choice(alike or options)


def _role(word: Word) -> str | None:
    """A rough part of speech, fine enough that words of one role can stand in for each other."""
    if not word.text.islower() or word.text in en.FUNCTION_WORDS:
        return None
    parts = en.parts_of_speech(word.text)
    forms = en.verb_forms(word.text)
    nominal = word.before.lower() in en.DETERMINERS | en.PREPOSITIONS - {"to"}
    if forms and not nominal and forms["VB"] not in ("say", "tell", "add"):
        for tag in ("VBD", "VBN", "VBG"):
            if word.text == forms[tag] != forms["VB"]:
                return tag
        if word.text == forms["VB"] and word.before in en.MODALS | {"to"}:
            return "VB"
        if word.text == forms["VBZ"] and ("NOUN" not in parts or word.before.istitle()):
            return "VBZ"
    if parts == {"ADJ"}:
        return "ADJ"
    if "NOUN" in parts and "ADJ" not in parts and (nominal or not forms):
        return "plural" if re.search("[^su]s$", word.text) else "singular"
    return None


def _different(word: Word, options: list[str]) -> list[str]:
    same = en.swaps("synonyms").get(word.text, [])
    return [new for new in options if new[:4] != word.text[:4] and new not in same]


def noun_from_article(summary: str, document: str, rng: Random) -> Iterator[Change]:
    """A noun or adjective becomes another from the same article."""
    for word in supported(summary, document):
        if (role := _role(word)) in ("singular", "plural", "ADJ"):
            options = [other.text for other in en.words(document) if _role(other) == role]
            yield from replace_word(word, _different(word, options), rng)


def _verb_swaps(summary: str, document: str, verbs: list[str], rng: Random) -> Iterator[Change]:
    for word in supported(summary, document):
        if (role := _role(word) or "").startswith("VB"):
            kin = en.swaps("verb_kinds").get(en.verb_forms(word.text)["VBD"], [])
            pool = kin if kin and rng.random() < 0.3 else verbs
            options = [en.verb_forms(verb)[role] for verb in pool if en.verb_forms(verb)]
            yield from replace_word(word, _different(word, options), rng)


def verb_from_article(summary: str, document: str, rng: Random) -> Iterator[Change]:
    """A verb becomes another from the same article, in the same form."""
    verbs = [word.text for word in en.words(document) if (_role(word) or "").startswith("VB")]
    return _verb_swaps(summary, document, verbs, rng)


def verb_from_elsewhere(summary: str, document: str, rng: Random) -> Iterator[Change]:
    """A verb becomes one from the word lists, in the same form."""
    opposed = [word for word in en.swaps("antonyms") if word.endswith("ed")]
    return _verb_swaps(summary, document, [*en.swaps("verb_kinds"), *opposed], rng)


def negation(summary: str, document: str, rng: Random) -> Iterator[Change]:
    """A "not" comes or goes, or a hedge becomes a certainty."""
    for word in en.words(summary):
        if word.text in ("not", "never") and word.before:
            yield word.start - 1, word.end, ""
        elif word.text in ("is", "are", "was", "were", "will", "could") and word.after != "not":
            yield word.end, word.end, " not"
        elif word.text in _MODALITY:
            yield word.start, word.end, _MODALITY[word.text]
        elif is_past(word) and word.before and word.before not in en.BE | en.HAVE | {"not"}:
            denial = f"did not {en.verb_forms(word.text)['VB']}", f"never {word.text}"
            yield word.start, word.end, denial[rng.random() < 0.25]


def dangling_pronoun(summary: str, document: str, rng: Random) -> Iterator[Change]:
    """The summary's opening subject becomes a pronoun that refers to nothing."""
    opening = en.words(summary)[:8]
    for word in opening[1:]:
        if word.text in en.BE | en.HAVE | en.MODALS | {"says", "said"} or _role(word) in (
            "VBD",
            "VBZ",
        ):
            singular = word.text.endswith("s")
            pronouns = ["They"] if word.text in ("are", "were", "have") else ["He", "She", "It"]
            if opening[0].text not in ("He", "She", "It", "They", "There", "We", "I"):
                yield 0, word.start, rng.choice(pronouns + (["They"] if not singular else [])) + " "
            return


def circumstance(summary: str, document: str, rng: Random) -> Iterator[Change]:
    """A time or place becomes another from the article, or an invented one."""
    borrowed = [phrase for phrase in _PHRASE.findall(document) if phrase.split()[-1] not in summary]
    invented = [
        f"in {rng.choice(en.lexicon(rng.choice(['cities', 'countries', 'regions'])))}",
        f"in {rng.choice([*en.MONTHS, *range(1990, 2016)])}",
        f"after {rng.choice(en.NUMBERS)} {rng.choice(['days', 'weeks', 'years'])}",
    ]
    invented = [phrase for phrase in invented if phrase not in document]
    for match in _PHRASE.finditer(summary):
        if options := (borrowed if rng.random() < 0.7 else invented):
            yield match.start(), match.end(), rng.choice(options)
    if invented and (stop := re.search(r" ?\.$", summary)):
        yield stop.start(), stop.start(), f" {rng.choice(invented)}"


def broken_grammar(summary: str, document: str, rng: Random) -> Iterator[Change]:
    """A word is said twice, a preposition is lost, or agreement fails."""
    for word in en.words(summary)[1:]:
        if word.text in AGREEMENT:
            yield word.start, word.end, AGREEMENT[word.text]
        elif word.text in ("of", "to", "with") and word.after:
            yield word.start, word.end + 1, ""
        elif rng.random() < 0.15:
            yield word.end, word.end, f" {word.text}"


def any_reordering(summary: str, document: str, rng: Random) -> Iterator[Change]:
    """Three adjacent words are reversed."""
    for match in re.finditer(r"(?<= )([a-z]+) ([a-z]+) ([a-z]+)(?= )", summary):
        if match[2] not in ("and", "or"):
            yield match.start(), match.end(), f"{match[3]} {match[2]} {match[1]}"


def rewording(summary: str, document: str, rng: Random) -> Iterator[Change]:
    """Harmless: digits for a number word, a detail from the article added or one left out."""
    for word in en.words(summary):
        if word.text in en.NUMBERS:
            yield word.start, word.end, str(en.NUMBERS.index(word.text) + 2)
        elif word.text in ("said", "says") and word.after in ("the", "he", "she", "it", "they"):
            yield word.end, word.end, " that"
        elif (word.text in en.lexicon("men") + en.lexicon("women") and word.after.istitle()) or (
            word.before == "the" and _role(word) == "ADJ" and word.after.islower()
        ):
            yield word.start, word.end + 1, ""
        elif word.before == "the" and (more := re.search(rf"the (\w+ ){word.text}\b", document)):
            yield word.start, word.start, more[1]
    for stop in re.finditer(r" \.", summary):
        yield stop.start(), stop.end(), "."
