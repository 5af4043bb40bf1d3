"""Intervals, trends, matrices and circuits. A table of intervals has `mean`, `low` and `high`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from judgelab.engine.edges import EMBED, LOGITS, SPANS, place, turn
from judgelab.methods.circuit import Circuit
from judgelab.views.chart import COLOURS, PALETTE, Chart, style
from judgelab.views.panels import Tables, as_panels, leave_empty

Marks = Mapping[str, float] | None


def _panels(
    tables: Tables,
    hue: str,
    size: tuple[float, float],
    title: str,
    draw: Callable[[Axes, pd.DataFrame, Any, float], None],
    finish: Callable[[Axes], None],
) -> Chart:
    """A panel per table. `draw` gets each hue's rows, its colour, and its place from 0 to 1."""
    named = as_panels(tables)
    table = pd.concat(rows.assign(panel=name) for name, rows in named.items())
    hues = list(table[hue].unique())
    with style():
        chart = Chart(table, 3.5 + size[0] * len(named), size[1], title)
        grid = chart.subplots(1, len(named), sharex=True, sharey=True, squeeze=False)[0]
        for ax, (name, rows) in zip(grid, named.items(), strict=True):
            ax.set_title(name)
            if rows["mean"].isna().all():
                leave_empty(ax)
                continue
            for n, kind in enumerate(hues):
                draw(ax, rows[rows[hue] == kind], PALETTE[n % 10], (n + 0.5) / len(hues))
            finish(ax)
        keys = [
            Line2D([], [], marker="o", color=PALETTE[n % 10], label=k) for n, k in enumerate(hues)
        ]
        marked = {line.get_label(): line for ax in grid for line in ax.lines}
        keys += [line for name, line in marked.items() if not str(name).startswith("_")]
        if keys:
            chart.legend(handles=keys, loc="outside right center")
    return chart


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
    return _panels(tables, hue, (4, max(2.6, height)), title, draw, finish)


def trend(
    tables: Tables, x: str, hue: str, title: str, label: str, marks: Marks = None, log: bool = False
) -> Chart:
    """A line over `x` for each `hue`, with its band."""

    def draw(ax: Axes, part: pd.DataFrame, colour: Any, _: float) -> None:
        ax.plot(part[x], part["mean"], marker="o", ms=4, color=colour)
        ax.fill_between(part[x], part.low, part.high, color=colour, alpha=0.2, lw=0)
        if len(part) == 1:
            ax.vlines(part[x], part.low, part.high, color=colour)

    def finish(ax: Axes) -> None:
        _mark(ax.axhline, marks)
        ax.set(xlabel=x, ylabel=label)
        if log:
            ticks = sorted(set(pd.concat(as_panels(tables).values())[x]))
            ax.set_xscale("log")
            ax.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
            ax.minorticks_off()
        ax.label_outer()

    return _panels(tables, hue, (4, 3.6), title, draw, finish)


def two_formats(texts: pd.DataFrame, x: str, y: str, title: str) -> Chart:
    """Each text's rating in two formats, from 0 to 1, with a panel per task."""
    tasks = list(texts.task.unique())
    with style():
        chart = Chart(texts[["task", "side", x, y]], 1.5 + 2.1 * len(tasks), 3, title)
        grid = chart.subplots(1, len(tasks), sharex=True, sharey=True, squeeze=False)[0]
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
        chart.legend(*grid[0].get_legend_handles_labels(), loc="outside right center")
    return chart


def matrix(cells: pd.DataFrame, title: str, label: str) -> Chart:
    """A square table of numbers up to 1, each written in its cell."""
    with style():
        table = cells.rename_axis(index=None, columns=None).reset_index(names="row")
        chart = Chart(table, max(7, 3.5 + 0.5 * len(cells)), 2.2 + 0.4 * len(cells), title)
        ax = chart.subplots()
        if cells.isna().all(axis=None):
            leave_empty(ax)
        else:
            scale = {"cmap": "Blues", "vmin": 0, "vmax": 1, "cbar_kws": {"label": label}}
            sns.heatmap(cells, annot=True, fmt="z.2f", annot_kws={"size": 8}, ax=ax, **scale)
            ax.set_xticklabels(ax.get_xticklabels(), rotation=40, ha="right")
    return chart


