"""The little English that rule-based edits need: words, sentences, inflections and names."""

import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache

from judgelab.paths import DATA

WEEKDAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()
MONTHS = (
    "January February March April May June July August September October November December"
).split()
NUMBERS = "two three four five six seven eight nine ten eleven twelve".split()
DETERMINERS = set("a an the his her its their our my your this these those some no every".split())
PREPOSITIONS = set(
    "in at on from to with for of by after before into during near over under against".split()
)
BE = set("be am is are was were been being".split())
HAVE = set("has have had having".split())
MODALS = set("will would can could may might must should did does do".split())
FUNCTION_WORDS = (
    DETERMINERS
    | PREPOSITIONS
    | BE
    | HAVE
    | MODALS
    | set("and or but that as he she it they we i you him them who which when while not".split())
)

_GRAMMAR = set(
    """what where why how whom whose if than then there because nor per via onto upon within without
    between among amid through across since until unless whether although while me us itself
    himself herself themselves each any both either all many several such yes don doesn didn isn
    aren wasn weren hasn haven won cannot shall twenty thirty forty fifty sixty hundred""".split()
) | {"one", *NUMBERS}
_FOREIGN = set(
    """der das und ist nicht ein eine mit von dem auf sich wurde im zu le les et est une des du
    dans qui que il sur el los las una por es del het een niet zijn che gli uma och att det som är
    og ikke nie się jest bir""".split()
)
"""Common in other languages that are written in Latin letters."""

_VERBATIM = re.compile(
    "|".join(
        [
            r"(?s:```.*?(?:```|\Z))|`[^`\n]+`|(?s:<code>.*?(?:</code>|\Z))",
            r"^(?: {4}|\t)(?! *[-*] ).+|^.*[{};][ \t]*$(?<![a-z]{2};)",  # code with no fence
            r"^[ \t]*(?:def|class|import|from|if|elif|for|while|return) [^\n]*(?<![.!?])$",
            r"\bis (?:not )?(?:None|True|False|NULL|null|nil)\b|\b[A-Za-z_][\w.]*+\([^()\n]*\)",
            r"\bhttps?://\S+|\bwww\.\S+",
            r"\[\^?(?:[A-Za-z]+[ _:]?)?\d[\d,;:– -]*\](?:\(\S+\))?|【[^】\n]*】",
            r"\([A-Z][^()\n]*(?:,|et al\.) \d{4}[a-z]?\)|(?<=et al\. )\(?\d{4}",
            r"(?i:\((?:see|source)\b[^()\n]*\))",
            r"(?i:(?:^|(?<=\. ))[*_# ]*(?:sources?|references?|citations?)[*_]*:(?s:.*))",
            r"(?i:(?:(?<=[,(]) ?|\bsee )(?:pages?|sections?|chapters?|table|figure) \d[\d.–-]*)",
            r"\bpp?\. ?\d[\d–-]*|^[ \t]*\d+[.)](?= \S)",
        ]
    ),
    re.MULTILINE,
)
_WORD = re.compile(r"\w+(?:[-.,:/]\w+)*(?:['’](?!s\b)\w+)?")
_AFTER_APOSTROPHE = re.compile(r"(?<=\w['’])")
_SENTENCE_END = re.compile(
    r"(?<![A-Z]\.)(?<!\b[A-Z][a-z]\.)(?<!\b(?:Mrs|Gen|Sen|Gov|Rep|Sgt|Col|Rev)\.)"
    r"(?:(?<=[.!?])|(?<=[.!?]\"))\s+(?=[A-Z\"])|\s*\n\s*"
)


@dataclass(frozen=True)
class Word:
    """A word, where it is, and its neighbours ("" across punctuation)."""

    text: str
    start: int
    end: int
    before: str
    after: str

    @property
    def lower(self) -> str:
        return self.text.lower()

    @property
    def capital(self) -> bool:
        return self.text[0].isupper()


@lru_cache(maxsize=64)
def words(text: str) -> tuple[Word, ...]:
    """The words of a text. A possessive 's is not part of its word, nor a word itself."""
    found = [m for m in _WORD.finditer(text) if not _AFTER_APOSTROPHE.match(text, m.start())]

    def neighbour(i: int, j: int) -> str:
        if not 0 <= j < len(found):
            return ""
        return found[j][0] if text[found[min(i, j)].end() : found[max(i, j)].start()] == " " else ""

    return tuple(
        Word(m[0], m.start(), m.end(), neighbour(i, i - 1), neighbour(i, i + 1))
        for i, m in enumerate(found)
    )


@lru_cache(maxsize=64)
def vocabulary(text: str) -> frozenset[str]:
    """The distinct words of a text, in lower case."""
    return frozenset(word.lower for word in words(text))


@lru_cache(maxsize=64)
def verbatim(text: str) -> tuple[tuple[int, int], ...]:
    """The spans that are not prose: code, addresses, citations and the numbers of a list."""
    return tuple(found.span() for found in _VERBATIM.finditer(text))


