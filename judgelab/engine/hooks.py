"""The plain engine: TransformerLens, one full forward pass per variant. It is the definition."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from judgelab.engine.answers import Answers
from judgelab.engine.families import soft_capped
from judgelab.engine.gradients import scaled_backward
from judgelab.engine.interface import Measure, Reading, Variant
from judgelab.engine.lasting import Lasting
from judgelab.engine.tensors import widened
from judgelab.judges.interventions import PARTS, Intervention
from judgelab.judges.judge import Judge


def _name(layer: int, component: str) -> str:
    """Not `attn.hook_out`: on Gemma-3 a norm lies between that and the stream."""
    hook = "attn.hook_z" if component == "head" else f"hook_{component}_out"
    return f"blocks.{layer}.{hook}"


def _intervene(activation: Tensor, hook: Any, intervention: Intervention) -> Tensor:
    activation, place = activation.clone(), (0, *intervention.site.index())
    activation[place] = intervention.applied_to(activation[place])
    return activation


class Hooks:
    def __init__(self, judge: Judge) -> None:
        self.judge = judge
        self.bridge = judge.hooked()
        self.answers, self.lasting = Answers(judge), Lasting(judge)

    def expect(self, prompts: Sequence[list[int]]) -> None:
        """Each prompt is read alone."""

    @torch.no_grad()
    def read(self, ids: list[int], start: int) -> Reading:
        kept: dict[str, Tensor] = {}

        def keep(activation: Tensor, hook: Any, name: str) -> None:
            kept[name] = activation[0, start : len(ids)].clone()

        layers = range(self.judge.layers)
        names = {part: [_name(layer, part) for layer in layers] for part in PARTS}
        if not set(names["head"]) <= set(self.bridge.hook_dict):  # not every family has them
            del names["head"]
        names["stream"] = ["blocks.0.hook_in", *(f"blocks.{layer}.hook_out" for layer in layers)]
        hooks = [(name, partial(keep, name=name)) for group in names.values() for name in group]
        logits = self._forward(ids, hooks)
        stacks = {part: torch.stack([kept[name] for name in names[part]]) for part in names}
        stream = stacks.pop("stream")
        return Reading(start, stacks, stream, logits)

    @torch.no_grad()
    def shifts(
        self, ids: list[int], variants: Sequence[Variant], every_token: bool = False
    ) -> Tensor:
        runs, tokens = [], slice(None) if every_token else self.judge.rating_ids
        for variant in [(), *variants]:
            hooks = [
                (_name(i.site.layer, i.site.component), partial(_intervene, intervention=i))
                for i in variant
            ]
            runs.append(self._forward(ids, hooks)[tokens].cpu())
        logits = torch.stack(runs)
        return logits[1:] - logits[0]

    def defer(
        self, ids: list[int], variants: Sequence[Variant], every_token: bool = False
    ) -> Callable[[], Tensor]:
        return partial(self.shifts, ids, variants, every_token)

    @torch.enable_grad()
    def gradients(self, ids: list[int], measure: Measure) -> Tensor:
        nudges: list[Tensor] = []

        def nudge(activation: Tensor, hook: Any) -> Tensor:
            nudges.append(torch.zeros_like(activation, requires_grad=True))
            return activation + nudges[-1]

        logits = self._forward(ids, [(_name(n, "head"), nudge) for n in range(self.judge.layers)])
        logits = logits[self.judge.rating_ids].cpu()
        backward = partial(torch.autograd.grad, logits, nudges, retain_graph=True)
        slopes, scale = scaled_backward(logits, measure, backward)
        return widened(torch.cat(list(slopes))[:, : len(ids)]) / float(scale)

    @torch.no_grad()
    def patterns(self, ids: list[int]) -> Tensor:
        kept: list[Tensor] = []

        def keep(pattern: Tensor, hook: Any) -> None:
            kept.append(pattern[0, :, len(ids) - 1, : len(ids)].to("cpu", torch.float32, copy=True))

        layers = range(self.judge.layers)
        self._forward(ids, [(f"blocks.{layer}.attn.hook_pattern", keep) for layer in layers])
        return torch.stack(kept)

    @torch.no_grad()
    def decode(self, stream: Tensor) -> Tensor:
        logits = self.bridge.unembed(self.bridge.ln_final(stream.reshape(1, -1, stream.shape[-1])))
        return soft_capped(self.judge.model, logits.float()).reshape(*stream.shape[:-1], -1)

    def _forward(self, ids: list[int], hooks: list) -> Tensor:
        def edit(activation: Tensor, hook: Any, part: tuple[int, str]) -> Tensor:
            return self.lasting(*part, activation, [len(ids) - 1])

        edits = [(_name(*part), partial(edit, part=part)) for part in self.lasting.by_part]
        tokens = torch.tensor([ids + self.answers.extra], device=self.judge.model.device)
        logits = self.bridge.run_with_hooks(tokens, fwd_hooks=hooks + edits)[0]
        return self.answers.logits(lambda row, _: row.float().clone(), logits, every_token=True)
