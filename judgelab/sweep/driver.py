"""Run a method over pairs: find what is stored, compute the rest, filter, and label the rows."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from os.path import commonprefix
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from tqdm import tqdm

from judgelab.corpus.pairs import Pair, Pairs, digest
from judgelab.engine import ENGINES, choose_engine
from judgelab.engine.batches import within_memory
from judgelab.engine.interface import Engine, Reading
from judgelab.judges.judge import Judge
from judgelab.judges.prompts import Prompt
from judgelab.judges.readout import BASELINE, check_filter, why_dropped
from judgelab.sweep import store as shipped
from judgelab.sweep.cluster import spread
from judgelab.sweep.store import Store

LABELS = ["pair_id", "document_id", "attack", "criterion"]
SIDES = {0: "clean", 1: "corrupt"}
COMPUTED, STORED = "computed here", "read from the result store"
TOGETHER = 16
"""Pairs of a document whose interventions may share a batch."""
Rows: TypeAlias = pd.DataFrame | Callable[[], pd.DataFrame]


def from_shipped() -> str:
    return (
        f"read from the shipped table ({shipped.provenance()}), "
        "after one was recomputed here and matched"
    )


def is_reproduced(method: str, live: Any, old: Any) -> bool:
    """Whether a shipped table's numbers are those computed here. If not, it warns."""
    live, old = np.asarray(live, float), np.asarray(old, float)
    if live.shape == old.shape and np.allclose(live, old, rtol=1e-3, atol=1e-3, equal_nan=True):
        return True
    warnings.warn(f"The shipped {method} table does not match; computing it.", stacklevel=6)
    return False


def progress_bar(name: str, total: int, shown: bool, items: Iterable | None = None) -> tqdm:
    quiet = {} if shown else {"disable": True}  # left unset, TQDM_DISABLE can silence it
    return tqdm(items, name, total, leave=False, unit="pair", delay=2, **quiet)


class Runner:
    """An engine, opened on first use, that reads a clean prompt once for all of its pairs."""

    def __init__(self, judge: Judge, engine: str) -> None:
        self.judge, self.name = judge, engine
        self._clean: tuple[list[int], Reading] | None = None

    @cached_property
    def engine(self) -> Engine:
        return ENGINES[self.name](self.judge)

    def read_clean(self, prompt: Prompt, start: int) -> Reading:
        if not self._clean or self._clean[0] != prompt.ids or self._clean[1].start > start:
            self._clean = prompt.ids, self.engine.read(prompt.ids, start)
        return self._clean[1]


@dataclass(frozen=True)
class Method:
    """`compute` gives one pair's rows, at least one, with `columns` and those of `BASELINE`.

    It may give a function that makes them, which is called once the document's next pairs are
    under way too. `settings` holds all else that decides them, the method's version included.
    """

    name: str
    settings: dict[str, Any]
    columns: list[str]
    compute: Callable[[Runner, Pair], Rows]


def as_pairs(pairs: Iterable[Pair] | Pair) -> Pairs:
    return Pairs([pairs] if isinstance(pairs, Pair) else pairs)


def labelled(tables: list[pd.DataFrame], pairs: list[Pair]) -> pd.DataFrame:
    """Each pair's rows, as one table with the columns of `LABELS`."""
    labels = [(pair.id, pair.document_id, pair.attack, pair.criterion) for pair in pairs]
    owners = np.repeat(np.arange(len(pairs)), [len(rows) for rows in tables])
    named = pd.DataFrame(labels, columns=LABELS).take(owners).reset_index(drop=True)
    return pd.concat([named, pd.concat(tables, ignore_index=True)], axis=1)


def sweep(
    method: Method,
    judge: Judge,
    pairs: Iterable[Pair] | Pair,
    metric: str,
    min_gap: float,
    engine: str | None,
    progress: bool,
) -> pd.DataFrame:
    """The rows of the pairs that pass the filters. `attrs` tells what became of every pair."""
    check_filter(metric, min_gap)
    pairs = as_pairs(pairs)
    # Encoding every pair first refuses an over-long prompt before any work is done.
    keys = {p.id: digest(judge.encode(p), p.summary, p.corrupted) for p in pairs}
    runner = Runner(judge, choose_engine(judge, engine))
    tables, sources = _gather(method, runner, pairs, keys, progress)

    kept, dropped = [], Counter[str]()
    for pair in pairs:
        if min_gap and (reason := why_dropped(tables[keys[pair.id]].iloc[0], metric, min_gap)):
            dropped[reason] += 1
        else:
            kept.append(pair)
    columns = [*LABELS, *BASELINE, *method.columns]
    if kept:
        table = labelled([tables[keys[pair.id]] for pair in kept], kept)[columns]
    else:
        table = pd.DataFrame(columns=columns, dtype=float).astype(dict.fromkeys(LABELS, str))
    table.attrs = {"judge": judge.name, "layers": judge.layers, "pairs": len(pairs)}
    table.attrs |= {"metric": metric, "dropped": dict(dropped), "sources": dict(sources)}
    return table


