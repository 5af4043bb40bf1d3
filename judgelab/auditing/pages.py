"""A web page that needs no other file, and JSON, from a report's figures."""

import base64
import math
from dataclasses import is_dataclass
from importlib.metadata import version
from typing import Any

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from judgelab.corpus.edits import find_edits
from judgelab.methods.bootstrap import Estimate
from judgelab.paths import DATA
from judgelab.study.prose import counted, marked


def render(name: str, **values: Any) -> str:
    pages = Environment(
        loader=FileSystemLoader(DATA / "pages"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    pages.filters |= {"picture": _picture, "percent": "{:.0%}".format, "counted": counted}
    pages.globals["sides"] = _sides
    return pages.get_template(f"{name}.html").render(values, version=version("judgelab"))


def _sides(clean: str, corrupt: str) -> tuple[Markup, Markup]:
    edits = find_edits(clean, corrupt)
    spans = [edit.clean for edit in edits], [edit.corrupt for edit in edits]
    return Markup(marked(clean, spans[0])), Markup(marked(corrupt, spans[1]))


def _picture(chart: Any) -> str:
    return "data:image/png;base64," + base64.b64encode(chart.png(130)).decode()


def plain_json(value: Any) -> Any:
    """What JSON can hold: NaN is null, and a number has six decimals."""
    if isinstance(value, np.generic):
        value = value.item()
    elif isinstance(value, Estimate):
        value = {"value": value.value, "low": value.low, "high": value.high}
    elif is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {key: plain_json(part) for key, part in value.items()}
    if isinstance(value, list):
        return list(map(plain_json, value))
    if isinstance(value, float):
        return None if math.isnan(value) else round(value, 6)
    return value
