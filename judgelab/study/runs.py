"""A run's `estimates.csv`: in its output folder, or stored with the package under data/stored."""

import tomllib
from collections.abc import Iterable
from pathlib import Path

import pandas as pd
from filelock import FileLock

from judgelab.files import unguarded, write_csv
from judgelab.folders import OWN
from judgelab.paths import DATA
from judgelab.study.estimates import NOT_RUN, NUMBERS, as_table
from judgelab.study.outputs import Command, folder_name, output_file
from judgelab.study.profiles import Profile, load_profile

STORED = DATA / "stored"
FILE = "estimates.csv"
CLAIMS = tomllib.loads((DATA / "claims.toml").read_text(encoding="utf-8"))
PAPERS = {"BS": "Beyond Scores", "JC": "Judge Circuits", "UJ": "Inside the Unfair Judge"}
PROFILES = ("confirmation", "confirmation-xsum", "laptop", "small", "paper-quick", "paper")
"""Those whose runs can be stored, in the order in which they are shown."""


def read_estimates(folder: Path, judges: Iterable[str] = ()) -> pd.DataFrame:
    """Those in `folder`, and in its folder for each of `judges`."""
    table = as_table()
    for path in [folder / FILE, *(folder / folder_name(judge) / FILE for judge in judges)]:
        if path.is_file():
            texts = pd.read_csv(path, dtype=str, keep_default_na=False).map(unguarded)
            table = merged(table, as_table(texts.replace({name: {"": "nan"} for name in NUMBERS})))
    return table


def merged(old: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
    """A judge's new rows for a claim replace its old ones. "Not run" replaces no result."""
    both = pd.concat([old.assign(rank=0), new.assign(rank=1)], ignore_index=True)
    both.loc[~both.outcome.str.startswith(NOT_RUN), "rank"] += 2
    kept = both[both["rank"] == both.groupby(["claim", "judge"])["rank"].transform("max")]
    order = {claim: place for place, claim in enumerate(CLAIMS)}
    kept = kept.sort_values("claim", key=lambda claims: claims.map(order), kind="stable")
    return kept.drop(columns="rank").reset_index(drop=True)


def write_estimates(table: pd.DataFrame, path: Path) -> None:
    """A paper's one figure goes as a number, since a text that starts with a minus is guarded."""
    numbers = pd.to_numeric(table.paper, errors="coerce").astype(object)
    write_csv(table.assign(paper=numbers.fillna(table.paper)), path)


def save_estimates(rows: pd.DataFrame, folder: Path) -> None:
    """Add them to a run's file, which notebooks that run side by side share."""
    with FileLock(folder / OWN / "estimates.lock"):
        table = merged(read_estimates(folder), rows)
        with output_file(FILE, folder) as draft:
            write_estimates(table, draft)


def source_name(judge: str, profile: str) -> str:
    return f"{judge} ({profile})"


def stored_estimates(profiles: Iterable[str]) -> pd.DataFrame:
    """With each row's `source`: its judge and profile."""
    tables = [as_table().assign(source="")]
    for name in profiles:
        rows = read_estimates(STORED / name)
        tables.append(rows.assign(source=[source_name(judge, name) for judge in rows.judge]))
    return pd.concat(tables, ignore_index=True)


def load_estimates(profile: str | Path | Profile | None = None, **others: object) -> pd.DataFrame:
    """The stored estimates, with their `source`, what the claim `says`, and if it is `main`.

    Given the parameters with which you ran the notebooks, it adds your rows. Where those repeat a
    stored run, they take its place.
    """
    table = stored_estimates(PROFILES)
    if profile is not None:
        settings = load_profile(profile)
        own = read_estimates(Command.of(profile=profile, **others).folder(), settings.in_folders)
        is_changed = any(value for key, value in others.items() if key != "data")
        name = "your run" if is_changed else settings.name
        own["source"] = [source_name(judge, name) for judge in own.judge]
        keys = ["claim", "source"]
        is_repeated = table.set_index(keys).index.isin(own.set_index(keys).index)
        order = {source: place for place, source in enumerate(table.source.unique())}
        table = pd.concat([table[~is_repeated], own], ignore_index=True)
        table = table.sort_values("source", key=lambda names: names.map(order), kind="stable")
    claims = pd.DataFrame(CLAIMS).T.rename_axis("claim").reset_index()
    claims = claims.assign(main=claims.main.eq(True))[["claim", "says", "main"]]
    return claims.merge(table, on="claim")
