"""Patch several heads and MLPs at once, while others are frozen at their corrupt outputs.

    effect = (patched - corrupt) / (clean - corrupt)

The part of a group's effect that freezing some nodes takes away is what passed through them.
"""

from collections.abc import Hashable, Iterable, Mapping

import pandas as pd

from judgelab.errors import JudgelabError
from judgelab.judges.interventions import Intervention
from judgelab.judges.judge import Judge
from judgelab.judges.readout import Metric, effect_columns
from judgelab.judges.token_pair import TokenPair
from judgelab.methods.sites import Groups, Node, checked_nodes, site_of
from judgelab.sweep.driver import Runner
from judgelab.sweep.pairs import LABELS, Method, Rows, SomePairs, sweep


def _sources(pair: TokenPair, at: str) -> dict[int, int]:
    """Each patched position's clean one."""
    last = len(pair.corrupt) - 1
    if at == "last":
        return {last: len(pair.clean) - 1}
    return {
        p: match for p in range(pair.first, last) if (match := pair.counterparts[p]) is not None
    }


def patch(
    judge: Judge,
    pairs: SomePairs,
    groups: Mapping[Hashable, Iterable[Node]],
    at: str = "last",
    *,
    frozen: Iterable[Node] = (),
    metric: Metric = None,
    engine: str | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """One row per pair and named `group` of nodes, which get their clean outputs together.

    `at` is "last", or "before": every position from the first difference on, but the last.
    `frozen` nodes keep their corrupt output at the last position, unless they are patched there.
    """
    if at not in ("last", "before"):
        raise JudgelabError(f"Use at='last' or 'before', not {at!r}.")
    named = Groups(groups, [])
    lists = [checked_nodes(judge, nodes) for nodes in named.members]
    held = checked_nodes(judge, frozen)
    lowest = min((site_of(node).layer for nodes in lists for node in nodes), default=0)

    def compute(runner: Runner, pair: TokenPair) -> Rows:
        sources = _sources(pair, at)
        sites = [site_of(node, len(pair.corrupt) - 1) for node in held]
        sites = [site for site in sites if site.layer >= lowest]  # no patch changes the others
        starts = min(sources.values(), default=None), min(sources, default=None)
        clean, corrupt, contrast = runner.read_pair(pair, *starts)
        variants = []
        for nodes in lists:
            values = {site: corrupt.at(site) for site in sites}
            for position, source in sources.items():
                values |= {site_of(n, position): clean.at(site_of(n, source)) for n in nodes}
            variants.append([Intervention(site, "replace", x) for site, x in values.items()])
        shifts = runner.engine.defer(pair.corrupt, variants, pair.readout)
        columns = {"group": range(len(lists))} | contrast.baseline()
        return lambda: pd.DataFrame(columns | contrast.patched(shifts()))

    settings = {"version": 1, "groups": lists, "at": at, "frozen": held}
    method = Method("patch", settings, ["group", "patched"], compute)
    rows = sweep(method, judge, pairs, metric, 0, engine, progress)
    return rows[LABELS].assign(group=rows.group.map(named.names), **effect_columns(rows))
