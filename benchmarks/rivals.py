"""Four other ways to run a sweep, for speed.py. Each gives the rating logits of some sites.

A rival is made from a judge and a pair's two prompts, and first reads the clean one. The prompts
have one length. A site of a head is knocked out, and any other takes its clean value.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

import judgelab as jl
from judgelab.judges.interventions import COMPONENTS, Site

TAIL = 40
"""Tokens from the edit to the prompt's end."""


class Plain:
    """The transformers model with one hook: a forward pass per site, projecting one position."""

    name = "one pass per site"

    def __init__(self, judge: jl.Judge, clean: list[int], corrupt: list[int]) -> None:
        self.judge = judge
        self.size = judge.model.model.layers[0].self_attn.head_dim
        self.clean, self.corrupt = torch.tensor([[clean], [corrupt]], device=judge.model.device)
        self.parts = [(layer, part) for layer in range(judge.layers) for part in COMPONENTS]
        self.donors: dict[tuple[int, str], Tensor] = {}
        self.read_clean()

    def read_clean(self) -> None:
        self.keeping(self.clean, use_cache=False)

    def keeping(self, ids: Tensor, **options: Any) -> None:
        def keep(part: tuple[int, str], out: Tensor) -> None:
            self.donors[part] = out[0, -TAIL:].clone()

        with self.hooked({part: partial(keep, part) for part in self.parts}):
            self.forward(ids, **options)

    def __call__(self, sites: list[Site]) -> Tensor:
        return torch.cat([self.one(site) for site in sites]).float().cpu()

    def one(self, site: Site) -> Tensor:
        with self.hooked({(site.layer, site.component): partial(self.patch, site)}):
            return self.forward(self.corrupt, use_cache=False)

    def patch(self, site: Site, out: Tensor) -> None:
        """In place. Positions count from the end."""
        if site.head is None:
            out[0, site.position] = self.donors[site.layer, site.component][site.position]
        else:
            out.view(*out.shape[:2], -1, self.size)[0, site.position, site.head] = 0

    def forward(self, ids: Tensor, **options: Any) -> Tensor:
        return self.judge.model(ids, logits_to_keep=1, **options).logits[
            :, -1, self.judge.rating_ids
        ]

    @contextmanager
    def hooked(self, hooks: dict[tuple[int, str], Callable[[Tensor], None]]) -> Iterator[None]:
        with ExitStack() as handles:
            for (layer, part), hook in hooks.items():
                block = self.judge.model.model.layers[layer]
                module = block.mlp if part == "mlp" else block.self_attn.o_proj
                if part == "head":
                    handle = module.register_forward_pre_hook(lambda _, x, f=hook: f(x[0]))
                else:
                    handle = module.register_forward_hook(lambda _, __, out, f=hook: f(out))
                handles.enter_context(handle)
            yield


class Lens(Plain):
    """`run_with_cache` on the clean prompt, then `run_with_hooks` for each site."""

    name = "TransformerLens"

    def read_clean(self) -> None:
        self.bridge = self.judge.hooked()
        names = [self.point(*part) for part in self.parts]
        _, cache = self.bridge.run_with_cache(self.clean, names_filter=names)
        self.donors = {part: cache[self.point(*part)][0, -TAIL:].clone() for part in self.parts}

    @staticmethod
    def point(layer: int, part: str) -> str:
        return f"blocks.{layer}." + ("attn.hook_z" if part == "head" else f"hook_{part}_out")

    def one(self, site: Site) -> Tensor:
        def patch(out: Tensor, hook: Any) -> Tensor:
            self.patch(site, out)
            return out

        hooks = [(self.point(site.layer, site.component), patch)]
        return self.bridge.run_with_hooks(self.corrupt, fwd_hooks=hooks)[
            :, -1, self.judge.rating_ids
        ]


class Nnsight(Plain):
    """A `trace` for each site. It wraps a twin of the model, since it leaves its hooks on."""

    name = "nnsight"

    def read_clean(self) -> None:
        from nnsight import NNsight

        super().read_clean()
        model = self.judge.model
        shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
        self.traced = NNsight(copy.deepcopy(model, shared))

    def one(self, site: Site) -> Tensor:
        block = self.traced.model.layers[site.layer]
        module = block.mlp if site.component == "mlp" else block.self_attn.o_proj
        with self.traced.trace(self.corrupt, use_cache=False):
            self.patch(site, module.input if site.component == "head" else module.output)
            logits = self.traced.output.logits[:, -1].save()
        return logits[:, self.judge.rating_ids]


class _Prefix(DynamicCache):
    """A cache's first tokens, for any number of rows. It keeps nothing, so batches can be large."""

    def __init__(self, whole: DynamicCache, length: int) -> None:
        kept = [(x.keys[:, :, :length], x.values[:, :, :length]) for x in whole.layers]
        super().__init__()
        for layer, (keys, values) in enumerate(kept):
            super().update(keys, values, layer)

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> tuple:
        old = self.layers[layer]
        both = zip((old.keys, old.values), (keys, values), strict=True)
        return tuple(torch.cat([a.expand(len(b), -1, -1, -1), b], 2) for a, b in both)


class Expert(Plain):
    """Hooks on a batch with a row per site, run from the first site on over a key-value cache.

    A document's pairs share the cache up to their edits, and the clean run.
    """

    name = "expert"

    def read_clean(self) -> None:
        self.cache = DynamicCache()
        self.keeping(self.clean, past_key_values=self.cache)

    def read_corrupt(self) -> None:
        self.cache.crop(-TAIL)
        self.forward(self.corrupt[:, -TAIL:], past_key_values=self.cache)
        self.prefixes: dict[int, _Prefix] = {}

    def __call__(self, sites: list[Site]) -> Tensor:
        """The sites share a position."""
        start = sites[0].position
        rows = defaultdict(list)
        for row, site in enumerate(sites):
            rows[site.layer, site.component].append((row, site.head or 0))

        def patch(part: tuple[int, str], places: Tensor, out: Tensor) -> None:
            if part[1] == "head":
                out.view(*out.shape[:2], -1, self.size)[places[0], 0, places[1]] = out.new_zeros(())
            else:
                out[places[0], 0] = self.donors[part][start]

        device = self.corrupt.device
        hooks = {p: partial(patch, p, torch.tensor(x, device=device).T) for p, x in rows.items()}
        if start not in self.prefixes:
            self.prefixes[start] = _Prefix(self.cache, start)
        with self.hooked(hooks):
            tails = self.corrupt[:, start:].expand(len(sites), -1)
            return self.forward(tails, past_key_values=self.prefixes[start]).float().cpu()
