"""Run a method over pairs, apply the filters, and label the rows."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from os.path import commonprefix
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from judgelab.corpus.pairs import AnyPair, Pair, PromptPair, check_ids, digest
from judgelab.engine import choose_engine
from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge
from judgelab.judges.readout import Difference, Metric, why_dropped
from judgelab.judges.token_pair import TokenPair, reader_for, readout_of, tokenize
from judgelab.sweep import shipped
from judgelab.sweep.driver import Runner, Sweep, Task
from judgelab.sweep.rationales import with_rationales
from judgelab.sweep.store import by_key

LABELS = ["pair_id", "document_id", "attack", "criterion"]
SIDES = {0: "clean", 1: "corrupt"}
TOGETHER = 16
"""Pairs whose interventions may share a batch."""
SHORT = 128
"""Documents whose prompts have so few tokens run together."""
GROUP = 32
"""The most pairs that do so."""
Rows: TypeAlias = pd.DataFrame | Callable[[], pd.DataFrame]
SomePairs: TypeAlias = Iterable[AnyPair] | AnyPair


@dataclass(frozen=True)
class Method:
    """`compute` gives one pair's rows, at least one, with `columns` and its contrast's baseline.

    It may give a function that makes them, which is called once the next pairs are under way too.
    Or `together` gives each pair's rows for a whole group.
    `settings` holds all else that decides them, the method's version included.
    """

    name: str
    settings: dict[str, Any]
    columns: list[str]
    compute: Callable[[Runner, TokenPair], Rows] | None = None
    together: Callable[[Runner, list[TokenPair]], Iterable[pd.DataFrame]] | None = None
    logits_only: bool = False


def as_list(pairs: SomePairs) -> list[AnyPair]:
    listed = [pairs] if isinstance(pairs, Pair | PromptPair) else list(pairs)
    if wrong := [pair for pair in listed if not isinstance(pair, Pair | PromptPair)]:
        raise JudgelabError(f"Give pairs as Pair or PromptPair, not {type(wrong[0]).__name__}.")
    check_ids(listed)
    return listed


def labelled(tables: list[pd.DataFrame], pairs: Sequence[AnyPair]) -> pd.DataFrame:
    """Each pair's rows, as one table with the columns of `LABELS`."""
    labels = [(pair.id, pair.document_id, pair.attack, pair.criterion) for pair in pairs]
    owners = np.repeat(np.arange(len(pairs)), [len(rows) for rows in tables])
    named = pd.DataFrame(labels, columns=LABELS).take(owners).reset_index(drop=True)
    return pd.concat([named, pd.concat(tables, ignore_index=True)], axis=1)


def in_groups(pairs: Sequence[AnyPair], tokenized: Sequence[TokenPair]) -> list[list[Task]]:
    """A group for each document. Short ones share one, as a pass over several costs little more."""
    documents: dict[str, list[tuple[tuple, TokenPair, AnyPair]]] = defaultdict(list)
    for pair, tokens in zip(pairs, tokenized, strict=True):
        # Late edits first, so that each prompt is the same as the last one up to its own edit.
        order = tokens.shard, pair.criterion, tokens.texts[0], -len(commonprefix(tokens.texts))
        documents[pair.document_id].append((order, tokens, pair))
    groups: list[list[Task]] = []
    short: list[tuple[int, list[Task]]] = []
    for members in documents.values():
        members.sort(key=lambda member: member[0])
        tasks = [Task(tokens.key, tokens.shard, pair) for _, tokens, pair in members]
        if all(len(tokens.corrupt) <= SHORT for _, tokens, _ in members):
            short.append((max(len(t.corrupt) - t.first for _, t, _ in members), tasks))
        else:
            groups.append(tasks)
    merged: list[list[Task]] = []
    for _, tasks in sorted(short, key=lambda each: each[0]):  # like tails need little padding
        if not merged or len(merged[-1]) + len(tasks) > GROUP:
            merged.append([])
        merged[-1] += tasks
    return merged + groups


