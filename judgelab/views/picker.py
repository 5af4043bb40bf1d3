"""What every widget is: controls above a figure that is drawn again when they change."""

from collections.abc import Callable
from typing import Any

import ipywidgets as w
import pandas as pd

from judgelab.errors import JudgelabError
from judgelab.study.prose import say
from judgelab.views.chart import Chart

Drawn = tuple[Chart, str]
"""A figure, and the HTML that goes under it."""


class Picker(w.VBox):
    """`controls` by name, above a figure that `draw` makes from their values at each change."""

    def __init__(self, draw: Callable[..., Drawn], live: bool = True, **controls: Any) -> None:
        self.controls, self._draw = controls, draw
        self.image = w.Image(format="png", layout={"max_width": "100%", "align_self": "flex-start"})
        self.caption = w.HTML()
        row = w.Box(list(controls.values()), layout={"flex_flow": "row wrap"})
        if live:
            for control in controls.values():
                control.observe(self.redraw, "value")
        else:
            self.button = w.Button(description="Rate and trace", button_style="primary")
            self.button.on_click(self.redraw)
        super().__init__([row, *([] if live else [self.button]), self.image, self.caption])
        self.redraw()

    def redraw(self, _: object = None) -> None:
        try:
            chart, caption = self._draw(**{name: c.value for name, c in self.controls.items()})
        except JudgelabError as error:  # a callback's exception would go to the log, unseen
            self.image.layout.display, self.caption.value = "none", paragraphs(str(error))
        else:
            self.image.value, self.caption.value = chart._repr_png_(), caption
            self.image.layout.display = None

    def __repr__(self) -> str:
        return f"Run this cell in JupyterLab to set: {', '.join(self.controls)}."

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        return super()._repr_mimebundle_(**options) | {"text/plain": repr(self)}


def paragraphs(*sentences: str) -> str:
    return say(*sentences)._repr_html_()


def slider(name: str, values: pd.Series, start: int) -> Any:
    options = sorted(map(int, set(values)))
    return w.SelectionSlider(
        options=options, value=start, description=name, continuous_update=False
    )
