"""Exact runs on the graph: one edge patched, or all but a circuit's."""

from collections import defaultdict
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from judgelab.circuits.forward import Graph, Run
from judgelab.circuits.graph import INPUTS, SPANS, Edge, reached
from judgelab.engine.interface import Variant
from judgelab.engine.tensors import widened
from judgelab.judges.interventions import EMBED, LOGITS, Intervention, Site, node_at, place


@torch.no_grad()
def edge_patch(graph: Graph, run: Run, edge: Edge) -> Variant:
    """What makes one edge carry row 1's value in row 0's prompt, for an engine to run.

    The patch changes nothing but its receiver's output, so that change is worked out here.
    """
    layer, head = place(edge.receiver)
    n, target = int(min(layer, len(run.layers) - 1)), run.inside(edge.target)[run.start :, None]
    block, dtype = run.layers[n], run.top.dtype
    if edge.across:
        change = _fetched(graph, run, edge, target & run.inside(edge.source)) - block.z[0, head]
    else:
        own, other = graph.written(run, edge.sender)
        change = (other - own) * target
        if head is not None:
            heads, streams = graph.blocks.every[[head]], (block.stream[0] + change)[None, None]
            qkv = [part[:1, heads] for part in (block.q, block.k, block.v)]
            kind = INPUTS.index(edge.kind)
            qkv[kind] = graph.own_heads(run, n, streams, heads)[kind]
            change = (graph.pattern(n, qkv[0], qkv[1], run.sight) @ qkv[2])[0, 0] - block.z[0, head]
        elif edge.receiver != LOGITS:  # what the logits read can be added to the top MLP's output
            change = graph.blocks.mlp(n, (block.mlp_in[0] + change).to(dtype)) - block.mlp_out[0]
    first = SPANS.index(edge.target)
    last = len(SPANS) if edge.kind in ("k", "v") else first  # later spans attend to these
    return [
        Intervention(Site(n, "mlp" if head is None else "head", run.start + t, head), "add", row)
        for t, row in enumerate(change.to(dtype))
        if first <= run.spans[run.start + t] <= last
    ]


def _fetched(graph: Graph, run: Run, edge: Edge, patched: Tensor) -> Tensor:
    """A head's output in row 0, if the `patched` (target, source) cells take row 1's value."""
    layer, head = place(edge.receiver)
    block = run.layers[int(layer)]
    q, k, v, a = (part[:, head] for part in (block.q, block.k, block.v, block.pattern))
    if edge.kind == "value":
        return block.z[0, head] + (a[0] * patched) @ (v[1] - v[0])
    q, k = widened(q), widened(k)
    other = q[1] @ k[0].T if edge.kind == "query" else q[0] @ k[1].T
    pattern = graph.blocks.softmax(int(layer), other.where(patched, q[0] @ k[0].T), run.sight)
    return pattern.to(v.dtype) @ v[0]


@torch.no_grad()
def run_circuit(graph: Graph, run: Run, edges: Iterable[Edge]) -> Tensor:
    """Each row's rating logits when all other edges carry the other row's values.

    A node outside the circuit writes what it does in the other row, so only the circuit's nodes
    run. An edge across that is cut gives the other row's a v terms, with no renormalising.
    """
    into: dict[str, list[Edge]] = defaultdict(list)
    across: dict[str, list[Edge]] = defaultdict(list)
    for edge in reached(edges):
        (across if edge.across else into)[edge.receiver].append(edge)
    blocks, tail, dtype = graph.blocks, run.spans[run.start :], run.top.dtype
    embedded = widened(run.layers[0].stream)
    senders = {EMBED: 0}
    # How far each sender's output lies from that in the other row: [tail, sender, row, hidden].
    changes = embedded.new_zeros(len(tail), 1 + len(into), 2, embedded.shape[-1])
    changes[:, 0] = (embedded - embedded.flip(0)).transpose(0, 1)

    def read(stream: Tensor, receivers: list[str]) -> Tensor:
        """Each receiver's own stream: [row, receiver, tail, hidden]."""
        cells = [
            (SPANS.index(edge.target), n, senders[edge.sender])
            for n, receiver in enumerate(receivers)
            for edge in into.get(receiver, ())
        ]
        mask = changes.new_zeros(len(SPANS), len(receivers), len(senders))
        mask[torch.tensor(cells, dtype=torch.long).reshape(-1, 3).unbind(1)] = 1
        sums = (mask[tail] @ changes[:, : len(senders)].flatten(2)).unflatten(2, (2, -1))
        return (stream.flip(0)[:, None] + sums.permute(2, 1, 0, 3)).to(dtype)

    for n, block in enumerate(run.layers):
        if numbers := [head for head in range(blocks.count) if node_at(n, head) in across]:
            names, heads = [node_at(n, head) for head in numbers], blocks.every[numbers]
            kept = changes.new_zeros(len(names), len(SPANS), len(SPANS), dtype=dtype)
            for row, name in enumerate(names):
                for edge in across[name]:
                    kept[row, SPANS.index(edge.target), SPANS.index(edge.source)] = 1
            kept = kept[:, tail][:, :, run.spans]
            q, k, v = graph.own_heads(run, n, read(block.stream, names), heads)
            before, z = block.z.flip(0), block.z.flip(0)
            z[:, heads] += (graph.pattern(n, q, k, run.sight) * kept) @ v
            z[:, heads] -= ((block.pattern[:, heads] * kept) @ block.v[:, heads]).flip(0)
            change = blocks.writes(n, z, heads) - blocks.writes(n, before, heads)
            changes[:, len(senders) : len(senders) + len(names)] = change.permute(2, 1, 0, 3)
            senders |= {name: len(senders) + row for row, name in enumerate(names)}
        if (name := node_at(n)) in into:
            live = torch.isin(tail, tail.new_tensor([SPANS.index(e.target) for e in into[name]]))
            out = blocks.mlp(n, read(block.mlp_in, [name])[:, 0, live])
            change = widened(out) - block.mlp_out.flip(0)[:, live]
            changes[live, len(senders)] = change.transpose(0, 1)
            senders[name] = len(senders)
    top = F.pad(run.top, (0, 0, len(tail) - run.top.shape[1], 0))
    return graph.logits(read(top, [LOGITS])[:, 0])
