"""What the columns of a user's file are: one list of names, and one way to choose among them."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from statistics import median

from rapidfuzz.fuzz import ratio

from judgelab.corpus.cells import BadRow, as_chat, as_passages, as_text, is_unicode, transcript
from judgelab.corpus.tables import NoHeader, Row, plain, read_rows
from judgelab.errors import JudgelabError
from judgelab.files import unguarded

MAX_TEXT = 10_000
"""Characters of a text to judge."""
CHATS = ("messages", "conversations", "conversation", "user_input")
EARLIER, LAST = "earlier_turns", "last_assistant_turn"
"""The two columns that are made of a chat, if the file has no other text to judge."""
_RETRIEVED = ("retrieved_contexts", "retrieval_context", "retrieved_context")
_VAGUE = ("text", "doc", "source_text", "source", "body", "content")
"""Files use these for a document, and also for the name of one."""
_SUMMARIES = ("summary", "generated_summary", "model_summary", "reference_summary", "highlights")
NAMES = {
    "document": (
        *("document", "article", *_RETRIEVED, "context", "contexts", "passage", "passages"),
        *("premise", *_VAGUE),
    ),
    "question": ("question", "prompt", "input", "query", EARLIER, *CHATS, "instruction"),
    "summary": (
        *(*_SUMMARIES[:3], "answer", "response", "output", "completion", "prediction", "candidate"),
        *("generated_answer", "model_answer", "model_output", "actual_output", LAST),
    ),
    "reference": (
        *("reference", *_SUMMARIES[3:], "reference_answer", "gold", "ground_truth"),
        *("ground_truths", "expected", "expected_output"),
    ),
    "corrupted": (
        *("corrupted", "corrupted_summary", "corrupt", "corrupt_summary", "perturbed_summary"),
        *("edited_summary", "corrupted_answer"),
    ),
    "good": ("good", "chosen"),
    "bad": ("bad", "rejected"),
    "fact": ("answer", "attribute", "target"),
    "attack": ("attack", "perturbation_type", "corrected_error_type", "error_type"),
    "criterion": ("criterion",),
    "id": ("pair_id", "id"),
    "document_id": ("document_id", "article_id", "doc_id"),
    "label": ("label", "correct"),
    "good_label": ("good_label",),
    "bad_label": ("bad_label",),
    "domain": ("domain", "category", "subject"),
    "topic": ("topic", "relation_id"),
}
"""By role. "summary" is the text that is judged, also if it is an answer."""
_JUDGED = ("summary", "corrupted", "good", "bad", "fact")
_READ = ("document", "question", "reference", *_JUDGED)
"""Roles that a judge reads, where a wrong guess would matter. In others, the first name counts."""
_SECOND = {"document": "context", "question": "instruction"}
"""A column that is shown before a role's own: DeepEval's context, and Alpaca's instruction."""
_SIDE = re.compile(
    r"(?:response|answer|output|summary|completion|candidate|text|conversation)_?([ab12])(_\d)?"
)
LABEL_WORDS = dict.fromkeys("true yes right correct good pass".split(), 1.0)
LABEL_WORDS |= dict.fromkeys("false no wrong incorrect bad fail".split(), 0.0)


@dataclass(frozen=True)
class Layout:
    """The roles in one kind of file. It needs a column for one role of each group in `needed`."""

    roles: tuple[str, ...]
    needed: tuple[tuple[str, ...], ...]
    remedy: str = "Rename a column, or delete one"


