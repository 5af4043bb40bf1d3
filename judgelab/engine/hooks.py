"""The plain engine: TransformerLens, one full forward pass per variant. It is the definition."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from judgelab.engine.answers import Answers
from judgelab.engine.families import can_replay
from judgelab.engine.gradients import scaled_backward
from judgelab.engine.interface import Measure, Reading, Variant
from judgelab.engine.network import soft_capped
from judgelab.engine.persistent import Persistent
from judgelab.errors import JudgelabError
from judgelab.judges.devices import widened
from judgelab.judges.interventions import Intervention
from judgelab.judges.judge import Judge
from judgelab.judges.readout import Readout

_HOOKS = {
    "head": ["attn.hook_z"],
    # Not `attn.hook_out`: on Gemma-3 a norm lies between that and the stream.
    "attn": ["hook_attn_out", "linear_attn.hook_out"],
    "mlp": ["hook_mlp_out"],
    "resid": ["hook_out"],
}


def _intervene(activation: Tensor, hook: Any, intervention: Intervention) -> Tensor:
    activation = activation.clone()
    place = (0, *intervention.site.index())
    if isinstance(value := intervention.value, Tensor) and value.ndim:  # without any padding
        intervention = replace(intervention, value=value[..., : activation.shape[-1]])
    activation[place] = intervention.applied_to(activation[place])
    return activation


def _stacked(by_layer: Mapping[int, Tensor], layers: int) -> Tensor:
    """Padded with zeros to the widest, and with zeros for a layer that is absent."""
    widest = max(by_layer.values(), key=lambda values: values.shape[-1])
    filled = [by_layer.get(layer, torch.zeros_like(widest)) for layer in range(layers)]
    return torch.stack([F.pad(x, (0, widest.shape[-1] - x.shape[-1])) for x in filled])


class Hooks:
    def __init__(self, judge: Judge) -> None:
        self.judge = judge
        self.answers = Answers(judge)
        self.persistent = Persistent(judge)
        try:
            self.bridge = judge.hooked()
            seen = set(self.bridge.hook_dict) if can_replay(judge.model) else self._checked_hooks()
        except JudgelabError:
            raise
        except Exception as error:  # an architecture that it does not know can fail in any way
            raise self._refusal(f"{type(error).__name__}: {error}".splitlines()[0][:120]) from None
        self.names: dict[str, dict[int, str]] = {}
        """For each part that is reached in every layer that has it, those layers' hooks."""
        for part, hooks in _HOOKS.items():
            layers = judge.layers_with_heads if part == "head" else range(judge.layers)
            found = {n: name for n in layers for h in hooks if (name := f"blocks.{n}.{h}") in seen}
            if found and len(found) == len(layers):
                self.names[part] = found
        if "resid" not in self.names:
            raise self._refusal("it does not show the residual stream")

    @torch.no_grad()
    def _checked_hooks(self) -> set[str]:
        """Those that fire, with the shape that we expect, once the logits are the model's own."""
        tokens = torch.arange(5, 16, device=self.judge.model.device)[None]
        own = self.judge.model(input_ids=tokens, use_cache=False).logits.float()
        logits, cache = self.bridge.run_with_cache(tokens)
        limit = max(1e-3, 8 * torch.finfo(self.judge.model.dtype).eps)
        if not (logits.float() - own).norm() <= limit * own.norm():
            raise self._refusal("it gives other logits than the model itself")
        return {
            name
            for name, values in cache.items()
            if values.shape == (*tokens.shape, self.judge.width)
            or (name.endswith("hook_z") and values.shape[:-1] == (*tokens.shape, self.judge.heads))
        }

    def _refusal(self, cause: str) -> JudgelabError:
        return JudgelabError(
            f"TransformerLens cannot look inside {self.judge.name} ({cause}). Its scores and "
            "audits need no such look."
        )

    def _name(self, layer: int, component: str) -> str:
        if layer not in self.names.get(component, {}):
            raise self._refusal(f"it does not show the {component!r} of layer {layer}")
        return self.names[component][layer]

    def expect(self, prompts: Sequence[list[int]]) -> None:
        """Each prompt is read alone."""

    @torch.no_grad()
    def read(self, ids: list[int], start: int) -> Reading:
        kept: dict[str, Tensor] = {}

        def keep(activation: Tensor, hook: Any, name: str) -> None:
            kept[name] = activation[0, start : len(ids)].clone()

        names = ["blocks.0.hook_in", *(n for part in self.names.values() for n in part.values())]
        logits = self._forward(ids, [(name, partial(keep, name=name)) for name in names])
        stacks = {
            part: _stacked({n: kept[name] for n, name in hooks.items()}, self.judge.layers)
            for part, hooks in self.names.items()
        }
        return Reading(
            start, stacks, torch.cat([kept[names[0]][None], stacks.pop("resid")]), logits
        )

    @torch.no_grad()
    def shifts(self, ids: list[int], variants: Sequence[Variant], readout: Readout) -> Tensor:
        runs = []
        for variant in [(), *variants]:
            hooks = [
                (self._name(i.site.layer, i.site.component), partial(_intervene, intervention=i))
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

        layers = self.judge.layers_with_heads
        logits = self._forward(ids, [(self._name(n, "head"), nudge) for n in layers])
        logits = (logits if tokens is None else logits[tokens]).cpu()
        backward = partial(torch.autograd.grad, logits, nudges, retain_graph=True)
        gradients, scale = scaled_backward(logits, measure, backward)
        by_layer = {n: each[0, : len(ids)] for n, each in zip(layers, gradients, strict=True)}
        return widened(_stacked(by_layer, self.judge.layers)) / float(scale)

    @torch.no_grad()
    def patterns(self, ids: list[int]) -> Tensor:
        kept: list[Tensor] = []

        def keep(pattern: Tensor, hook: Any) -> None:
            kept.append(pattern[0, :, len(ids) - 1, : len(ids)].to("cpu", torch.float32, copy=True))

        layers = self.judge.layers_with_heads
        names = [self._name(layer, "head").replace("hook_z", "hook_pattern") for layer in layers]
        self._forward(ids, [(name, keep) for name in names if name in self.bridge.hook_dict])
        if not kept or len(kept) != len(layers):
            raise self._refusal("it does not show its attention weights")
        return _stacked(dict(zip(layers, kept, strict=True)), self.judge.layers)

    @torch.no_grad()
    def decode(self, stream: Tensor) -> Tensor:
        if not hasattr(self.bridge, "ln_final"):
            raise self._refusal("it does not show a final norm")
        logits = self.bridge.unembed(self.bridge.ln_final(stream.reshape(1, -1, stream.shape[-1])))
        return soft_capped(self.judge.model, logits.float()).reshape(*stream.shape[:-1], -1)

    def _forward(self, ids: list[int], hooks: list) -> Tensor:
        device = self.judge.model.device
        marked = self.persistent.marked(ids) + self.answers.extra
        places = self.persistent.places(marked, range(len(marked)), device)

        def edit(activation: Tensor, hook: Any, part: tuple[int, str]) -> Tensor:
            return self.persistent(*part, activation, places)

        for part in self.persistent.by_part:
            own = [(self._name(*part), partial(edit, part=part))]
            hooks = own + hooks if part[1] == "resid" else hooks + own
        tokens = torch.tensor([ids + self.answers.extra], device=device)
        logits = self.bridge.run_with_hooks(tokens, fwd_hooks=hooks)[0]
        return self.answers.logits(lambda row, _: row.float().clone(), logits, None)
