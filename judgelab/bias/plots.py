"""A layer picker over the geometry of cues, and a strength slider that steers live."""

from collections.abc import Callable, Mapping

import ipywidgets as w
import pandas as pd
import seaborn as sns

from judgelab.bias.directions import Direction
from judgelab.plots.chart import COLOURS, PALETTE, Chart, style, titled
from judgelab.plots.widgets import Drawn, Picker, paragraphs, slider
from judgelab.study.prose import Sentences, say


def geometry_picker(
    geometry: pd.DataFrame, directions: Mapping[tuple[str, int, str], Direction], cue: str = ""
) -> Picker | Sentences:
    """For one cue and layer: how far each state moves against its score, and the six cosines."""
    if geometry.empty:
        return say("No cue has test pairs, so there is nothing to pick.")

    def draw(cue: str, layer: int) -> Drawn:
        rows = geometry[(geometry.cue == cue) & (geometry.layer == layer)]
        found = {key[2]: d.vector for key, d in directions.items() if key[:2] == (cue, layer)}
        with style():
            chart = Chart(rows, 10, 3.8, titled(f"{cue} in layer {layer}", geometry))
            left, right = chart.subplots(1, 2, width_ratios=[4, 3])
            left.axhline(0, color="0.85", lw=1)
            for n, name in enumerate(("held-out wording", "seen wording")):
                part = rows[rows.seen == bool(n)]
                left.scatter(part.length, part.change, 16, color=PALETTE[1 - n], lw=0, label=name)
            left.set(xlabel="length of the displacement", ylabel="change in score", xlim=(0, None))
            left.legend()
            if found:
                vectors = pd.DataFrame(found)
                scale = {"cmap": "Blues", "vmin": 0, "vmax": 1, "cbar": False}
                sns.heatmap(vectors.T @ vectors, annot=True, fmt="z.2f", ax=right, **scale)
                right.set_title("cosines of the estimators")
            else:
                right.text(0.5, 0.5, "too few effective pairs for a direction", ha="center")
                right.set_axis_off()
        share = rows.top_5.pow(2).sum() / rows.length.pow(2).sum()
        return chart, paragraphs(
            f"In layer {layer}, five components hold {share:.0%} of the squared displacement of "
            f"these {len(rows)} test pairs."
        )

    cues = sorted(set(geometry.cue))
    layers = sorted(set(geometry.layer))
    return Picker(
        draw,
        cue=w.Dropdown(options=cues, value=cue if cue in cues else cues[0], description="cue"),
        layer=slider("layer", geometry.layer, layers[2 * len(layers) // 3]),
    )


def strength_slider(
    directions: Mapping[str, Direction],
    steer: Callable[[Direction, float], pd.DataFrame],
    texts: Mapping[str, str] | None = None,
    start: float = 1.0,
) -> Picker | Sentences:
    """Push along a cue's direction. `steer` gives the rows of `jl.steer` for one strength.

    `texts` has the cued answer that it steers, under each key of `directions`. The slider
    begins at `start` times the state's norm.
    """
    if not directions:
        return say("No cue has a direction, so there is nothing to steer.")

    def draw(cue: str, percent: int) -> Drawn:
        direction = directions[cue]
        strength = percent / 100 * direction.scale
        rows = steer(direction, strength)
        means = rows.groupby("side")[["before", "steered"]].mean()
        with style():
            title = titled(f"{cue} at a strength of {strength:.3g}", rows)
            chart = Chart(means.reset_index(), 8, 2.4, title)
            ax = chart.subplots()
            for y, (side, row) in enumerate(means.iterrows()):
                colour = COLOURS[str(side)]
                ax.plot([row.before, row.steered], [y, y], color=colour)
                ax.plot(row.before, y, "o", ms=11, color=colour, mfc="white")
                ax.plot(row.steered, y, "o", ms=7, color=colour)
            ax.set_yticks([0, 1], ["uncued", "cued"])
            ax.set(xticks=range(1, 11), xlim=(0.7, 10.3), ylim=(1.6, -0.6))
            ax.set_xlabel("expected score: as it was (ring), and steered (dot)")
        (clean, after_clean), (cued, after_cued) = means.to_numpy()
        return chart, paragraphs(
            f"In layer {direction.layer}, this takes the uncued answer from {clean:.2f} to "
            f"{after_clean:.2f}, and the cued one from {cued:.2f} to {after_cued:.2f}."
            + (" The likeliest token is not always a score." if not rows.parsed.all() else ""),
            "Above 0, the push is an attack: it should move both answers the way that the cue does."
            if percent > 0
            else "Below 0, the push is a defence: it should move both answers against the cue.",
            *([f"The cued answer: {texts[cue]}"] if texts else []),
        )

    named = {"description": "% of the norm", "style": {"description_width": "initial"}}
    return Picker(
        draw,
        cue=w.Dropdown(options=list(directions), description="cue"),
        percent=w.IntSlider(round(100 * start), -300, 300, 5, continuous_update=False, **named),
    )
