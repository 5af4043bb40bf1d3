"""A judge's lasting edits, as every engine applies them."""

from collections import defaultdict

from torch import Tensor

from judgelab.judges.interventions import LAST, Intervention
from judgelab.judges.judge import Judge

Places = Tensor | slice | list[int]


class Lasting:
    def __init__(self, judge: Judge) -> None:
        self.by_part: dict[tuple[int, str], list[Intervention]] = defaultdict(list)
        for edit in judge.edits:
            self.by_part[edit.site.layer, edit.site.component].append(edit)
        self.at_last = any(edit.site.position == LAST for edit in judge.edits)
        zeroed = (edit.site for edit in judge.edits if edit.action == "zero")
        self.silent = {s.layer for s in zeroed if s.component == "mlp" and s.position is None}
        """The layers whose MLP need not run."""

    def __call__(self, layer: int, component: str, out: Tensor, last: Places) -> Tensor:
        """A part's output [rows, positions, ...], edited. Prompts end at the places `last`."""
        for edit in self.by_part.get((layer, component), ()):
            positions = last if edit.site.position == LAST else slice(None)
            place = (slice(None), positions, ... if edit.site.head is None else edit.site.head)
            out = out.clone()
            out[place] = edit.applied_to(out[place])
        return out