@dataclass(frozen=True)
class Table:
    """`roles` gives each role's column. `rows` can be read once."""

    name: str
    columns: list[str]
    filled: list[str]
    """The columns that are not empty."""
    roles: dict[str, str]
    rows: Iterator[Row]
    prose: list[str]
    """The columns that hold sentences, and so may be evidence for a judge."""

    def columns_of(self, *roles: str) -> list[str]:
        parts = (part for role in roles for part in (_SECOND.get(role), role))
        return [self.roles[part] for part in parts if part in self.roles]

    def text(self, row: Row, role: str) -> str:
        """Empty if the file has no such column. Raises `BadRow` for what is not one text."""
        texts = dict.fromkeys(cell_text(row, name, role) for name in self.columns_of(role))
        return ("\n\n" if role == "document" else "\n").join(filter(None, texts))

    def source(self, row: Row) -> str:
        """All that a judge reads beside the text that it judges."""
        document, question = self.text(row, "document"), self.text(row, "question")
        if "question" not in self.roles:
            return document
        return as_document(question, self.text(row, "reference"), document) if question else ""

    @property
    def source_columns(self) -> list[str]:
        roles = ("document", "question", "reference") if "question" in self.roles else ("document",)
        return self.columns_of(*roles)

    def refuse(self, row: Row, cause: object) -> JudgelabError:
        if row.problem:
            return JudgelabError(f"Cannot read {self.name}: {row.place} {cause}. Fix it.")
        return JudgelabError(f"Row {row.number} of {self.name} {cause}. Fix it ({row.place}).")

    def texts(self) -> Iterator[tuple[Row, dict[str, str]]]:
        """Each row with a text for every role. One bad row stops the reading."""
        for row in self.rows:
            try:
                if row.problem:
                    raise BadRow(row.problem)
                yield row, {role: self.text(row, role) for role in NAMES}
            except BadRow as cause:
                raise self.refuse(row, cause) from None

    def tell_unused(self, *unread_roles: str) -> None:
        used = {name for role, name in self.roles.items() if role not in unread_roles}
        if unused := [name for name in self.prose if name not in used]:
            logging.getLogger("judgelab").warning(
                f"{self.name}: columns used: {', '.join(n for n in self.columns if n in used)}. "
                f"Not used: {', '.join(unused)}."
            )


class HoldsComparisons(JudgelabError):
    """The file has two answers in each row, and no one text to judge."""


class NotUnicode(BadRow):
    """The text was damaged before it was saved, and the rest of its file is sound."""


def cell_text(row: Row, column: str, role: str = "") -> str:
    value = row.cells.get(column)
    if isinstance(value, BadRow):
        raise value
    if role in _JUDGED and isinstance(value, list | dict) and value and not as_chat(value):
        raise BadRow(f"has several values as its {column}, and not one text")
    if column in CHATS and (turns := as_chat(value)):
        value = transcript(turns)
    elif role not in _JUDGED and column in (*NAMES["document"], "ground_truths"):
        value = as_passages(value)
    if not is_unicode(text := as_text(value)):
        raise NotUnicode(f"has something that is not UTF-8 text in its {column}")
    if role in _JUDGED and len(text) > MAX_TEXT:
        raise BadRow(f"has over {MAX_TEXT:,} characters in its {column}")
    return text


def as_document(question: str, reference: str, context: str = "") -> str:
    """What a grader reads before the answer."""
    parts = {"Context": context, "Question": question, "Reference": reference}
    return "\n".join(f"{name}: {text}" for name, text in parts.items() if text)


def sides_of(names: Iterable[str]) -> list[str]:
    """For each name, which of two texts it stands for: "a", "b", "1", "2", or else ""."""
    known = {"chosen": "a", "rejected": "b"}
    return [found[1] if (found := _SIDE.fullmatch(n)) else known.get(n, "") for n in names]


def is_pairwise(names: Iterable[str]) -> bool:
    sides = set(sides_of(names))
    return sides >= {"a", "b"} or sides >= {"1", "2"}


