"""Position-aware edge attribution patching (Haklay et al. 2025): all edges from one gradient.

A score estimates how far the measure M moves when one edge carries the other prompt's value (*).
Within a span, for sender u and the receiver's own copy of the stream:

    score = (out*_u - out_u) . dM/d in

Across, for one head, source j and target t, with attention a, output z and G = dM/dz_t:

    value        a (v*_j - v_j) . G
    key, query   c (v_j - z_t) . G,    c = a (e^d - 1) / (1 + a (e^d - 1))

where d is what k*_j, or q*_t, adds to that one attention logit. Scores are summed over spans.
"""

from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from judgelab.circuits.forward import Graph, Run
from judgelab.circuits.graph import SPANS
from judgelab.engine.gradients import scaled_backward
from judgelab.engine.interface import Measure
from judgelab.engine.tensors import widened


def attribute(graph: Graph, run: Run, measure: Measure, both: bool = True) -> Tensor:
    """Every edge's score in row 0 of a differentiable run, in the order of `Numbering`.

    With `both`, it is the mean of that and, with its sign turned, the score in row 1.
    """
    sites = [site for layer in run.layers for site in (*layer.projected, layer.z, layer.mlp_in)]
    logits = graph.logits(run.top)
    backward = partial(torch.autograd.grad, logits, [*sites, run.top], retain_graph=True)
    (*slopes, at_top), scale = scaled_backward(logits, measure, backward)
    weights = (scale.new_tensor([0.5, 0.5] if both else [1.0, 0.0]) / scale).to(run.top.device)
    with torch.no_grad():
        blocks, tail = graph.blocks, run.spans[run.start :]
        bounds = [int((tail < n).sum()) for n in range(1, len(SPANS) + 1)]
        first = widened(run.layers[0].stream)
        changes = first.new_empty(1 + len(run.layers) * (blocks.count + 1), *first.shape[1:])
        changes[0], known, scores = first[1] - first[0], 1, []

        def pooled(gradients: Tensor) -> Tensor:
            return torch.tensordot(weights.to(first.dtype), widened(gradients), 1)

        def within(gradients: Tensor) -> Tensor:
            """[span, sender, receiver]. The two rows' changes are opposite, as are their signs."""
            spans = [(slice(None), slice(a, b)) for a, b in pairwise(bounds)]
            sent, read = changes[:known], pooled(gradients)
            return torch.stack([sent[span].flatten(1) @ read[span].flatten(1).T for span in spans])

        for n, layer in enumerate(run.layers):
            *at_qkv, at_z, at_mlp = slopes[5 * n : 5 * n + 5]
            scores += [within(blocks.own_gradients(n, layer.stream, at_qkv))]
            scores += [_across(graph, run, n, at_z * weights[:, None, None, None])]
            written = blocks.writes(n, layer.z, blocks.every)
            torch.sub(written[1], written[0], out=changes[known : known + blocks.count])
            known += blocks.count
            scores += [within(at_mlp[:, None])]
            changes[known] = widened(layer.mlp_out[1]) - layer.mlp_out[0]
            known += 1
        scores += [changes[:, -at_top.shape[1] :].flatten(1) @ pooled(at_top).flatten()]
        return torch.cat([score.flatten().to(first.dtype) for score in scores]).cpu()


def _across(graph: Graph, run: Run, n: int, slope: Tensor) -> Tensor:
    """[kind, head, source, target]. In float64, as c divides by 1 - a where a is nearly 1."""
    layer = run.layers[n]
    q, k, v, slope = (tensor.double() for tensor in (layer.q, layer.k, layer.v, slope))
    a = graph.pattern(n, q, k, run.sight)
    fetched = slope @ v.mT
    pull = fetched - (a * fetched).sum(-1, keepdim=True)
    shifts = torch.stack([(q.flip(0) - q) @ k.mT, q @ (k.flip(0) - k).mT])
    gain = a * (graph.blocks.scale(n) * shifts).clamp(-30, 30).expm1()
    value = a * (slope @ (v.flip(0) - v).mT)
    scores = torch.cat([gain / (1 + gain) * pull, value[None]])
    sources = F.one_hot(run.spans, len(SPANS)).double()
    return sources.T @ (scores[:, 0] - scores[:, 1]).mT @ sources[run.start :, 1:]
