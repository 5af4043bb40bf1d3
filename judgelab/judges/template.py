"""Prompt templates: TOML files that turn a document, a summary and a criterion into text."""

from __future__ import annotations

import math
import re
import tomllib
from collections.abc import Callable, Collection
from dataclasses import InitVar, dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any, TypeVar

from judgelab.corpus.labels import lean_of
from judgelab.corpus.public import TASKS
from judgelab.errors import JudgelabError
from judgelab.paths import DATA

FOLDER = DATA / "templates"
_RANGE = re.compile(r"(\d+(?:\.\d+)?)(?: \([^()]*\))? ?(?:to|and|-|–) ?(\d+(?:\.\d+)?)")
Built = TypeVar("Built")
SIDES = ("{answer_a}", "{answer_b}")
USUAL = [1, 2, 3, 4, 5]
MAX_RATINGS = 1001
FIELD = re.compile(r"\{\{ *(\w[\w -]*?) *\}\}|\{(\w(?:[\w -]*\w)?)\}")
_OWN_FIELDS = ("document", "summary", "criterion", "definition", "answer_a", "answer_b")


@dataclass(frozen=True)
class Template:
    """What a judge reads.

    `prompt` holds `{document}` and `{summary}`, and may hold `{criterion}` and `{definition}`.
    One that `omits_document` leaves that out on purpose. `cue` ends the prompt, so that the next
    token is one of `ratings`.

    With `chat`, the prompt is the user's turn and the cue starts the reply, and
    each of `examples` is an earlier turn of the `user` and its `reply`. `answers` gives the word
    that stands for each rating, where that is not its number. `system` comes before all else, as
    a system turn or, without `chat`, as a paragraph.

    `scale` gives the two ends in place of `ratings`, which then lie `step` apart. `thinking` lets
    a reasoning model think before its cue. A reward model's template has a `reply`, the
    assistant's turn that holds `{summary}`, and no cue.

    A *pairwise* prompt holds `{answer_a}` and `{answer_b}` in place of `{summary}`. Its `answers`
    name the first, the second and any tie, which are rated 1, 0 and 0.5. Verdicts such as "A>>B"
    and "A>B" may stand in any order, and are rated in even steps from 1 to 0.
    """

    prompt: str
    cue: str = ""
    chat: bool = False
    ratings: list[Any] = field(default_factory=lambda: [*USUAL])
    criteria: dict[str, str] = field(default_factory=dict)
    examples: list[dict[str, str]] = field(default_factory=list)
    answers: list[str] = field(default_factory=list)
    system: str = field(default="", repr=False)
    reply: str = field(default="", repr=False)
    thinking: bool = field(default=False, repr=False)
    omits_document: bool = field(default=False, repr=False)
    scale: InitVar[list[float] | None] = None
    step: InitVar[float | None] = None

    def __post_init__(self, scale: list[float] | None, step: float | None) -> None:
        self._check_wording()
        if self.pairwise:
            object.__setattr__(self, "answers", self.answers or ["A", "B"])
            if scale:
                raise ValueError("two texts need the answers for the first, the second and any tie")
            leans = sorted(_leans(self.answers).values())
            ratings = [(lean / leans[-1] + 1) / 2 for lean in leans]
            object.__setattr__(self, "ratings", [int(r) if r in (0, 1) else r for r in ratings])
        elif scale is not None or step is not None:
            if self.ratings != USUAL:
                raise ValueError("give scale or ratings, not both")
            object.__setattr__(self, "ratings", _ratings_of(scale, step))
        self._check_ratings()

    def _check_wording(self) -> None:
        texts = self.prompt, self.cue, self.system, self.reply
        if not all(isinstance(text, str) for text in texts):
            raise ValueError("prompt, cue, system and reply must be text")
        if not (self.cue or self.chat or self.reply):
            raise ValueError("it needs a cue, the words before the rating, unless chat = true")
        if self.reply and (self.cue or self.pairwise):
            raise ValueError("a reply is for a reward model, which reads one text and has no cue")
        if not isinstance(self.thinking, bool) or (self.thinking and not self.chat):
            raise ValueError("thinking is true or false, and needs chat = true")
        for slot in ("{summary}", *SIDES):
            wanted = self.pairwise == (slot in SIDES)
            if (self.prompt + self.reply).count(slot) != wanted or slot in self.system:
                raise ValueError(
                    "the prompt must hold {summary} exactly once, or else {answer_a} and "
                    "{answer_b} once each"
                )
        if any(not self.chat or set(turn) != {"user", "reply"} for turn in self.examples):
            raise ValueError("examples need chat = true, and each a user and a reply")

    def _check_ratings(self) -> None:
        numbers = all(map(_is_number, self.ratings))
        if len(self.ratings) < 2 or not numbers or list(self.ratings) != sorted(set(self.ratings)):
            raise ValueError("ratings must be two or more numbers, in rising order")
        texts = isinstance(self.answers, list) and all(isinstance(a, str) for a in self.answers)
        if not (texts and all(self.answers) and len(set(self.words)) == len(self.words)):
            raise ValueError("answers must be a list of different words")
        if len(self.words) != len(self.ratings):
            raise ValueError("give as many ratings as answers, such as [0, 1] for two")
        for asked in _RANGE.finditer(f"{self.system}\n{self.prompt}"):
            ends = [f"{float(end):g}" for end in asked.groups()]
            on_scale = ends == [self.words[0], self.words[-1]]
            if "." in asked[1] + asked[2] and on_scale and not self.decimals:
                raise ValueError(
                    f"it asks for decimals ({asked[0]}), and its ratings are whole numbers; "
                    f"write scale = [{asked[1]}, {asked[2]}] in their place"
                )

    @property
    def pairwise(self) -> bool:
        return any(slot in self.prompt for slot in SIDES)

    @property
    def middle(self) -> float:
        return (self.ratings[0] + self.ratings[-1]) / 2

    @property
    def decimals(self) -> int:
        """The most digits that a rating has after its point."""
        return max(len(f"{rating:g}".partition(".")[2]) for rating in self.ratings)

    @property
    def words(self) -> list[str]:
        """How the judge writes each rating."""
        if not self.pairwise:
            return self.answers or [f"{rating:g}" for rating in self.ratings]
        return sorted(self.answers, key=_leans(self.answers).__getitem__)

    @property
    def spellings(self) -> list[list[str]]:
        """Every way to write each rating: on a scale of hundredths, 0.5 is also "0.50"."""
        if self.answers:
            return [[word] for word in self.words]
        places = range(self.decimals + 1)
        return [[f"{r:.{n}f}" for n in places if round(r, n) == r] for r in self.ratings]

    @property
    def key(self) -> str:
        """All that it holds, for the store."""
        return repr(self) + self.system + self.reply + ("thinking" if self.thinking else "")

    def check_texts(self, document: str, given: Collection[str]) -> None:
        """Every field must be among those `given`, and some field must show any document."""
        known = [*_OWN_FIELDS, *given]
        for found in FIELD.finditer(f"{self.system}\n{self.prompt}\n{self.reply}"):
            name = found[1] or found[2]
            if name.isidentifier() and found[2] not in known:
                raise JudgelabError(
                    f"The template has the field {found[0]}, which nothing fills. The fields are "
                    f"{', '.join(f'{{{each}}}' for each in known)}. For braces that are text, "
                    f"write {{ {name} }}."
                )
        if document:
            shown = [f"{{{name}}}" for name in ("document", *given) if f"{{{name}}}" not in SIDES]
            self.check_shows(shown, "the document")

    def check_shows(self, fields: Collection[str], what: str) -> None:
        """One of `fields` must bring the document to the judge."""
        text = self.system + self.prompt + self.reply
        if not (self.omits_document or any(field in text for field in fields)):
            raise JudgelabError(
                f"The template never shows {what}, so the judge could not check a text by it. Put "
                "{document} in the prompt or, if that is meant, add omits_document = true."
            )

    def named(self, criterion: str) -> str:
        """A criterion as the template spells it, or as it was given if the template lacks it."""
        return next((c for c in self.criteria if c.casefold() == criterion.casefold()), criterion)

    def wording(self, criterion: str) -> tuple[str, str]:
        """The system message and the prompt with a criterion's definition, and no other field."""
        definition = self.criteria.get(self.named(criterion))
        if "{definition}" in self.system + self.prompt and definition is None:
            raise JudgelabError(
                f"The template does not define the criterion {criterion!r}. Use "
                f"{' or '.join(self.criteria) or 'another template'}, or add it under [criteria]."
            )
        system, prompt = (
            text.replace("{definition}", definition or "") for text in (self.system, self.prompt)
        )
        return system, prompt


