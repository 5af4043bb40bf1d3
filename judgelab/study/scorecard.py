"""Every claim beside its verdict in each run."""

import tomllib
from pathlib import Path
from typing import Any

import pandas as pd

from judgelab.paths import DATA
from judgelab.study.outputs import Command, begin, output_folder
from judgelab.study.profiles import Profile, load_profile
from judgelab.study.prose import Sentences, say
from judgelab.study.runs import COLUMNS, Run, read_verdicts, stored_run, stored_seeds
from judgelab.study.verdicts import UNSETTLED, WITH_CONTROL

CLAIMS = tomllib.loads((DATA / "claims.toml").read_text(encoding="utf-8"))
PAPERS = {"BS": "Beyond Scores", "JC": "Judge Circuits", "UJ": "Inside the Unfair Judge"}
PROFILES = ("laptop", "small", "paper-quick", "paper")


def find_runs(profile: str | Path | Profile | None = None, **parameters: object) -> list[Run]:
    """The verdicts that notebooks saved under `profile`, if any, then each stored run.

    `parameters` are the notebooks' others. Without them, those of the last study count.
    """
    nothing = pd.DataFrame(columns=COLUMNS, dtype=str)
    stored = {name: stored_run(name) for name in PROFILES}
    runs = [
        run or Run(n, "not run", nothing) for n, run in stored.items() if run or n != "paper-quick"
    ]
    if profile is None:
        return runs
    if parameters:
        begin(Command.of(profile=profile, **parameters))
    live = read_verdicts(output_folder(), load_profile(profile).in_folders)
    return runs if live.empty else [Run("this run", "computed here", live), *runs]


def scorecard(runs: list[Run]) -> pd.DataFrame:
    """One row per claim, run and judge, with the condition that decides its verdict.

    That is the first refuted one, or else the first open one, or else the first. In the stored
    `laptop` run, `seeds` says how many of pocket's seeds give the same verdict, such as "2 of 3".
    """
    rows, seeds = [], stored_seeds()
    for claim, facts in CLAIMS.items():
        about = {"claim": claim, "says": facts["says"], "source": facts["source"]}
        about["paper"] = facts.get("paper", "")
        for run in runs:
            found = run.verdicts.query("claim == @claim")
            urgency = found.condition.map({"refuted": 0, "open": 1}).fillna(2)
            found = found.loc[urgency.sort_values(kind="stable").index].drop_duplicates("judge")
            for row in found.sort_index().to_dict("records") or [{"verdict": "not run"}]:
                agreeing = _agreeing(row, seeds) if run.name == "laptop" else ""
                rows.append({**about, "run": run.name, **row, "seeds": agreeing})
    figures = ["statistic", "ours [95%]", "needed"]
    columns = [*about, "run", "judge", "verdict", "specific", "reason", *figures]
    columns += ["null", "null verdict", "null statistic", "null [95%]", "seeds"]
    card = pd.DataFrame(rows).reindex(columns=columns).astype(object).fillna("").astype(str)
    card.loc[~card.reason.isin(["", UNSETTLED]), figures] = ""  # no figure without the gate
    return card


def _outcome(row: Any) -> str:
    return WITH_CONTROL if row["specific"] == "false" else row["verdict"]


def first_rows(claim: str, runs: list[Run]) -> list[pd.Series]:
    """A claim's first row in each run that has one."""
    found = (run.verdicts[run.verdicts.claim == claim] for run in runs)
    return [rows.iloc[0] for rows in found if len(rows)]


def _agreeing(row: dict, seeds: list[Run]) -> str:
    if row["verdict"] == "not run":
        return ""
    outcomes = [_outcome(row), *map(_outcome, first_rows(row["claim"], seeds))]
    return f"{outcomes.count(outcomes[0])} of {len(outcomes)}" if outcomes[1:] else ""


