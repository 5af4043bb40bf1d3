"""A circuit as a drawing, and a picker of its size."""

from collections import defaultdict
from collections.abc import Mapping
from functools import reduce
from operator import and_
from typing import Any

import ipywidgets as w
import numpy as np
import pandas as pd
from matplotlib.collections import LineCollection
from matplotlib.ticker import MaxNLocator

from judgelab.circuits.circuit import Circuit
from judgelab.circuits.graph import ALL, SPANS, turn
from judgelab.circuits.search import mean_scores
from judgelab.errors import JudgelabError
from judgelab.judges.interventions import EMBED, LOGITS, place
from judgelab.plots.chart import COLOURS, PALETTE, Canvas, Chart, leave_empty, style, titled
from judgelab.plots.widgets import (
    Drawn,
    Picker,
    paragraphs,
)
from judgelab.study.prose import Sentences, say

LABELLED = 25
"""The strongest senders, whose names are drawn."""


def circuit(
    found: Circuit, shared: Circuit | None = None, title: str = "A circuit", *, ax: Any = None
) -> Chart:
    """Layers run upward, and spans to the right. Edges whose link is in `shared` stand out.

    Within a span, the heads lie side by side to the left of the MLP. Wider edges score higher.
    """
    links = found.links if shared is None else shared.links
    table = found.table.assign(shared=[edge[:2] in links for edge in found.edges])

    spans = list(SPANS) if found.positions else [ALL]

    def at(node: str, span: str) -> tuple[float, float]:
        head = place(node)[1]
        across = 0.88 if head is None else 0.08 + 0.64 * head / max(1, found.heads - 1)
        height = {EMBED: -1.5, LOGITS: found.layers + 1}.get(node, turn(node))
        return spans.index(span) + (0.5 if node in (EMBED, LOGITS) else across), height

    with style():
        chart = Canvas(ax, table, 10.5, 6.2, title)
        ax = chart.axes()
        if table.empty:
            leave_empty(ax, "no path of edges leads from the embedding to the logits")
            return chart.finished()
        for n in range(1, len(spans), 2):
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
        sent = table.assign(score=table.score.abs()).groupby(["sender", "source"]).score.sum()
        rows = defaultdict[tuple[str, str], list[str]](list)  # a layer's heads share one label
        for node, span in sent.drop([EMBED], errors="ignore").nlargest(LABELLED).index:
            rows[node.partition(".")[0], span].append(node)
        labels = []
        for (_, span), nodes in rows.items():
            offset = (5, -3) if nodes[0][0] == "m" else (-4, 4)
            text: dict = {"textcoords": "offset points", "size": 8, "zorder": 5}
            text["bbox"] = {"fc": "white", "ec": "none", "alpha": 0.75, "pad": 0.3}
            labels.append(
                ax.annotate(", ".join(sorted(nodes)), at(min(nodes), span), offset, **text)
            )
        ax.set_xticks(np.arange(len(spans)) + 0.5, spans)
        ax.yaxis.set_major_locator(MaxNLocator(integer=True, prune="both"))
        ax.set(xlim=(0, 1.06 * len(spans)), ylim=(-3, found.layers + 2.5), ylabel="layer")
        ax.set_yticks([n for n in ax.get_yticks() if 0 <= n < found.layers])
        chart.legend()
        _thin_out(labels)
    return chart.finished()


def _thin_out(labels: list) -> None:
    """Remove each label that would print over an earlier one."""
    boxes: list[Any] = []
    for label in labels[:1]:
        label.figure.draw_without_rendering()
    for label in labels:
        if (box := label.get_window_extent()).count_overlaps(boxes):
            label.remove()
        else:
            boxes.append(box)


def _arcs(ends: np.ndarray) -> list[np.ndarray]:
    """Curves between the ends, so that edges along one line do not hide each other."""
    t = np.linspace(0, 1, 16)[:, None]
    arcs = []
    for start, stop in ends:
        run, rise = stop - start
        middle = (start + stop) / 2
        if not (run or rise):  # a head that fetches within its own span
            arcs.append(start + np.hstack([0.03 * np.sin(6.3 * t), 0.3 * (1 - np.cos(6.3 * t))]))
            continue
        bend = middle + np.array([0.07 * np.sqrt(rise) * (not run), 0.5 * run * (not rise)])
        arcs.append((1 - t) ** 2 * start + 2 * t * (1 - t) * bend + t**2 * stop)
    return arcs


def circuit_picker(scores: Mapping[str, pd.DataFrame]) -> Picker | Sentences:
    """For two formats' edge scores: either one's circuit at a size, and what the other shares."""
    if any(table.empty for table in scores.values()):
        return say("No pair passes the filters, so there is nothing to pick.")
    searches = {name: mean_scores(table) for name, table in scores.items()}

    def draw(format: str, edges: int) -> Drawn:
        found = {name: search(means, edges).pruned() for name, (search, means) in searches.items()}
        own = found[format]
        shared = reduce(and_, found.values())
        if not own:
            raise JudgelabError(
                f"No path from the embedding is among these {edges} edges. Add more."
            )
        title = titled(f"The {format} circuit, searched to {edges} edges", scores)
        return circuit(own, shared, title), paragraphs(
            f"{len(own)} edges reach from the embedding, and {len(own) - len(own - shared)} of "
            f"them have their link in the other format's circuit too."
        )

    return Picker(
        draw,
        format=w.Dropdown(options=list(scores), description="format"),
        edges=w.IntSlider(200, 10, 2000, 10, description="edges", continuous_update=False),
    )
