"""Score pairs with a group of heads or MLPs removed from both runs."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace

import pandas as pd
import torch
from torch import Tensor

from judgelab.corpus.pairs import Pair
from judgelab.engine.replay import Replay
from judgelab.judges.judge import Judge
from judgelab.methods.ablation import Ablation, Node, checked_nodes
from judgelab.methods.groups import Groups
from judgelab.methods.metrics import Contrast, finite
from judgelab.methods.sweep import LABELS, Method, Runner, as_pairs, sweep

_COLUMNS = ["group", "clean_without", "corrupt_without"]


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
        table = pd.DataFrame(dict(zip(_COLUMNS, [met, *ratings], strict=True)))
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
    method = Method("score-without", settings, _COLUMNS, _Remover(removal, named, lists))
    rows = sweep(method, judge, pairs, "expected", min_gap, engine, progress)
    return rows[LABELS].assign(
        group=rows.group.map(named.names),
        clean=rows.clean_without,
        corrupt=rows.corrupt_without,
        intact_clean=rows.clean_expected,
        intact_corrupt=rows.corrupt_expected,
    )
