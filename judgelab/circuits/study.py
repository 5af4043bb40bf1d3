"""A study for Judge Circuits: one judge, two formats, and each task's pairs under a profile."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from pathlib import Path

import pandas as pd

from judgelab.circuits import forward as graph
from judgelab.circuits.circuit import Circuit, find_circuit
from judgelab.circuits.controls import random_circuits
from judgelab.circuits.faithfulness import faithfulness, recovered
from judgelab.circuits.knowledge import Fact, load_facts
from judgelab.circuits.scores import edge_scores
from judgelab.corpus.pairs import Pair, Pairs, digest
from judgelab.corpus.public import TASKS
from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge
from judgelab.judges.load import PRESETS
from judgelab.methods.score import score
from judgelab.study.bootstrap import summarise
from judgelab.study.profiles import Profile
from judgelab.study.study import BaseStudy, every_other
from judgelab.study.verdicts import accuracy, gate

SIZE, SIZES = 200, (25, 50, 100, 200, 400, 800)
FAITHFUL = 0.7
"""Edges in a circuit, as in the paper."""
WEAK = 0.8
HALVES = ("pick", "test")
ON_SHARING = ("JC2", "JC5", "JC6", "JC7")


def stacked(tables: Mapping[tuple[str, str], pd.DataFrame]) -> pd.DataFrame:
    """Sweeps by task and format as one table, with those two columns and all their accounts."""
    parts = [rows.assign(task=task, format=form) for (task, form), rows in tables.items()]
    table = pd.concat([part for part in parts if len(part)] or parts, ignore_index=True)
    table.attrs = parts[0].attrs | {"pairs": sum(part.attrs["pairs"] for part in parts)}
    for name in ("dropped", "sources"):
        table.attrs[name] = dict(sum((Counter(part.attrs[name]) for part in parts), Counter()))
    return table


class TaskStudy(BaseStudy):
    """The verdicts rest on one `task`, and the others are shown beside it.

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
        self.min_gap, usual = self.profile.min_gap, self.profile.circuits
        try:
            self.plan = replace(usual, task=task or usual.task, formats=formats or usual.formats)
        except ValueError as error:
            raise JudgelabError(f"{error}.") from None
        self.task = self.plan.task
        judge = self._load(judge)
        self.judges = {Path(form).stem: judge.with_format(form) for form in self.plan.formats}
        self.formats, self.judge = list(self.judges), next(iter(self.judges.values()))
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
        self.traced = [name for name in self.pairs if name in (self.task, *self.plan.traced)]
        """The tasks whose circuits are found."""
        departures = "; ".join(self.plan.departures.values())
        self._cautions = [f"Departs from the paper: {departures}."] if departures else []
        self._untrained = PRESETS.get(self.judge.origin.split("+")[-1], {}).get("untrained")
        if self._untrained and self.plan.sets and not self.profile.held_out:
            self._cautions.append(f"{self.judge.name} was trained on these items.")
        self.missing = graph.obstacle(self.judge)
        """Why this judge has no circuits, or "" if it has."""
        self._edges: dict[tuple[str, str, str], pd.DataFrame] = {}

    def __repr__(self) -> str:
        lines = [f"Profile: {self.profile.name}. {self.judge!r}."]
        for task, loaded in self.loaded.items():
            source = Path(self.sources.get(task, "the model-written sample")).name
            lines.append(
                f"{task}: {len(self.pairs.get(task, ()))} studied; {source} has {loaded!r}."
            )
        lines.append(f"The verdicts rest on {self.task}, as {' and as '.join(self.formats)}.")
        if self._untrained:
            lines.append("Its training left out {task} as {format}.".format(**self._untrained))
        return "\n".join(lines + self._rounding + self._shown_beside())

    def _main_pairs(self) -> Pairs:
        return self.pairs[self.task]

    @cached_property
    def picking(self) -> set[str]:
        return every_other(self.pairs.values())

    def half(self, which: str, task: str | None = None) -> Pairs:
        """A task's pairs to "pick" on or to "test" on."""
        picking = not HALVES.index(which)
        pairs = self.pairs[task or self.task]
        return pairs.where(lambda pair: (pair.document_id in self.picking) == picking)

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

    def scores(self, tasks: Sequence[str] | None = None, min_gap: float = 0) -> pd.DataFrame:
        return self.each(lambda t, f: score(self.judges[f], self.pairs[t], min_gap=min_gap), tasks)

    @cached_property
    def weak(self) -> set[str]:
        """The tasks of which the judge orders too few pairs correctly, in either format."""
        cells = self.scores().groupby(["task", "format"])
        return {rows.task.iloc[0] for _, rows in cells if accuracy(rows).value < WEAK}

    def label(self, task: str) -> str:
        return task + (" (weak)" if task in self.weak else "")

    def marked(self, table: pd.DataFrame) -> pd.DataFrame:
        """With its weak tasks named so."""
        return table.assign(task=table.task.map(self.label).astype(str))

    def share(self, table: pd.DataFrame, column: str, form: str | None = None) -> pd.Series:
        """Ratings as a share of their format's scale: 0 is its lowest, and 1 its highest."""
        forms = pd.Series(form, table.index) if form else table.format
        ends = ({name: j.ratings[n] for name, j in self.judges.items()} for n in (0, -1))
        low, high = (forms.map(end).astype(float) for end in ends)
        return (table[column] - low) / (high - low)

    def traceable(self, pairs: Pairs) -> Pairs:
        """None of them, if the judge has no circuits."""
        return pairs[:0] if self.missing else pairs

    def edges(self, task: str, form: str, half: str = "pick") -> pd.DataFrame:
        """`jl.edge_scores` on one half of a task."""
        if (key := (task, form, half)) not in self._edges:
            pairs = self.traceable(self.half(half, task))
            self._edges[key] = edge_scores(
                self.judges[form], pairs, top=self.plan.edges, min_gap=self.min_gap
            )
        return self._edges[key]

    def circuit_runs(self, task: str, form: str) -> pd.DataFrame:
        """`jl.faithfulness` on the test half, for each of `SIZES`, and for the task's controls."""
        edges, held_out = self.edges(task, form), self.traceable(self.half("test", task))
        found: dict = {size: find_circuit(edges, size) for size in SIZES}
        controls = random_circuits(edges, len(found[SIZE])) if task == self.task else []
        return faithfulness(
            self.judges[form],
            held_out,
            found,
            controls=controls,
            each=self.plan.each,
            min_gap=self.min_gap,
        )

    @cached_property
    def curve(self) -> pd.DataFrame:
        """The task's faithfulness by `format` and `edges`, with `mean`, `low` and `high`."""
        runs = self.each(self.circuit_runs, [self.task])
        sized = runs[runs.circuit != "random"].assign(edges=lambda rows: rows.circuit.astype(int))
        return summarise(recovered(sized, ["format", "edges"]))

    def unfaithful(self, size: int | None = None) -> str:
        """Why no claim can rest on the circuits of that size, or of any size, or "" if one can."""
        for form in self.formats:
            rows = self.curve[
                (self.curve.format == form) & self.curve.edges.isin([size] if size else SIZES)
            ]
            if not (rows.low > FAITHFUL).any():
                which = (
                    f"the {size}-edge circuit is not"
                    if size
                    else f"no circuit of up to {SIZES[-1]} edges is"
                )
                best = f" (at best {rows['mean'].max():z.2f})" if len(rows) else ""
                return f"as {form}, {which} faithful{best}"
        return ""

    def evaluator(self, size: int = SIZE) -> Circuit:
        """What the two formats' circuits share, on the picking half of the task."""
        first, second = (find_circuit(self.edges(self.task, form), size) for form in self.formats)
        return first & second

    @cached_property
    def facts(self) -> list[Fact]:
        return sorted(load_facts(), key=lambda fact: digest(fact.id))[: self.plan.facts]

    def is_trained(self, task: str, form: str) -> bool:
        """Whether we trained the judge on that task in that format."""
        left_out = self._untrained == {"task": task, "format": form}
        return bool(self._untrained) and form in PRESETS["pocket-multi"]["formats"] and not left_out

    @cached_property
    def gated(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The task's scores, and those of the pairs that pass the filters in both formats."""
        passed = self.scores([self.task], self.min_gap)
        return self.scores([self.task]), passed[passed.duplicated("pair_id", keep=False)]

    def _obstacle(self, claim: str, table: pd.DataFrame | None, own: str) -> str:
        """The gate must pass in both formats, for the pairs that pass the filters too."""
        (scores, passed), obstacle = self.gated, own
        if claim in ON_SHARING and all(self.is_trained(self.task, f) for f in self.formats):
            obstacle = f"{self.judge.name} was trained on {self.task} in both formats"
        for form, rows in product(self.formats, [passed] if table is None else [passed, table]):
            who = f"as {form}, the judge"
            obstacle = obstacle or gate(scores[scores.format == form], rows, who)
        return obstacle
