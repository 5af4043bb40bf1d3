"""Run circuits: every other edge carries its value in the other prompt's run.

A node outside a circuit writes what it does in that run, so only the circuit's nodes are computed.
An edge across that is cut gives the other run's a v terms, with no renormalising. The nodes of
many circuits go through each layer together.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from judgelab.circuits.forward import Graph, Run
from judgelab.circuits.graph import ALL, INPUTS, SPANS, Edge, reached
from judgelab.judges.devices import to_device, widened
from judgelab.judges.interventions import EMBED, LOGITS, place


@dataclass
class Stage:
    """A circuit's nodes that run at once: one layer's heads, its MLP, or the logits."""

    heads: list[int] = field(default_factory=list)
    first: int = 0
    """The place of its first node among the circuit's senders."""
    edges: np.ndarray = field(default_factory=lambda: np.zeros((0, 4), np.int64))
    """Each edge in: its span, node, input and sender."""
    across: np.ndarray = field(default_factory=lambda: np.zeros((0, len(SPANS), len(SPANS)), bool))
    """[head, target, source]"""


class Plan:
    """A circuit as index arrays, made once for all pairs. Stages go by (layer, whether heads)."""

    def __init__(self, edges: Iterable[Edge]) -> None:
        into, across = defaultdict[str, list[Edge]](list), defaultdict[str, list[Edge]](list)
        for edge in reached(edges):
            (across if edge.across else into)[edge.receiver].append(edge)
            if edge.target == ALL:  # its head attends freely
                across[edge.receiver] = [edge]
        self.inputs = len(INPUTS) if any(e.kind for own in into.values() for e in own) else 1
        by_stage = defaultdict(list)
        for node in {*into, *across}:
            layer, head = place(node)
            if head is None or node in across:
                by_stage[layer, head is None].append(node)
        senders, self.stages = {EMBED: 0}, {}
        for (layer, is_mlp), names in sorted(by_stage.items()):
            names.sort(key=lambda node: place(node)[1] or 0)
            cells = [
                (span, n, kind, senders[edge.sender])
                for n, name in enumerate(names)
                for edge in into[name]
                for span in _spans(edge.target)
                for kind in [INPUTS.index(edge.kind) if edge.kind in INPUTS else 0]
            ]
            kept = np.zeros((len(names), len(SPANS), len(SPANS)), bool)
            for row, name in zip(kept, names, strict=True):
                for edge in across[name]:
                    row[np.ix_(_spans(edge.target), _spans(edge.source))] = True
            heads = [place(name)[1] or 0 for name in names]
            stage = Stage(heads, len(senders), np.array(cells, np.int64).reshape(-1, 4), kept)
            self.stages[layer, not is_mlp] = stage
            senders |= {name: stage.first + n for n, name in enumerate(names)}
        self.senders = len(senders)


def _spans(span: str) -> list[int]:
    return list(range(len(SPANS))) if span == ALL else [SPANS.index(span)]


@torch.no_grad()
def run_circuits(graph: Graph, run: Run, plans: Sequence[Plan], budget: int) -> Tensor:
    """The stream that the logits read: [circuits, rows, positions, hidden].

    A batch holds as many circuits as fit in `budget` bytes.
    """
    tops, batch, per_sender = [], list[Plan](), 4 * run.layers[0].stream.numel()
    for plan in plans:
        size = (len(batch) + 1) * max(p.senders for p in [plan, *batch]) * per_sender
        if batch and (size > budget or plan.inputs != batch[0].inputs):
            tops.append(_Batch(graph, run, batch).top())
            batch = []
        batch.append(plan)
    return torch.cat([*tops, _Batch(graph, run, batch).top()])


