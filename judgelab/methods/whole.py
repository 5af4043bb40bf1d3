"""Tables that depend on all of their pairs or facts at once, and so are stored whole."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from judgelab.corpus.pairs import digest
from judgelab.judges.judge import Judge
from judgelab.methods.sweep import COMPUTED, STORED, from_shipped, is_reproduced
from judgelab.store import shipped
from judgelab.store.shards import Store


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
