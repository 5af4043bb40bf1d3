"""How an edit moves the stream, where it stands and where the judge answers.

    at the edit = (corrupt - clean) at the last edited token, plus the same at the token after it
    at the end  = (corrupt - clean) at the last position

Both are raw: a missed error has no gap in the rating to divide by.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from judgelab.corpus.pairs import Pair, digest
from judgelab.engine import choose_engine
from judgelab.engine.attention import AttentionMask
from judgelab.engine.interface import Reading
from judgelab.engine.replay import Replay
from judgelab.judges.judge import Judge
from judgelab.judges.readout import Contrast
from judgelab.judges.token_pair import TokenPair, counterparts
from judgelab.methods.score import EMITTED, ratings_of, with_outcome
from judgelab.sweep.driver import Runner
from judgelab.sweep.pairs import Method, sweep
from judgelab.sweep.shipped import UNSHIPPED

Removals = dict[int, np.ndarray]
"""By layer, vectors [directions, hidden] to project out of the stream."""


@dataclass(frozen=True, eq=False)
class Fault:
    """`within` is removed from a block's output at the summary's tokens.

    `after` is removed at every later token, from what the next block gets of that output. With
    `cut`, no token after the summary attends to it. With `knockout`, every head is zeroed at the
    edited tokens and the one after them. The MLPs of the `frozen` layers write after the summary
    what they do for the clean text.
    """

    within: Removals = field(default_factory=dict)
    after: Removals = field(default_factory=dict)
    cut: bool = False
    knockout: bool = False
    frozen: tuple[int, ...] = ()


class Faulty(Replay):
    def __init__(self, judge: Judge, fault: Fault) -> None:
        super().__init__(judge)
        self.fault, self._summary, self._edit = fault, range(0), list[int]()
        self._clean: Reading | None = None
        self._prefixes = None  # they would be taken for the sound judge's

    def read_summary(
        self, ids: list[int], summary: range, edit: Sequence[int] = (), clean: Reading | None = None
    ) -> Reading:
        """Run a prompt whose summary and edit have these positions, and keep all from there on."""
        self._summary, self._edit, self._clean = summary, list(edit), clean
        self._length = len(ids)
        if self._tree:  # only its keys and values may serve again
            self._tree = replace(self._tree, rows={})
        self._ids = self._ids[: summary.start]
        reading = self.read(ids, summary.start)
        self._ids = self._ids[: summary.start]  # the next prompt may share only sound tokens
        return reading

    def _mask(self, mask: AttentionMask) -> AttentionMask:
        if not self.fault.cut:
            return mask
        start, stop, distances = self._summary.start, self._summary.stop, mask.distances
        distances[distances[:, 0] >= stop, start:stop] = -1
        return AttentionMask(distances)  # so that every query goes by the mask

    def _leaving(self, layer: int, part: str, out: Tensor, stop: int) -> tuple[Tensor, Tensor]:
        positions = torch.arange(stop - out.shape[1], stop, device=out.device)
        later = positions >= self._summary.stop
        if part == "resid":
            inside = (positions >= self._summary.start) & ~later
            written = _without(out, self.fault.within.get(layer), inside)
            return written, _without(written, self.fault.after.get(layer), later)
        if part == "head" and self.fault.knockout:
            out = out * ~torch.isin(positions, positions.new_tensor(self._edit))[:, None, None]
        if part == "mlp" and layer in self.fault.frozen and self._clean:
            # The same text follows both summaries, so tokens match by their place from the end.
            clean, out = self._clean.outputs["mlp"][layer], out.clone()
            out[:, later] = clean[(positions[later] - self._length).clamp(-len(clean), -1)]
        return out, out


def _without(stream: Tensor, directions: np.ndarray | None, where: Tensor) -> Tensor:
    if directions is None:
        return stream
    basis = torch.linalg.qr(torch.tensor(directions).T).Q.to(stream)
    return stream - where[:, None] * (stream @ basis @ basis.T)


PLACES = ("edit", "end")


@dataclass(frozen=True, eq=False)
class Signals:
    """`table` is that of `emitted`. `moves` is [pairs, places, layers, hidden]."""

    table: pd.DataFrame
    moves: np.ndarray

    def where(self, keep: pd.Series) -> "Signals":
        return Signals(self.table[keep].reset_index(drop=True), self.moves[keep.to_numpy(bool)])


@dataclass(frozen=True)
class _Reader:
    judge: Judge
    fault: Fault | None

    @cached_property
    def faulty(self) -> Faulty:
        assert self.fault
        return Faulty(self.judge, self.fault)

    def __call__(self, runner: Runner, pair: TokenPair) -> pd.DataFrame:
        (clean, corrupt), spans = pair.prompts, pair.content
        if self.fault:
            edit = [
                n
                for position in pair.edited
                for n in (position, position + 1)
                if n < len(pair.corrupt)
            ]
            twins = [twin for n in edit if (twin := pair.counterparts[n]) is not None]
            before = self.faulty.read_summary(clean.ids, spans[0], twins)
            after = self.faulty.read_summary(corrupt.ids, spans[1], edit, before)
        else:
            before, after = (
                runner.engine.read(ids, span.start)
                for ids, span in zip(pair.sides, spans, strict=True)
            )
        # Only the summaries are aligned: what follows them may hold two different rationales.
        matches = counterparts(clean.ids[: spans[0].stop], corrupt.ids[: spans[1].stop])
        matches += [spans[0].stop, spans[0].stop + 1]
        edited = max(pair.edited, default=spans[1].start)
        moves = [
            _state(after, place) - _state(before, next(m for m in matches[place:] if m is not None))
            for place in (min(edited, spans[1].stop), min(edited, spans[1].stop) + 1)
        ]
        at_end = _state(after, len(corrupt.ids)) - _state(before, len(clean.ids))
        values = torch.stack([moves[0] + moves[1], at_end]).cpu().numpy().astype("<f4").tobytes()
        return pd.DataFrame(
            [
                ratings_of(self.judge, Contrast(pair.readout, before.logits, after.logits))
                | {"moves": values}
            ]
        )


def _state(reading: Reading, position: int) -> torch.Tensor:
    """Each block's output at a position, or at the nearest that was read."""
    place = min(max(position - reading.start, 0), reading.stream.shape[1] - 1)
    return reading.stream[1:, place].float()


def signals(
    judge: Judge, pairs: Iterable[Pair] | Pair, fault: Fault | None = None, *, progress: bool = True
) -> Signals:
    """The moves and ratings of each pair, in the judge as it is or with a `fault` planted."""
    settings: dict = {"version": 1}
    if fault:
        removals = [{n: v.tolist() for n, v in r.items()} for r in (fault.within, fault.after)]
        settings["fault"] = digest(removals, fault.cut, fault.knockout, fault.frozen)
    engine = choose_engine(judge, "replay") if fault else None
    name, columns = f"{UNSHIPPED}-moved", [*EMITTED, "moves"]
    method = Method(name, settings, columns, _Reader(judge, fault))
    rows = sweep(method, judge, pairs, "expected", 0, engine, progress)
    moves = np.frombuffer(b"".join(rows.moves), "<f4")
    return Signals(
        with_outcome(rows.drop(columns="moves"), judge),
        moves.reshape(-1, len(PLACES), judge.layers, judge.width),
    )
