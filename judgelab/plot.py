"""`jl.plot`: tables in, a figure out. Bands and bars are 95% confidence intervals."""

from judgelab.circuits.plots import circuit
from judgelab.plots.estimates import estimates, mechanism
from judgelab.plots.heads import agreement, attention_on_text, head_map
from judgelab.plots.intervals import intervals, matrix, trend, two_formats
from judgelab.plots.layers import (
    curves,
    effects_by_layer,
    heatmap,
    lens_by_layer,
    ratings_by_layer,
    scores_by_attack,
)

__all__ = [
    "agreement",
    "attention_on_text",
    "circuit",
    "curves",
    "effects_by_layer",
    "estimates",
    "head_map",
    "heatmap",
    "intervals",
    "lens_by_layer",
    "matrix",
    "mechanism",
    "ratings_by_layer",
    "scores_by_attack",
    "trend",
    "two_formats",
]
