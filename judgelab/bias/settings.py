"""The settings of the notebooks on Inside the Unfair Judge."""

from dataclasses import dataclass, field
from pathlib import Path

from pydantic import with_config

from judgelab.bias.answers import Answer, load_answers
from judgelab.files import Amount, Count, Names


@with_config(extra="forbid")
@dataclass(frozen=True)
class Bias:
    """A profile's [bias] table, for Inside the Unfair Judge. docs/running.md explains each key."""

    judge: str | list[str] = field(default_factory=list)
    template: str | None = None
    cues: str | None = None
    sets: Names = field(default_factory=list)
    unseen: Names = field(default_factory=lambda: ["computing", "history"])
    max_words: Count = 400
    answers: Count = 160
    gate: Count = 1000
    wordings: Count = 2
    delta: Amount = 1.0
    follow: Count = 14
    repair: Count = 150
    departures: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "delta", float(self.delta))
        for name in ("sets", "unseen"):
            object.__setattr__(self, name, [text.lower() for text in getattr(self, name)])

    def load(
        self, pairs: str | Path | None, data: str | Path | None, held_out: bool
    ) -> list[Answer]:
        return load_answers(pairs or self.sets or None, data=data, held_out=held_out)
