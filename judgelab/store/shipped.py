"""Tables that ship with the package, one file per sweep, and the note on where they came from."""

import os
from pathlib import Path

import pandas as pd

from judgelab.paths import DATA
from judgelab.store.shards import Store, read_table, write_table

FOLDER = DATA / "results"
UNSHIPPED = "activations"
"""The one sweep that is too large to ship. The tables that are made from it ship."""


def find(sweep: str) -> pd.DataFrame | None:
    """The shipped table of a sweep. `JUDGELAB_SHIPPED=0` hides them all."""
    hidden = os.environ.get("JUDGELAB_SHIPPED") == "0"
    return None if hidden else read_table(FOLDER / f"{sweep}.parquet")


def provenance() -> str:
    return (FOLDER / "provenance.txt").read_text(encoding="utf-8").strip()


def ship(store: Store, note: str, folder: Path = FOLDER, partial: bool = False) -> None:
    """Put all that `store` holds in place of the shipped tables.

    A `partial` store replaces only its own rows, and adds to the provenance.
    """
    outdated, path = set() if partial else set(folder.glob("*.parquet")), folder / "provenance.txt"
    if partial:
        note = f"{path.read_text(encoding='utf-8').strip()}, then {note}"
    for sweep in sorted(store.folder.iterdir()):
        if not sweep.name.startswith(UNSHIPPED) and (shards := store.tables(sweep.name)):
            rows, file = pd.concat(shards), folder / f"{sweep.name}.parquet"
            if partial and (old := read_table(file)) is not None:
                rows = pd.concat([old[~old.key.isin(rows.key)], rows])
            write_table(rows, file)
            outdated.discard(file)
    for table in outdated:
        table.unlink()
    path.write_text(f"{note}\n", encoding="utf-8")
