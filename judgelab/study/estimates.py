"""A claim's estimates: the paper's number, ours with its interval, and the control's."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from judgelab.methods.bootstrap import Estimate, nothing
from judgelab.study.prose import as_html

NUMBERS = ["value", "low", "high", "control", "control_low", "control_high"]
COLUMNS = ["claim", "judge", "statistic", "paper", *NUMBERS, "outcome", "run"]
COLUMNS += ["control_name", "style"]
NOT_MEASURABLE = "not measurable"
NOT_RUN = "not run"


@dataclass(frozen=True, eq=False)
class Row:
    """One `statistic`, as draws for the judge (`ours`) and for the `control` named by `against`.

    `paper` is the paper's figure, or its range. Where the paper claims a direction, `above` or
    `below` is the number, or the draws, that ours should then lie beyond. `style` is a format.
    """

    statistic: str
    ours: pd.Series | Estimate
    control: pd.Series | None = None
    paper: float | tuple[float, float] | None = None
    above: float | pd.Series | None = None
    below: float | pd.Series | None = None
    style: str = ".2f"
    against: str = ""

    @property
    def estimate(self) -> Estimate:
        return self.ours if isinstance(self.ours, Estimate) else Estimate(self.ours)

    @property
    def outcome(self) -> str:
        """Empty where the paper claims no direction."""
        if self.above is None and self.below is None:
            return ""
        sign, bound = (1, self.above) if self.below is None else (-1, self.below)
        ours = self.estimate
        lead = Estimate(sign * (ours.draws - bound))
        if np.isnan(lead.low):
            return f"{NOT_MEASURABLE}: it has no interval"
        words = ["same direction" if lead.low > 0 else "opposite" if lead.high < 0 else "unclear"]
        if self.paper is not None and words != ["opposite"]:
            paper = sign * np.ravel(self.paper)
            ends = sign * np.array(ours.interval)
            if ends.max() < paper.min():
                words.append("smaller")
            elif ends.min() > paper.max():
                words.append("larger")
        if self.control is not None:
            apart = Estimate(ours.draws - self.control)
            if apart.low <= 0 <= apart.high:
                words.append("as in the control")
        return ", ".join(words)

    def record(self) -> dict[str, object]:
        ours = self.estimate
        control = Estimate(nothing() if self.control is None else self.control)
        numbers = ours.value, *ours.interval, control.value, *control.interval
        figures = np.ravel(() if self.paper is None else self.paper)
        return {
            "statistic": self.statistic,
            "paper": " to ".join(f"{figure:g}" for figure in figures),
            **{name: float(f"{x:.5g}") for name, x in zip(NUMBERS, numbers, strict=True)},
            "outcome": self.outcome,
            "control_name": self.against,
            "style": self.style,
        }


def as_table(records: Iterable[dict] | pd.DataFrame = ()) -> pd.DataFrame:
    """With every column of `estimates.csv`, and no missing text."""
    table = pd.DataFrame(records).reindex(columns=COLUMNS)
    texts = table.drop(columns=NUMBERS).astype(object).fillna("").astype(str)
    return texts.join(table[NUMBERS].astype(float))[COLUMNS]


def paper_figures(text: str) -> list[float]:
    """None, one, or the two ends of a range, from the column `paper`."""
    return [float(figure) for figure in text.split(" to ") if figure]


def _with_interval(value: float, low: float, high: float, style: str) -> str:
    if np.isnan(value):
        return "undefined"
    interval = "no interval" if np.isnan(low) else f"{low:z{style}}, {high:z{style}}"
    return f"{value:z{style}} [{interval}]"


def lines_of(row: pd.Series) -> list[str]:
    """Ours, the control's and the outcome, as far as a row of `estimates.csv` has them."""
    if row.outcome.startswith((NOT_MEASURABLE, NOT_RUN)):
        return [row.outcome]
    lines = [_with_interval(row.value, row.low, row.high, row.style)]
    if not np.isnan(row.control):
        control = _with_interval(row.control, row.control_low, row.control_high, row.style)
        lines.append(f"{row.control_name or 'control'}: {control}")
    return [*lines, row.outcome] if row.outcome else lines


@dataclass(frozen=True, eq=False, repr=False)
class Estimates:
    """Shows rows of `estimates.csv` with a column for each `source`, and the causes beneath."""

    table: pd.DataFrame

    def _parts(self) -> tuple[pd.DataFrame, list[str]]:
        rows = self.table[self.table.statistic != ""]
        rows = rows.assign(
            lines=[lines_of(row) for _, row in rows.iterrows()],
            paper=[
                " to ".join(f"{x:{style}}" for x in paper_figures(text))
                for text, style in zip(rows.paper, rows["style"], strict=True)
            ],
        )
        is_lacking = self.table.outcome.str.startswith((NOT_MEASURABLE, NOT_RUN))
        lacking = self.table[is_lacking].groupby(["source", "outcome"], sort=False).claim.unique()
        notes = [f"{', '.join(names)} on {who}: {why}." for (who, why), names in lacking.items()]
        return rows[~is_lacking[rows.index]], notes

    def __repr__(self) -> str:
        rows, notes = self._parts()
        lines = [
            f"{row.claim}, {row.statistic}, on {row.source}: {'; '.join(row.lines)}"
            for row in rows.itertuples()
        ]
        return "\n".join(lines + notes)

    def _repr_html_(self) -> str:
        rows, notes = self._parts()
        page = "".join(f"<p>{as_html(note)}</p>" for note in notes)
        if rows.empty:
            return page
        sources = list(rows.source.unique())
        body = ""
        for names, own in rows.groupby(["claim", "statistic", "paper"], sort=False):
            lines = dict(zip(own.source, own.lines, strict=True))
            cells = [*map(as_html, names), *(_cell(*lines.get(name, [""])) for name in sources)]
            body += _line("td", cells)
        head = _line("th", map(as_html, ["claim", "estimate", "the paper's", *sources]))
        return f"<table><thead>{head}</thead><tbody>{body}</tbody></table>{page}"


def _cell(ours: str, *others: str) -> str:
    return "<br>".join([f"<b>{as_html(ours)}</b>", *map(as_html, others)])


def _line(tag: str, cells: Iterable[str]) -> str:
    return "<tr>" + "".join(f'<{tag} style="text-align:left">{c}</{tag}>' for c in cells) + "</tr>"
