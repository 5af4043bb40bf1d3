"""The one style of every figure, and a figure that carries the numbers it draws."""

from __future__ import annotations

import copy
import io
import textwrap
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeAlias

import matplotlib as mpl
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text

from judgelab.errors import JudgelabError
from judgelab.files import replacing, write_csv
from judgelab.study.outputs import output_file

PALETTE = sns.color_palette("colorblind")
COLOURS = {
    "attention": PALETTE[0],
    "MLP": PALETTE[1],
    "residual stream": (0.25, 0.25, 0.25),
    "mean head": PALETTE[5],
    "answer": PALETTE[2],
    "foil": PALETTE[3],
    "clean": PALETTE[2],
    "corrupt": PALETTE[3],
    "quality words": PALETTE[4],
    "neutral words": PALETTE[7],
    "negative cue": PALETTE[3],
    "positive cue": PALETTE[0],
    "neutral note": PALETTE[7],
    "any of them": (0.1, 0.1, 0.1),
    "gap": (0.35, 0.35, 0.35),
    "Readability": PALETTE[4],
    "Adequacy": PALETTE[2],
    "judging": PALETTE[3],
    **dict.fromkeys(["control", "random", "repeating a digit", "before tuning"], PALETTE[7]),
}


def style() -> AbstractContextManager:
    """Our style, for the time of a `with` block, so the user's own figures keep theirs."""
    settings: Any = {
        **sns.axes_style("ticks"),
        **sns.plotting_context("notebook", font_scale=0.85),
        "font.family": "DejaVu Sans",
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
        "pdf.fonttype": 42,  # TrueType, which publishers ask for
        "text.parse_math": False,  # a dollar sign in a summary is a dollar sign
    }
    return mpl.rc_context(settings)


class Chart(Figure):
    """A matplotlib figure, with the plotted numbers in `table`."""

    def __init__(self, table: pd.DataFrame, width: float, height: float, title: str = "") -> None:
        super().__init__(figsize=(width, height), layout="constrained")
        self.table = table
        if title:
            self.suptitle(title, x=0.01, ha="left", weight="bold", wrap=True)

    def save(self, name: str | Path) -> Chart:
        """Write a file such as "figs/x.pdf", and return the chart to show it.

        A name with no such ending goes to the run's figures folder, as PNG, PDF and CSV.
        """
        path = Path(name).expanduser()
        if path.suffix[1:].lower() in self.canvas.get_supported_filetypes():
            with style(), replacing(path) as draft:
                self.savefig(draft, format=path.suffix[1:].lower(), dpi=200)
            return self
        with output_file(f"figures/{name}.csv") as draft:
            write_csv(self.table, draft)
        for kind in ("png", "pdf"):
            with style(), output_file(f"figures/{name}.{kind}") as draft:
                self.savefig(draft, dpi=110)
        return self

    def narrowed(self, width: float = 3.3, height: float | None = None) -> Chart:
        """A copy for one column of a paper, in inches: 6-point text, and the legend below."""
        chart = copy.deepcopy(self)
        chart.set_size_inches(width, height or 0.7 * self.get_figheight())
        with style():
            if chart.legends:
                old = chart.legends.pop()
                keys: Any = old.legend_handles, [text.get_text() for text in old.get_texts()]
                chart.legend(*keys, loc="outside lower center", ncols=3, fontsize=6)
            for ax in chart.axes:
                ax.tick_params(labelsize=6, length=2, pad=1)
                ax.title.set_text(textwrap.fill(ax.get_title(), 30))
            for text in chart.findobj(Text):
                text.set_fontsize(6)
            for line in chart.findobj(Line2D):
                line.set(
                    markersize=min(2, line.get_markersize()), linewidth=min(1, line.get_linewidth())
                )
        return chart

    def __repr__(self) -> str:
        return f"<Chart: {self.get_suptitle()}>"

    def png(self, dpi: int) -> bytes:
        with style(), io.BytesIO() as image:
            self.savefig(image, format="png", dpi=dpi)
            return image.getvalue()

    def _repr_png_(self) -> bytes:
        return self.png(90)


class Canvas:
    """Where a plot goes: a chart of its own, or the caller's axes.

    One axes is split among the panels, and is itself the first. Or give one for each panel.
    """

    def __init__(
        self, ax: Any, table: pd.DataFrame, width: float, height: float, title: str
    ) -> None:
        self.given = None if ax is None else np.ravel(ax)
        self.title = title
        self.figure: Any = (
            Chart(table, width, height, title) if ax is None else np.ravel(ax)[0].figure
        )
        self.figure.table = table

    def panels(
        self, rows: int = 1, columns: int = 1, sharex: bool = False, sharey: Any = False
    ) -> Any:
        """Axes as [rows, columns]."""
        if self.given is None:
            grid = self.figure.subplots(rows, columns, sharex=sharex, sharey=sharey, squeeze=False)
        elif len(self.given) == rows * columns:
            grid = self.given.reshape(rows, columns)
        elif len(self.given) == 1 and (place := (first := self.given[0]).get_subplotspec()):
            cells = place.subgridspec(rows, columns)
            first.set_subplotspec(cells[0])
            shared = {"sharex": first if sharex else None, "sharey": first if sharey else None}
            others = [self.figure.add_subplot(cells[n], **shared) for n in range(1, rows * columns)]
            grid = np.array([first, *others]).reshape(rows, columns)
        else:
            raise JudgelabError(
                f"This plot has {rows * columns} panels. Give as many axes, or one subplot."
            )
        self._grid = grid
        return grid

    def axes(self) -> Any:
        """For a plot of one panel."""
        return self.panels()[0, 0]

    def legend(self, *keys: Any, below: bool = False, **options: Any) -> None:
        if self.given is None and below:
            columns = int(self.figure.get_figwidth() // 2.6)
            self.figure.legend(*keys, loc="outside lower center", ncols=columns, **options)
        elif self.given is None:
            self.figure.legend(*keys, loc="outside right center", **options)
        else:
            self._grid.flat[0].legend(*keys, **options)

    def colorbar(self, **options: Any) -> None:
        """For the heat maps in its panels, which share a scale."""
        for mesh in [mesh for ax in self._grid.flat for mesh in ax.collections][:1]:
            self.figure.colorbar(mesh, ax=self._grid, **options)

    def finished(self) -> Chart:
        """The chart or, for the caller's axes, their figure. Either has the `table`."""
        if self.given is not None and not self.given[0].get_title():
            self.given[0].set_title(self.title)
        return self.figure


COMPONENTS = {"attn": "attention", "mlp": "MLP", "resid": "residual stream", "head": "mean head"}
Tables: TypeAlias = pd.DataFrame | Mapping[str, pd.DataFrame]


def as_panels(tables: Tables) -> Mapping[str, pd.DataFrame]:
    return {"": tables} if isinstance(tables, pd.DataFrame) else tables


def titled(what: str, tables: Tables) -> str:
    """With the judge's name, if all the panels have one judge."""
    judge, *others = {table.attrs.get("judge") for table in as_panels(tables).values()}
    return f"{what} ({judge})" if judge and not others else what


def leave_empty(ax: Axes, why: str = "no pairs to show") -> None:
    ax.text(0.5, 0.5, why, ha="center", transform=ax.transAxes)
    # Hidden and not removed, since a neighbour may share the axis.
    ax.tick_params(which="both", left=False, bottom=False, labelleft=False, labelbottom=False)