@lru_cache(maxsize=64)
def is_english(text: str, source: str) -> bool:
    """Whether a dictionary has most of its words. A short text goes by its `source` too.

    Jargon is unknown too, so more must be known only if a word is common in another language.
    """
    found = _plain_words(text)
    if len(found) < 6:
        found += _plain_words(source[:2000])
    foreign = _FOREIGN & set(found)
    known = sum(word not in foreign and _is_known(word) for word in found)
    return known >= (0.85 if foreign else 0.5) * len(found)


def _is_known(word: str) -> bool:
    return word in FUNCTION_WORDS or word in _GRAMMAR or bool(parts_of_speech(word))


def _plain_words(text: str) -> list[str]:
    """In lower case, without names. In a script other than Latin, three letters are a word."""
    prose = _VERBATIM.sub(" ", text)
    found = ["?"] * (len(re.findall(r"[^\W\d_\x00-\u024f]", prose)) // 3)
    for word in re.finditer(r"(?<!\w['’])\b[A-Za-z\xc0-\u024f]{2,}\b", prose):
        name = word[0].lower()
        before = prose[max(0, word.start() - 2) : word.start()]
        opens = not before.strip(" .!?:\n") and (_is_known(name) or name in _FOREIGN)
        if word[0].islower() or opens:
            found.append(name)
    return found


def sentences(text: str) -> list[str]:
    return [sentence for sentence in _SENTENCE_END.split(text) if sentence.strip()]


def cased_like(new: str, old: str) -> str:
    return new[0].upper() + new[1:] if old[0].isupper() else new


def fits_article(word: Word, new: str) -> bool:
    """Whether an "a" or "an" before `word` would still be right before `new`."""
    article = word.before.lower()
    return article not in ("a", "an") or (article == "an") == (new[0].lower() in "aeiou")


@cache
def lexicon(name: str) -> list[str]:
    """One of the lists in `data/corpus/lexicon.toml`."""
    entry = tomllib.loads((DATA / "corpus/lexicon.toml").read_text(encoding="utf-8"))[name]
    return entry.split() if isinstance(entry, str) else entry


@cache
def swaps(name: str) -> dict[str, list[str]]:
    """For each word in a list of word groups, the other words of its groups."""
    table: dict[str, list[str]] = {}
    for entry in lexicon(name):
        group = entry.replace("/", " ").split()
        for word in group:
            table.setdefault(word, []).extend(other for other in group if other != word)
    return table


@cache
def parts_of_speech(word: str) -> frozenset[str]:
    """What a dictionary says the word can be: NOUN, VERB, ADJ, ADV. Empty if it is not there."""
    import lemminflect

    return frozenset(lemminflect.getAllLemmas(word))


@cache
def verb_forms(word: str) -> dict[str, str]:
    """Every form of the verb that `word` is a form of, by Penn tag (VB, VBZ, VBD, VBN, VBG)."""
    import lemminflect

    lemmas = lemminflect.getAllLemmas(word, "VERB").get("VERB")
    if not lemmas:
        return {}
    tags = ("VB", "VBZ", "VBD", "VBN", "VBG")
    return {tag: lemminflect.getInflection(lemmas[0], tag)[0] for tag in tags}


@lru_cache(maxsize=8)
def names(document: str) -> dict[str, str]:
    """The document's one-word names, each with the lexicon list of its kind.

    A name is listed only on clear evidence, so that a swap keeps its kind.
    """
    found: dict[str, str] = {}
    common = {word.text for word in words(document) if not word.capital} | FUNCTION_WORDS
    for name, kind in _name_evidence(document):
        if name.lower() not in common and name not in WEEKDAYS + MONTHS:
            found.setdefault(name, kind)
    return found


def _name_evidence(document: str) -> Iterator[tuple[str, str]]:
    capitals = [word for word in words(document) if word.capital and word.text.isalpha()]
    final = [word for word in capitals if not word.after[:1].isupper()]
    alone = [w for w in final if not w.before[:1].isupper() or w.before.lower() in FUNCTION_WORDS]
    for kind in ("countries", "cities", "regions", "organisations"):
        yield from ((word.text, kind) for word in alone if word.text in lexicon(kind))
    single = set(alone)
    things = {w.text for w in capitals if w.before.lower() in ("the", "in", "at", "near")}
    full_names = {word.text for word in final if word not in single and word.before not in things}
    titles = set(lexicon("titles"))
    first_names = {*lexicon("men"), *lexicon("women")}
    for word in final:
        titled = word.before.lower() in titles
        introduced = word.before in first_names
        speaks = word.text in full_names and word.after in ("said", "says", "told", "added")
        if (titled or introduced or speaks) and word.text not in things and word.text.istitle():
            yield word.text, "surnames"
    for word in alone:
        located = word.before.lower() in ("in", "near") and word.text.istitle()
        if located and word.text not in lexicon("nationalities"):
            yield word.text, "cities"
