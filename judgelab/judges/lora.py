"""The one trainer: fit a LoRA to what a teacher gives at each step, and resume after a stop."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import psutil
import torch
from torch import Tensor
from tqdm import tqdm

from judgelab.errors import JudgelabError
from judgelab.folders import Folder
from judgelab.judges.adapters import FILES, Part
from judgelab.judges.devices import free_memory
from judgelab.judges.packs import Pack, head_of, use_tree_attention
from judgelab.judges.reward import is_reward_model

Losses = Callable[[Tensor, Callable[[Tensor], Tensor]], dict[str, Tensor]]
"""The parts of the loss, from a pack's final hidden states and what makes logits of them."""
Teacher = Callable[[int, Random], tuple[Pack, Losses]]
"""What to learn in a step."""
CHECKPOINT = "checkpoint.pt"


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
    part: Part = Part()  # noqa: RUF009 (it is frozen)

    def __post_init__(self) -> None:
        if self.steps < 1:
            raise JudgelabError(f"Train for 1 step or more, not {self.steps}.")
        if self.rank < 1 or not self.learning_rate > 0:
            raise JudgelabError("Use a rank of 1 or more, and a learning rate above 0.")

    def rate(self, step: int) -> float:
        rising = (step + 1) / self.warmup
        falling = (1 - step / self.steps) / self.decay
        return self.learning_rate * min(rising, 1, falling)

    def is_halved(self, device: torch.device) -> bool:
        """Whether it trains in bfloat16. Emulated, that is many times slower than float32."""
        if device.type == "cuda":
            return torch.cuda.is_bf16_supported(including_emulation=False)
        return self.autocast and device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def check_memory(model: Any, device: torch.device, recipe: Recipe, tokens: int) -> None:
    """Refuse a step of that many tokens if the activations for its gradient would not fit.

    A model with no weights yet needs room for those too.
    """
    config = model.config.get_text_config()
    layers = config.num_hidden_layers - min(recipe.part.layers or [0])
    inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    numbers = 10 * config.hidden_size + 4 * inner + config.num_attention_heads * tokens // 2
    needed = tokens * layers * numbers * (2 if recipe.is_halved(device) else model.dtype.itemsize)
    needed += model.num_parameters() * model.dtype.itemsize if model.device.type == "meta" else 0
    room = free_memory(device) if device.type == "cuda" else psutil.virtual_memory().available
    if needed > room:
        raise JudgelabError(
            f"Training on {tokens:,} tokens at once needs about {needed / 1e9:.1f} GB, and the "
            f"{device.type} has {room / 1e9:.1f} GB free. Use shorter texts, a smaller model, or "
            "only its upper layers."
        )


def _lora_forward(layer: Any, x: Tensor) -> Tensor:
    """PEFT's, with the adapter's share added in place."""
    rows = x.flatten(0, -2).to(layer.base_layer.weight.dtype)
    out = layer.base_layer(rows)
    down = layer.lora_A["default"](rows)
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


def _with_adapter(model: Any, recipe: Recipe, earlier: Path | None) -> Any:
    import peft

    torch.manual_seed(recipe.seed)
    if earlier:
        return peft.PeftModel.from_pretrained(model, earlier, is_trainable=True)
    config = peft.LoraConfig(
        r=recipe.rank,
        lora_alpha=2 * recipe.rank,
        target_modules=recipe.part.linear_layers(model),
        task_type=None if is_reward_model(model.config) else "CAUSAL_LM",
        fan_in_fan_out=model.config.model_type == "gpt2",
    )
    return peft.get_peft_model(model, config)


@_training()
def fit(
    model: Any,
    teacher: Teacher,
    out: Folder,
    recipe: Recipe,
    earlier: Path | None = None,
    progress: bool = True,
) -> None:
    """Write an adapter for `model` to `out`: a new one, or an `earlier` one trained further.

    A stopped run resumes from its checkpoint in `out`. The model is of no use afterwards.
    """
    out.check([CHECKPOINT, *FILES])
    head = head_of(model)
    use_tree_attention(model)
    tuned = _with_adapter(model, recipe, earlier)
    learned = torch.nn.ParameterList(p for p in tuned.parameters() if p.requires_grad)
    optimizer = torch.optim.AdamW(learned, betas=(0.9, 0.98), weight_decay=0.0, fused=True)
    start = 0
    if (out.path / CHECKPOINT).exists():
        start, weights, moments = torch.load(out.path / CHECKPOINT, map_location=model.device)
        learned.load_state_dict(weights)
        optimizer.load_state_dict(moments)

    halved = recipe.is_halved(model.device)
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
        losses = losses_of(hidden, head)
        torch.stack(list(losses.values())).sum().backward()
        if not torch.nn.utils.clip_grad_norm_(learned, 1.0).isfinite():
            raise JudgelabError(
                f"The gradients overflow in step {step + 1}. Use a lower learning rate, or float32."
            )
        optimizer.param_groups[0]["lr"] = recipe.rate(step)
        optimizer.step()
        optimizer.zero_grad()

        for name, loss in losses.items():
            average[name] = 0.97 * average.get(name, loss.item()) + 0.03 * loss.item()
        bar.set_postfix(average, refresh=False)
        if (step + 1) % recipe.save_every == 0 or step + 1 == recipe.steps:
            with out.writing(CHECKPOINT) as draft:
                torch.save((step + 1, learned.state_dict(), optimizer.state_dict()), draft)
    halves = {name: p.detach().half() for name, p in tuned.named_parameters() if p.requires_grad}
    with tempfile.TemporaryDirectory() as saved:
        tuned.save_pretrained(saved, state_dict=halves, save_embedding_layers=False)
        out.copy(Path(saved, name) for name in FILES)