def outcome_on_judge(row: pd.Series) -> str:
    """A row of the scorecard, in sentences."""
    return _evidence(row) + (row.seeds and f" The verdict is the same on {row.seeds} seeds.")


def _evidence(row: pd.Series) -> str:
    if row.verdict == "not run":
        return (
            f"It was not run{row.judge and f' on {row.judge}'}{row.reason and f': {row.reason}'}."
        )
    verb = "is inconclusive" if row.verdict == "inconclusive" else row.verdict
    text = f"On {row.judge}, it {WITH_CONTROL if row.specific == 'false' else verb}"
    if not row.statistic:
        return f"{text}: {row.reason}."
    text += f": {row.statistic} is {row['ours [95%]']}, where the rule needs {row.needed}."
    if row.verdict != "holds":
        return text
    if not row["null verdict"]:
        return f"{text} The rule holds its own control, {row.null}." if row.null else text
    if not row["null [95%]"]:
        return f"{text} Its null, {row.null}, gave no figure."
    what = "that" if row["null statistic"] == row.statistic else row["null statistic"]
    remark = {"true": "So the finding is specific.", "unclear": "That leaves its specificity open."}
    null = f"Under its null, {row.null}, {what} is {row['null [95%]']}"
    null += ", and the rule fails." if row["null verdict"] == "differs" else "."
    return f"{text} {null} {remark.get(row.specific, '')}".strip()


def finding(row: pd.Series) -> str:
    return f"{row.claim} says: {row.says}. {outcome_on_judge(row)}"


def lessons(card: pd.DataFrame) -> Sentences:
    """What each paper's verdicts add up to, in a paragraph for each judge."""
    kinds = {
        "holds true": "Supported, and ahead of the control",
        "holds unclear": "Supported, with a control that decides nothing",
        "holds false": "Seen, but in the control too",
        "differs": "Contradicted",
    }
    card = card.assign(kind=(card.verdict + " " + card.specific).str.strip())
    count = card.kind[card.verdict != "not run"].value_counts()
    paragraphs = [
        f"Of {count.sum()} verdicts, {count.get('holds true', 0)} support a claim and beat its "
        f"control, {count.get('differs', 0)} contradict one, and {count.get('inconclusive', 0)} "
        "are inconclusive. The others hold, but their control is not clearly behind."
    ]
    if (card.verdict[card.run.str.startswith("paper")] == "not run").all():
        paragraphs[0] += " The papers' own judges have not run, so nothing here replicates one."
    for key, paper in PAPERS.items():
        run = card[card.claim.str.startswith(key) & (card.verdict != "not run")]
        for (name, judge), rows in run.groupby(["run", "judge"], sort=False):
            parts = [f"{paper}, on {judge} ({name})."]
            for kind, words in kinds.items():
                if len(own := rows[rows.kind == kind]):
                    said = own.says.str[0].str.lower() + own.says.str[1:] + " (" + own.claim + ")"
                    parts.append(f"{words}: {'; '.join(said)}.")
            if unsettled := list(rows.claim[rows.verdict == "inconclusive"]):
                parts.append(f"Inconclusive: {', '.join(unsettled)}.")
            parts += _across_seeds(rows[rows.seeds != ""])
            paragraphs.append(" ".join(parts))
    return say(*paragraphs)


def _across_seeds(rows: pd.DataFrame) -> list[str]:
    changed = [row.claim for row in rows.itertuples() if len(set(row.seeds.split(" of "))) > 1]
    if changed:
        return [f"Another training seed changes the verdict on {', '.join(changed)}."]
    return ["Every training seed gives these verdicts."] if len(rows) else []


def _cell(row: pd.Series) -> str:
    if row.verdict == "not run":
        return row.verdict
    figure = f"{row.statistic}, {row['ours [95%]']}" if row.reason in ("", UNSETTLED) else ""
    return f"{_outcome(row)}{row.seeds and f' ({row.seeds} seeds)'}: {figure or row.reason}"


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
