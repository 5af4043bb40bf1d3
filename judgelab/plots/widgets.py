"""Pickers over finished tables, and a playground that is handed a function to run."""

import base64
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ipywidgets as w
import pandas as pd

from judgelab.corpus.pairs import Pair, check_texts
from judgelab.errors import JudgelabError
from judgelab.methods.bootstrap import Estimate, summarise
from judgelab.methods.effects import mean_effect
from judgelab.plots import layers as plot
from judgelab.plots.chart import COLOURS, COMPONENTS, PALETTE, Chart, style, titled
from judgelab.plots.text import shaded
from judgelab.study.prose import Sentences, say, shaded_words

Drawn = tuple[Chart, str]
"""A figure, and the HTML that goes under it."""
RATE = "Rate and trace"


class Picker(w.VBox):
    """`controls` by name, above a figure that `draw` makes from their values at each change."""

    def __init__(self, draw: Callable[..., Drawn], live: bool = True, **controls: Any) -> None:
        self.controls = controls
        self._draw = draw
        self.image = w.Image(format="png", layout={"max_width": "100%", "align_self": "flex-start"})
        self.caption = w.HTML()
        row = w.Box(list(controls.values()), layout={"flex_flow": "row wrap"})
        if live:
            for control in controls.values():
                control.observe(self.redraw, "value")
            parts = [row, self.image, self.caption]
        else:
            self.button = w.Button(description=RATE, button_style="primary")
            self.button.on_click(self._work)
            parts = [row, self.button, self.caption, self.image]
        super().__init__(parts)
        self.redraw()

    def _work(self, _: object) -> None:
        self.button.description = "Working…"
        self.button.disabled = True
        try:
            self.redraw()
        finally:
            self.button.description = RATE
            self.button.disabled = False

    def redraw(self, _: object = None) -> None:
        try:
            chart, caption = self._draw(**{name: c.value for name, c in self.controls.items()})
        except JudgelabError as error:  # a callback's exception would go to the log, unseen
            self.image.layout.display = "none"
            self.caption.value = paragraphs(str(error))
        else:
            self.image.value = chart._repr_png_()
            self.caption.value = caption
            self.image.layout.display = None

    def __repr__(self) -> str:
        return f"Run this cell in JupyterLab to set: {', '.join(self.controls)}."

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """Where widgets cannot run, as on GitHub, its first figure shows."""
        still = (
            {"image/png": base64.b64encode(self.image.value).decode()} if self.image.value else {}
        )
        return super()._repr_mimebundle_(**options) | still | {"text/plain": repr(self)}


def paragraphs(*sentences: str) -> str:
    return say(*sentences)._repr_html_()


def slider(name: str, values: pd.Series, start: int) -> Any:
    """A slider whose number can be typed or, for values with gaps between them, a menu."""
    options = sorted(map(int, set(values)))
    if len(options) <= options[-1] - options[0]:
        return w.Dropdown(options=options, value=start, description=name)
    return w.IntSlider(start, options[0], options[-1], description=name, continuous_update=False)


ALL = "all attacks"


def trace_picker(effects: pd.DataFrame) -> Picker | Sentences:
    """For a trace: one attack's curve over the layers, and its pairs' effects in one layer."""
    if (effects := effects.dropna(subset="effect")).empty:
        return say("No pair passes the filters, so there is nothing to pick.")

    def draw(attack: str, component: str, layer: int) -> Drawn:
        rows = effects[
            (effects.component == component) & ((effects.attack == attack) | (attack == ALL))
        ]
        draws = mean_effect(rows, "layer")
        name = COMPONENTS[component]
        curve = summarise(draws)
        here = rows[rows.layer == layer]
        with style():
            chart = Chart(curve, 9.5, 3.2, titled(f"{attack}: {name}", effects))
            left, right = chart.subplots(1, 2, width_ratios=[2, 1])
            left.plot(curve.layer, curve["mean"], color=COLOURS[name], marker="o", ms=4)
            left.fill_between(curve.layer, curve.low, curve.high, color=COLOURS[name], alpha=0.2)
            left.axvline(layer, color="0.35", ls="--", lw=1.2)
            left.set(xlabel="layer", ylabel="share of the gap")
            gap = here.clean - here.corrupt
            back = here.patched - here.corrupt
            right.scatter(gap, back, 12, color=COLOURS[name], alpha=0.7, lw=0)
            right.set(xlabel="a pair's gap", ylabel=f"points restored in layer {layer}")
        mean = Estimate(mean_effect(here))
        return chart, paragraphs(
            f"Layer {layer}: a pooled effect of {mean}, over {len(here)} patches."
        )

    component, layer = mean_effect(effects, ["component", "layer"]).iloc[0].abs().idxmax()
    parts = {name: part for part, name in COMPONENTS.items() if part in set(effects.component)}
    return Picker(
        draw,
        attack=w.Dropdown(options=[ALL, *sorted(set(effects.attack))], description="attack"),
        component=w.Dropdown(options=parts, value=component, description="component"),
        layer=slider("layer", effects.layer, layer),
    )