class _Batch:
    def __init__(self, graph: Graph, run: Run, plans: list[Plan]) -> None:
        self.graph, self.run, self.plans = graph, run, plans
        self.tail, embedded = run.spans[run.start :], widened(run.layers[0].stream)
        shape = len(plans), len(self.tail), max(plan.senders for plan in plans)
        self.changes = embedded.new_zeros(*shape, 2, embedded.shape[-1])
        """Each sender's output minus the other row's: [circuit, tail, sender, row, hidden]."""
        self.changes[:, :, 0] = (embedded - embedded.flip(0)).transpose(0, 1)

    def top(self) -> Tensor:
        for n in range(len(self.run.layers)):
            self._heads(n)
            self._mlps(n)
        top = self.run.top
        stages = {
            c: plan.stages.get((place(LOGITS)[0], False), Stage([0]))
            for c, plan in enumerate(self.plans)
        }
        padded = F.pad(top, (0, 0, len(self.tail) - top.shape[1], 0))
        return self._read(padded, stages, 1)[0, :, :, -top.shape[1] :].transpose(0, 1)

    def _stages(self, layer: int, heads: bool) -> dict[int, Stage]:
        """By circuit, for those that have one."""
        return {
            c: p.stages[layer, heads]
            for c, p in enumerate(self.plans)
            if (layer, heads) in p.stages
        }

    def _read(self, stream: Tensor, stages: dict[int, Stage], inputs: int) -> Tensor:
        """Each node's own streams, circuit after circuit: [input, row, node, tail, hidden]."""
        sums = []
        for circuit, stage in stages.items():
            senders = max(stage.first, 1)
            mask = self.changes.new_zeros(len(SPANS), len(stage.heads), inputs, senders)
            mask[to_device(stage.edges, mask.device).unbind(1)] = 1
            sums.append(
                mask.flatten(1, 2)[self.tail] @ self.changes[circuit, :, :senders].flatten(2)
            )
        total = torch.cat(sums, 1).unflatten(2, (2, -1)).unflatten(1, (-1, inputs))
        return (stream.flip(0)[:, None] + total.permute(2, 3, 1, 0, 4)).to(self.run.top.dtype)

    def _write(self, stages: dict[int, Stage], change: Tensor) -> None:
        """`change` is [row, node, tail, hidden]."""
        parts = change.permute(2, 1, 0, 3).split([len(stage.heads) for stage in stages.values()], 1)
        for (circuit, stage), part in zip(stages.items(), parts, strict=True):
            self.changes[circuit, :, stage.first : stage.first + len(stage.heads)] = part

    def _heads(self, n: int) -> None:
        if not (stages := self._stages(n, heads=True)):
            return
        graph, run, block, device = self.graph, self.run, self.run.layers[n], self.changes.device
        heads = to_device([head for stage in stages.values() for head in stage.heads], device)
        kept = to_device(np.concatenate([stage.across for stage in stages.values()]), device)
        kept = kept[:, self.tail][:, :, run.spans]
        streams = self._read(block.stream, stages, self.plans[0].inputs)
        q, k, v = graph.own_heads(run, n, list(streams), heads)
        moved = (graph.pattern(n, q, k, run.mask) * kept) @ v
        moved -= ((block.pattern[:, heads] * kept) @ block.v[:, heads]).flip(0)
        change, before = graph.projected(n, moved, heads), block.z.flip(0)
        if (old_gain := graph.out_gain(n, before)) is not None:
            owners = to_device(
                [c for c, stage in enumerate(stages.values()) for _ in stage.heads], device
            )
            z = before[:, None].repeat(1, len(stages), 1, 1, 1)
            z[:, owners, heads] += moved
            gain, written = graph.out_gain(n, z), graph.projected(n, before[:, heads], heads)
            assert gain is not None
            change = (written + change) * gain[:, owners] - written * old_gain[:, None]
        self._write(stages, change)

    def _mlps(self, n: int) -> None:
        if not (stages := self._stages(n, heads=False)):
            return
        block, (streams,) = self.run.layers[n], self._read(self.run.layers[n].mlp_in, stages, 1)
        fed = [np.isin(range(len(SPANS)), stage.edges[:, 0]) for stage in stages.values()]
        live = to_device(np.array(fed), streams.device)[:, self.tail]
        before = block.mlp_out.flip(0)[:, None].expand_as(streams)
        change = self.changes.new_zeros(streams.shape)
        change[:, live] = (
            widened(self.graph.network.blocks[n].mlp(streams[:, live])) - before[:, live]
        )
        self._write(stages, change)
