"""`jl.widgets`: controls for JupyterLab."""

from judgelab.bias.plots import geometry_picker, strength_slider
from judgelab.circuits.plots import circuit_picker
from judgelab.plots.widgets import Picker, head_picker, lens_picker, playground, trace_picker

__all__ = [
    "Picker",
    "circuit_picker",
    "geometry_picker",
    "head_picker",
    "lens_picker",
    "playground",
    "strength_slider",
    "trace_picker",
]
