"""A study for Judge Circuits: one judge, two formats, and each task's pairs under a profile."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import pandas as pd

from judgelab.circuits import forward as graph
from judgelab.circuits.knowledge import Fact, load_facts
from judgelab.corpus.pairs import Pair, Pairs, digest
from judgelab.corpus.public import TASKS
from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge
from judgelab.judges.load import PRESETS
from judgelab.methods.bootstrap import Estimate, accuracy
from judgelab.methods.effects import every_other
from judgelab.methods.score import score
from judgelab.study.profiles import Profile
from judgelab.study.study import BaseStudy


def stacked(tables: Mapping[tuple[str, str], pd.DataFrame]) -> pd.DataFrame:
    """Sweeps by task and format as one table, with those two columns and all their accounts."""
    parts = [rows.assign(task=task, format=form) for (task, form), rows in tables.items()]
    table = pd.concat([part for part in parts if len(part)] or parts, ignore_index=True)
    table.attrs = parts[0].attrs | {"pairs": sum(part.attrs["pairs"] for part in parts)}
    for name in ("dropped", "sources"):
        table.attrs[name] = dict(sum((Counter(part.attrs[name]) for part in parts), Counter()))
    return table


class TaskStudy(BaseStudy):
    """The claims rest on one `task`, and the others are shown beside it.

    `pairs` replaces that task's pairs with a file's or a public set's. Of the two `formats`, the
    first plays the rating's part. All but `profile` default to what its [circuits] table says.
    """

    paper = "JC"

    def __init__(
        self,
        profile: str | Path | Profile = "laptop",
        judge: str | Path | Judge | None = None,
        pairs: str | Path | None = None,
        data: str | Path | None = None,
        task: str | None = None,
        formats: Sequence[str] | None = None,
        *,
        dtype: str | None = None,
        device: str | None = None,
    ) -> None:
        self._begin(
            profile, dtype, device, judge=judge, pairs=pairs, data=data, task=task, formats=formats
        )
        usual = self.profile.circuits
        try:
            self.plan = replace(usual, task=task or usual.task, formats=formats or usual.formats)
        except ValueError as error:
            raise JudgelabError(f"{error}.") from None
        self.task = self.plan.task
        self._use(self._load(judge))
        self.sources = self.plan.sources(pairs)
        self.loaded = {
            name: self.plan.load(name, pairs, data, self.profile.held_out, self.judge.length)
            for name in sorted(TASKS, key=self.task.__ne__)
        }
        if not self.loaded[self.task]:
            raise JudgelabError(f"{self.task} has {self.loaded[self.task]!r}. Add pairs that fit.")
        self.pairs = {
            name: loaded.sample(self.plan.pairs if name == self.task else self.plan.others)
            for name, loaded in self.loaded.items()
            if loaded
        }
        self.missing = graph.obstacle(self.judge)
        """Why this judge has no circuits, or "" if it has."""

    def _use(self, judge: Judge) -> None:
        self.judges = {Path(form).stem: judge.with_format(form) for form in self.plan.formats}
        self.formats = list(self.judges)
        self.judge = self.judges[self.formats[0]]

    def __repr__(self) -> str:
        lines = []
        for task, loaded in self.loaded.items():
            source = Path(self.sources.get(task, "the model-written sample")).name
            lines.append(
                f"{task}: {len(self.pairs.get(task, ()))} studied; {source} has {loaded!r}."
            )
        lines.append(f"The claims rest on {self.task}, as {' and as '.join(self.formats)}.")
        if untrained := PRESETS.get(self.judge.origin.split("+")[-1], {}).get("untrained"):
            lines.append("We trained it on all but {task} as {format}.".format(**untrained))
            if self.plan.sets and not self.profile.held_out:
                lines.append("It was trained on these very items.")
        return self._described(*lines, departures=self.plan.departures.values())

    def _main_pairs(self) -> Pairs:
        return self.pairs[self.task]

    @cached_property
    def picking(self) -> set[str]:
        return set().union(*(every_other(pairs.by_document()) for pairs in self.pairs.values()))

    def half(self, which: str, task: str | None = None) -> Pairs:
        """A task's pairs to "pick" on or to "test" on."""
        return self.halves(self.pairs[task or self.task])[["pick", "test"].index(which)]

    def example(self) -> Pair:
        """A pair to look at: of the test half's with the fewest edits, one of middling length."""
        pairs = self.half("test") or self.pairs[self.task]
        return min(pairs, key=lambda pair: (len(pair.edits), abs(len(pair.summary) - 60)))

    def each(
        self, sweep: Callable[[str, str], pd.DataFrame], tasks: Sequence[str] | None = None
    ) -> pd.DataFrame:
        """`sweep(task, format)` for both formats of `tasks`, or of all, as one table."""
        cells = [(task, form) for task in tasks or self.pairs for form in self.formats]
        return stacked({cell: sweep(*cell) for cell in cells})

    def share(self, table: pd.DataFrame, column: str, form: str | None = None) -> pd.Series:
        """Ratings as a share of their format's scale: 0 is its lowest, and 1 its highest."""
        forms = pd.Series(form, table.index) if form else table.format
        ends = ({name: j.ratings[n] for name, j in self.judges.items()} for n in (0, -1))
        low, high = (forms.map(end).astype(float) for end in ends)
        return (table[column] - low) / (high - low)

    def of_base(self) -> TaskStudy | None:
        """The model that the judge was tuned from, on the same pairs, if it can be loaded."""
        try:
            base = self._load_base(None)
        except JudgelabError:
            return None
        study = copy(self)
        study._use(base)
        return study

    @cached_property
    def facts(self) -> list[Fact]:
        return sorted(load_facts(), key=lambda fact: digest(fact.id))[: self.plan.facts]

    def skill(self, table: pd.DataFrame) -> Estimate:
        """In the format in which it does worse."""
        found = [accuracy(score(judge, self.pairs[self.task])) for judge in self.judges.values()]
        return min(found, key=lambda share: share.value)
