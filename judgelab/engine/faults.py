"""Replay with a known fault in the judge, to test a diagnosis on."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from judgelab.engine.attention import Sight
from judgelab.engine.interface import Reading
from judgelab.engine.replay import Replay
from judgelab.judges.judge import Judge

Removals = dict[int, np.ndarray]
"""By layer, vectors [directions, hidden] to project out of the stream."""


@dataclass(frozen=True, eq=False)
class Fault:
    """`within` is removed from a block's output at the summary's tokens.

    `after` is removed at every later token, from what the next block gets of that output. With
    `cut`, no token after the summary attends to it.
    """

    within: Removals = field(default_factory=dict)
    after: Removals = field(default_factory=dict)
    cut: bool = False


class Faulty(Replay):
    def __init__(self, judge: Judge, fault: Fault) -> None:
        super().__init__(judge)
        self.fault, self._summary = fault, range(0)
        self._prefixes = None  # they would be taken for the sound judge's

    def read_summary(self, ids: list[int], summary: range) -> Reading:
        """Run a prompt whose summary has these positions, and keep all from there on."""
        self._summary = summary
        if self._tree:  # only its keys and values may serve again
            self._tree = replace(self._tree, rows={})
        self._ids = self._ids[: summary.start]
        reading = self.read(ids, summary.start)
        self._ids = self._ids[: summary.start]  # the next prompt may share only sound tokens
        return reading

    def _sight(self, sight: Sight) -> Sight:
        if not self.fault.cut:
            return sight
        start, stop, distances = self._summary.start, self._summary.stop, sight.distances
        distances[distances[:, 0] >= stop, start:stop] = -1
        return Sight(distances)  # so that every query goes by the mask

    def _leaving(self, layer: int, stream: Tensor, stop: int) -> tuple[Tensor, Tensor]:
        positions = torch.arange(stop - stream.shape[1], stop, device=stream.device)
        later = positions >= self._summary.stop
        inside = (positions >= self._summary.start) & ~later
        written = _without(stream, self.fault.within.get(layer), inside)
        return written, _without(written, self.fault.after.get(layer), later)


def _without(stream: Tensor, directions: np.ndarray | None, where: Tensor) -> Tensor:
    if directions is None:
        return stream
    basis = torch.linalg.qr(torch.tensor(directions).T).Q.to(stream)
    return stream - where[:, None] * (stream @ basis @ basis.T)
