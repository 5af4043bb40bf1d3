"""The floor of a sweep, for speed.py: the matrix products that it cannot avoid, and nothing else.

They are charged at the best rate at which matrices of the model's shapes multiply here.
Attention's two products are charged at that rate too.
"""

import time

import torch
from rivals import TAIL

import judgelab as jl
from judgelab.engine.products import fast_linear
from judgelab.judges.interventions import COMPONENTS, Site

WINDOW = 6
"""The positions of a trace's window, by default."""
RANKED = 10
"""The heads that a ranked knockout runs, by default."""


def best_rate(judge: jl.Judge) -> float:
    """Multiply-adds a second, over several numbers of rows, by torch's library and by replay's."""
    model = judge.model
    shapes = (w.shape for w in model.base_model.parameters() if w.ndim == 2)
    options = {"bias": False, "device": model.device, "dtype": model.dtype}
    inner = [shape for shape in shapes if model.config.vocab_size not in shape][:28]
    plain = [torch.nn.Linear(*reversed(shape), **options).requires_grad_(False) for shape in inner]
    rates = []
    for products in plain, list(map(fast_linear, plain)):
        for rows in (512, 512, 2048, 2048) if model.device.type == "cpu" else (2048, 8192, 8192):
            widths = {product.weight.shape[1] for product in products}
            inputs = {
                n: torch.randn(rows, n, device=model.device, dtype=model.dtype) for n in widths
            }
            inputs[judge.width][0, 0].item()
            start = time.perf_counter()
            for product in products:
                out = product(inputs[product.weight.shape[1]])
            out[0, 0].item()
            size = sum(product.weight.numel() for product in products)
            rates.append(rows * size / (time.perf_counter() - start))
    return max(rates)


def unavoidable(judge: jl.Judge, tokens: int, pairs: int, sites: list[Site]) -> float:
    """Multiply-adds for one document, each of whose pairs has the `sites`."""
    block = judge.model.model.layers[0]
    attention = block.self_attn
    mlp = sum(weight.numel() for weight in block.mlp.parameters())
    keys = attention.k_proj.weight.numel() + attention.v_proj.weight.numel()
    rest = attention.q_proj.weight.numel() + attention.o_proj.weight.numel() + mlp

    def above(layer: int, tail: int) -> float:
        """The blocks from `layer` up. The top one needs only keys and values, but at the end."""
        whole = judge.layers - 1 - layer
        token = rest + 2 * attention.q_proj.out_features * (tokens - tail / 2)
        return 0 if whole < 0 else whole * tail * (keys + token) + tail * keys + token

    patches = sum(
        above(s.layer + 1, -(s.position or 0)) + mlp * (s.component != "mlp") for s in sites
    )
    return above(0, tokens) + pairs * (above(0, TAIL) + patches)


def in_passes(judge: jl.Judge, tokens: int) -> dict[str, float]:
    """Each sweep's multiply-adds for one of a document's eight pairs, in forward passes."""
    layers = range(judge.layers)
    one = unavoidable(judge, tokens, 0, [])

    def traced(positions: range) -> list[Site]:
        return [Site(n, part, at) for n in layers for part in COMPONENTS for at in positions]

    def heads(position: int) -> list[Site]:
        return [Site(n, "head", position, head) for n in layers for head in range(judge.heads)]

    sites = {
        "trace last": traced(range(-1, 0)),
        "trace window": traced(range(-TAIL, -TAIL + WINDOW)),
        "knockout last": heads(-1),
        "knockout all, exact": heads(-tokens),
    }
    passes = {name: unavoidable(judge, tokens, 8, each) / 8 / one for name, each in sites.items()}
    # The gradient reads the prompt, runs each block again, and goes back through it.
    a_head = passes["knockout all, exact"] / (judge.layers * judge.heads)
    return passes | {"knockout all, ranked": 3 + RANKED * a_head}
