"""The plain engine: TransformerLens, one full forward pass per variant. It is the definition."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from judgelab.engine.answers import Answers
from judgelab.engine.gradients import scaled_backward
from judgelab.engine.interface import Measure, Reading, Variant
from judgelab.engine.network import soft_capped
from judgelab.engine.persistent import Persistent
from judgelab.judges.devices import widened
from judgelab.judges.interventions import COMPONENTS, Intervention
from judgelab.judges.judge import Judge
from judgelab.judges.readout import Readout


def _name(layer: int, component: str) -> str:
    """Not `attn.hook_out`: on Gemma-3 a norm lies between that and the stream."""
    hook = {"head": "attn.hook_z", "resid": "hook_out"}.get(component, f"hook_{component}_out")
    return f"blocks.{layer}.{hook}"


def _intervene(activation: Tensor, hook: Any, intervention: Intervention) -> Tensor:
    activation, place = activation.clone(), (0, *intervention.site.index())
    activation[place] = intervention.applied_to(activation[place])
    return activation


class Hooks:
    def __init__(self, judge: Judge) -> None:
        self.judge = judge
        self.bridge = judge.hooked()
        self.answers, self.persistent = Answers(judge), Persistent(judge)

    def expect(self, prompts: Sequence[list[int]]) -> None:
        """Each prompt is read alone."""

    @torch.no_grad()
    def read(self, ids: list[int], start: int) -> Reading:
        kept: dict[str, Tensor] = {}

        def keep(activation: Tensor, hook: Any, name: str) -> None:
            kept[name] = activation[0, start : len(ids)].clone()

        layers = range(self.judge.layers)
        names = {part: [_name(layer, part) for layer in layers] for part in ("head", *COMPONENTS)}
        if not set(names["head"]) <= set(self.bridge.hook_dict):  # not every family has them
            del names["head"]
        names["stream"] = ["blocks.0.hook_in", *(_name(layer, "resid") for layer in layers)]
        hooks = [(name, partial(keep, name=name)) for group in names.values() for name in group]
        logits = self._forward(ids, hooks)
        stacks = {part: torch.stack([kept[name] for name in names[part]]) for part in names}
        stream = stacks.pop("stream")
        return Reading(start, stacks, stream, logits)

    @torch.no_grad()
    def shifts(self, ids: list[int], variants: Sequence[Variant], readout: Readout) -> Tensor:
        runs = []
        for variant in [(), *variants]:
            hooks = [
                (_name(i.site.layer, i.site.component), partial(_intervene, intervention=i))
                for i in variant
            ]
            runs.append(readout.values(self._forward(ids, hooks)))
        values = torch.stack(runs)
        return (values[1:] - values[0]).float()

    def defer(
        self, ids: list[int], variants: Sequence[Variant], readout: Readout
    ) -> Callable[[], Tensor]:
        return partial(self.shifts, ids, variants, readout)

    @torch.enable_grad()
    def gradients(self, ids: list[int], tokens: list[int] | None, measure: Measure) -> Tensor:
        nudges: list[Tensor] = []

        def nudge(activation: Tensor, hook: Any) -> Tensor:
            nudges.append(torch.zeros_like(activation, requires_grad=True))
            return activation + nudges[-1]

        logits = self._forward(ids, [(_name(n, "head"), nudge) for n in range(self.judge.layers)])
        logits = (logits if tokens is None else logits[tokens]).cpu()
        backward = partial(torch.autograd.grad, logits, nudges, retain_graph=True)
        gradients, scale = scaled_backward(logits, measure, backward)
        return widened(torch.cat(list(gradients))[:, : len(ids)]) / float(scale)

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
        device, marked = self.judge.model.device, self.persistent.marked(ids) + self.answers.extra
        places = self.persistent.places(marked, range(len(marked)), device)

        def edit(activation: Tensor, hook: Any, part: tuple[int, str]) -> Tensor:
            return self.persistent(*part, activation, places)

        for part in self.persistent.by_part:
            own = [(_name(*part), partial(edit, part=part))]
            hooks = own + hooks if part[1] == "resid" else hooks + own
        tokens = torch.tensor([ids + self.answers.extra], device=device)
        logits = self.bridge.run_with_hooks(tokens, fwd_hooks=hooks)[0]
        return self.answers.logits(lambda row, _: row.float().clone(), logits, None)
