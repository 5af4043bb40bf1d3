"""The tables that ship with the package. A part of each sweep is recomputed before it is used."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from judgelab.corpus.pairs import digest
from judgelab.judges.judge import Judge
from judgelab.paths import DATA
from judgelab.sweep.store import COMPUTED, STORED, Store, read_table, write_table

SHIPPED = DATA / "results"
UNCHECKED = "precomputed"
PRECOMPUTED = f"{UNCHECKED}, and spot-checked here"
UNSHIPPED = "activations"
"""Starts the name of each sweep that is too large to ship. The tables made from it ship."""


def find(sweep: str) -> pd.DataFrame | None:
    """The shipped table of a sweep. `JUDGELAB_SHIPPED=0` hides them all."""
    hidden = os.environ.get("JUDGELAB_SHIPPED") == "0"
    tables = [] if hidden else [*map(read_table, sorted(SHIPPED.rglob(f"{sweep}.parquet")))]
    return pd.concat(tables) if any(table is not None for table in tables) else None


def ship(store: Store, folder: Path = SHIPPED, partial: bool = False) -> list[Path]:
    """Put all that `store` holds in place of the shipped tables, and give the files written.

    A `partial` store replaces only its own rows.
    """
    outdated = set() if partial else set(folder.glob(f"*-{'[0-9a-f]' * 16}.parquet"))
    written = []
    for sweep in sorted(store.folder.iterdir()):
        if not sweep.name.startswith(UNSHIPPED) and (shards := store.tables(sweep.name)):
            rows = pd.concat(shards)
            file = folder / f"{sweep.name}.parquet"
            if partial and (old := read_table(file)) is not None:
                rows = pd.concat([old[~old.key.isin(rows.key)], rows])
            write_table(rows, file)
            written.append(file)
    for table in outdated - set(written):
        table.unlink()
    return written


def is_reproduced(method: str, live: Any, old: Any) -> bool:
    """Whether a shipped table's numbers are those computed here. If not, it warns."""
    live = np.asarray(live, float)
    old = np.asarray(old, float)
    if live.shape == old.shape and np.allclose(live, old, rtol=1e-3, atol=1e-3, equal_nan=True):
        return True
    warnings.warn(f"The shipped {method} table does not match; computing it.", stacklevel=5)
    return False


Again = Callable[[pd.DataFrame], tuple[Any, Any]]
"""Some numbers of a shipped table twice: recomputed, and as shipped."""


def stored_table(
    store: Store,
    name: str,
    key: str,
    compute: Callable[[], pd.DataFrame],
    again: Again | None = None,
) -> tuple[pd.DataFrame, str]:
    """A table that is kept whole, and where it came from: the store, the package or `compute`."""
    if (table := store.get(name, key)) is not None:
        return table, STORED
    if (tables := find(name)) is not None and (tables.key == key).any():
        table = tables[tables.key == key].reset_index(drop=True)
        if not again:
            return table, UNCHECKED
        if is_reproduced(name.rpartition("-")[0], *again(table)):
            return table, PRECOMPUTED
    table = compute().assign(key=key)
    store.put(name, key, table)
    return table, COMPUTED


def derived_table(
    method: str,
    judge: Judge,
    decisive: Any,
    compute: Callable[[], pd.DataFrame],
    again: Again | None = None,
    fingerprint: str = "",
) -> tuple[pd.DataFrame, str]:
    """A method's `stored_table`. `decisive` is all that decides it, but for the weights.

    `fingerprint` saves hashing the judge again.
    """
    if judge.has_user_hooks():
        return compute(), COMPUTED
    name = f"{method}-{fingerprint or judge.fingerprint()}"
    return stored_table(Store.default(), name, digest(decisive), compute, again)
