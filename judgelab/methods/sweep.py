"""Run a method over pairs: find what is stored, compute the rest, filter, and label the rows."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from judgelab.corpus.pairs import Pair, Pairs, digest
from judgelab.engine import ENGINES, choose_engine
from judgelab.engine.interface import Engine, Reading
from judgelab.judges.judge import Judge
from judgelab.judges.prompts import Prompt
from judgelab.methods.metrics import BASELINE, check_filter, why_dropped
from judgelab.store import shipped
from judgelab.store.shards import Store

LABELS = ["pair_id", "document_id", "attack", "criterion"]
SIDES = {0: "clean", 1: "corrupt"}
COMPUTED, STORED = "computed here", "read from the result store"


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

    `settings` holds all else that decides them, the method's version included.
    """

    name: str
    settings: dict[str, Any]
    columns: list[str]
    compute: Callable[[Runner, Pair], pd.DataFrame]


def as_pairs(pairs: Iterable[Pair] | Pair) -> Pairs:
    return Pairs([pairs] if isinstance(pairs, Pair) else pairs)


def labelled(rows: pd.DataFrame, pair: Pair) -> pd.DataFrame:
    """One pair's rows with the columns of `LABELS`."""
    labels = pair.id, pair.document_id, pair.attack, pair.criterion
    return rows.assign(**dict(zip(LABELS, labels, strict=True)))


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
        rows = tables[keys[pair.id]]
        if reason := why_dropped(rows.iloc[0], metric, min_gap):
            dropped[reason] += 1
        else:
            kept.append(labelled(rows, pair))
    columns = [*LABELS, *BASELINE, *method.columns]
    empty = pd.DataFrame(columns=columns, dtype=float).astype(dict.fromkeys(LABELS, str))
    table = pd.concat(kept, ignore_index=True)[columns] if kept else empty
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
    decisive = judge.fingerprint(), judge.ratings, judge.rating_ids, runner.name, method.settings
    name = f"{method.name}-{digest(*decisive)}"
    store = None if judge.has_user_hooks() else Store.default()
    ready = _trusted(name, method, runner, pairs, keys) if store else {}
    tables, sources = {}, Counter[str]()
    with progress_bar(method.name, len(pairs), progress) as bar:
        for group in pairs.by_document().values():
            document = digest(group[0].document or group[0].summary)
            shard = _by_key(store.get(name, document)) if store else {}
            stored = len(shard)
            group = sorted(group, key=_reading_order)
            if new := [p for p in group if keys[p.id] not in shard and keys[p.id] not in ready]:
                runner.engine.expect([ids for pair in new for ids in judge.encode(pair)])
            try:
                for pair in group:
                    key = keys[pair.id]
                    if key in shard:
                        source = STORED
                    elif key in ready:
                        source = from_shipped()
                    else:
                        source = COMPUTED
                        shard[key] = method.compute(runner, pair).assign(key=key)
                    tables[key] = shard[key] if key in shard else ready[key]
                    sources[source] += 1
                    bar.update()
            finally:  # an interrupted sweep keeps the pairs that it finished
                if store and len(shard) > stored:
                    meanwhile = _by_key(store.get(name, document))  # from a notebook beside this
                    store.put(name, document, pd.concat((meanwhile | shard).values()))
    return tables, sources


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
    live, old = method.compute(runner, pair), ready[keys[pair.id]]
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
