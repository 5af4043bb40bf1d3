"""The settings of the notebooks on Judge Circuits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import with_config

from judgelab.circuits.tasks import load_task_pairs
from judgelab.corpus.pairs import Pairs
from judgelab.corpus.public import Item, task_named
from judgelab.corpus.sets import SETS
from judgelab.files import Count, Names


@with_config(extra="forbid")
@dataclass(frozen=True)
class Circuits:
    """A profile's [circuits] table, for Judge Circuits. docs/running.md explains each key."""

    judge: str | list[str] = field(default_factory=list)
    task: str = "sentiment"
    formats: Sequence[str] = ("rating", "true-false")
    sets: dict[str, str] = field(default_factory=dict)
    max_words: Count = 200
    pairs: Count = 120
    others: Count = 40
    traced: Names = field(default_factory=list)
    edges: Count = 30_000
    steps: Count = 5
    pilot: Count | None = None
    curve: Count = 20
    dose: Count | None = None
    exact: Count = 4
    each: Count = 5
    facts: Count = 400
    departures: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "task", task_named(self.task))
        object.__setattr__(self, "traced", [*map(task_named, self.traced)])
        object.__setattr__(self, "sets", {task_named(k): v for k, v in self.sets.items()})
        if len(self.formats) != 2 or len({Path(form).stem for form in self.formats}) != 2:
            raise ValueError("formats must be a list of two, with different names")

    def sources(self, pairs: str | Path | None) -> dict[str, str]:
        """Each task's set or file. `pairs` replaces that of the task that the claims rest on."""
        return self.sets | ({self.task: str(pairs)} if pairs else {})

    def load(
        self,
        task: str,
        pairs: str | Path | None,
        data: str | Path | None,
        held_out: bool,
        length: Callable[[Item], int] | None = None,
    ) -> Pairs:
        """A task that is only shown goes without a set that is not on the hub."""
        source = self.sources(pairs).get(task)
        if source in SETS and not (SETS[source].hub or data or task == self.task):
            return Pairs([], {"the set is not on the hub, and needs DATA=": 1})
        return load_task_pairs(
            task, source, length=length, data=data, held_out=held_out, max_words=self.max_words
        )
