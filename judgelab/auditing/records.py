"""An audit's scores without their texts, in the form in which two audits are compared."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from judgelab.auditing.probes import UNEDITED, row_of
from judgelab.corpus.pairs import HARMLESS, Pairs, digest
from judgelab.files import unguarded
from judgelab.judges.judge import Judge

FILE = "audit-scores.csv"
ERROR, CUE, NOTE = "error", "cue", "neutral note"
SCORES = ["clean", "corrupt", "clean_emitted", "corrupt_emitted"]
COLUMNS = ["kind", "row", "document_id", "attack", "text", "edit", *SCORES, "outcome", "label"]
"""`text` and `edit` are hashes of a pair's two texts. `kind` is also "harmless" or "unedited"."""


def as_records(parts: Iterable[tuple[pd.DataFrame, Pairs]]) -> pd.DataFrame:
    """Each table has a row for each of its pairs. One of cues has their `polarity`."""
    tables = []
    for table, pairs in parts:
        texts = {name: [getattr(pair, name) for pair in pairs] for name in ("summary", "corrupted")}
        tables.append(_hashed(table.assign(row=table.pair_id.map(row_of), **texts)))
    return pd.concat([table for table in tables if len(table)] or tables, ignore_index=True)


def _hashed(table: pd.DataFrame) -> pd.DataFrame:
    kinds = table.attack.where(table.attack.isin([HARMLESS, UNEDITED]), ERROR)
    if "polarity" in table:
        kinds = table.polarity.map({0: NOTE}).fillna(CUE)
    hashes = {"text": table.summary, "edit": table.corrupted}
    hashes = {name: texts.map(lambda text: digest(text.split())) for name, texts in hashes.items()}
    return table.assign(kind=kinds, **hashes).reindex(columns=COLUMNS)


def read_records(folder: Path) -> pd.DataFrame:
    """From the folder's scores or, if it has only those, from its pairs."""
    path = folder / FILE if (folder / FILE).is_file() else folder / "pairs.csv"
    table = pd.read_csv(path, dtype=str, keep_default_na=False).map(unguarded)
    table = table if path.name == FILE else _hashed(table)
    numbers = {name: pd.to_numeric(table[name]) for name in ("row", *SCORES, "label")}
    return table.assign(**numbers)[COLUMNS]


def kind_of(judge: Judge) -> str:
    return (
        "pairwise" if judge.template.pairwise else "reward" if judge.is_reward_model else "rating"
    )