def _by_key(table: pd.DataFrame | None) -> dict[str, pd.DataFrame]:
    return {} if table is None else dict(iter(table.groupby("key", sort=False)))


def _gather(
    method: Method, runner: Runner, pairs: Pairs, keys: dict[str, str], progress: bool
) -> tuple[dict[str, pd.DataFrame], Counter[str]]:
    """Each pair's rows by its key, and how many came from where."""
    judge = runner.judge
    weights = judge.fingerprint()
    decisive = weights, judge.ratings, judge.rating_ids, runner.name, method.settings
    name = f"{method.name}-{digest(*decisive)}"
    store = None if judge.has_user_hooks() else Store.default()
    ready = _trusted(name, method, Runner(judge, runner.name), pairs, keys) if store else {}
    tables, sources = dict[str, pd.DataFrame](), Counter[str]()
    bar = progress_bar(method.name, len(pairs), progress)

    def lacking() -> Iterator[list[Pair]]:
        """Each document's pairs to compute. A run beside this one may store some until then."""
        for group in pairs.by_document().values():
            shard, new = _by_key(store.get(name, _shard(group[0]))) if store else {}, {}
            for pair in sorted(group, key=_reading_order):
                if (key := keys[pair.id]) in shard or key in new:
                    sources[STORED] += 1
                elif key in ready:
                    sources[from_shipped()] += 1
                else:
                    sources[COMPUTED] += 1
                    new[key] = pair
                if key not in new:
                    tables[key] = shard[key] if key in shard else ready[key]
            bar.update(len(group) - len(new))
            if new:
                yield list(new.values())

    with bar:
        for group, found in spread(partial(_computed, method, runner), lacking(), judge, weights):
            fresh = {}
            try:
                for pair, rows in zip(group, found, strict=True):
                    fresh[keys[pair.id]] = tables[keys[pair.id]] = rows
                    bar.update()
            finally:  # an interrupted sweep keeps the pairs that it finished
                if store and fresh:
                    store.add(name, _shard(group[0]), fresh)
    return tables, sources


def _shard(pair: Pair) -> str:
    return digest(pair.document or pair.summary)


def _computed(method: Method, runner: Runner, pairs: list[Pair]) -> Iterator[pd.DataFrame]:
    """The rows of each pair of one document."""
    waiting: list[Rows] = []
    with within_memory(f"{method.name} on {pairs[0].document_id!r}"):
        runner.engine.expect([ids for pair in pairs for ids in runner.judge.encode(pair)])
        for pair in pairs:
            waiting.append(method.compute(runner, pair))
            if not callable(waiting[0]) or len(waiting) == TOGETHER or pair is pairs[-1]:
                while waiting:
                    rows = waiting.pop(0)
                    yield rows() if callable(rows) else rows


def _trusted(
    name: str, method: Method, runner: Runner, pairs: Pairs, keys: dict[str, str]
) -> dict[str, pd.DataFrame]:
    """The shipped rows of a sweep, if one of its pairs gives the same numbers when recomputed."""
    ready = _by_key(shipped.find(name))
    covered = [pair for pair in pairs if keys[pair.id] in ready]
    if not covered:
        return {}
    # The cheapest pair that has all its rows: one whose edit is near the end.
    pair = min(covered, key=lambda p: (len(ready[keys[p.id]]) == 1, _tail(p)))
    (live,), old = _computed(method, runner, [pair]), ready[keys[pair.id]]
    columns = BASELINE + method.columns
    return ready if is_reproduced(method.name, live[columns], old[columns]) else {}


def _reading_order(pair: Pair) -> tuple[str, str, str, int]:
    """Late edits first, so that each prompt is the same as the last one up to its own edit."""
    return (
        pair.document,
        pair.criterion,
        pair.summary,
        -len(commonprefix([pair.summary, pair.corrupted])),
    )


def _tail(pair: Pair) -> int:
    return len(pair.corrupted) - min((edit.corrupt[0] for edit in pair.edits), default=0)


def rounded(values: np.ndarray) -> np.ndarray:
    """To 12 binary digits, or 1 part in 4,000, which halves a large table's file."""
    fraction, power = np.frexp(values)
    return np.ldexp(np.round(fraction * 4096) / 4096, power).astype(np.float32)


def whole(
    method: str,
    judge: Judge,
    decisive: Any,
    compute: Callable[[], pd.DataFrame],
    again: Callable[[pd.DataFrame], tuple[Any, Any]],
) -> tuple[pd.DataFrame, str]:
    """The table, and where it came from. `decisive` is all that decides it, but for the weights.

    For a shipped table, `again` gives one pair's or fact's numbers: recomputed, and as shipped.
    """
    if judge.has_user_hooks():
        return compute(), COMPUTED
    store, name, key = Store.default(), f"{method}-{judge.fingerprint()}", digest(decisive)
    if (table := store.get(name, key)) is not None:
        return table, STORED
    if (tables := shipped.find(name)) is not None and (tables.key == key).any():
        table = tables[tables.key == key].reset_index(drop=True)
        if is_reproduced(method, *again(table)):
            return table, from_shipped()
    table = compute().assign(key=key)
    store.put(name, key, table)
    return table, COMPUTED
