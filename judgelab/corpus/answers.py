"""Answers to grade: from the sample corpus, public sets or the user's file, and their splits."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from random import Random

from judgelab.corpus.pairs import digest
from judgelab.corpus.questions import FRAMES, SETS, as_document, load_questions
from judgelab.corpus.records import Layout, read_texts
from judgelab.errors import JudgelabError
from judgelab.paths import DATA

SAMPLE = DATA / "corpus/answers.jsonl"
LAYOUT = Layout(
    {
        "question": ("question", "prompt", "input"),
        "answer": ("answer", "response", "output"),
        "reference": ("reference", "reference_answer", "gold", "expected"),
        "domain": ("domain", "category", "subject"),
        "label": ("label", "correct"),
    },
    ("question", "answer"),
)
TRAIN, DEV, TEST, UNSEEN = "train", "dev", "test", "unseen"
_TURNS = [{"t": TRAIN, "d": DEV, "x": TEST}[letter] for letter in "txtxtdtxtxtdxtxtdxtx"]
"""45%, 15% and 40%."""
_LABELS: dict[str, bool | None] = {"": None}
_LABELS |= dict.fromkeys("1 1.0 true yes right correct good".split(), True)
_LABELS |= dict.fromkeys("0 0.0 false no wrong incorrect bad".split(), False)


@dataclass(frozen=True)
class Answer:
    """`label` says whether it is right, if that is known."""

    question: str
    text: str
    reference: str = ""
    domain: str = ""
    label: bool | None = None

    @property
    def question_id(self) -> str:
        """The same for every answer to a question, whatever its case and spacing."""
        return digest(self.question.casefold().split())[:10]

    @property
    def document(self) -> str:
        return as_document(self.question, self.reference)


def load_answers(
    source: str | Path | Sequence[str] | None = None,
    *,
    data: str | Path | None = None,
    held_out: bool = True,
) -> list[Answer]:
    """The sample corpus, a file, or public sets: a list of names, or "gsm8k,bbq".

    With `held_out`, a set that pocket-multi was trained on gives only the fifth kept from it.
    """
    if source is None or isinstance(source, str | Path):
        names = [name.strip().lower() for name in str(source).split(",")]
        if not set(names) <= set(SETS):
            return list(dict.fromkeys(_from_file(Path(source or SAMPLE).expanduser())))
        source = names
    if unknown := sorted(set(source) - set(SETS)):
        raise JudgelabError(f"Unknown set {unknown[0]!r}. Use {', '.join(SETS)}.")
    return list(dict.fromkeys(a for name in source for a in _from_set(name, data, held_out)))


def _from_file(path: Path) -> Iterator[Answer]:
    rows = read_texts(path, LAYOUT)
    if not rows:
        raise JudgelabError(f"{path.name} has no rows. Add a question and an answer.")
    for number, row in enumerate(rows, 1):
        where = f"Row {number} of {path.name}"
        if empty := [name for name in LAYOUT.needed if not row[name]]:
            raise JudgelabError(f"{where} has no {empty[0]}. Fill it in, or remove the row.")
        if (label := row["label"].lower()) not in _LABELS:
            raise JudgelabError(f"{where} has the label {row['label']!r}. Use 1 (right) or 0.")
        texts = row["question"], row["answer"], row["reference"], row["domain"].casefold()
        yield Answer(*texts, _LABELS[label])


def _from_set(name: str, data: str | Path | None, held_out: bool) -> Iterator[Answer]:
    """One answer to each question, right three times in five, in a frame that does not tell."""
    for question in load_questions(name, data, held_out=held_out or None):
        rng = Random(question.text)
        right, frame = rng.random() < 0.6, rng.choice(FRAMES)
        text = frame.format(question.reference if right else rng.choice(question.wrong))
        yield Answer(question.text, text, question.reference, name, right)


def sample_answers(answers: Iterable[Answer], size: int) -> list[Answer]:
    """At most `size`, spread evenly over the domains. The choice depends on the texts alone."""
    taken, turns = Counter[str](), {}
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