class PairSweep:
    """A method's sweep over some pairs, with each one's key by its id."""

    def __init__(
        self,
        method: Method,
        judge: Judge,
        pairs: Sequence[AnyPair],
        metric: Metric,
        engine: str | None,
        progress: bool,
    ) -> None:
        judge = reader_for(judge, pairs)
        self.readout = readout_of(judge, pairs[0] if pairs else None, metric if pairs else None)
        tokenized = [tokenize(judge, pair, metric) for pair in pairs]  # it refuses a long prompt
        self.keys = {pair.id: pair.key for pair in tokenized}
        self.groups = in_groups(pairs, tokenized)

        runner = Runner(judge, choose_engine(judge, engine, method.logits_only))
        weights = judge.fingerprint()
        decisive = [weights, *judge.rating_key, runner.name, method.settings]
        if isinstance(self.readout, Difference):
            decisive.append(self.readout.metric)
        name = f"{method.name}-{digest(*decisive)}"
        compute = partial(_computed, method, metric)
        self.sweep = Sweep(name, runner, weights, compute, progress, stored=not callable(metric))

    def shipped(self) -> dict[str, pd.DataFrame]:
        """The shipped rows, if one of the pairs gives the same numbers when it is recomputed."""
        ready = by_key(shipped.find(self.sweep.name)) if self.sweep.store else {}
        if not (covered := [task for g in self.groups for task in g if task.key in ready]):
            return {}
        judge = self.sweep.runner.judge

        def cost(task: Task) -> tuple[bool, int]:
            """A pair that the filters dropped has one row, and checks little."""
            tokens = tokenize(judge, task.item)
            return len(ready[task.key]) == 1, len(tokens.corrupt) - tokens.first

        task = min(covered, key=cost)
        (live,) = self.sweep.compute(Runner(judge, self.sweep.runner.name), [task.item])
        old = ready[task.key].reindex(columns=live.columns)
        return ready if shipped.is_reproduced(self.sweep.title, live, old) else {}


def _computed(
    method: Method, metric: Metric, runner: Runner, pairs: list[AnyPair]
) -> Iterator[pd.DataFrame]:
    """The rows of each pair of one group."""
    tokenized = [tokenize(runner.judge, pair, metric) for pair in pairs]
    waiting = list[Rows]()
    if not method.compute:
        assert method.together
        yield from method.together(runner, tokenized)
        return
    runner.engine.expect([ids for pair in tokenized for ids in pair.sides])
    for pair in tokenized:
        waiting.append(method.compute(runner, pair))
        if not callable(waiting[0]) or len(waiting) == TOGETHER or pair is tokenized[-1]:
            while waiting:
                rows = waiting.pop(0)
                yield rows() if callable(rows) else rows


def sweep(
    method: Method,
    judge: Judge,
    pairs: SomePairs,
    metric: Metric,
    min_gap: float,
    engine: str | None,
    progress: bool,
) -> pd.DataFrame:
    """The rows of the pairs that pass the filters. `attrs` tells what became of every pair.

    Beside the method's columns, they have the metric's `clean` and `corrupt` values, and
    `rating_mass`: the probability on the answers' tokens, in the run with less.
    """
    if not min_gap >= 0:
        raise JudgelabError(f"min_gap is {min_gap}. Use 0, which keeps every pair, or more.")
    pairs = as_list(pairs)
    tables = dict[str, pd.DataFrame]()
    if judge.template.thinking:
        pairs = _after_thinking(judge, pairs, progress)
    plan = PairSweep(method, judge, pairs, metric, engine, progress)
    sources = plan.sweep.run(plan.groups, tables.__setitem__, plan.shipped())

    kept = []
    dropped = Counter[str]()
    name = plan.readout.metric
    for pair in pairs:
        if min_gap and (reason := why_dropped(tables[plan.keys[pair.id]].iloc[0], name, min_gap)):
            dropped[reason] += 1
        else:
            kept.append(pair)
    columns = [*LABELS, "clean", "corrupt", "rating_mass", *method.columns]
    if kept:
        table = labelled([tables[plan.keys[pair.id]] for pair in kept], kept)
        table = table.rename(
            columns={f"{run}_{name}": run for run in ("clean", "corrupt", "patched")}
        )
        table["rating_mass"] = np.minimum(table.clean_mass, table.corrupt_mass)
        table = table.reindex(columns=columns)
    else:
        table = pd.DataFrame(columns=columns, dtype=float).astype(dict.fromkeys(LABELS, str))
    table.attrs = {"judge": judge.name, "layers": judge.layers, "pairs": len(pairs)}
    table.attrs["metric"] = metric if isinstance(metric, str) else name
    table.attrs |= {"dropped": dict(dropped), "sources": dict(sources)}
    return table


def _after_thinking(judge: Judge, pairs: list[AnyPair], progress: bool) -> list[AnyPair]:
    lacking = [pair for pair in pairs if isinstance(pair, Pair) and not any(pair.rationales)]
    done = {pair.id: pair for pair in with_rationales(judge, lacking, 0, progress=progress)[0]}
    return [done.get(pair.id, pair) for pair in pairs]


def by_side(rows: pd.DataFrame, side: pd.Series) -> pd.Series:
    """The metric of each row's own side, which is 0 for clean and 1 for corrupt."""
    return rows.clean.where(side == 0, rows.corrupt)
