"""Edge attribution patching: every edge's score from one gradient, with or without positions.

A score estimates how far the metric M moves when one edge carries the other prompt's value (*).
Within a span, for sender u and the receiver's own copy of the stream:

    score = (out*_u - out_u) . dM/d in

Across, for one head, source j and target t, with attention a, output z and G = dM/dz_t:

    value        a (v*_j - v_j) . G
    key, query   c (v_j - z_t) . G,    c = a (e^d - 1) / (1 + a (e^d - 1))

where d is what k*_j, or q*_t, adds to that one attention logit (Haklay et al. 2025). Scores are
summed over spans. Integrated gradients (Hanna et al. 2024) average them over runs whose embedding
lies between the two prompts'. There c is a d, its limit for a small step.
"""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from judgelab.circuits.forward import Graph, Layer, Run
from judgelab.circuits.graph import SPANS
from judgelab.engine.gradients import scaled_backward
from judgelab.engine.products import each_product
from judgelab.judges.devices import precise, widened
from judgelab.judges.readout import Contrast, joint_readout

SMALL_STEP = 1e-6
RECEIVERS = 80


def attribute(
    graph: Graph,
    ends: Run,
    run: Run,
    weights: Sequence[float],
    contrasts: Sequence[Contrast],
    positions: bool,
    integrated: bool = False,
) -> Tensor:
    """Every edge's score for the move from row 0 of `ends` to row 1: [pairs, `Numbering`'s order].

    The gradient is the weighted sum of those in the rows of `run`, which may be `ends` itself.
    """
    sites = [site for layer in run.layers for site in (*layer.projected, layer.z, layer.mlp_in)]
    tokens, apart = joint_readout([contrast.readout for contrast in contrasts])
    logits = graph.network.logits(run.top, tokens).cpu().double()

    def measure(leaf: Tensor) -> Tensor:
        return torch.stack(
            [c.of_logits(own) for c, own in zip(contrasts, apart(leaf), strict=True)]
        )

    backward = partial(torch.autograd.grad, logits, [*sites, run.top], retain_graph=True)
    (*gradients, at_top), scale = scaled_backward(logits, measure, backward)
    with torch.no_grad():
        first = widened(ends.layers[0].stream)
        pairs, tail = run.differs.shape
        by_pair = (scale.new_tensor(weights)[:, None] / scale).to(first.device, first.dtype)
        shares = by_pair.repeat_interleave(tail, 1)
        spans = F.one_hot(run.spans, len(SPANS)).to(first.dtype)
        targets = run.differs[..., None] * (spans[:, run.start :, 1:] if positions else 1.0)
        heads = len(graph.heads)
        layers = len(run.layers)
        changes = first.new_empty(pairs * tail, 1 + layers * (heads + 1), first.shape[2])
        changes[:, 0] = first[1] - first[0]
        scores = []
        # Several layers' receivers meet the senders at once, so that those are read less often.
        together = -(-RECEIVERS // (3 * heads + 1))
        reads = first.new_empty(pairs * tail, together, 3 * heads + 1, first.shape[2])
        for some in torch.arange(layers).split(together):
            across = []
            for n, read in zip(some.tolist(), reads.unbind(1), strict=False):
                *at_qkv, at_z, at_mlp = gradients[5 * n : 5 * n + 5]
                layer = ends.layers[n]
                graph.own_gradients(n, run.layers[n], at_qkv, shares, read[:, :-1])
                read[:, -1] = (shares[..., None] * at_mlp).sum(0)
                known = (n + 1) * (heads + 1)
                changes[:, known - heads : known] = graph.changes(n, layer.z).transpose(0, 1)
                changes[:, known] = widened(layer.mlp_out[1]) - layer.mlp_out[0]
                if positions:
                    gradient = at_z * by_pair[:, None, :, None, None]
                    cells = _across(graph, layer, run, n, gradient, integrated)
                    across.append((spans.mT @ cells.mT.to(spans.dtype) @ targets).movedim(2, 0))
            products = each_product(changes[:, :known], reads[:, : len(some)].flatten(1, 2))
            within = targets.mT.to(products.dtype) @ products.view(pairs, tail, -1)
            for i, own in enumerate(within.unflatten(2, (known, len(some), -1)).unbind(3)):
                last = (int(some[i]) + 1) * (heads + 1)
                scores += [own[:, :, : last - heads, :-1], *across[i : i + 1], own[:, :, :last, -1]]
        at_ends = changes.unflatten(0, (pairs, tail))[:, -at_top.shape[2] :]
        pooled = (by_pair[..., None, None] * at_top).sum(0)
        scores.append(torch.einsum("ptsd,ptd->ps", at_ends, pooled))
        return torch.cat([score.flatten(1) for score in scores], 1).cpu()


def _across(
    graph: Graph, ends: Layer, run: Run, n: int, gradient: Tensor, integrated: bool
) -> Tensor:
    """[kind, head, pair, target, source], summed over the rows."""
    layer = run.layers[n]
    scoring = graph.network.blocks[n].scoring
    q, k, v = map(widened, (layer.q, layer.k, layer.v))
    dq, dk, dv = (widened(part[:2]).diff(dim=0) for part in (ends.q, ends.k, ends.v))
    # In float64, as c divides by 1 - a where a is nearly 1.
    products = precise(q @ k.mT)
    fetched = precise(gradient @ v.mT)
    a = run.mask.weights(products, scoring)
    pull = fetched - (a * fetched).sum(-1, keepdim=True)
    # At the ends, each row steps all the way to the other.
    steps = a.new_tensor([SMALL_STEP] * len(q) if integrated else [1, -1]).view(-1, 1, 1, 1, 1)
    shifts = scoring(products + steps * torch.stack([dq @ k.mT, q @ dk.mT])) - scoring(products)
    gain = a * shifts.clamp(-30, 30).expm1()
    moved = (gain / (1 + gain) * (pull / steps)).sum(1)
    return torch.cat([moved, (a * (gradient @ dv.mT)).sum(0, keepdim=True)])
