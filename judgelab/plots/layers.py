"""Figures by layer and by attack."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any, TypeAlias

import pandas as pd
import seaborn as sns
from matplotlib.ticker import MaxNLocator, PercentFormatter

from judgelab.methods.bootstrap import resample, summarise
from judgelab.methods.effects import in_points, mean_effect
from judgelab.plots.chart import (
    COLOURS,
    COMPONENTS,
    PALETTE,
    Canvas,
    Chart,
    Tables,
    as_panels,
    leave_empty,
    style,
    titled,
)
from judgelab.study import stages

RAW = "patched - corrupt"
Place: TypeAlias = float | Mapping[str, float]
Marks = Mapping[str, Place] | None


def _by_panel(place: Place, tables: Mapping[str, Any]) -> Mapping[str, float]:
    return place if isinstance(place, Mapping) else {next(iter(tables)): place}


def curves(
    panels: Mapping[str, Mapping[str, pd.DataFrame]],
    title: str,
    label: str,
    marks: Marks = None,
    ax: Any = None,
    **axes: Any,
) -> Chart:
    """A panel per key, with a line per named frame of draws by layer.

    A mark is a layer of the first panel, or a dict from panel to layer.
    """
    table = pd.concat(
        summarise(draws.rename_axis(columns="layer")).assign(panel=panel, line=name)
        for panel, lines in panels.items()
        for name, draws in lines.items()
    )[["panel", "line", "layer", "mean", "low", "high"]]
    with style():
        chart = Canvas(ax, table, 3 + 4 * len(panels), 3.6, title)
        grid = chart.panels(1, len(panels), sharey=True)[0]
        for ax, (panel, lines) in zip(grid, panels.items(), strict=True):
            ax.set(title=panel)
            drawn = table[table.panel == panel].dropna(subset="mean")
            if drawn.empty:
                leave_empty(ax)
                continue
            if drawn["mean"].min() < 0:
                ax.axhline(0, color="0.85", lw=1)
            shades = sns.color_palette("Set1", len(lines))
            for name, shade, marker in zip(lines, shades, cycle("osD^vP"), strict=False):
                rows = drawn[drawn.line == name]
                colour = COLOURS.get(name, shade)
                line = {"color": colour, "marker": marker, "ms": 5, "label": name, "legend": False}
                sns.lineplot(rows, x="layer", y="mean", ax=ax, **line)
                ax.fill_between(rows.layer, rows.low, rows.high, color=colour, alpha=0.2, lw=0)
            for (name, place), dash in zip((marks or {}).items(), ("--", ":", "-."), strict=False):
                layer = _by_panel(place, panels).get(panel)
                if layer is not None and pd.notna(layer):
                    ax.axvline(layer, color="0.35", ls=dash, lw=1.2, label=name)
            ax.set(xlabel="layer", ylabel=label, **axes)
            if ax.get_yscale() == "log":  # the default labels are TeX, which our style leaves raw
                ax.yaxis.set_major_formatter("{x:.0e}")
                ax.yaxis.set_minor_formatter("")
            ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        first = next((ax for ax in grid if ax.lines), grid[0])
        first.tick_params(labelleft=bool(first.lines))
        first.yaxis.label.set_visible(True)
        handles, names = first.get_legend_handles_labels()
        if handles:
            chart.legend(handles, names)
    return chart.finished()


def _in_points(effects: Tables) -> Tables:
    return {name: in_points(table) for name, table in as_panels(effects).items()}


def effects_by_layer(
    effects: Tables, boundary: Place | None = None, raw: bool = False, *, ax: Any = None
) -> Chart:
    """The pooled effect of each component. A dict of tables gives a panel each.

    `raw` draws patched - corrupt, which is not divided by the gap.
    """
    effects = _in_points(effects) if raw else effects
    panels = {
        panel: {
            name: mean_effect(table[table.component == part], "layer")
            for part, name in COMPONENTS.items()
            if table.empty or part in set(table.component)
        }
        for panel, table in as_panels(effects).items()
    }
    layers = {} if boundary is None else _by_panel(boundary, panels)
    marks = {"boundary": {panel: layer - 0.5 for panel, layer in layers.items()}}
    label = RAW if raw else "share of the gap"
    return curves(panels, titled("Effect of one patch, by layer", effects), label, marks, ax)


def lens_by_layer(lens: Tables, marks: Marks = None, *, ax: Any = None) -> Chart:
    """The lens probability of each rating on the corrupt prompts, and of all together."""
    panels = {}
    for panel, table in as_panels(lens).items():
        ratings = table[table.side == "corrupt"].groupby("rating")
        panels[panel] = {
            r if isinstance(r, str) else f"digit {r}": resample(rows, "prob", "layer")
            for r, rows in ratings
        }
        panels[panel]["any of them"] = stages.token_mass(table)
    title = titled("What the lens reads on the corrupt prompts", lens)
    return curves(panels, title, "mean probability", marks, ax)


def ratings_by_layer(lens: pd.DataFrame, marks: Marks = None, *, ax: Any = None) -> Chart:
    """The lens's expected rating for the clean and the corrupt prompts."""
    ratings = stages.lens_ratings(lens)
    lines = {
        s: resample(ratings[ratings.side == s], "expected", "layer") for s in ("clean", "corrupt")
    }
    return curves({"": lines}, titled("Where the ratings part", lens), "expected rating", marks, ax)


