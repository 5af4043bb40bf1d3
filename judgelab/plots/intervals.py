"""Intervals, trends and matrices. A table of intervals has `mean`, `low` and `high`."""

from collections.abc import Callable, Mapping
from itertools import cycle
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
    finish: Callable[[Axes], None],
    ax: Any,
) -> Chart:
    """A panel per table. `draw` gets each hue's rows, its colour, and its place from 0 to 1."""
    named = as_panels(tables)
    table = pd.concat(rows.assign(panel=name) for name, rows in named.items())
    hues = list(table[hue].unique())
    free = cycle(colour for colour in PALETTE if colour not in map(COLOURS.get, hues))
    colours = {kind: COLOURS.get(kind) or next(free) for kind in hues}
    with style():
        chart = Canvas(ax, table, 3.5 + size[0] * len(named), size[1], title)
        grid = chart.panels(1, len(named), sharex=True, sharey=True)[0]
        for ax, (name, rows) in zip(grid, named.items(), strict=True):
            ax.set_title(name)
            if rows["mean"].isna().all():
                leave_empty(ax)
                continue
            for n, kind in enumerate(hues):
                draw(ax, rows[rows[hue] == kind], colours[kind], (n + 0.5) / len(hues))
            finish(ax)
        keys = [Line2D([], [], marker="o", color=colours[kind], label=kind) for kind in hues]
        marked = {line.get_label(): line for ax in grid for line in ax.lines}
        keys += [line for name, line in marked.items() if not str(name).startswith("_")]
        if keys:
            chart.legend(handles=keys)
    return chart.finished()


def _mark(line: Callable, marks: Marks) -> None:
    for (name, value), dash in zip((marks or {}).items(), ("--", ":", "-."), strict=False):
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
    ax: Any = None,
) -> Chart:
    """A line for each value of `rows`, with a dot and a bar for each `hue`.

    A task keeps one line if it is weak in some panels only. Its dots are hollow in those.
    """
    whole = pd.concat(as_panels(tables).values())
    names = {name: str(name).removesuffix(" (weak)") for name in whole[rows].unique()}
    lines = {line: [n for n in names if names[n] == line] for line in names.values()}
    places = {name: list(lines).index(line) for name, line in names.items()}
    ticks = [f"{line} (weak if hollow)" if n[1:] else n[0] for line, n in lines.items()]

    def draw(ax: Axes, part: pd.DataFrame, colour: Any, shift: float) -> None:
        y = part[rows].map(places).astype(float) + 0.7 * (shift - 0.5)
        ax.hlines(y, part.low, part.high, color=colour)
        ax.plot(part["mean"], y, "o", color=colour)
        weak = part[rows].astype(str).str.endswith(" (weak)")
        ax.plot(part["mean"][weak], y[weak], "o", color="white", ms=3.5)

    def finish(ax: Axes) -> None:
        _mark(ax.axvline, marks)
        for n in range(1, len(lines), 2):
            ax.axhspan(n - 0.5, n + 0.5, color="0.96", zorder=0)
        ax.set_yticks(range(len(lines)), ticks)
        ax.set(xlabel=label, ylim=(len(lines) - 0.5, -0.5))
        ax.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        ax.xaxis.set_major_formatter(f"{{x:{style}}}")

    height = 1.5 + len(lines) * (0.15 + 0.13 * whole[hue].nunique())
    return _panels(tables, hue, (4, max(2.6, height)), title, draw, finish, ax)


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
    ax: Any = None,
) -> Chart:
    """A line over `x` for each `hue`, with its band. `marks` are heights, and `at` places."""

    def draw(ax: Axes, part: pd.DataFrame, colour: Any, _: float) -> None:
        ax.plot(part[x], part["mean"], marker="o", ms=4, color=colour)
        ax.fill_between(part[x], part.low, part.high, color=colour, alpha=0.2, lw=0)
        if len(part) == 1:
            ax.vlines(part[x], part.low, part.high, color=colour)

    def finish(ax: Axes) -> None:
        _mark(ax.axhline, marks)
        for name, place in (at or {}).items():
            ax.axvline(place, color="0.35", ls=":", lw=1.2, label=name)
        ax.set(xlabel=x, ylabel=label)
        if log:
            ticks = sorted(set(pd.concat(as_panels(tables).values())[x]))
            ax.set_xscale("log")
            ticks = ticks[:: 1 + len(ticks) // 8]
            ax.set_xticks(ticks, [f"{tick:,g}" for tick in ticks])
            ax.minorticks_off()
        ax.label_outer()

    return _panels(tables, hue, (4, 3.6), title, draw, finish, ax)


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
