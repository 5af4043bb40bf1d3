"""Intervals, trends and matrices. A table of intervals has `mean`, `low` and `high`."""

import textwrap
from collections.abc import Callable, Mapping
from itertools import cycle, product
from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from judgelab.plots.chart import (
    COLOURS,
    PALETTE,
    Canvas,
    Chart,
    Tables,
    as_panels,
    leave_empty,
    style,
)

Marks = Mapping[str, float] | None


def _panels(
    tables: Tables,
    hue: str,
    size: tuple[float, float],
    title: str,
    draw: Callable[[Axes, pd.DataFrame, Any, float], None],
    finish: Callable[[Axes, pd.DataFrame], None],
    ax: Any,
    split: str = "",
    sharex: bool = True,
) -> Chart:
    """A column of panels per table, and a row per value of `split`.

    `draw` gets each hue's rows, its colour, and its place from 0 to 1.
    """
    named = as_panels(tables)
    table = pd.concat(rows.assign(panel=name) for name, rows in named.items())
    hues = list(table[hue].unique())
    unclaimed = [PALETTE[n] for n in (3, 9, 2, 4, 5, 8, 6)]  # not attention's, nor the MLPs'
    free = cycle(colour for colour in unclaimed if colour not in map(COLOURS.get, hues))
    colours = {kind: COLOURS.get(kind) or next(free) for kind in hues}
    lines = (list(table[split].unique()) if split else []) or [""]
    with style():
        width = max(7, 1.2 + size[0] * len(named))
        chart = Canvas(ax, table, width, 1.3 + size[1] * len(lines), title)
        grid = chart.panels(len(lines), len(named), sharex=sharex, sharey="row")
        for ax, (line, name) in zip(grid.flat, product(lines, named), strict=True):
            rows = named[name][named[name][split] == line] if split else named[name]
            ax.set_title("\n".join(textwrap.fill(str(part), 36) for part in (name, line) if part))
            if rows["mean"].isna().all():
                leave_empty(ax)
                continue
            for n, kind in enumerate(hues):
                draw(ax, rows[rows[hue] == kind], colours[kind], (n + 0.5) / len(hues))
            finish(ax, rows)
        keys = [Line2D([], [], marker="o", color=colours[kind], label=kind) for kind in hues]
        marked = {line.get_label(): line for ax in grid.flat for line in ax.lines}
        keys += [line for name, line in marked.items() if not str(name).startswith("_")]
        if keys:
            chart.legend(handles=keys, below=True)
    return chart.finished()


def _mark(line: Callable, marks: Marks, dashes: tuple[str, ...] = ("--", ":", "-.")) -> None:
    for (name, value), dash in zip((marks or {}).items(), cycle(dashes)):
        line(value, color="0.35", ls=dash, lw=1.2, label=name)


def intervals(
    tables: Tables,
    rows: str,
    hue: str,
    title: str,
    label: str,
    marks: Marks = None,
    style: str = ".0%",
    *,
    one_scale: bool = True,
    ax: Any = None,
) -> Chart:
    """A line for each value of `rows`, with a dot and a bar for each `hue`."""
    whole = pd.concat(as_panels(tables).values())
    lines = list(whole[rows].unique())
    places = {name: place for place, name in enumerate(lines)}

    spread = 0.7 if whole.groupby(rows)[hue].nunique().max() > 1 else 0

    def draw(ax: Axes, part: pd.DataFrame, colour: Any, shift: float) -> None:
        y = part[rows].map(places).astype(float) + spread * (shift - 0.5)
        ax.hlines(y, part.low, part.high, color=colour)
        is_thin = part.low.isna()  # too few documents for an interval
        ax.plot(part["mean"][~is_thin], y[~is_thin], "o", color=colour)
        ax.plot(part["mean"][is_thin], y[is_thin], "o", color=colour, alpha=0.3)

    def finish(ax: Axes, _: pd.DataFrame) -> None:
        _mark(ax.axvline, marks)
        for n in range(1, len(lines), 2):
            ax.axhspan(n - 0.5, n + 0.5, color="0.96", zorder=0)
        ax.set_yticks(range(len(lines)), lines)
        ax.set(xlabel=label, ylim=(len(lines) - 0.5, -0.5))
        ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        ax.xaxis.set_major_formatter(f"{{x:{style}}}")

    height = max(1.5, 0.4 + len(lines) * (0.26 + 0.13 * spread * whole[hue].nunique()))
    return _panels(tables, hue, (3.9, height), title, draw, finish, ax, sharex=one_scale)