def _leans(answers: list[str]) -> dict[str, int]:
    """How far each verdict favours the first text: by what it says, or else by its place."""
    said = {word: lean_of(str(word)) for word in answers}
    leans = {word: lean for word, lean in said.items() if lean == 0 or {*"<>"} & {*str(word)}}
    others = [word for word in answers if word not in leans]
    leans |= zip(others, (1, -1, 0), strict=False)
    # A "1" may be the second of two, where they count from 0.
    agree = all(said[word] in (None, leans.get(word)) or word == "1" for word in others)
    steps = [lean for lean in leans.values() if lean is not None]
    balanced = sorted(set(steps)) == sorted(-lean for lean in steps)
    if not (agree and balanced and len(steps) == len(answers) > 1):
        raise ValueError(
            "two texts need the answers for the first, the second and any tie, in that order, or "
            'verdicts such as "A>B", "A=B" and "B>A"'
        )
    return dict(zip(leans, steps, strict=True))


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _ratings_of(scale: Any, step: Any) -> list:
    """Whole ends give whole ratings. Decimal ones give tenths or, in a range of 1, hundredths."""
    if not (isinstance(scale, list | tuple) and len(scale) == 2 and all(map(_is_number, scale))):
        raise ValueError("scale must be its lowest and its highest rating, such as [0, 100]")
    low, high = scale
    if step is None:
        whole = isinstance(low, int) and isinstance(high, int)
        step = 1 if whole else 0.01 if high - low <= 1 else 0.1
    count = (high - low) / step if _is_number(step) and step > 0 else 0
    if not 0.5 < count < MAX_RATINGS or abs(count - round(count)) > 1e-6:
        raise ValueError(f"scale must rise in equal steps, through up to {MAX_RATINGS:,} ratings")
    return [round(low + n * step, 4) for n in range(round(count) + 1)]


