"""Remove heads and MLPs: what takes their place, and the scores without whole groups of them."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from random import Random
from typing import Any, Generic, TypeVar

import pandas as pd
import torch
from torch import Tensor

from judgelab.corpus.pairs import Pair, digest
from judgelab.engine.interface import Reading, Variant
from judgelab.engine.replay import Replay
from judgelab.errors import JudgelabError
from judgelab.judges.interventions import Intervention, Site, place
from judgelab.judges.interventions import nodes as all_nodes
from judgelab.judges.judge import Judge
from judgelab.judges.readout import Contrast, finite
from judgelab.sweep.driver import LABELS, Method, Runner, as_pairs, sweep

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
    given, known = list(nodes), all_nodes(judge.layers, judge.heads)[1:-1]
    names = {node for node in given if isinstance(node, str)}
    if unknown := sorted(names - set(known)):
        raise JudgelabError(f"Name nodes from {known[0]} to {known[-1]}, not {unknown}.")
    heads: list[Any] = [node for node in given if not isinstance(node, str)]
    heads += [place(name) for name in names if "." in name]
    return [*checked_heads(judge, heads), *(n for n in known if n in names and "." not in n)]


def site_of(node: Node, position: int | None = None) -> Site:
    layer, head = place(node) if isinstance(node, str) else node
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
        if self.each is not None and self.each < 1:
            raise JudgelabError(f"each is a number of controls: use 1 or more, not {self.each}.")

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

    def met_by(self, *texts: str) -> list[int]:
        """Places in `members`."""
        controls = range(len(self.named), len(self.members))
        count = min(self.each or len(controls), len(controls))
        return [*range(len(self.named)), *sorted(Random(digest(texts)).sample(controls, count))]


_WITHOUT = ["group", "clean_without", "corrupt_without"]


@dataclass
class _Remover:
    ablation: Ablation
    groups: Groups
    lists: list[list[Node]]
    clean: tuple[object, Tensor, Tensor] | None = field(default=None, init=False)
    """The last clean prompt and its results, which its other pairs share."""
    edited: dict[int, Replay] = field(default_factory=dict, init=False)
    """The last groups' engines. Each holds one prompt's keys and values."""

    def __call__(self, runner: Runner, pair: Pair) -> pd.DataFrame:
        everywhere = self.ablation.at == "all" and runner.name == "replay"
        run, met = (
            self._as_edits if everywhere else self._as_variants,
            self.groups.met_by(pair.summary),
        )
        contrast, sides = run(runner, pair, met)
        ratings = [
            contrast.measure("expected", finite(logits, "logits")).numpy() for logits in sides
        ]
        table = pd.DataFrame(dict(zip(_WITHOUT, [met, *ratings], strict=True)))
        return table.assign(**contrast.baseline())

    def _edited(self, runner: Runner, group: int) -> Replay:
        """The removal comes before the judge's own edits, as a variant does."""
        if not (engine := self.edited.pop(group, None)):
            removal = self.ablation.variant(runner, [], self.lists[group])
            engine = Replay(
                replace(runner.judge, edits=()).with_edits(*removal, *runner.judge.edits)
            )
        self.edited = dict([*self.edited.items()][-7:]) | {group: engine}
        return engine

    def _as_edits(self, runner: Runner, pair: Pair, met: list[int]) -> tuple[Contrast, Tensor]:
        """A variant at all positions runs whole prompts. An edited judge shares their beginning."""
        prompts, rows = runner.judge.encode(pair), []
        intact = [runner.engine.read(ids, len(ids) - 1).logits for ids in prompts]
        for group in met:
            logits = intact
            if self.lists[group]:
                engine = self._edited(runner, group)
                engine.expect(prompts)
                logits = [engine.read(ids, len(ids) - 1).logits for ids in prompts]
            rows.append(torch.stack(logits))
        sides = torch.stack(rows, 1)[..., runner.judge.rating_ids].cpu().double()
        return Contrast(runner.judge, *intact), sides

    def _as_variants(self, runner: Runner, pair: Pair, met: list[int]) -> tuple[Contrast, Tensor]:
        clean, corrupt = runner.judge.encode(pair)
        if self.clean is None or self.clean[0] != (clean, met):
            self.clean = (clean, met), *self._run(runner, clean, met)
        _, before, clean_shifts = self.clean
        after, corrupt_shifts = self._run(runner, corrupt, met)
        contrast = Contrast(runner.judge, before, after)
        sides = [contrast.clean + clean_shifts, contrast.corrupt + corrupt_shifts]
        return contrast, torch.stack(sides)

    def _run(self, runner: Runner, ids: list[int], met: list[int]) -> tuple[Tensor, Tensor]:
        variants = [self.ablation.variant(runner, ids, self.lists[n]) for n in met]
        logits = self.ablation.read(runner, ids).logits
        return logits, runner.engine.shifts(ids, variants)


def score_without(
    judge: Judge,
    pairs: Iterable[Pair] | Pair,
    groups: Mapping[Hashable, Iterable[Node]],
    at: str = "last",
    *,
    ablation: str = "zero",
    reference: Iterable[Pair] | Pair | None = None,
    controls: Iterable[Iterable[Node]] = (),
    each: int | None = None,
    min_gap: float = 0.0,
    engine: str | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """One row per pair and named `group` of nodes, with both expected ratings.

    `clean` and `corrupt` are those without the group, and `intact_clean` and `intact_corrupt`
    those with it. A node is a (layer, head) or a name from `Circuit.nodes`. `controls` and `each`
    are as in `faithfulness`, and the other arguments as in `knockout`.
    """
    pairs, named = as_pairs(pairs), Groups(groups, list(controls), each)
    lists = [checked_nodes(judge, nodes) for nodes in named.members]
    removal = Ablation(judge, at, ablation, pairs if reference is None else as_pairs(reference))
    settings = {"version": 1, "groups": lists, **removal.settings, **named.settings}
    method = Method("score-without", settings, _WITHOUT, _Remover(removal, named, lists))
    rows = sweep(method, judge, pairs, "expected", min_gap, engine, progress)
    return rows[LABELS].assign(
        group=rows.group.map(named.names),
        clean=rows.clean_without,
        corrupt=rows.corrupt_without,
        intact_clean=rows.clean_expected,
        intact_corrupt=rows.corrupt_expected,
    )
