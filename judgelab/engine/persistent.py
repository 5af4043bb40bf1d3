"""A judge's persistent interventions, as every engine applies them."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from judgelab.judges.devices import to_device
from judgelab.judges.interventions import Intervention
from judgelab.judges.judge import Judge

Places = dict[int | None, Tensor | slice]
"""For each position that an intervention names, the tokens of a stream that stand there."""
_MARK = 2**32


class Persistent:
    def __init__(self, judge: Judge) -> None:
        self.by_part: dict[tuple[int, str], list[Intervention]] = defaultdict(list)
        for edit in judge.edits:
            self.by_part[edit.site.layer, edit.site.component].append(edit)
        self._positions = {e.site.position for e in judge.edits if e.site.position is not None}
        zeroed = (edit.site for edit in judge.edits if edit.action == "zero")
        self.silent = {s.layer for s in zeroed if s.component == "mlp" and s.position is None}
        """The layers whose MLP need not run."""

    def marked(self, ids: list[int]) -> list[int]:
        """A prompt with a negative number for each token that is edited by its place from the end.

        Such a token differs from the same one in a longer prompt, so the two must share nothing.
        """
        marked = list(ids)
        for position in self._positions:
            if -len(ids) <= position < 0:
                marked[position] = ~(ids[position] + ~position * _MARK)
        return marked

    def places(
        self, tokens: Sequence[int], positions: Sequence[int], device: torch.device
    ) -> Places:
        """For a stream of `marked` tokens."""
        found: Places = {None: slice(None)}
        for wanted in self._positions:
            if wanted < 0:
                columns = [n for n, t in enumerate(tokens) if t < 0 and ~t // _MARK == ~wanted]
            else:
                columns = [n for n, position in enumerate(positions) if position == wanted]
            found[wanted] = to_device(columns, device)
        return found

    def __call__(self, layer: int, component: str, out: Tensor, places: Places) -> Tensor:
        """A part's output [rows, tokens, ...], edited."""
        for edit in self.by_part.get((layer, component), ()):
            head = ... if edit.site.head is None else edit.site.head
            place = (slice(None), places[edit.site.position], head)
            out = out.clone()
            out[place] = edit.applied_to(out[place])
        return out


def unmarked(tokens: Sequence[int]) -> list[int]:
    return [~token % _MARK if token < 0 else token for token in tokens]
