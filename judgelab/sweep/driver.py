"""The one driver of long work: it finds what is stored, computes the rest, and stores that.

Work comes in groups: a document, or several short ones. A group runs here or on a Ray worker, and
is stored as soon as it ends, so an interrupted sweep resumes.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import pandas as pd
from tqdm import tqdm

from judgelab.engine import ENGINES
from judgelab.engine.batches import within_memory
from judgelab.engine.interface import Engine, Reading
from judgelab.engine.whole_answers import WholeAnswers
from judgelab.judges.judge import Judge
from judgelab.judges.readout import Contrast
from judgelab.judges.token_pair import TokenPair
from judgelab.sweep.cluster import spread
from judgelab.sweep.shipped import PRECOMPUTED
from judgelab.sweep.store import COMPUTED, STORED, Store, by_key


class Runner:
    """An engine, opened on first use, that reads a clean prompt once for all of its pairs."""

    def __init__(self, judge: Judge, engine: str) -> None:
        self.judge = judge
        self.name = engine
        self._clean: tuple[list[int], Reading] | None = None

    def __reduce__(self) -> tuple:
        return Runner, (self.judge, self.name)

    @cached_property
    def engine(self) -> Engine:
        if self.judge.is_spelled_out:
            return WholeAnswers(self.judge, ENGINES[self.name])
        return ENGINES[self.name](self.judge)

    def read_last(self, ids: list[int]) -> Reading:
        return self.engine.read(ids, len(ids) - 1)

    def read_pair(
        self, pair: TokenPair, clean_start: int | None = None, start: int | None = None
    ) -> tuple[Reading, Reading, Contrast]:
        """Both runs, each from a position on: by default its last."""
        clean_start = len(pair.clean) - 1 if clean_start is None else clean_start
        if not self._clean or self._clean[0] != pair.clean or self._clean[1].start > clean_start:
            self._clean = pair.clean, self.engine.read(pair.clean, clean_start)
        before = self._clean[1]
        after = self.engine.read(pair.corrupt, len(pair.corrupt) - 1 if start is None else start)
        return before, after, Contrast(pair.readout, before.logits, after.logits)


@dataclass(frozen=True)
class Task:
    """An `item` to compute. Its rows are stored under `key`, in the file `shard`."""

    key: str
    shard: str
    item: Any


Compute = Callable[[Runner, list], Iterable[pd.DataFrame]]
"""From a group's items to the rows of each, at least one."""


@dataclass
class Sweep:
    """`name` is its folder in the store, and a hash of all that decides a task's rows but its key.

    `fingerprint` is the judge's, which takes a while to compute.
    """

    name: str
    runner: Runner
    fingerprint: str
    compute: Compute
    progress: bool = True
    stored: bool = True
    is_valid: Callable[[pd.DataFrame], bool] = lambda rows: True

    @property
    def title(self) -> str:
        return self.name.rpartition("-")[0]

    @cached_property
    def store(self) -> Store | None:
        """None where no key can tell what was computed."""
        return Store.default() if self.stored and not self.runner.judge.has_user_hooks() else None

    def run(
        self,
        groups: Sequence[Sequence[Task]],
        receive: Callable[[str, pd.DataFrame], None],
        shipped: Mapping[str, pd.DataFrame] | None = None,
    ) -> Counter[str]:
        """Give `receive` each task's key and rows, in any order. Counts where they came from."""
        sources = Counter[str]()
        ready = shipped or {}
        quiet = {} if self.progress else {"disable": True}  # if unset, TQDM_DISABLE can silence it
        total = sum(map(len, groups))
        bar = tqdm(desc=self.title, total=total, leave=False, delay=2, **quiet)

        def lacking() -> Iterator[list[Task]]:
            """A run beside this one may store some of a group until its turn comes."""
            for group in groups:
                known = self._known(group)
                new = dict[str, Task]()
                for task in group:
                    if task.key in new:
                        sources[STORED] += 1
                    elif task.key in known:
                        sources[STORED] += 1
                        receive(task.key, known[task.key])
                    elif task.key in ready:
                        sources[PRECOMPUTED] += 1
                        receive(task.key, ready[task.key])
                    else:
                        sources[COMPUTED] += 1
                        new[task.key] = task
                bar.update(len(group) - len(new))
                if new:
                    yield list(new.values())

        work = partial(_computed, self.title, self.compute, self.runner)
        with bar:
            for group, found in spread(work, lacking(), self.runner.judge, self.fingerprint):
                fresh: dict[str, dict[str, pd.DataFrame]] = defaultdict(dict)
                try:
                    for task, rows in zip(group, found, strict=True):
                        fresh[task.shard][task.key] = rows
                        receive(task.key, rows)
                        bar.update()
                finally:  # an interrupted sweep keeps the tasks that it finished
                    for shard, tables in fresh.items():
                        if self.store:
                            self.store.add(self.name, shard, tables)
        return sources

    def _known(self, group: Sequence[Task]) -> dict[str, pd.DataFrame]:
        known: dict[str, pd.DataFrame] = {}
        for shard in {task.shard for task in group}:
            known |= by_key(self.store.get(self.name, shard) if self.store else None)
        return {key: rows for key, rows in known.items() if self.is_valid(rows)}


def _computed(
    title: str, compute: Compute, runner: Runner, group: list[Task]
) -> Iterator[pd.DataFrame]:
    with within_memory(title):
        yield from compute(runner, [task.item for task in group])
