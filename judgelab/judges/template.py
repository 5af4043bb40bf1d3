"""Prompt templates: TOML files that turn a document, a summary and a criterion into text."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from judgelab.corpus.public import TASKS
from judgelab.errors import JudgelabError
from judgelab.paths import DATA

FOLDER = DATA / "templates"
_RANGE = re.compile(r"(\d+(?:\.\d+)?)(?: \([^()]*\))? ?(?:to|and|-|–) ?(\d+(?:\.\d+)?)")
Built = TypeVar("Built")


@dataclass(frozen=True)
class Template:
    """What a judge reads.

    `prompt` holds `{document}` and `{summary}`, and may hold `{criterion}` and `{definition}`;
    any other brace is plain text. `cue` ends the prompt, so that the next token is one of
    `ratings`. With `chat`, the prompt is the user's turn and the cue starts the reply, and
    each of `examples` is an earlier turn of the `user` and its `reply`. `answers` gives the word
    that stands for each rating, where that is not its number. `system` comes before all else, as
    a system turn or, without `chat`, as a paragraph.
    """

    prompt: str
    cue: str
    chat: bool = False
    ratings: list[int] = field(default_factory=lambda: [1, 2, 3, 4, 5])
    criteria: dict[str, str] = field(default_factory=dict)
    examples: list[dict[str, str]] = field(default_factory=list)
    answers: list[str] = field(default_factory=list)
    system: str = field(default="", repr=False)

    def __post_init__(self) -> None:
        if not all(isinstance(text, str) for text in (self.prompt, self.cue, self.system)):
            raise ValueError("prompt, cue and system must be text")
        if not (self.cue or self.chat):
            raise ValueError("the cue may be empty only with chat = true")
        if self.prompt.count("{summary}") != 1 or "{summary}" in self.system:
            raise ValueError("the prompt must hold {summary} exactly once")
        if any(not self.chat or set(turn) != {"user", "reply"} for turn in self.examples):
            raise ValueError("examples need chat = true, and each a user and a reply")
        if len(self.ratings) < 2 or list(self.ratings) != sorted(map(int, set(self.ratings))):
            raise ValueError("ratings must be two or more whole numbers, in rising order")
        texts = isinstance(self.answers, list) and all(isinstance(a, str) for a in self.answers)
        if not (texts and all(self.answers) and len(set(self.words)) == len(self.words)):
            raise ValueError("answers must be a list of different words")
        if len(self.words) != len(self.ratings):
            raise ValueError("give as many ratings as answers, such as [0, 1] for two")
        for asked in _RANGE.finditer(f"{self.system}\n{self.prompt}"):
            ends = [f"{float(end):g}" for end in asked.groups()]
            if "." in asked[1] + asked[2] and ends == [self.words[0], self.words[-1]]:
                raise ValueError(
                    f"it asks for decimals ({asked[0]}), and a rating is read as a whole number; "
                    "ask for whole numbers up to 10"
                )

    @property
    def middle(self) -> float:
        return (self.ratings[0] + self.ratings[-1]) / 2

    @property
    def words(self) -> list[str]:
        """How the judge writes each rating."""
        return self.answers or [str(rating) for rating in self.ratings]

    @property
    def key(self) -> str:
        """All that it holds, for the store."""
        return repr(self) + self.system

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
