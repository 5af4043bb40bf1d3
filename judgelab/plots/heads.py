"""Figures of attention heads."""

from collections.abc import Iterable
from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib import colormaps

from judgelab.methods.bootstrap import summarise
from judgelab.methods.effects import mean_effect
from judgelab.plots.chart import (
    PALETTE,
    Canvas,
    Chart,
    Tables,
    as_panels,
    leave_empty,
    style,
    titled,
)

_SCALE = "effect (white: interval spans 0)"
_COLUMNS = 110
"""Characters in a line of text."""


def head_map(
    knockouts: Tables, title: str = "", *, one_scale: bool = True, ax: Any = None
) -> Chart:
    """The pooled effect by layer and head, with a panel per table. They share `one_scale`, or not.

    A cell whose interval spans 0 is left blank, and does not set the scale.
    """
    named = as_panels(knockouts)
    verbs = {"removing" if "exact" in rows else "patching" for rows in named.values()}
    title = title or f"Effect of {' or '.join(sorted(verbs))} one head"
    means = {}
    for name, rows in named.items():
        cells = summarise(mean_effect(rows, ["layer", "head"])).rename(columns={"mean": "effect"})
        means[name] = cells.assign(shown=cells.effect.mask((cells.low <= 0) & (cells.high >= 0)))
    table = pd.concat(rows.assign(panel=name) for name, rows in means.items())
    with style():
        height = 1.9 + 0.14 * max(10, table["head"].nunique())
        chart = Canvas(ax, table, 3 + 4 * len(means), height, titled(title, knockouts))
        grid = chart.panels(1, len(means))[0]
        for ax, (name, rows) in zip(grid, means.items(), strict=True):
            ax.set_title(name)
            if rows.effect.isna().all():
                leave_empty(ax)
                continue
            cells = rows.pivot(index="head", columns="layer", values="shown")
            ticks = {"xticklabels": 1 + cells.shape[1] // 12, "yticklabels": 1 + len(cells) // 12}
            limit = (table if one_scale else rows).shown.abs().fillna(0).max() or 1
            scale = {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit, "cbar": not one_scale}
            sns.heatmap(cells, ax=ax, cbar_kws={"label": _SCALE}, **scale, **ticks)
            ax.tick_params(rotation=0)
        if one_scale:
            chart.colorbar(label=_SCALE)
    return chart.finished()


def agreement(
    table: pd.DataFrame, x: str, y: str, title: str, hue: str | None = None, *, ax: Any = None
) -> Chart:
    """Two measurements against each other. On the dashed line they agree.

    In a table of heads, the three farthest out are named as layer.head.
    """
    with style():
        chart = Canvas(ax, table, 6.5, 4.2, title)
        ax = chart.axes()
        if table[[x, y]].dropna().empty:
            leave_empty(ax)
            return chart.finished()
        ax.axline((0, 0), slope=1, color="0.6", ls="--", lw=1)
        colours = {"palette": PALETTE[: table[hue].nunique()]} if hue else {"color": PALETTE[0]}
        sns.scatterplot(table, x=x, y=y, hue=hue, ax=ax, **colours)
        farthest = (table[x].abs() + table[y].abs()).nlargest(3 if "head" in table else 0).index
        for row in table.loc[farthest].to_dict("records"):
            name = f"{row['layer']}.{row['head']}"
            ax.annotate(name, (row[x], row[y]), (5, -3), textcoords="offset points")
        ax.margins(0.1)
        if hue:
            ax.legend(title=None)
    return chart.finished()


def attention_on_text(
    attention: pd.DataFrame, heads: Iterable[tuple[int, int]], tokens: int = 60, *, ax: Any = None
) -> Chart:
    """The corrupt prompt's last `tokens`, shaded by each head's attention from the last one."""
    corrupt = attention[attention.side == "corrupt"]
    panels = {(n, h): corrupt[(corrupt.layer == n) & (corrupt["head"] == h)] for n, h in heads}
    table = pd.concat([corrupt[:0], *(rows[-tokens:] for rows in panels.values())])
    lines = 1 + corrupt.drop_duplicates("position").token[-tokens:].str.len().sum() // (
        _COLUMNS - 12
    )
    title = titled("Where the last position looks; the edit is boxed", attention)
    with style():
        height = 0.5 + max(1, len(panels)) * (0.45 + 0.24 * lines)
        chart = Canvas(
            ax, table[["layer", "head", "position", "token", "weight"]], 10.5, height, title
        )
        grid = chart.panels(max(1, len(panels)))[:, 0]
        for ax in grid:
            ax.set(xlim=(0, _COLUMNS), ylim=(lines, 0))
            ax.set_axis_off()
        if not panels:
            leave_empty(grid[0])
        for ax, ((layer, head), rows) in zip(grid, panels.items(), strict=False):
            shown = rows[1:][-tokens:]
            line = 0
            column = 0
            ax.set_title(
                f"Layer {layer}, head {head}: {shown.weight.sum():.0%} on these tokens (darkest: "
                f"{shown.weight.max():.0%}), and {rows.weight.iloc[0]:.0%} on the prompt's first",
                loc="left",
            )
            for row in shown.itertuples():
                text = row.token.replace("\n", "↵")
                if column + len(text) > _COLUMNS:
                    line = line + 1
                    column = 0
                shade = colormaps["Oranges"](0.65 * row.weight / max(shown.weight.max(), 1e-9))
                edge = "black" if row.on_edit else "none"
                ax.barh(line + 0.5, len(text), 0.86, column, color=shade, edgecolor=edge)
                place = column + len(text) / 2, line + 0.55
                ax.text(
                    *place, text, family="DejaVu Sans Mono", size=11.1, ha="center", va="center"
                )
                column += len(text)
    return chart.finished()
