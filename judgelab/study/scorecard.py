"""Every claim beside its verdict in each run."""

import re
import tomllib
from pathlib import Path

import pandas as pd

from judgelab.paths import DATA
from judgelab.study.outputs import Command, begin, output_folder
from judgelab.study.profiles import Profile, load_profile
from judgelab.study.runs import COLUMNS, CONTROL_SUFFIX, Run, read_verdicts, stored_run
from judgelab.study.verdicts import UNSETTLED

CLAIMS = tomllib.loads((DATA / "claims.toml").read_text(encoding="utf-8"))
PAPERS = {"BS": "Beyond Scores", "JC": "Judge Circuits", "UJ": "Inside the Unfair Judge"}
WITH_CONTROL = "holds, as does its control"
PROFILES = ("laptop", "small", "paper")


def find_runs(profile: str | Path | Profile | None = None, **parameters: object) -> list[Run]:
    """The verdicts that notebooks saved under `profile`, if any, then each stored run.

    `parameters` are the notebooks' others. Without them, those of the last study count.
    """
    nothing = pd.DataFrame(columns=COLUMNS, dtype=str)
    runs = [stored_run(name) or Run(name, "not run", nothing) for name in PROFILES]
    if profile is None:
        return runs
    if parameters:
        begin(Command.of(profile=profile, **parameters))
    live = read_verdicts(output_folder(), load_profile(profile).in_folders)
    return runs if live.empty else [Run("this run", "computed here", live), *runs]


def _specific(rows: pd.DataFrame, judge: str) -> str:
    """Whether a claim that holds is particular to judging, from its rows in both tasks, or "".

    The judge is clearly ahead if its first condition's interval lies wholly above the control's.
    """
    own, control = (rows[rows.judge == name] for name in (judge, judge + CONTROL_SUFFIX))
    if control.empty or own.verdict.iloc[0] != "holds":
        return ""
    own, control = own.iloc[0], control.iloc[0]
    ends = [re.findall(r"-?[\d.]+", row["ours [95%]"])[1:] for row in (own, control)]
    ahead = own.needed.startswith("above") and all(ends) and float(ends[0][0]) > float(ends[1][1])
    if control.verdict == "differs" or (ahead and control.reason in ("", UNSETTLED)):
        return "true"
    return "false" if control.verdict == "holds" else "unclear"


def scorecard(runs: list[Run]) -> pd.DataFrame:
    """One row per claim, run and judge, with the condition that decides its verdict.

    That is the first refuted one, or else the first open one, or else the first.
    """
    rows = []
    for claim, facts in CLAIMS.items():
        about = {"claim": claim, "says": facts["says"], "source": facts["source"]}
        about["paper"] = facts.get("paper", "")
        for run in runs:
            both = run.verdicts.query("claim == @claim")
            found = both[~both.judge.str.endswith(CONTROL_SUFFIX)]
            urgency = found.condition.map({"refuted": 0, "open": 1}).fillna(2)
            found = found.loc[urgency.sort_values(kind="stable").index].drop_duplicates("judge")
            for row in found.sort_index().to_dict("records") or [{"verdict": "not run"}]:
                rows.append({**about, "run": run.name, **row})
                rows[-1]["specific"] = _specific(both, row.get("judge", ""))
    columns = [
        *about,
        "run",
        "judge",
        "verdict",
        "specific",
        "reason",
        "statistic",
        "ours [95%]",
        "needed",
    ]
    card = pd.DataFrame(rows).reindex(columns=columns).astype(object).fillna("").astype(str)
    card.loc[~card.reason.isin(["", UNSETTLED]), columns[-3:]] = ""  # no figure without the gate
    return card


def _cell(row: pd.Series) -> str:
    if row.verdict == "not run":
        return row.verdict
    if row.reason in ("", UNSETTLED):
        verdict = WITH_CONTROL if row.specific == "false" else row.verdict
        return f"{verdict}: {row.statistic}, {row['ours [95%]']}"
    return f"{row.verdict}: {row.reason}"


def side_by_side(card: pd.DataFrame) -> pd.DataFrame:
    """A column per run and judge. A cell has the verdict with its figure, or with its obstacle."""
    table = card.drop_duplicates("claim").set_index("claim")
    table = pd.DataFrame(
        {
            "says": table.says + (table.source == "review").map({True: " (review)", False: ""}),
            "paper's figure": table.paper,
        }
    )
    card = card.assign(cell=card.apply(_cell, axis=1))
    for run, rows in card.groupby("run", sort=False):
        both = rows[rows.claim == "BS8"].drop_duplicates("claim").set_index("claim").cell
        judges = [name for name in rows[rows.claim != "BS8"].judge.unique() if name]
        for judge in judges or [""]:
            column = rows[rows.judge == judge].set_index("claim").cell.reindex(table.index)
            table[f"{run}: {judge}" if judge else run] = column.fillna(both).fillna("not run")
    return table


def by_paper(card: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """`side_by_side` for each paper, under its title. The papers have different judges."""
    return {
        name: side_by_side(card[card.claim.str.startswith(key)]) for key, name in PAPERS.items()
    }


def as_markdown(table: pd.DataFrame) -> str:
    """`side_by_side`, for the README."""
    table = table.reset_index().replace(
        rf"^({WITH_CONTROL}|holds|differs|inconclusive)", r"**\1**", regex=True
    )
    lines = [["Claim", "Says", "Paper's figure", *table.columns[3:]], ["---"] * table.shape[1]]
    lines += table.replace(r"\|", r"\\|", regex=True).to_numpy().tolist()
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
