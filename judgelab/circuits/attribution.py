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
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from judgelab.circuits.forward import Graph, Run
from judgelab.circuits.graph import SPANS
from judgelab.engine.gradients import scaled_backward
from judgelab.judges.devices import widened
from judgelab.judges.readout import Contrast

SMALL_STEP = 1e-6


def attribute(
    graph: Graph, ends: Run, run: Run, weights: Sequence[float], contrast: Contrast, positions: bool
) -> Tensor:
    """Every edge's score for the move from row 0 of `ends` to row 1, in the order of `Numbering`.

    The gradient is the weighted sum of those in the rows of `run`, which may be `ends` itself.
    """
    sites = [site for layer in run.layers for site in (*layer.projected, layer.z, layer.mlp_in)]
    logits = graph.logits(run.top, contrast.readout.tokens)
    backward = partial(torch.autograd.grad, logits, [*sites, run.top], retain_graph=True)
    (*gradients, at_top), scale = scaled_backward(logits, contrast.of_logits, backward)
    shares = (scale.new_tensor(weights) / scale).to(run.top.device)
    with torch.no_grad():
        heads, tail = len(graph.heads), run.spans[run.start :]
        bounds = (
            [int((tail < n).sum()) for n in range(1, len(SPANS) + 1)]
            if positions
            else [0, len(tail)]
        )
        first = widened(ends.layers[0].stream)
        changes = first.new_empty(1 + len(run.layers) * (heads + 1), *first.shape[1:])
        changes[0], known, scores = first[1] - first[0], 1, []

        def pooled(gradients: Tensor) -> Tensor:
            return torch.tensordot(shares.to(first.dtype), widened(gradients), 1)

        def within(read: Tensor) -> Tensor:
            """[span, sender, receiver]"""
            spans = [(slice(None), slice(a, b)) for a, b in pairwise(bounds)]
            sent = changes[:known]
            return torch.stack([sent[span].flatten(1) @ read[span].flatten(1).T for span in spans])

        for n, layer in enumerate(ends.layers):
            *at_qkv, at_z, at_mlp = gradients[5 * n : 5 * n + 5]
            scores += [within(graph.own_gradients(n, run.layers[n].stream, at_qkv, shares))]
            if positions:
                scores += [_across(graph, ends, run, n, at_z * shares[:, None, None, None])]
            written = graph.writes(n, layer.z)
            torch.sub(written[1], written[0], out=changes[known : known + heads])
            known += heads
            scores += [within(pooled(at_mlp)[None])]
            changes[known] = widened(layer.mlp_out[1]) - layer.mlp_out[0]
            known += 1
        scores += [changes[:, -at_top.shape[1] :].flatten(1) @ pooled(at_top).flatten()]
        return torch.cat([score.flatten().to(first.dtype) for score in scores]).cpu()


def _across(graph: Graph, ends: Run, run: Run, n: int, gradient: Tensor) -> Tensor:
    """[kind, head, source, target]. In float64, as c divides by 1 - a where a is nearly 1."""
    layer, scoring, gradient = run.layers[n], graph.network.blocks[n].scoring, gradient.double()
    q, k, v = (part.double() for part in (layer.q, layer.k, layer.v))
    # At the ends, each row steps all the way to the other.
    steps = q.new_tensor([1, -1] if run is ends else [SMALL_STEP] * len(q))[:, None, None, None]
    end = ends.layers[n]
    dq, dk, dv = (steps * part.double().diff(dim=0) for part in (end.q, end.k, end.v))
    products = q @ k.mT
    a, fetched = run.mask.weights(products, scoring), gradient @ v.mT
    pull = fetched - (a * fetched).sum(-1, keepdim=True)
    shifts = scoring(products + torch.stack([dq @ k.mT, q @ dk.mT])) - scoring(products)
    gain = a * shifts.clamp(-30, 30).expm1()
    scores = torch.cat([gain / (1 + gain) * pull, (a * (gradient @ dv.mT))[None]])
    sources = F.one_hot(run.spans, len(SPANS)).double()
    return sources.T @ (scores / steps).sum(1).mT @ sources[run.start :, 1:]
