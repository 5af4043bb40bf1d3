"""Patch one edge exactly."""

import torch
from torch import Tensor

from judgelab.circuits.forward import Graph, Run
from judgelab.circuits.graph import ALL, INPUTS, SPANS, Edge
from judgelab.engine.interface import Variant
from judgelab.judges.devices import widened
from judgelab.judges.interventions import LOGITS, Intervention, Site, place


@torch.no_grad()
def edge_patch(graph: Graph, run: Run, edge: Edge) -> Variant:
    """What makes one edge carry row 1's value in row 0 of a run of one pair, for an engine to run.

    The patch changes nothing but its receiver's output, so that change is worked out here.
    """
    layer, head = place(edge.receiver)
    n = int(min(layer, len(run.layers) - 1))
    target = run.inside(edge.target)[run.start :, None]
    block = run.layers[n]
    dtype = run.top.dtype
    if edge.across:
        change = _fetched(graph, run, edge, target & run.inside(edge.source)) - block.z[0, head]
    else:
        own, other = graph.written(run, edge.sender)
        change = (other - own) * target
        if head is not None:
            heads = graph.heads[[head]]
            streams = (block.stream[0] + change)[None, None]
            qkv = [part[:1, heads] for part in (block.q, block.k, block.v)]
            kind = INPUTS.index(edge.kind)
            qkv[kind] = graph.own_heads(run, n, [streams], heads)[kind]
            change = (graph.pattern(n, qkv[0], qkv[1], run.mask) @ qkv[2])[0, 0] - block.z[0, head]
        elif edge.receiver != LOGITS:  # what the logits read can be added to the top MLP's output
            change = (
                graph.network.blocks[n].mlp((block.mlp_in[0] + change).to(dtype)) - block.mlp_out[0]
            )
    first = 0 if edge.target == ALL else SPANS.index(edge.target)
    onward = edge.target == ALL or edge.kind in ("k", "v")  # later spans attend to keys and values
    last = len(SPANS) if onward else first
    return [
        Intervention(Site(n, "mlp" if head is None else "head", run.start + t, head), "add", row)
        for t, row in enumerate(change.flatten(0, -2).to(dtype))
        if first <= run.tails[t] <= last
    ]


def _fetched(graph: Graph, run: Run, edge: Edge, patched: Tensor) -> Tensor:
    """A head's output in row 0, if the `patched` (target, source) cells take row 1's value."""
    layer, head = place(edge.receiver)
    block = run.layers[int(layer)]
    q, k, v, a = (part[:, head] for part in (block.q, block.k, block.v, block.pattern))
    if edge.kind == "value":
        return block.z[0, head] + (a[0] * patched) @ (v[1] - v[0])
    q = widened(q)
    k = widened(k)
    other = q[1] @ k[0].mT if edge.kind == "query" else q[0] @ k[1].mT
    pattern = run.mask.weights(
        other.where(patched, q[0] @ k[0].mT), graph.network.blocks[int(layer)].scoring
    )
    return pattern.to(v.dtype) @ v[0]