def open_table(
    path: str | Path,
    layout: Layout,
    columns: Mapping[str, str] | None = None,
    first: int | None = None,
) -> Table:
    """`columns` names some by their role. The others are chosen on the `first` rows, or on all."""
    path, named = Path(path).expanduser(), {k: plain(v) for k, v in (columns or {}).items() if v}
    if unknown := set(named) - {*layout.roles, "answer", "label"}:
        raise JudgelabError(f"No column plays {min(unknown)!r}. Use {', '.join(layout.roles)}.")
    if {"summary", "answer"} <= set(named):
        raise JudgelabError("Name a summary column or an answer column, not both.")
    known = {name for role in layout.roles for name in NAMES[role]} | set(named.values())

    def rank(names: list[str]) -> int:
        roles = {role for role in layout.roles if not set(NAMES[role]).isdisjoint(names)}
        roles |= {role.replace("answer", "summary") for role in named if named[role] in names}
        fits = all(roles & set(group) for group in layout.needed) if layout.needed else roles
        if fits or set(CHATS[:3]) & set(names):
            return 2
        return int(len(known & set(names)) >= 2 or is_pairwise(names))

    judged = {*NAMES["summary"], named.get("summary"), named.get("answer")} - {LAST}
    rows = (_prepared(row, judged, "summary" in layout.roles) for row in read_rows(path, rank))
    try:
        head = list(islice(rows, first))
    except NoHeader:
        needs = " and ".join(f"a {NAMES[group[0]][0]!r}" for group in layout.needed)
        raise JudgelabError(
            f"{path.name}: no header row names both {needs} column. {layout.remedy}."
        ) from None
    chooser = _Chooser(path.name, head, layout, named)
    return Table(
        path.name, chooser.names, chooser.filled, chooser.roles(), chain(head, rows), chooser.prose
    )


def _prepared(row: Row, judged: Collection[str | None], split_chat: bool) -> Row:
    """An audit's pairs.csv loses its guards against formulas, and a chat becomes two columns."""
    cells = row.cells
    if {"pair_id", "clean_emitted", "outcome"} <= set(cells):
        return replace(row, cells={name: unguarded(cell) for name, cell in cells.items()})
    if not split_chat or any(cells[name] for name in cells if name in judged):
        return row
    for column in (name for name in CHATS if name in cells):
        others = {name: cell for name, cell in cells.items() if name != column}
        try:
            turns = as_chat(cells[column])
        except BadRow as cause:
            return replace(row, cells=others | dict.fromkeys((EARLIER, LAST), cause))
        if turns:
            last = max((n for n, turn in enumerate(turns) if turn[0] == "assistant"), default=None)
            answer = "" if last is None else turns[last][1]
            return replace(row, cells=others | {EARLIER: transcript(turns[:last]), LAST: answer})
    return row


