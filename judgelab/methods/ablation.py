"""Remove heads and MLPs: what takes their place, and the scores without whole groups of them."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from judgelab.corpus.pairs import AnyPair, digest
from judgelab.engine.interface import Reading, Variant
from judgelab.errors import JudgelabError
from judgelab.judges.interventions import Intervention
from judgelab.judges.judge import Judge
from judgelab.judges.readout import EVERY_LOGIT, Contrast, Metric, Readout, finite
from judgelab.judges.token_pair import TokenPair, tokenize
from judgelab.methods.sites import Groups, Head, Node, checked_nodes, site_of, with_heads
from judgelab.sweep.driver import Runner
from judgelab.sweep.pairs import LABELS, TOGETHER, Method, SomePairs, as_list, sweep


class Ablation:
    """Removes heads and MLPs at the last position or at all of them.

    In their place goes zero, their mean over the `reference` pairs' prompts at those positions,
    or, for heads, their output on one such prompt of another document ("resample").
    """

    def __init__(
        self, judge: Judge, at: str, kind: str, pairs: list[AnyPair], reference: SomePairs | None
    ) -> None:
        if at not in ("last", "all"):
            raise JudgelabError(f"Use at='last' or 'all', not {at!r}.")
        if kind not in ("zero", "mean", "resample"):
            raise JudgelabError(f"Use ablation='zero', 'mean' or 'resample', not {kind!r}.")
        self.at = at
        self.kind = kind
        used = (
            []
            if kind == "zero"
            else [
                tokenize(judge, pair) for pair in as_list(pairs if reference is None else reference)
            ]
        )
        self._prompts = sorted(
            (ids, pair.shard, pair.document_id) for pair in used for ids in pair.sides
        )
        self._means: dict[str, Tensor] = {}
        self._each: tuple[object, list[Variant]] = None, []
        self.settings = {"at": at, "ablation": kind}
        self.settings["reference"] = digest([ids for ids, *_ in self._prompts])
        if kind == "resample":  # the documents decide which prompts may be a pair's donor
            documents = {pair.document_id for pair in used}
            own = [
                (tokenize(judge, p).key, p.document_id) for p in pairs if p.document_id in documents
            ]
            self.settings["documents"] = digest(self._prompts, sorted(own))

    def start(self, ids: list[int]) -> int:
        """The first position that it touches."""
        return len(ids) - 1 if self.at == "last" else 0

    def read(self, runner: Runner, ids: list[int]) -> Reading:
        return with_heads(runner.judge, runner.engine.read(ids, self.start(ids)))

    def values(self, runner: Runner, pair: TokenPair, ids: list[int]) -> Tensor | None:
        """What replaces the heads in one side: [layers, positions or 1, heads, size]; None is 0.

        It may run other prompts, so call it before reading the pair.
        """
        if self.kind == "resample":
            return self._resampled(runner, pair, ids)
        return self.means(runner).get("head")

    def means(self, runner: Runner) -> dict[str, Tensor]:
        """For "mean", that of the "head" and of the "mlp" outputs, each with one position."""
        if self.kind == "mean" and not self._means:
            if not self._prompts:
                raise JudgelabError("A mean needs prompts. Give reference= one pair or more.")
            totals = dict.fromkeys(("head", "mlp"), torch.zeros(()))
            count = 0
            reader = Runner(runner.judge, runner.name)  # the sweep's own expects other prompts
            for prompt, *_ in self._prompts:
                outputs = self.read(reader, prompt).outputs
                count += outputs["head"].shape[1]
                for part, total in totals.items():
                    totals[part] = total + outputs[part].sum(1, dtype=torch.float32)
            dtype = outputs["head"].dtype
            self._means = {part: (t / count).to(dtype)[:, None] for part, t in totals.items()}
        return self._means

    def _resampled(self, runner: Runner, pair: TokenPair, ids: list[int]) -> Tensor:
        """Both sides get the same donor: as long as the corrupt prompt, if there is such a one.

        Another length is stretched, so that first meets first and last meets last.
        """
        others = [
            prompt
            for prompt, shard, document in self._prompts
            if shard != pair.shard and document != pair.document_id and prompt not in pair.sides
        ]
        if not others:
            raise JudgelabError("Resampling needs another document. Give reference= more pairs.")
        equal = [prompt for prompt in others if len(prompt) == len(pair.corrupt)]
        outputs = self.read(runner, Random(pair.key).choice(equal or others)).outputs["head"]
        if self.at == "last":
            return outputs
        positions = np.linspace(0, outputs.shape[1] - 1, len(ids)).round().astype(int).tolist()
        if runner.judge.fork:  # the run has one more token, the "1" of a 10
            positions.append(positions[-1])
        return outputs[:, positions]

    def each(self, values: Tensor | None, ids: list[int], heads: list[Head]) -> list[Variant]:
        """A variant for each head. Prompts of one length share them, as they number thousands."""
        if self.kind == "resample" or self._each[0] != (len(ids), heads):
            self._each = (len(ids), heads), [self.variant(values, ids, [head]) for head in heads]
        return self._each[1]

    def variant(self, values: Tensor | None, ids: list[int], nodes: Iterable[Node]) -> Variant:
        """All of `nodes` removed at once."""
        sites = [site_of(node, len(ids) - 1 if self.at == "last" else None) for node in nodes]
        if values is None:
            return [Intervention(site, "zero") for site in sites]
        if self.kind == "resample" and any(site.head is None for site in sites):
            raise JudgelabError("Only heads can be resampled. Remove MLPs with 'zero' or 'mean'.")
        outputs = [
            self._means["mlp"][s.layer] if s.head is None else values[s.layer, :, s.head]
            for s in sites
        ]
        return [
            Intervention(site, "replace", output.squeeze(0))
            for site, output in zip(sites, outputs, strict=True)
        ]

    def everywhere(
        self, runner: Runner, nodes: list[Node], prompts: Sequence[list[int]]
    ) -> list[Tensor]:
        """Each prompt's logits without `nodes`, under zero or mean ablation at all positions.

        A variant would run whole prompts, and an edited judge shares their beginnings. The removal
        comes before the judge's own edits, as a variant does.
        """
        if removal := self.variant(self.means(runner).get("head"), [], nodes):
            judge = replace(runner.judge, edits=()).with_edits(*removal, *runner.judge.edits)
            runner = Runner(judge, runner.name)
        runner.engine.expect(prompts)
        return [runner.read_last(ids).logits for ids in prompts]


_WITHOUT = ["group", "clean_without", "corrupt_without"]
Results = tuple[Tensor, Tensor]
"""A pair's logits on each side, and its values on each side without each group."""


