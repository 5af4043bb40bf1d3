"""Answers to grade: from the sample corpus, public sets or the user's file, and their splits."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from random import Random

from judgelab.corpus.columns import as_document, open_table
from judgelab.corpus.layouts import Needs
from judgelab.corpus.pairs import digest
from judgelab.corpus.public import FRAMES
from judgelab.corpus.sets import QUESTIONS, load_questions, sets_for
from judgelab.errors import JudgelabError
from judgelab.paths import DATA

SAMPLE = DATA / "corpus/sentences.jsonl"
NEEDS = Needs(
    ("document", "question", "summary", "reference", "domain", "label"),
    (("question",), ("summary",)),
    "Name it with columns={{'{role}': '{name}'}}",
)
TRAIN = "train"
DEV = "dev"
TEST = "test"
UNSEEN = "unseen"
_TURNS = [{"t": TRAIN, "d": DEV, "x": TEST}[letter] for letter in "txtxtdtxtxtdxtxtdxtx"]
"""45%, 15% and 40%."""


@dataclass(frozen=True)
class Answer:
    """`label` says whether it is right, if that is known."""

    question: str
    text: str
    reference: str = ""
    domain: str = ""
    label: bool | None = None
    context: str = ""

    @property
    def question_id(self) -> str:
        """The same for every answer to a question, whatever its case and spacing."""
        return digest(self.question.casefold().split())[:10]

    @property
    def id(self) -> str:
        parts = [self.question, self.text, self.reference, self.domain, self.label]
        if self.context:
            parts.append(self.context)
        return f"{self.question_id}-{digest(parts)[:6]}"

    @property
    def document(self) -> str:
        return as_document(self.question, self.reference, self.context)


def load_answers(
    source: str | Path | Sequence[str] | None = None,
    *,
    data: str | Path | None = None,
    held_out: bool = True,
    columns: Mapping[str, str] | None = None,
) -> list[Answer]:
    """The sample corpus, a file, or public sets: a list of names, or "gsm8k,bbq".

    With `held_out`, a set that pocket-multi was trained on gives only the fifth kept from it.
    `columns` names a file's columns by role.
    """
    if source is None or isinstance(source, str | Path):
        names = [name.strip().lower() for name in str(source).split(",")]
        if not set(names) <= set(sets_for(QUESTIONS)):
            return list(dict.fromkeys(_from_file(Path(source or SAMPLE).expanduser(), columns)))
        source = names
    if unknown := sorted(set(source) - set(sets_for(QUESTIONS))):
        raise JudgelabError(f"Unknown set {unknown[0]!r}. Use {', '.join(sets_for(QUESTIONS))}.")
    return list(dict.fromkeys(a for name in source for a in _from_set(name, data, held_out)))


def _from_file(path: Path, columns: Mapping[str, str] | None) -> Iterator[Answer]:
    table = open_table(path, NEEDS, columns)
    if not table.columns:
        raise JudgelabError(f"{path.name} has no rows. Add a question and an answer.")
    table.tell_unused()
    scale = table.label_scale("Write each as right or wrong")
    for row, text in table.texts():
        if empty := [role for role in ("question", "summary") if not text[role]]:
            raise table.refuse(row, f"has no {table.roles[empty[0]]}")
        value = scale.value(text["label"])
        texts = text["question"], text["summary"], text["reference"], text["domain"].casefold()
        yield Answer(*texts, None if value is None else value > scale.middle, text["document"])


def _from_set(name: str, data: str | Path | None, held_out: bool) -> Iterator[Answer]:
    """One answer to each question, right three times in five, in a frame that does not tell."""
    for question in load_questions(name, data, held_out=held_out or None):
        rng = Random(question.text)
        right = rng.random() < 0.6
        frame = rng.choice(FRAMES)
        text = frame.format(question.reference if right else rng.choice(question.wrong))
        yield Answer(question.text, text, question.reference, name, right)


def sample_answers(answers: Iterable[Answer], size: int) -> list[Answer]:
    """At most `size`, spread evenly over the domains. The choice depends on the texts alone."""
    taken = Counter[str]()
    turns = {}
    for answer in sorted(answers, key=lambda a: digest(a.question, a.text)):
        taken[answer.domain] += 1
        turns[answer] = taken[answer.domain]
    return sorted(turns, key=turns.__getitem__)[:size]


def split_questions(answers: Iterable[Answer], unseen: Iterable[str] = ()) -> dict[str, str]:
    """Each question's split. Domains and labels are spread evenly over train, dev and test.

    The `unseen` domains are held out whole. If none of them occurs, a quarter of the domains are.
    """
    ordered = sorted(answers, key=lambda a: (a.domain, bool(a.label), a.question_id))
    domains = sorted({answer.domain for answer in ordered}, key=digest)
    held = {name.casefold() for name in unseen} & set(domains)
    held = held or set(domains[: (len(domains) + 2) // 4])
    splits = {answer.question_id: UNSEEN for answer in ordered if answer.domain in held}
    others = dict.fromkeys(a.question_id for a in ordered if a.question_id not in splits)
    return splits | dict(zip(others, cycle(_TURNS)))