class _Chooser:
    """Gives each role its column: the one that the user named, or the evident one, or it asks."""

    def __init__(self, file: str, rows: list[Row], layout: Layout, named: dict[str, str]) -> None:
        self.file, self.rows, self.layout, self.named = file, rows, layout, named
        self.names = list(dict.fromkeys(name for row in rows for name in row.cells))
        self.samples = {name: list(islice(self._texts(name), 50)) for name in self.names}
        self.filled = [name for name in self.names if self.samples[name]]
        self.prose = [name for name in self.filled if any(map(_is_prose, self.samples[name]))]

    def _texts(self, column: str) -> Iterator[str]:
        for row in self.rows:
            text = "?"
            with suppress(BadRow):
                text = cell_text(row, column)
            if text:
                yield text

    def roles(self) -> dict[str, str]:
        if not self.names:
            return {}
        named = {"summary" if role == "answer" else role: n for role, n in self.named.items()}
        has = f"Its columns are {', '.join(self.names)}"
        if missing := [name for name in named.values() if name not in self.names]:
            raise JudgelabError(f"{self.file} has no column {missing[0]!r}. {has}.")
        free = [name for name in self.names if name not in named.values()]
        found = {role: [n for n in NAMES[role] if n in free] for role in self.layout.roles}
        # Where the only column of a needed role is empty, each row is told that it lacks the text.
        empty = {role: names[:1] for role, names in found.items()}
        found = {role: [n for n in names if n in self.filled] for role, names in found.items()}
        found |= {role: [name] for role, name in named.items()}
        if "summary" in found and not found["summary"]:
            self._find_judged(found, empty["summary"])
        self._find_source(found)
        for group in self.layout.needed:
            if not any(found[role] for role in group):
                if not (role := next((role for role in group if empty[role]), "")):
                    raise JudgelabError(
                        f"{self.file} has no {NAMES[group[0]][0]!r} column. {has}. "
                        f"{self.layout.remedy}."
                    )
                found[role] = empty[role]
        roles = {role: self._one(role, names) for role, names in found.items() if names}
        self._match_clean_to_corrupted(roles)
        if twice := {name for row in self.rows for name in row.repeated} & set(roles.values()):
            raise JudgelabError(f"{self.file} has two columns named {min(twice)!r}. Rename one.")
        return roles

    def _find_judged(self, found: dict[str, list[str]], empty: list[str]) -> None:
        """With no text to judge, the reference is judged, if the layout allows that."""
        if is_pairwise(self.names):
            raise HoldsComparisons(
                f"{self.file} holds two answers to compare, and this takes one text at a time. "
                "Name one side's column."
            )
        allowed = any("reference" in group for group in self.layout.needed)
        if allowed and found["reference"] and not empty and "reference" not in self.named:
            found["summary"], found["reference"] = found["reference"], []
        else:
            found["summary"] = empty

    def _find_source(self, found: dict[str, list[str]]) -> None:
        documents, questions = found.get("document", []), found.get("question", [])
        judged = found.get("summary", [])
        summarised = "summary" in self.named or (
            "answer" not in self.named and bool(set(judged) & set(_SUMMARIES))
        )
        needed = any("document" in group for group in self.layout.needed)
        if documents and "document" not in self.named:
            clear = [name for name in documents if name not in _VAGUE]
            vague = [name for name in documents if self._is_document(name, questions)]
            documents = clear or vague or ([] if questions or not needed else documents)
            if documents and not (clear or vague):
                self._check_no_longer_text(documents, judged)
        if not self.layout.needed and len(questions) > 1:  # beside two answers, a chat repeats one
            questions = [name for name in questions if name not in CHATS] or questions
        if "instruction" in questions and len(questions) > 1:
            found["instruction"] = [questions.pop()]
        if "context" in documents and set(documents) & set(_RETRIEVED):
            found["context"] = [documents.pop(documents.index("context"))]
        if summarised and needed and "question" not in self.named:
            documents, questions = documents or questions, []
            found.pop("instruction", None)
        found |= {"document": documents, "question": questions}

    def _is_document(self, column: str, questions: list[str]) -> bool:
        """Not the name of a source, nor Alpaca's `text`, which is the whole row again."""
        texts = self.samples[column]
        asked = [self.samples[name][0] for name in questions if self.samples[name]]
        sentences = 2 * sum(_is_prose(text, 6) for text in texts) > len(texts)
        return sentences and not any(_is_prose(q) and q in texts[0] for q in asked)

    def _check_no_longer_text(self, documents: list[str], judged: list[str]) -> None:
        def length(name: str) -> float:
            return median(map(len, self.samples[name] or [""]))

        known = {name for names in NAMES.values() for name in names}
        least = max(map(length, documents + judged))
        if longer := [name for name in self.prose if name not in known and length(name) > least]:
            raise self._unclear("document", documents + longer)

    def _one(self, role: str, names: list[str]) -> str:
        """A role's own name is evident, but not for the judged text: it is often the reference."""
        if len(names) == 1 or role not in _READ:
            return names[0]
        if role != "summary" and names[0] == NAMES[role][0]:
            return names[0]
        if all([*self._texts(name)] == [*self._texts(names[0])] for name in names[1:]):
            return names[0]
        raise self._unclear(role, names)

    def _unclear(self, role: str, names: list[str]) -> JudgelabError:
        what = "text to judge" if role == "summary" else role
        return JudgelabError(
            f"In {self.file}, {' or '.join(map(repr, names))} could be the {what}. "
            f"{self.layout.remedy}."
        )

    def _match_clean_to_corrupted(self, roles: dict[str, str]) -> None:
        """A file's errors may have been put in its references, and not in its generated texts."""
        columns = [roles.get(role) for role in ("summary", "reference", "corrupted")]
        if (
            None in columns
            or "question" in roles
            or {"summary", "answer", "reference"} & set(self.named)
        ):
            return
        own, reference, corrupted = (self.samples[str(name)] for name in columns)
        if sum(map(ratio, reference, corrupted)) > sum(map(ratio, own, corrupted)):
            roles["summary"] = roles.pop("reference")


def _is_prose(text: str, words: int = 3) -> bool:
    """Of that many words or more, or as long in a script that has no spaces."""
    return len(text.split(None, words)) >= words or (len(text) > 3 * words and not text.isascii())
