"""Causal tracing: in the corrupt run, put back one component's clean output at one position.

    effect = (patched - corrupt) / (clean - corrupt)

`metrics.py` defines the measures and the filters.
"""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from itertools import product

import numpy as np
import pandas as pd

from judgelab.corpus.pairs import Pair
from judgelab.errors import JudgelabError
from judgelab.judges.interventions import COMPONENTS, Intervention, Site
from judgelab.judges.judge import Judge
from judgelab.judges.readout import METRICS, Contrast, dropped_by_both, effect_columns
from judgelab.methods.alignment import anchors, counterparts
from judgelab.sweep.driver import LABELS, Method, Rows, Runner, sweep

_PLACE = ["layer", "component", "anchor", "offset", "on_edit"]
_COLUMNS = [*_PLACE, *(f"patched_{metric}" for metric in METRICS), "same_length"]


@dataclass(frozen=True)
class _Tracer:
    at: str
    width: int
    layers: list[int]
    components: list[str]
    min_gap: float

    def __call__(self, runner: Runner, pair: Pair) -> Rows:
        clean, corrupt = runner.judge.prompts(pair)
        last, edited = len(corrupt.ids) - 1, anchors(pair, clean, corrupt)
        if self.at == "last":
            places = [(last, 0)]
            partner: dict[int, int | None] = {last: len(clean.ids) - 1}
        else:
            places = [(a, n) for a in edited for n in range(self.width) if a + n <= last]
            matches = counterparts(clean.ids, corrupt.ids)
            partner = {a + n: matches[a + n] for a, n in places}
        sources = {position: match for position, match in partner.items() if match is not None}
        before = runner.read_clean(clean, min(sources.values(), default=len(clean.ids) - 1))
        after = runner.engine.read(corrupt.ids, min(sources, default=last))
        contrast = Contrast(runner.judge, before.logits, after.logits)
        baseline = contrast.baseline() | {"same_length": len(clean.ids) == len(corrupt.ids)}
        if not places or dropped_by_both(baseline, self.min_gap):
            return pd.DataFrame([dict.fromkeys(_COLUMNS, np.nan) | baseline])

        # Windows overlap, so each site is patched once and then listed under every anchor.
        sites = [Site(*site) for site in product(self.layers, self.components, sources)]
        twins = product(self.layers, self.components, sources.values())
        donors = [before.at(Site(*twin)) for twin in twins]
        variants = [[Intervention(s, "replace", d)] for s, d in zip(sites, donors, strict=True)]
        shifts = runner.engine.defer(corrupt.ids, variants)
        numbers = {(site.layer, site.component, site.position): n for n, site in enumerate(sites)}
        places_of = list(product(places, self.layers, self.components))
        listed = [numbers.get((layer, part, a + n), -1) for (a, n), layer, part in places_of]
        cells = [
            (layer, COMPONENTS.index(part), a, n, a + n in edited)
            for (a, n), layer, part in places_of
        ]

        def rows() -> pd.DataFrame:
            patched = contrast.patched(shifts())
            columns = dict(zip(_PLACE, np.array(cells, float).T, strict=True))
            columns |= {name: np.append(x, np.nan)[listed] for name, x in patched.items()}
            return pd.DataFrame(columns | baseline)

        return rows


def trace(
    judge: Judge,
    pairs: Iterable[Pair] | Pair,
    at: str = "last",
    *,
    metric: str = "expected",
    min_gap: float = 0.05,
    width: int = 6,
    layers: Iterable[int] | None = None,
    components: Iterable[str] = COMPONENTS,
    engine: str | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """One row per pair and site, with the metric's `clean`, `corrupt` and `patched` values.

    `at="last"` patches each prompt's last position. `at="window"` patches, one at a time, the
    `width` positions from each edited token on: `anchor` is that token's place in the corrupt
    prompt, and `on_edit` says whether the patched position is itself edited. An inserted token
    has no clean output, so its effect is NaN. `layers` and `components` narrow the sweep.
    """
    chosen = sorted({int(layer) for layer in (range(judge.layers) if layers is None else layers)})
    parts = sorted({components} if isinstance(components, str) else set(components))
    if at not in ("last", "window") or width < 1:
        raise JudgelabError(f"Use at='last' or 'window' and a width from 1, not {at!r}, {width}.")
    if not chosen or chosen[0] < 0 or chosen[-1] >= judge.layers:
        raise JudgelabError(f"Choose layers from 0 to {judge.layers - 1}, not {chosen}.")
    if not parts or not set(parts) <= set(COMPONENTS):
        raise JudgelabError(f"Choose components from 'attn' and 'mlp', not {parts}.")
    tracer = _Tracer(at, width if at == "window" else 1, chosen, parts, float(min_gap))
    method = Method(f"trace-{at}", {"version": 1, **asdict(tracer)}, _COLUMNS, tracer)
    rows = sweep(method, judge, pairs, metric, min_gap, engine, progress)

    rows = _without(rows, rows.layer.isna(), "the summaries are the same")
    if at == "window" and metric == "logit_diff" and min_gap:
        rows = _without(rows, ~rows.same_length.astype(bool), "the prompts differ in length")
    table = rows[LABELS + _PLACE].astype(dict.fromkeys(_PLACE, int) | {"on_edit": bool})
    table["component"] = table.component.map(dict(enumerate(COMPONENTS))).astype(str)
    return table.assign(**effect_columns(rows, metric)).reset_index(drop=True)


def _without(rows: pd.DataFrame, unwanted: pd.Series, reason: str) -> pd.DataFrame:
    if unwanted.any():
        rows.attrs["dropped"][reason] = rows.pair_id[unwanted].nunique()
    return rows[~unwanted]