@dataclass
class _Remover:
    ablation: Ablation
    groups: Groups
    lists: list[list[Node]]
    mass: bool

    def __call__(self, runner: Runner, pairs: list[TokenPair]) -> Iterator[pd.DataFrame]:
        met = [self.groups.met_by(pair.texts[0]) for pair in pairs]
        constant = self.ablation.kind != "resample" and self.ablation.at == "all"
        run = self._as_edits if constant and runner.name == "replay" else self._as_variants
        for pair, groups, (intact, sides) in zip(pairs, met, run(runner, pairs, met), strict=True):
            contrast = Contrast(pair.readout, *intact)
            values = pair.readout.values(sides) if self.mass else sides
            measured = contrast.measure(finite(values, "logits")).numpy()
            columns = dict(zip(_WITHOUT, [groups, *measured], strict=True))
            if self.mass:
                columns["mass"] = (
                    sides.softmax(-1)[..., pair.readout.answers].sum(-1).amin(0).numpy()
                )
            yield pd.DataFrame(columns | contrast.baseline())

    def _readout(self, pair: TokenPair) -> Readout:
        return EVERY_LOGIT if self.mass else pair.readout

    def _as_edits(
        self, runner: Runner, pairs: list[TokenPair], met: list[list[int]]
    ) -> Iterator[Results]:
        """Each group runs once, on all the pairs that meet it."""

        def both_sides(nodes: list[Node], chosen: list[TokenPair]) -> Tensor:
            prompts = [ids for pair in chosen for ids in pair.sides]
            return torch.stack(self.ablation.everywhere(runner, nodes, prompts)).unflatten(
                0, (-1, 2)
            )

        intact = both_sides([], pairs)
        found = {pair: list[Tensor]() for pair in pairs}
        for group in sorted(set().union(*met)):
            chosen = [pair for pair, groups in zip(pairs, met, strict=True) if group in groups]
            for pair, logits in zip(chosen, both_sides(self.lists[group], chosen), strict=True):
                found[pair].append(self._readout(pair).values(logits))
        return zip(intact, (torch.stack(rows, 1) for rows in found.values()), strict=True)

    def _as_variants(
        self, runner: Runner, pairs: list[TokenPair], met: list[list[int]]
    ) -> Iterator[Results]:
        started: dict[str, tuple[Tensor, Callable[[], Tensor]]] = {}

        def start(
            pair: TokenPair, ids: list[int], groups: list[int]
        ) -> tuple[Tensor, Callable[[], Tensor]]:
            """A clean prompt runs once for all of its pairs."""
            key = repr([ids, groups, pair.readout, self.ablation.kind == "resample" and pair.key])
            if key not in started:
                values = self.ablation.values(runner, pair, ids)
                variants = [self.ablation.variant(values, ids, self.lists[n]) for n in groups]
                logits = self.ablation.read(runner, ids).logits
                started[key] = (
                    logits,
                    self.groups.defer(runner.engine, ids, variants, self._readout(pair)),
                )
            return started[key]

        runner.engine.expect([ids for pair in pairs for ids in pair.sides])
        for some in range(0, len(pairs), TOGETHER):
            own = list(zip(pairs, met, strict=True))[some : some + TOGETHER]
            runs = [[start(pair, ids, groups) for ids in pair.sides] for pair, groups in own]
            for (pair, _), sides in zip(own, runs, strict=True):
                intact = torch.stack([logits for logits, _ in sides])
                shifts = torch.stack([finish() for _, finish in sides])
                yield intact, self._readout(pair).values(intact)[:, None] + shifts
            started.clear()


