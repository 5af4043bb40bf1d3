"""Activation patching (causal tracing): in the corrupt run, put back one clean activation.

    effect = (patched - corrupt) / (clean - corrupt)

`judges/readout.py` defines the metrics and the filters.
"""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd

from judgelab.errors import JudgelabError
from judgelab.judges.interventions import COMPONENTS, Intervention, Site
from judgelab.judges.judge import Judge
from judgelab.judges.readout import Metric, effect_columns
from judgelab.judges.token_pair import TokenPair
from judgelab.methods.sites import checked_layers, with_heads
from judgelab.sweep.driver import Runner
from judgelab.sweep.pairs import LABELS, Method, Rows, SomePairs, sweep

TRACED = (*COMPONENTS, "resid", "head")
"""The store holds a component as its place here."""


class Place(NamedTuple):
    """The corrupt prompt's `positions` that one patch covers, as the table names them."""

    anchor: int
    offset: int
    positions: tuple[int, ...]


@dataclass(frozen=True)
class _Tracer:
    at: str
    width: int
    layers: list[int]
    components: list[str]
    min_gap: float

    def places(self, pair: TokenPair) -> list[Place]:
        end = len(pair.corrupt)
        if self.at == "last":
            return [Place(end - 1, 0, (end - 1,))]
        if not pair.edited:
            return []
        if self.at == "edit":
            return [Place(pair.edited[0], 0, tuple(pair.edited))]
        anchors, width = ([pair.first], end) if self.at == "all" else (pair.edited, self.width)
        return [Place(a, n, (a + n,)) for a in anchors for n in range(min(width, end - a))]

    def __call__(self, runner: Runner, pair: TokenPair) -> Rows:
        places = self.places(pair)
        last = len(pair.corrupt) - 1
        sources = {last: len(pair.clean) - 1}  # each patched position's clean one
        if self.at != "last":
            wanted = {position for place in places for position in place.positions}
            sources = {p: match for p in wanted if (match := pair.counterparts[p]) is not None}
        starts = min(sources.values(), default=None), min(sources, default=None)
        before, _, contrast = runner.read_pair(pair, *starts)
        baseline = contrast.baseline() | {"same_length": len(pair.clean) == len(pair.corrupt)}
        if not places or contrast.is_dropped(self.min_gap):
            return pd.DataFrame([baseline])

        parts: list[tuple[str, int | None]] = [(c, None) for c in self.components if c != "head"]
        if "head" in self.components:
            with_heads(runner.judge, before)
            parts += [("head", head) for head in range(runner.judge.heads)]
        # Windows overlap, so each site is patched once and then listed under every anchor.
        numbers: dict[tuple, int] = {}
        headed = runner.judge.layers_with_heads
        variants = list[list[Intervention]]()
        listed = []
        cells = []
        for place, layer, (part, head) in product(places, self.layers, parts):
            if head is not None and layer not in headed:
                continue
            positions = [position for position in place.positions if position in sources]
            if (site := (layer, part, head, place.positions)) not in numbers and positions:
                numbers[site] = len(variants)
                donors = [before.at(Site(layer, part, sources[p], head)) for p in positions]
                patches = zip(positions, donors, strict=True)
                variants.append(
                    [Intervention(Site(layer, part, p, head), "replace", d) for p, d in patches]
                )
            listed.append(numbers.get(site, -1))
            on_edit = place.positions[0] in pair.edited
            cells.append((layer, TRACED.index(part), place.anchor, place.offset, on_edit, head))
        shifts = runner.engine.defer(pair.corrupt, variants, pair.readout)

        def rows() -> pd.DataFrame:
            # The head comes last, and is left out where none is patched.
            columns = dict(zip(self.columns, np.array(cells, float).T, strict=False))
            patched = contrast.patched(shifts())
            columns |= {name: np.append(x, np.nan)[listed] for name, x in patched.items()}
            return pd.DataFrame(columns | baseline)

        return rows

    @property
    def columns(self) -> list[str]:
        place = ["layer", "component", "anchor", "offset", "on_edit"]
        return [*place, "head"] if "head" in self.components else place


def trace(
    judge: Judge,
    pairs: SomePairs,
    at: str = "last",
    *,
    metric: Metric = None,
    min_gap: float = 0.05,
    width: int = 6,
    layers: Iterable[int] | None = None,
    components: Iterable[str] = COMPONENTS,
    engine: str | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """One row per pair and site, with the metric's `clean`, `corrupt` and `patched` values.

    `at` is "last" (the last position), "edit" (all edited tokens at once), "window" (one at a
    time, the `width` positions from each edited token on) or "all" (one at a time, from the first
    difference on). The position is `anchor` + `offset`, and `on_edit` says whether it is edited.
    An inserted token has no clean activation, so its effect is NaN. `components` are any of
    "attn", "mlp", "resid" (a block's output) and "head", which adds a `head` column.
    """
    parts = sorted({components} if isinstance(components, str) else set(components))
    if at not in ("last", "window", "edit", "all") or width < 1:
        raise JudgelabError(
            f"Use at='last', 'window', 'edit' or 'all' and a width from 1, not {at!r}, {width}."
        )
    if not parts or not set(parts) <= set(TRACED):
        raise JudgelabError(f"Choose components from {', '.join(map(repr, TRACED))}, not {parts}.")
    width = int(width) if at == "window" else 1
    tracer = _Tracer(at, width, checked_layers(judge, layers), parts, float(min_gap))
    if parts == ["head"] and set(tracer.layers).isdisjoint(judge.layers_with_heads):
        raise JudgelabError(
            f"{judge.name} has heads in the layers {judge.layers_with_heads} alone."
        )
    columns = [*tracer.columns, "patched", "same_length", "flips"]
    method = Method(f"trace-{at}", {"version": 1, **asdict(tracer)}, columns, tracer)
    rows = sweep(method, judge, pairs, metric, min_gap, engine, progress)

    rows = _without(rows, rows.layer.isna(), "the summaries are the same")
    if at == "window" and metric == "logit_diff" and min_gap:  # the paper's filter, for ratings
        unequal = rows.flips.notna() & ~rows.same_length.astype(bool)
        rows = _without(rows, unequal, "the prompts differ in length")
    types: dict = dict.fromkeys(tracer.columns, int) | {"on_edit": bool}
    if "head" in parts and len(parts) > 1:
        types["head"] = "Int64"
    table = rows[LABELS + tracer.columns].astype(types)
    table["component"] = table.component.map(dict(enumerate(TRACED))).astype(str)
    return table.assign(**effect_columns(rows)).reset_index(drop=True)


def _without(rows: pd.DataFrame, unwanted: pd.Series, reason: str) -> pd.DataFrame:
    if unwanted.any():
        rows.attrs["dropped"][reason] = rows.pair_id[unwanted].nunique()
    return rows[~unwanted]