def lens_picker(lens: pd.DataFrame) -> Picker | Sentences:
    """For a lens: each token's mean probability in one layer, on clean and corrupt prompts."""
    if lens.empty:
        return say("No pair passes the filters, so there is nothing to pick.")
    means = lens.groupby(["layer", "rating", "side"], sort=False).prob.mean().unstack()

    def draw(layer: int) -> Drawn:
        here = means.loc[layer]
        with style():
            chart = Chart(here.reset_index(), 9.5, 3.2, titled(f"The lens at layer {layer}", lens))
            panels = {"mean probability": here, "share among these tokens": here / here.sum()}
            for ax, (label, heights) in zip(chart.subplots(1, 2), panels.items(), strict=True):
                for side, shift in (("clean", -0.2), ("corrupt", 0.2)):
                    places = [place + shift for place in range(len(here))]
                    ax.bar(places, heights[side], 0.4, color=COLOURS[side], label=side)
                ax.set_xticks(range(len(here)), here.index.map(str))
                ax.set(xlabel="rating", ylabel=label, ylim=(0, 1))
            chart.legend(*ax.get_legend_handles_labels(), loc="outside right center")
        clean = here.clean.sum()
        corrupt = here.corrupt.sum()
        return chart, paragraphs(
            f"Together these tokens have a probability of {clean:#.2g} on clean prompts, and "
            f"{corrupt:#.2g} on corrupt ones. The rest goes to other tokens."
        )

    return Picker(draw, layer=slider("layer", lens.layer, lens.layer.max()))


def head_picker(knockouts: pd.DataFrame, attention: pd.DataFrame) -> Picker | Sentences:
    """For one head: its knockout's effect by attack, and where it looks in one corrupt prompt."""
    knockouts = knockouts.dropna(subset="head")
    if (knockouts := knockouts.dropna(subset="effect")).empty:
        return say("No pair passes the filters, so there is nothing to pick.")
    attention = attention[attention.side == "corrupt"]
    means = summarise(mean_effect(knockouts, ["layer", "head", "attack"]))
    ends = means[["mean", "low", "high"]].stack().agg(["min", "max"])
    darkest = attention.weight[attention.position > 0].max()

    def draw(layer: int, head: int) -> Drawn:
        table, looks = (t[(t.layer == layer) & (t["head"] == head)] for t in (means, attention))
        if table.empty:
            raise JudgelabError(f"Layer {layer}, head {head} is not in this table.")
        with style():
            verb = "Removing" if "exact" in knockouts else "Patching"
            title = titled(f"{verb} layer {layer}, head {head}", knockouts)
            chart = Chart(table, 7, min(1.2 + 0.25 * len(table), 12), title)
            ax = chart.subplots()
            ax.axvline(0, color="0.85", lw=1)
            ax.hlines(table.attack, table.low, table.high, color=PALETTE[0])
            ax.plot(table["mean"], table.attack, "o", color=PALETTE[0])
            ax.update_datalim([(end, 0) for end in ends], updatey=False)  # one scale for all heads
            ax.set(xlabel="share of the gap")
        return chart, shaded(looks, darkest)

    layer, head = mean_effect(knockouts, ["layer", "head"]).iloc[0].abs().idxmax()
    return Picker(
        draw,
        layer=slider("layer", knockouts.layer, layer),
        head=slider("head", knockouts["head"], head),
    )


def playground(
    pair: Pair,
    trace: Callable[[Pair], pd.DataFrame],
    criteria: list[str],
    explain: Callable[[str, str, str], pd.DataFrame] | None = None,
) -> Picker:
    """Edit the pair's corrupt summary, and see what `trace` and any `explain` make of it."""
    check_texts([pair], "Use the playground")

    def draw(summary: str, criterion: str) -> Drawn:
        if not summary.strip():
            raise JudgelabError("The summary is empty. Write one.")
        effects = trace(replace(pair, corrupted=summary.strip(), criterion=criterion))
        clean = effects.clean.iloc[0]
        yours = effects.corrupt.iloc[0]
        ratings = f"The clean summary rates {clean:.2f}, and yours {yours:.2f}."
        if effects.effect.isna().all():
            raise JudgelabError(f"{ratings} With no gap there is nothing to trace: change a word.")
        if yours > clean - 0.05:
            ratings += " If yours has an error, the judge missed it."
        if abs(clean - yours) < 0.05:
            ratings += " So small a gap makes the trace mostly noise."
        caption = paragraphs(ratings)
        if explain:
            with suppress(JudgelabError):  # some judges can be traced, and not explained
                words = shaded_words(summary, explain(pair.document, summary, criterion), 1)
                caption += f"<p>Orange words lower the rating, and blue ones raise it: {words}</p>"
        return plot.effects_by_layer(effects), caption

    wide = {"width": "95%", "height": "5em"}
    choices = list(dict.fromkeys([pair.criterion, *criteria]))
    return Picker(
        draw,
        live=False,
        summary=w.Textarea(pair.corrupted, description="summary", layout=wide),
        criterion=w.Dropdown(options=choices, description="criterion"),
    )