def circuit(found: Circuit, shared: Circuit | None = None, title: str = "A circuit") -> Chart:
    """Layers run upward, and spans to the right. Edges whose link is in `shared` stand out.

    Within a span, the heads lie side by side to the left of the MLP. Wider edges score higher.
    """
    links = found.links if shared is None else shared.links
    table = found.table.assign(shared=[edge[:2] in links for edge in found.edges])

    def at(node: str, span: str) -> tuple[float, float]:
        head = place(node)[1]
        across = 0.88 if head is None else 0.08 + 0.64 * head / max(1, found.heads - 1)
        height = {EMBED: -1.5, LOGITS: found.layers + 1}.get(node, turn(node))
        return SPANS.index(span) + (0.5 if node in (EMBED, LOGITS) else across), height

    with style():
        chart = Chart(table, 10.5, 6.2, title)
        ax = chart.subplots()
        if table.empty:
            leave_empty(ax, "no path of edges leads from the embedding to the logits")
            return chart
        for n in (1, 3):
            ax.axvspan(n, n + 1, color="0.96", zorder=0)
        ends = np.array([(at(e.sender, e.source), at(e.receiver, e.target)) for e in found.edges])
        widths = 0.3 + 3 * np.sqrt(table.score.abs() / (table.score.abs().max() or 1))
        kinds = [("in this format only", False, "0.65"), ("in both formats", True, PALETTE[4])]
        for name, flag, colour in kinds if shared is not None else [("edge", True, PALETTE[4])]:
            chosen = (table.shared == flag).to_numpy()
            lines = LineCollection(_arcs(ends[chosen]), color=colour, alpha=0.6, label=name)
            lines.set_linewidth(widths[chosen].tolist() or 1)
            ax.add_collection(lines)
        spots = {end for e in found.edges for end in ((e.sender, e.source), (e.receiver, e.target))}
        for letter, name, marker in (("a", "attention", "o"), ("m", "MLP", "s")):
            x, y = np.reshape(
                [at(*spot) for spot in sorted(spots) if spot[0][0] == letter], (-1, 2)
            ).T
            label = "head" if letter == "a" else name
            ax.scatter(x, y, s=22, color=COLOURS[name], marker=marker, label=label, zorder=3)
        for node, span in sorted(spot for spot in spots if spot[0] in (EMBED, LOGITS)):
            box = {"boxstyle": "round", "fc": "white", "ec": "0.3"}
            ax.text(*at(node, span), node, ha="center", va="center", bbox=box, zorder=4)
        ax.set_xticks(np.arange(len(SPANS)) + 0.5, SPANS)
        ax.yaxis.set_major_locator(MaxNLocator(integer=True, prune="both"))
        ax.set(xlim=(0, len(SPANS) + 0.25), ylim=(-3, found.layers + 2.5), ylabel="layer")
        ax.set_yticks([n for n in ax.get_yticks() if 0 <= n < found.layers])
        chart.legend(loc="outside right center")
    return chart


def _arcs(ends: np.ndarray) -> list[np.ndarray]:
    """Curves between the ends, so that edges along one line do not hide each other."""
    t = np.linspace(0, 1, 16)[:, None]
    arcs = []
    for start, stop in ends:
        (run, rise), middle = stop - start, (start + stop) / 2
        if not (run or rise):  # a head that fetches within its own span
            arcs.append(start + np.hstack([0.03 * np.sin(6.3 * t), 0.3 * (1 - np.cos(6.3 * t))]))
            continue
        bend = middle + np.array([0.07 * np.sqrt(rise) * (not run), 0.5 * run * (not rise)])
        arcs.append((1 - t) ** 2 * start + 2 * t * (1 - t) * bend + t**2 * stop)
    return arcs