def load_template(source: str | Path | Template, folder: Path = FOLDER) -> Template:
    """A bundled template by name, or the user's own by path."""
    if isinstance(source, Template):
        return source
    return read_template(source, lambda settings: Template(**settings), folder)


def read_template(
    source: str | Path, build: Callable[[dict[str, Any]], Built], folder: Path = FOLDER
) -> Built:
    """What `build` makes of a template file's settings, with its errors put in the file's name."""
    bundled = {path.stem: path for path in sorted(folder.glob("*.toml"))}
    path = bundled.get(str(source), Path(source).expanduser())
    if not path.is_file():
        raise JudgelabError(
            f"No template {str(source)!r}. Name a TOML file, or one of {', '.join(bundled)}."
        )
    try:
        return build(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except JudgelabError:
        raise
    except (ValueError, TypeError) as error:
        model = bundled.get("plain") or max(bundled.values())
        raise JudgelabError(
            f"The template {path} is malformed: {error}. Start from {model}."
        ) from None


FORMATS = DATA / "formats"


def load_format(source: str | Path | Template, chat: bool) -> Template:
    """A bundled format by name, or the user's own by path, with the tasks as its criteria.

    Its cue starts the reply of a `chat` model, and else a new line.
    """
    form = load_template(source, FORMATS)
    if form.examples and not chat:
        raise JudgelabError("A format with examples needs a chat judge. Put them in its prompt.")
    criteria = {name: task["definition"] for name, task in TASKS.items()} | form.criteria
    return replace(form, criteria=criteria, chat=chat, cue=("\n" if not chat else "") + form.cue)
