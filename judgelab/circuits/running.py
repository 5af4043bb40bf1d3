"""Run circuits: every other edge carries its value in the other prompt's run.

A node outside a circuit writes what it does in that run, so only the circuit's nodes are computed.
An edge across that is cut gives the other run's a v terms, with no renormalising. The nodes of
many circuits go through each layer together, for all the pairs of a run.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from judgelab.circuits.circuit import Circuit
from judgelab.circuits.forward import Graph, Run
from judgelab.circuits.graph import INPUTS, SPANS, Edges
from judgelab.judges.devices import to_device, widened
from judgelab.judges.interventions import nodes

STRICT, NODES, RESTORED = TESTS = ("strict", "nodes", "restored")


@dataclass
class Stage:
    """A circuit's nodes that run at once: one layer's heads, its MLP, or the logits."""

    heads: np.ndarray
    first: int
    """The place of its first node among the circuit's senders."""
    edges: np.ndarray
    """[span, node, input, sender]"""
    across: np.ndarray
    """[node, target, source]"""


def _masks(circuit: Circuit, test: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`Stage`'s `edges` and `across` among all nodes, and the nodes that run with no such edge."""
    known = nodes(circuit.layers, circuit.heads)
    sender, receiver, source, target, kind = Edges.of(circuit.edges, known).codes
    own_inputs = not circuit.positions and test != NODES
    spans = len(SPANS) if circuit.positions and test != NODES else 1
    within = np.zeros((spans, len(known), len(INPUTS) if own_inputs else 1, len(known)), bool)
    across = np.full((len(known), len(SPANS), len(SPANS)), spans == 1)
    running = np.full(len(known), test == RESTORED)
    running[-1] = True
    if test == NODES:
        running[sender] = running[receiver] = True
    elif own_inputs:
        within[0, receiver, (kind - 1) % len(INPUTS), sender] = True  # "in" counts as the first
    else:
        same = sender == receiver
        within[target[~same], receiver[~same], 0, sender[~same]] = True
        across[receiver[same], target[same], source[same]] = True
    if test == RESTORED and spans > 1:
        across = ~across
    return within, across, running


class Plan:
    """A circuit as masks, made once for all pairs, without the nodes that nothing reaches.

    A node reads the other run's stream, plus some senders' changes. Under "strict" those are its
    edges', under "nodes" all that ran, and under "restored" all but its edges'. That last test runs
    on the other prompt, so that the circuit's edges carry this prompt's values.
    """

    def __init__(self, circuit: Circuit, test: str = STRICT) -> None:
        within, across, running = _masks(circuit, test)
        width = circuit.heads + 1
        self.test = test
        self.inputs = within.shape[2]
        self.stages: dict[tuple[int, bool], Stage] = {}
        """By layer, and whether they are heads. The logits are a last layer's MLP."""
        senders = [0]
        stages = [(layer, heads) for layer in range(circuit.layers) for heads in (True, False)]
        for layer, heads in [*stages, (circuit.layers, False)]:
            first = min(1 + layer * width + (0 if heads else circuit.heads), len(across) - 1)
            own = slice(first, first + (circuit.heads if heads else 1))
            edges = within[:, own, : None if heads else 1][..., senders]
            fed = edges.any((0, 2, 3)) & (across[own].any((1, 2)) | (not heads))
            if len(live := np.flatnonzero(fed | running[own])):
                self.stages[layer, heads] = Stage(
                    live, len(senders), edges[:, live], across[own][live]
                )
                senders += (first + live).tolist()
        self.senders = len(senders)


@torch.no_grad()
def run_circuits(graph: Graph, run: Run, plans: Sequence[Plan], budget: int) -> Tensor:
    """The stream that the logits read: [circuits, rows, pairs, positions, hidden].

    A batch holds as many circuits as fit in `budget` bytes.
    """
    tops = []
    batch = list[Plan]()
    per_sender = 4 * run.layers[0].stream.numel()
    for plan in plans:
        size = sum(each.senders for each in [plan, *batch]) * per_sender
        if batch and (size > budget or plan.inputs != batch[0].inputs):
            tops.append(_Batch(graph, run, batch).top())
            batch = []
        batch.append(plan)
    return torch.cat([*tops, _Batch(graph, run, batch).top()])


class _Batch:
    def __init__(self, graph: Graph, run: Run, plans: list[Plan]) -> None:
        self.graph = graph
        self.run = run
        self.plans = plans
        self.tails = run.tails
        embedded = widened(run.layers[0].stream)
        _, tokens, hidden = embedded.shape
        self.changes = [embedded.new_empty(plan.senders, tokens, 2, hidden) for plan in plans]
        """Each sender's output minus the other row's: [sender, token, row, hidden]."""
        for changes in self.changes:
            changes[0] = (embedded - embedded.flip(0)).transpose(0, 1)
        self.test = plans[0].test
        self.totals = [changes[0].clone() for changes in self.changes]
        """The sum of each circuit's `changes` so far."""

    def top(self) -> Tensor:
        for n in range(len(self.run.layers)):
            self._heads(n)
            self._mlps(n)
        top = self.run.top
        shape = self.run.differs.shape
        padded = F.pad(top, (0, 0, shape[1] - top.shape[2], 0)).flatten(1, 2)
        (streams,) = self._read(padded, self._stages(len(self.run.layers), heads=False))
        return self.run.by_pair(streams)[..., -top.shape[2] :, :].transpose(0, 1)

    def _stages(self, layer: int, heads: bool) -> dict[int, Stage]:
        """By circuit, for those that have one."""
        found = {
            circuit: plan.stages.get((layer, heads)) for circuit, plan in enumerate(self.plans)
        }
        return {circuit: stage for circuit, stage in found.items() if stage}

    def _by_token(self, by_span: Any) -> Tensor:
        return to_device(by_span, self.tails.device)[self.tails % len(by_span)]

    def _read(self, stream: Tensor, stages: dict[int, Stage]) -> Tensor:
        """Each node's own streams, circuit after circuit: [input, row, node, token, hidden]."""
        sums = []
        for circuit, stage in stages.items():
            mask = self._by_token(stage.edges).permute(2, 1, 0, 3)
            _, tokens, senders = mask.flatten(0, 1).nonzero().unbind(1)
            counts = mask.sum(-1).flatten()
            changes = self.changes[circuit].flatten(2)
            rows = senders * len(self.tails) + tokens
            own = F.embedding_bag(
                rows, changes.flatten(0, 1), counts.cumsum(0) - counts, mode="sum"
            )
            own = own.view(*mask.shape[:3], 2, -1)
            sums.append(own if self.test == STRICT else self.totals[circuit] - own)
        total = torch.cat(sums, 1) if len(sums) > 1 else sums[0]
        total += stream.flip(0).transpose(0, 1)
        return total.movedim(3, 1).to(self.run.top.dtype)

    def _write(self, stages: dict[int, Stage], change: Tensor) -> None:
        """`change` is [row, node, token, hidden]."""
        parts = change.permute(1, 2, 0, 3).split([len(stage.heads) for stage in stages.values()])
        for (circuit, stage), part in zip(stages.items(), parts, strict=True):
            self.changes[circuit][stage.first : stage.first + len(stage.heads)] = part
            if self.test != STRICT:
                self.totals[circuit] += part.sum(0)

    def _heads(self, n: int) -> None:
        if not (stages := self._stages(n, heads=True)):
            return
        graph = self.graph
        run = self.run
        block = self.run.layers[n]
        device = self.tails.device
        heads = to_device(np.concatenate([stage.heads for stage in stages.values()]), device)
        kept = to_device(np.concatenate([stage.across for stage in stages.values()]), device)
        kept = kept[:, run.spans[:, run.start :, None], run.spans[:, None]]
        q, k, v = graph.own_heads(run, n, list(self._read(block.stream, stages)), heads)
        moved = (graph.pattern(n, q, k, run.mask) * kept) @ v
        moved -= ((block.pattern[:, heads] * kept) @ block.v[:, heads]).flip(0)
        change = graph.projected(n, moved, heads)
        if graph.network.blocks[n].out_norm:
            before = block.z.flip(0)
            owners = [c for c, stage in enumerate(stages.values()) for _ in stage.heads]
            z = before[:, None].repeat(1, len(stages), 1, 1, 1, 1)
            z[:, to_device(owners, device), heads] += moved
            gain = graph.out_gain(n, z)
            old_gain = graph.out_gain(n, before)
            assert gain is not None and old_gain is not None
            written = graph.projected(n, before[:, heads], heads)
            change = (written + change) * gain[:, to_device(owners, device)] - written * old_gain[
                :, None
            ]
        self._write(stages, change)

    def _mlps(self, n: int) -> None:
        if not (stages := self._stages(n, heads=False)):
            return
        block = self.run.layers[n]
        (streams,) = self._read(self.run.layers[n].mlp_in, stages)
        fed = torch.stack([self._by_token(stage.edges.any((1, 2, 3))) for stage in stages.values()])
        fed |= self.test != STRICT
        circuits, tokens = (fed & self.run.differs.flatten()).nonzero().unbind(1)
        out = widened(self.graph.network.blocks[n].mlp(streams[:, circuits, tokens]))
        change = out.new_zeros(streams.shape)
        change[:, circuits, tokens] = out - block.mlp_out[:, tokens].flip(0)
        self._write(stages, change)
