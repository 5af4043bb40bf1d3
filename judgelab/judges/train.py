"""Train the pocket adapter: LoRA on SmolLM2-135M, one article and its graded summaries a step.

The loss has four parts. Cross-entropy teaches the rating. A pairwise term makes a summary rate
above the one that is an error away from it, and level with a harmless edit. A linear probe,
thrown away afterwards, asks which tokens are wrong, which teaches faster than one label a
summary. A little next-token loss on good summaries keeps the model able to copy from its prompt.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import torch
import torch.nn.functional as F
from tqdm.auto import tqdm

from judgelab.corpus.lessons import Lesson, make_lesson
from judgelab.corpus.news import load_news
from judgelab.corpus.pairs import Article
from judgelab.errors import JudgelabError
from judgelab.judges.load import load_judge
from judgelab.judges.packing import Pack, pack, tree_attention
from judgelab.judges.prompts import Prompter


@dataclass(frozen=True)
class Recipe:
    steps: int = 1600
    rank: int = 8
    learning_rate: float = 6e-4
    warmup: int = 20
    decay: float = 0.4
    """The last share of the steps, over which the learning rate falls to zero."""
    seed: int = 0
    save_every: int = 25

    def rate(self, step: int) -> float:
        rising, falling = (step + 1) / self.warmup, (1 - step / self.steps) / self.decay
        return self.learning_rate * min(rising, 1, falling)


def lesson_losses(
    lesson: Lesson, packed: Pack, hidden: torch.Tensor, head: Any, probe: Any, ratings: list[int]
) -> dict[str, torch.Tensor]:
    """The weighted parts of the loss, from the final hidden state of each packed token."""
    device = hidden.device
    labels = torch.tensor([example.rating for example in lesson.examples], device=device)
    logits = head(hidden[packed.ends]).float()
    weights = torch.where(labels == 5, 2.0, 1.0)  # good summaries are the fewer
    targets = torch.tensor(ratings, device=device)[labels - 1]
    rating = F.cross_entropy(logits, targets, reduction="none")
    losses = {"rating": (rating * weights).sum() / weights.sum()}

    share = logits[:, ratings].softmax(-1) @ torch.linspace(0, 1, 5, device=device)
    quality = share.logit(eps=1e-5)
    terms = [
        F.softplus(2 * (quality[i] - quality[example.parent]))
        if example.rating < lesson.examples[example.parent].rating
        else F.smooth_l1_loss(quality[i], quality[example.parent])
        for i, example in enumerate(lesson.examples)
        if example.parent is not None
    ]
    if terms:
        losses["pairwise"] = 1.5 * torch.stack(terms).mean()
    if packed.wrong:
        wrong = torch.tensor(list(packed.wrong.values()), dtype=torch.float, device=device)
        guess = probe(hidden[list(packed.wrong)].float())[:, 0]
        rare = torch.tensor(4.0, device=device)
        losses["probe"] = F.binary_cross_entropy_with_logits(guess, wrong, pos_weight=rare)
    if packed.next_token:
        following = torch.tensor(list(packed.next_token.values()), device=device)
        text = head(hidden[list(packed.next_token)]).float()
        losses["language"] = 0.1 * F.cross_entropy(text, following)
    return losses


def _has_bfloat16(device: torch.device) -> bool:
    """Emulated bfloat16 is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def train(
    model: Any,
    prompter: Prompter,
    articles: Sequence[Article],
    out: Path,
    recipe: Recipe = Recipe(),
) -> None:
    """Write an adapter for `model` to `out`. A stopped run goes on from its checkpoint there."""
    import peft
    from transformers import AttentionInterface

    AttentionInterface.register("judgelab_tree", tree_attention)
    model.set_attn_implementation("judgelab_tree")
    torch.set_flush_denormal(True)  # attention weights near zero are slow to multiply
    torch.manual_seed(recipe.seed)
    config = peft.LoraConfig(r=recipe.rank, lora_alpha=2 * recipe.rank, target_modules="all-linear")
    tuned = peft.get_peft_model(model, config)
    probe = torch.nn.Linear(model.config.hidden_size, 1, device=model.device)
    torch.nn.init.zeros_(probe.weight)
    learned = torch.nn.ParameterList(
        [*(p for p in tuned.parameters() if p.requires_grad), *probe.parameters()]
    )
    optimizer = torch.optim.AdamW(learned, betas=(0.9, 0.98), weight_decay=0.0, fused=True)

    out.mkdir(parents=True, exist_ok=True)
    checkpoint, start = out / "checkpoint.pt", 0
    if checkpoint.exists():
        start, weights, moments = torch.load(checkpoint, map_location=model.device)
        learned.load_state_dict(weights)
        optimizer.load_state_dict(moments)

    fast = torch.autocast(model.device.type, torch.bfloat16, enabled=_has_bfloat16(model.device))
    for layer in model.model.modules():
        if _has_bfloat16(model.device) and isinstance(layer, peft.tuners.lora.Linear):
            layer.base_layer.bfloat16()  # once, where autocast would on every step
            layer.cast_input_dtype_enabled = False
    average: dict[str, float] = {}
    bar = tqdm(range(start, recipe.steps), initial=start, total=recipe.steps, mininterval=10)
    for step in bar:
        epoch, place = divmod(step, len(articles))
        article = Random(f"{recipe.seed}/epoch{epoch}").sample(articles, len(articles))[place]
        rng = Random(f"{recipe.seed}/{step}")
        lesson = make_lesson(article, rng.choice([a for a in articles if a != article]), rng)
        packed = pack(lesson, prompter)
        with fast:
            hidden = model.model(
                input_ids=packed.ids.to(model.device),
                position_ids=packed.positions.to(model.device),
                attention_mask=torch.where(packed.mask, 0.0, -1e9).to(model.device),
                use_cache=False,
            ).last_hidden_state[0]
        losses = lesson_losses(lesson, packed, hidden, model.lm_head, probe, prompter.rating_ids)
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


def training_articles(data: str | Path | None = None) -> list[Article]:
    """CNN/DailyMail counts twice: its summaries keep closer to their articles than XSum's."""
    return load_news("cnndm", data, held_out=False) * 2 + load_news("xsum", data, held_out=False)


def train_pocket(data: str | Path | None, out: Path, steps: int = Recipe.steps) -> None:
    """Train the bundled adapter anew. `data` is a local folder of the news sets."""
    if steps < 1:
        raise JudgelabError(f"Train for 1 step or more, not {steps}.")
    articles = training_articles(data)
    base = load_judge("pocket-base")
    train(base.model, base.prompter, articles, out, Recipe(steps=steps))
    print(f"Use the adapter with load_judge('pocket-base', adapter={str(out)!r}).")
