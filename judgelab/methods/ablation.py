"""What takes the place of a head that is knocked out: zeros, or its mean over some prompts."""

from collections.abc import Iterable
from itertools import product
from typing import Any

import torch
from torch import Tensor

from judgelab.corpus.pairs import Pair, digest
from judgelab.engine import edges
from judgelab.engine.interface import Reading, Variant
from judgelab.errors import JudgelabError
from judgelab.judges.interventions import Intervention, Site
from judgelab.judges.judge import Judge
from judgelab.methods.sweep import Runner

Head = tuple[int, int]
Node = Head | str
"""A head, or a node of a circuit by its name: "a3.5" is the head (3, 5), and "m3" an MLP."""


def checked_heads(judge: Judge, heads: Iterable[Head] | None) -> list[Head]:
    """The distinct (layer, head) pairs, in order. None is all of the judge's."""
    every = list(product(range(judge.layers), range(judge.heads)))
    if heads is None:
        return every
    given = [tuple(head) if isinstance(head, Iterable) else head for head in heads]
    if unknown := [head for head in given if head not in every]:
        raise JudgelabError(
            f"Give heads as a list of (layer, head), from (0, 0) to {every[-1]} for "
            f"{judge.name}, not {unknown}."
        )
    return [head for head in every if head in given]


def checked_nodes(judge: Judge, nodes: Iterable[Node]) -> list[Node]:
    """The distinct heads as (layer, head), and then the MLPs by name."""
    given, known = list(nodes), edges.nodes(judge.layers, judge.heads)[1:-1]
    names = {node for node in given if isinstance(node, str)}
    if unknown := sorted(names - set(known)):
        raise JudgelabError(f"Name nodes from {known[0]} to {known[-1]}, not {unknown}.")
    heads: list[Any] = [node for node in given if not isinstance(node, str)]
    heads += [edges.place(name) for name in names if "." in name]
    return [*checked_heads(judge, heads), *(n for n in known if n in names and "." not in n)]


def site_of(node: Node, position: int | None = None) -> Site:
    layer, head = edges.place(node) if isinstance(node, str) else node
    return Site(int(layer), "mlp" if head is None else "head", position, head)


class Ablation:
    """Removes heads at the last position or at all of them.

    The mean is over both prompts of each `reference` pair, at those same positions.
    """

    def __init__(self, judge: Judge, at: str, kind: str, reference: Iterable[Pair]) -> None:
        if at not in ("last", "all"):
            raise JudgelabError(f"Use at='last' or 'all', not {at!r}.")
        if kind not in ("zero", "mean"):
            raise JudgelabError(f"Use ablation='zero' or 'mean', not {kind!r}.")
        self.at, self.kind = at, kind
        used = reference if kind == "mean" else ()
        self._prompts = sorted(ids for pair in used for ids in judge.encode(pair))
        self._means: Tensor | None = None
        self._each: tuple[object, list[Variant]] = None, []
        self.settings = {"at": at, "ablation": kind, "reference": digest(self._prompts)}

    def read(self, runner: Runner, ids: list[int]) -> Reading:
        """The intact run, from the first position that the ablation touches."""
        reading = runner.engine.read(ids, len(ids) - 1 if self.at == "last" else 0)
        if "head" not in reading.outputs:
            raise JudgelabError(
                f"TransformerLens shows no heads in some layer of {runner.judge.name}. "
                "Use trace, which needs none."
            )
        return reading

    def values(self, runner: Runner) -> Tensor | None:
        """Each head's mean, [layers, heads, head size], or None for zeros.

        The first call runs the reference prompts, so make it before reading a pair.
        """
        if self.kind == "mean" and self._means is None:
            if not self._prompts:
                raise JudgelabError("A mean needs prompts. Give reference= one pair or more.")
            total, count = torch.zeros(()), 0
            for ids in self._prompts:
                outputs = self.read(runner, ids).outputs["head"]
                total, count = total + outputs.sum(1, dtype=torch.float32), count + outputs.shape[1]
            self._means = (total / count).to(outputs.dtype)
        return self._means

    def each(self, runner: Runner, ids: list[int], heads: list[Head]) -> list[Variant]:
        """A variant for each head. Prompts of one length share them, as they number thousands."""
        if self._each[0] != (len(ids), heads):
            self._each = (len(ids), heads), [self.variant(runner, ids, [head]) for head in heads]
        return self._each[1]

    def variant(self, runner: Runner, ids: list[int], nodes: Iterable[Node]) -> Variant:
        """All of `nodes` removed at once."""
        means, position = self.values(runner), len(ids) - 1 if self.at == "last" else None
        sites = [site_of(node, position) for node in nodes]
        if means is None:
            return [Intervention(site, "zero") for site in sites]
        if any(site.head is None for site in sites):
            raise JudgelabError("Only heads have a mean. Remove MLPs with ablation='zero'.")
        return [Intervention(site, "replace", means[site.layer, site.head]) for site in sites]
