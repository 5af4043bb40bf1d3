"""Train a LoRA adapter. A step packs its prompts, so that what they share runs once."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import torch
from tqdm import tqdm


class Pack:
    """A tree of prompts, flattened. Each token attends to its own ancestors alone."""

    def __init__(self, prompts: Iterable[list[int]]) -> None:
        nodes: dict[tuple[int, int], int] = {}  # (parent's index, token) -> index
        self.paths: list[list[int]] = []
        """For each prompt, where its tokens lie."""
        for ids in prompts:
            path = [-1]
            for token in ids:
                path.append(nodes.setdefault((path[-1], token), len(nodes)))
            self.paths.append(path[1:])
        mask = torch.eye(len(nodes), dtype=torch.bool)
        for (parent, _), index in nodes.items():
            if parent >= 0:
                mask[index] |= mask[parent]
        self.ids = torch.tensor([[token for _, token in nodes]])
        self.positions, self.mask = mask.sum(1)[None] - 1, mask[None, None]

    def run(self, model: Any) -> torch.Tensor:
        """The final hidden state of each token."""
        mask = torch.where(self.mask, 0.0, torch.finfo(model.dtype).min / 2)
        return model.base_model(
            input_ids=self.ids.to(model.device),
            position_ids=self.positions.to(model.device),
            attention_mask=mask.to(model.device, model.dtype),
            use_cache=False,
        ).last_hidden_state[0]


def tree_attention(
    module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor, **named: Any
) -> tuple[torch.Tensor, None]:
    """Attention over one pack, in blocks of queries that skip the keys after them.

    On a CPU this trains faster than PyTorch's fused kernel does under a mask.
    """
    q, k, mask = (part[0].to(v.dtype) for part in (q * named["scaling"], k, mask))
    blocks, start = [], 0
    for block in q.unflatten(0, (len(k), -1)).split(128, dim=2):
        shape, end = block.shape[1:3], start + block.shape[2]
        visible = mask[0, start:end, :end].repeat(shape[0], 1)
        weights = torch.baddbmm(visible, block.flatten(1, 2), k[:, :end].mT).softmax(-1)
        blocks.append((weights @ v[0, :, :end]).unflatten(1, shape))
        start = end
    return torch.cat(blocks, dim=2).flatten(0, 1).transpose(0, 1)[None], None


Losses = Callable[[torch.Tensor, Any], dict[str, torch.Tensor]]
"""The parts of the loss, from a pack's final hidden states and the unembedding."""
Teacher = Callable[[int, Random], tuple[Pack, Losses]]
"""What to learn in a step."""


@dataclass(frozen=True)
class Recipe:
    steps: int
    rank: int = 8
    learning_rate: float = 6e-4
    warmup: int = 20
    decay: float = 0.4
    """The last share of the steps, over which the learning rate falls to zero."""
    seed: int = 0
    save_every: int = 25
    autocast: bool = True
    """Whether a CPU that has bfloat16 trains in it, which moves a small model's logits by 0.3."""

    def rate(self, step: int) -> float:
        rising, falling = (step + 1) / self.warmup, (1 - step / self.steps) / self.decay
        return self.learning_rate * min(rising, 1, falling)


def _has_bfloat16(device: torch.device) -> bool:
    """Emulated bfloat16 is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def _lora_forward(layer: Any, x: torch.Tensor) -> torch.Tensor:
    """PEFT's, with the adapter's share added in place."""
    rows = x.flatten(0, -2).to(layer.base_layer.weight.dtype)
    out, down = layer.base_layer(rows), layer.lora_A["default"](rows)
    up = layer.lora_B["default"].weight.to(rows.dtype)
    return out.addmm_(down, up.T, alpha=layer.scaling["default"]).unflatten(0, x.shape[:-1])


def _spare_copies(model: Any, dtype: torch.dtype) -> None:
    """Add in place, and cast once what autocast would cast each time: a fifth of a step."""
    import peft

    for name, layer in model.named_modules():
        if isinstance(layer, peft.tuners.lora.Linear):
            layer.base_layer.to(dtype)
            layer.forward = partial(_lora_forward, layer)  # type: ignore[method-assign]
        elif name.endswith("layernorm"):
            layer.register_forward_hook(lambda _, __, out: out.to(dtype))


@contextmanager
def _training() -> Iterator[None]:
    """With its own seed, and with no denormals: weights near zero are slow to multiply."""
    torch.set_flush_denormal(True)
    try:
        with torch.enable_grad(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.set_flush_denormal(False)


@_training()
def fit(
    model: Any,
    teacher: Teacher,
    out: Path,
    recipe: Recipe,
    earlier: Path | None = None,
    progress: bool = True,
) -> None:
    """Write an adapter for `model` to `out`: a new one, or an `earlier` one trained further.

    A stopped run resumes from its checkpoint in `out`.
    """
    import peft
    from transformers import AttentionInterface

    AttentionInterface.register("judgelab_tree", tree_attention)
    if model.config.model_type in ("llama", "qwen2", "qwen3", "mistral"):
        model.set_attn_implementation("judgelab_tree")
    torch.manual_seed(recipe.seed)
    config = peft.LoraConfig(r=recipe.rank, lora_alpha=2 * recipe.rank, target_modules="all-linear")
    tuned: Any
    if earlier:
        tuned = peft.PeftModel.from_pretrained(model, earlier, is_trainable=True)
    else:
        tuned = peft.get_peft_model(model, config)
    learned = torch.nn.ParameterList(p for p in tuned.parameters() if p.requires_grad)
    optimizer = torch.optim.AdamW(learned, betas=(0.9, 0.98), weight_decay=0.0, fused=True)

    out.mkdir(parents=True, exist_ok=True)
    checkpoint, start = out / "checkpoint.pt", 0
    if checkpoint.exists():
        start, weights, moments = torch.load(checkpoint, map_location=model.device)
        learned.load_state_dict(weights)
        optimizer.load_state_dict(moments)

    halved = _has_bfloat16(model.device) and (recipe.autocast or model.device.type != "cpu")
    fast = torch.autocast(model.device.type, torch.bfloat16, enabled=halved)
    if halved or model.dtype == torch.float32:
        _spare_copies(model.base_model, torch.bfloat16 if halved else torch.float32)
    average: dict[str, float] = {}
    quiet = {} if progress else {"disable": True}
    steps = range(start, recipe.steps)
    bar = tqdm(steps, "training", recipe.steps, False, initial=start, mininterval=10, **quiet)
    for step in bar:
        packed, losses_of = teacher(step, Random(f"{recipe.seed}/{step}"))
        with fast:
            hidden = packed.run(model)
        losses = losses_of(hidden, model.lm_head)
        torch.stack(list(losses.values())).sum().backward()
        torch.nn.utils.clip_grad_norm_(learned, 1.0)
        optimizer.param_groups[0]["lr"] = recipe.rate(step)
        optimizer.step()
        optimizer.zero_grad()

        for name, loss in losses.items():
            average[name] = 0.97 * average.get(name, loss.item()) + 0.03 * loss.item()
        bar.set_postfix(average, refresh=False)
        if (step + 1) % recipe.save_every == 0 or step + 1 == recipe.steps:
            state = step + 1, learned.state_dict(), optimizer.state_dict()
            torch.save(state, out / "checkpoint.part")
            (out / "checkpoint.part").replace(checkpoint)
    halves = {name: p.detach().half() for name, p in tuned.named_parameters() if p.requires_grad}
    tuned.save_pretrained(str(out), state_dict=halves, save_embedding_layers=False)
