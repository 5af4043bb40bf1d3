"""What figures with a panel for each of several tables have in common."""

from collections.abc import Mapping
from typing import TypeAlias

import pandas as pd
from matplotlib.axes import Axes

COMPONENTS = {"attn": "attention", "mlp": "MLP"}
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