def score_without(
    judge: Judge,
    pairs: SomePairs,
    groups: Mapping[Hashable, Iterable[Node]],
    at: str = "last",
    *,
    ablation: str = "zero",
    reference: SomePairs | None = None,
    controls: Iterable[Iterable[Node]] = (),
    each: int | None = None,
    mass: bool = False,
    metric: Metric = None,
    min_gap: float = 0.0,
    engine: str | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """One row per pair and named `group` of nodes, with the metric on both sides.

    `clean` and `corrupt` are those without the group, and `intact_clean` and `intact_corrupt`
    those with it. A node is a (layer, head) or a name from `Circuit.nodes`. `controls` and `each`
    are as in `faithfulness`, and the other arguments as in `knockout`. `mass` adds `rating_mass`,
    the probability that is left on the answers, on the side with less.
    """
    pairs = as_list(pairs)
    named = Groups(groups, list(controls), each)
    lists = [checked_nodes(judge, nodes) for nodes in named.members]
    removal = Ablation(judge, at, ablation, pairs, reference)
    settings = {"version": 1, "groups": lists, **removal.settings, **named.settings}
    columns = [*_WITHOUT, "mass"] if mass else _WITHOUT
    settings |= {"mass": True} if mass else {}
    method = Method(
        "score-without", settings, columns, together=_Remover(removal, named, lists, mass)
    )
    rows = sweep(method, judge, pairs, metric, min_gap, engine, progress)
    table = rows[LABELS].assign(
        group=rows.group.map(named.names),
        clean=rows.clean_without,
        corrupt=rows.corrupt_without,
        intact_clean=rows.clean,
        intact_corrupt=rows.corrupt,
    )
    return table.assign(rating_mass=rows.mass) if mass else table
