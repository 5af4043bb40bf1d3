"""Layers, heads and MLPs as users name them, alone and in groups."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from random import Random
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from judgelab.corpus.pairs import digest
from judgelab.engine.interface import Engine, Reading, Variant
from judgelab.errors import JudgelabError
from judgelab.judges.interventions import Site, place
from judgelab.judges.interventions import nodes as all_nodes
from judgelab.judges.judge import Judge
from judgelab.judges.readout import Readout

Head = tuple[int, int]
Node = Head | str
"""A head, or a node of a circuit by its name: "a3.5" is the head (3, 5), and "m3" an MLP."""


def checked_layers(judge: Judge, layers: Iterable[int] | int | None) -> list[int]:
    if layers is not None and not isinstance(layers, Iterable):
        layers = [layers]
    chosen = list(range(judge.layers)) if layers is None else sorted(set(map(int, layers)))
    if not chosen or not set(chosen) <= set(range(judge.layers)):
        raise JudgelabError(f"Choose layers from 0 to {judge.layers - 1}, not {chosen}.")
    return chosen


def checked_heads(judge: Judge, heads: Iterable[Head] | None) -> list[Head]:
    """The distinct (layer, head) pairs, in order. None is all of the judge's."""
    every = list(product(judge.layers_with_heads, range(judge.heads)))
    if not every:
        raise JudgelabError(f"{judge.name} has no attention heads.")
    if heads is None:
        return every
    given = [tuple(head) if isinstance(head, Iterable) else head for head in heads]
    if unknown := [head for head in given if head not in every]:
        raise JudgelabError(
            f"Give heads as a list of (layer, head), from {every[0]} to {every[-1]} for "
            f"{judge.name}, not {unknown}. A layer of linear attention has none."
        )
    return [head for head in every if head in given]


def checked_nodes(judge: Judge, nodes: Iterable[Node]) -> list[Node]:
    """The distinct heads as (layer, head), and then the MLPs by name."""
    given = list(nodes)
    known = all_nodes(judge.layers, judge.heads)[1:-1]
    names = {node for node in given if isinstance(node, str)}
    if unknown := sorted(names - set(known)):
        raise JudgelabError(f"Name nodes from {known[0]} to {known[-1]}, not {unknown}.")
    heads: list[Any] = [node for node in given if not isinstance(node, str)]
    heads += [place(name) for name in names if "." in name]
    return [*checked_heads(judge, heads), *(n for n in known if n in names and "." not in n)]


def site_of(node: Node, position: int | None = None) -> Site:
    layer, head = place(node) if isinstance(node, str) else node
    return Site(int(layer), "mlp" if head is None else "head", position, head)


def with_heads(judge: Judge, reading: Reading) -> Reading:
    if "head" not in reading.outputs:
        raise JudgelabError(
            f"TransformerLens shows no heads in some layer of {judge.name}. "
            "Use trace on 'attn', which needs none."
        )
    return reading


Member = TypeVar("Member")


@dataclass(frozen=True)
class Groups(Generic[Member]):
    """A pair meets `each` of the controls, drawn by its texts, or with None all of them.

    The mean over pairs then estimates the mean over all controls at a fraction of the cost.
    """

    named: Mapping[Hashable, Member]
    controls: list[Member]
    each: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.named, Mapping) or not self.named:
            raise JudgelabError("Give groups as a dict, such as {'mine': [(0, 1), (2, 3)]}.")
        if self.controls and "random" in self.named:
            raise JudgelabError("The name 'random' is that of the controls. Use another.")
        if self.each is not None:
            object.__setattr__(self, "each", int(self.each))
            if self.each < 1:
                raise JudgelabError(
                    f"each is a number of controls: use 1 or more, not {self.each}."
                )

    @property
    def members(self) -> list[Member]:
        return [*self.named.values(), *self.controls]

    @property
    def names(self) -> dict[int, Hashable]:
        return dict(enumerate([*self.named, *["random"] * len(self.controls)]))

    @property
    def settings(self) -> dict[str, int]:
        """What decides `met_by`, for the store's key."""
        sharing = self.each is not None and self.each < len(self.controls)
        return {"named": len(self.named), "each": self.each or 0} if sharing else {}

    def defer(
        self, engine: Engine, ids: list[int], variants: Sequence[Variant], readout: Readout
    ) -> Callable[[], Tensor]:
        """Of variants in the order of `met_by`. Those that all pairs meet can share a batch."""
        shared = len(self.named) if self.settings else len(variants)
        parts = [
            engine.defer(ids, part, readout)
            for part in (variants[:shared], variants[shared:])
            if part
        ]
        return cache(lambda: torch.cat([finish() for finish in parts]))

    def met_by(self, *texts: str) -> list[int]:
        """Places in `members`."""
        controls = range(len(self.named), len(self.members))
        count = min(self.each or len(controls), len(controls))
        return [*range(len(self.named)), *sorted(Random(digest(texts)).sample(controls, count))]
