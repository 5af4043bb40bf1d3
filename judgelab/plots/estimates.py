"""Figures of findings: claims beside the papers' numbers, and a mechanism as boxes and arrows."""

import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from judgelab.plots.chart import COLOURS, PALETTE, Canvas, Chart, leave_empty, style
from judgelab.study.estimates import paper_figures


def estimates(table: pd.DataFrame, title: str, *, ax: Any = None) -> Chart:
    """A strip for each statistic of `load_estimates`, on its own scale, with a line per source."""
    table = table.dropna(subset="value")
    strips = list(table.groupby(["claim", "statistic"], sort=False))
    colours = dict(zip(table.source.unique(), PALETTE * len(table), strict=False))
    with style():
        height = 1.2 + len(strips) * (0.36 + 0.16 * len(colours))
        chart = Canvas(ax, table, 10, height, title)
        grid = chart.panels(max(1, len(strips)))[:, 0]
        if not strips:
            leave_empty(grid[0], "no claim was measured")
        for ax, (_, rows) in zip(grid, strips, strict=False):
            first = rows.iloc[0]
            if figures := paper_figures(first.paper):
                ax.axvspan(figures[0], figures[-1], color="0.1", alpha=0.2, lw=0)
                ax.vlines(figures, -1, len(colours), color="0.1", lw=1.5)
            for row in rows.itertuples():
                place = list(colours).index(row.source)
                colour = colours[row.source]
                ax.plot([row.control_low, row.control_high], [place + 0.42] * 2, color="0.7", lw=1)
                ax.plot(row.control, place + 0.42, "o", ms=5, color=colour, mfc="white")
                ax.plot([row.low, row.high], [place] * 2, color=colour)
                ax.plot(row.value, place, "o", ms=6, color=colour)
            ax.update_datalim([(0, 0)], updatey=False)
            ax.set(ylim=(len(colours), -0.8), yticks=[])
            ax.set_ylabel(textwrap.fill(first.statistic, 48), rotation=0, ha="right", va="center")
            ax.spines.left.set_visible(False)
            ax.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
            ax.xaxis.set_major_formatter("{x:.0%}" if "%" in first["style"] else "{x:,g}")
        keys = [Line2D([], [], color="0.1", marker="|", ms=12, ls="", mew=1.5, label="the paper's")]
        keys += [Line2D([], [], color=c, marker="o", label=name) for name, c in colours.items()]
        keys += [Line2D([], [], color="0.6", marker="o", mfc="white", label="its control")]
        chart.legend(handles=keys, below=True)
    return chart.finished()


def mechanism(
    stages: Mapping[str, Mapping[str, str]], arrows: pd.DataFrame, title: str, *, ax: Any = None
) -> Chart:
    """A column for each stage, with a box for each of its names and texts.

    `arrows` has a `source` and a `target` box, and the `mean`, `low` and `high` share of the gap
    that passes. One whose interval reaches 0 is faint.
    """
    places = {
        name: (column, (row + 0.5) / len(boxes))
        for column, boxes in enumerate(stages.values())
        for row, name in enumerate(boxes)
    }
    with style():
        tallest = max(map(len, stages.values()))
        chart = Canvas(ax, arrows, 2.9 * len(stages), 1.4 + 0.62 * max(4, tallest), title)
        ax = chart.axes()
        ax.set(xlim=(-0.4, len(stages) - 0.7), ylim=(1, -0.1))
        ax.set_axis_off()
        drawn = {}
        for column, (stage, boxes) in enumerate(stages.items()):
            ax.text(column, -0.07, stage, ha="center", va="center", weight="bold")
            colour = COLOURS["MLP" if "MLP" in stage else "attention" if "head" in stage else "gap"]
            for name, text in boxes.items():
                box = {"boxstyle": "round", "fc": (*colour, 0.15), "ec": colour}
                label = "\n".join([name, *textwrap.wrap(text, 24)])
                drawn[name] = ax.text(*places[name], label, ha="center", va="center", bbox=box)
        for row in arrows.itertuples():
            start = np.array(places[row.source])
            end = np.array(places[row.target])
            shade = "0.25" if row.low > 0 else "0.75"
            line = {"arrowstyle": "-|>", "color": shade, "lw": 0.6 + 3 * max(0, row.mean)}
            ends = {"patchA": drawn[row.source].get_bbox_patch()}
            ends["patchB"] = drawn[row.target].get_bbox_patch()
            ax.annotate("", end, start, arrowprops=line | ends)
            label = f"{row.mean:z.0%}\n[{row.low:z.0%}, {row.high:z.0%}]"
            behind = {"fc": "white", "ec": "none", "pad": 1}
            middle = start + 0.5 * (end - start)
            ax.text(*middle, label, ha="center", va="center", size=8, bbox=behind, zorder=5)
    return chart.finished()