def trend(
    tables: Tables,
    x: str,
    hue: str,
    title: str,
    label: str,
    marks: Marks = None,
    log: bool = False,
    *,
    at: Marks = None,
    split: str = "",
    notes: Mapping[str, str] | None = None,
    ax: Any = None,
) -> Chart:
    """A line over `x` for each `hue`, with its band. `marks` are heights, and `at` places.

    The column `split` gives a row of panels for each of its values. In the first row, `notes` are
    written at the peaks of the lines that they name.
    """

    whole = pd.concat(as_panels(tables).values())

    def draw(ax: Axes, part: pd.DataFrame, colour: Any, _: float) -> None:
        ax.plot(part[x], part["mean"], marker="o", ms=3.5, color=colour)
        ax.fill_between(part[x], part.low, part.high, color=colour, alpha=0.2, lw=0)
        if len(part) == 1:
            ax.vlines(part[x], part.low, part.high, color=colour)

    def finish(ax: Axes, rows: pd.DataFrame) -> None:
        _mark(ax.axhline, marks)
        is_first_row = not split or rows[split].iloc[0] == whole[split].iloc[0]
        for (name, note), side in zip((notes or {}).items(), cycle(["right", "left"])):
            if is_first_row and len(own := rows[rows[hue] == name].dropna(subset="mean")):
                peak = own.iloc[own["mean"].argmax()]
                text: dict = {"color": COLOURS.get(name), "weight": "bold", "ha": side, "size": 9}
                offset = (-22, 4) if side == "right" else (4, 4)
                ax.annotate(
                    note, (peak[x], peak["mean"]), offset, textcoords="offset points", **text
                )
        _mark(ax.axvline, at, (":", "-."))
        ax.set(xlabel=x, ylabel=label)
        if log:
            ticks = sorted(set(whole[x]))
            ax.set_xscale("log")
            ticks = ticks[:: 1 + (len(ticks) - 1) // 6]
            ax.set_xticks(ticks, [f"{tick:,g}" for tick in ticks])
            ax.minorticks_off()
        ax.label_outer()

    return _panels(tables, hue, (3.4, 2.5), title, draw, finish, ax, split)


def two_formats(texts: pd.DataFrame, x: str, y: str, title: str, *, ax: Any = None) -> Chart:
    """Each text's rating in two formats, from 0 to 1, with a panel per task."""
    tasks = list(texts.task.unique())
    with style():
        chart = Canvas(ax, texts[["task", "side", x, y]], 1.5 + 2.1 * len(tasks), 3, title)
        grid = chart.panels(1, len(tasks), sharex=True, sharey=True)[0]
        for ax, task in zip(grid, tasks, strict=True):
            for corner in ((0, 0.5), (0.5, 0)):
                ax.bar(corner[0], 0.5, 0.5, corner[1], align="edge", color="0.92", lw=0)
            for side, rows in texts[texts.task == task].groupby("side"):
                name = {"clean": "good text", "corrupt": "bad text"}[str(side)]
                ax.scatter(
                    rows[x], rows[y], 12, color=COLOURS[str(side)], alpha=0.7, lw=0, label=name
                )
            ax.set(title=task, xlabel=x, ylabel=y, xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
            ax.set(xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
            ax.label_outer()
        chart.legend(*grid[0].get_legend_handles_labels())
    return chart.finished()


def matrix(cells: pd.DataFrame, title: str, label: str, *, ax: Any = None) -> Chart:
    """A square table of numbers up to 1, each written in its cell."""
    with style():
        table = cells.rename_axis(index=None, columns=None).reset_index(names="row")
        chart = Canvas(ax, table, max(7, 3.5 + 0.5 * len(cells)), 2.2 + 0.4 * len(cells), title)
        ax = chart.axes()
        if cells.isna().all(axis=None):
            leave_empty(ax)
        else:
            scale = {"cmap": "Blues", "vmin": 0, "vmax": 1, "cbar_kws": {"label": label}}
            sns.heatmap(cells, annot=True, fmt="z.2f", annot_kws={"size": 8}, ax=ax, **scale)
            ax.set_xticklabels(ax.get_xticklabels(), rotation=40, ha="right")
    return chart.finished()