def heatmap(
    effects: Tables,
    rows: str = "offset",
    title: str = "Effect of one patch",
    raw: bool = False,
    *,
    ax: Any = None,
) -> Chart:
    """The pooled effect by layer and `rows` (any column), with a panel per component and table."""
    named = as_panels(_in_points(effects) if raw else effects)
    table = pd.concat(
        mean_effect(part, ["component", rows, "layer"])
        .iloc[0]
        .reset_index(name="effect")
        .assign(panel=name)
        for name, part in named.items()
    )
    parts = [part for part in COMPONENTS if part in set(table.component)] or ["mlp"]
    limit = table.effect.abs().max() if table.effect.abs().max() > 0 else 1
    with style():
        height = 0.5 + len(named) * (1.1 + 0.24 * max(4, table[rows].nunique()))
        chart = Canvas(ax, table, 3 + 4 * len(parts), min(height, 30), titled(title, effects))
        grid = chart.panels(len(named), len(parts))
        for name, line in zip(named, grid, strict=True):
            for part, ax in zip(parts, line, strict=True):
                cells = table[(table.panel == name) & (table.component == part)]
                if cells.effect.isna().all():
                    leave_empty(ax)
                else:
                    cells = cells.pivot(index=rows, columns="layer", values="effect")
                    scale = {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit, "cbar": False}
                    ticks = {
                        "xticklabels": max(1, cells.shape[1] // 6),
                        "yticklabels": ax is line[0],
                    }
                    sns.heatmap(cells, ax=ax, **scale, **ticks)
                    ax.set_facecolor("0.75")  # a cell with no value
                    ax.tick_params(rotation=0)
                ax.set_title((f"{name}: " if name else "") + COMPONENTS[part])
                ax.set_ylabel(rows if ax is line[0] else "")
        chart.colorbar(label=RAW if raw else "share of the gap", aspect=25)
    return chart.finished()


def scores_by_attack(scores: pd.DataFrame, *, ax: Any = None) -> Chart:
    """Each attack's mean ratings, and how often the clean summary rates higher."""
    wider = scores.assign(right=scores.clean > scores.corrupt)
    table = pd.concat(
        summarise(resample(wider, value, "attack")).assign(value=value)
        for value in ("clean", "corrupt", "right")
    )
    with style():
        height = min(1.6 + 0.3 * scores.attack.nunique(), 30)
        chart = Canvas(ax, table, 11, height, titled("Ratings by kind of edit", scores))
        ratings, right = chart.panels(1, 2, sharey=True)[0]
        for value, rows in table.groupby("value"):
            ax, colour = (right, PALETTE[0]) if value == "right" else (ratings, COLOURS[str(value)])
            label = None if value == "right" else value
            dots = {"color": colour, "label": label, "s": 110 if value == "clean" else 40}
            sns.scatterplot(rows, x="mean", y="attack", legend=False, ax=ax, **dots)
            ax.hlines(rows.attack, rows.low, rows.high, color=colour)
            ax.grid(axis="y", color="0.92")
            ax.set(axisbelow=True, ylabel="")
        ratings.set(xlabel="mean expected rating")
        right.set(xlabel="clean summary rated higher", xlim=(0, 1.02))
        right.axvline(0.5, color="0.35", ls="--", lw=1.2, label="chance")
        right.xaxis.set_major_formatter(PercentFormatter(1))
        keys = [key for ax in (ratings, right) for key in ax.get_legend_handles_labels()[0]]
        chart.legend(handles=keys)
    return chart.finished()
