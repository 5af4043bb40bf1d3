"""The pocket adapter: LoRA on SmolLM2-135M, one article and its graded summaries a step.

The loss has four parts. Cross-entropy teaches the rating. A pairwise term makes a summary rate
above the one that is an error away from it, and level with a harmless edit. A linear probe,
thrown away afterwards, asks which tokens are wrong, which teaches faster than one label a
summary. A little next-token loss on good summaries keeps the model able to copy from its prompt.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import torch
import torch.nn.functional as F

from judgelab.corpus.pairs import Article
from judgelab.corpus.sets import load_news
from judgelab.judges.lora import Losses, Pack, Recipe, Teacher
from judgelab.judges.prompts import Prompter
from judgelab.training.summaries import Lesson, make_lesson

RECIPE = Recipe(steps=1600)


class LessonPack(Pack):
    def __init__(self, lesson: Lesson, prompter: Prompter) -> None:
        prompts = [prompter.build(lesson.document, e.summary, e.criterion) for e in lesson.examples]
        super().__init__(prompt.ids for prompt in prompts)
        self.ends = [path[-1] for path in self.paths]
        """Where each example's rating is read."""
        self.wrong: dict[int, bool] = {}
        """For summary tokens: whether the token is part of an error."""
        self.next_token: dict[int, int] = {}
        """Inside good summaries: the token that follows."""
        for example, prompt, path in zip(lesson.examples, prompts, self.paths, strict=True):
            errors = {i for span in example.errors for i in prompt.tokens_in(*span)}
            for i in prompt.tokens_in(0, len(example.summary)):
                # The tokens just after an error may be the first to reveal it: they get no label.
                labelled = i in errors or (example.rating == 5 or bool(errors))
                if labelled and (i in errors or not errors & {i - 1, i - 2, i - 3}):
                    self.wrong.setdefault(path[i], i in errors)
                if example.rating == 5 and example.parent is None:
                    self.next_token[path[i - 1]] = prompt.ids[i]


def lesson_losses(
    lesson: Lesson,
    packed: LessonPack,
    ratings: list[int],
    hidden: torch.Tensor,
    head: Any,
    probe: Any,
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


def teacher(prompter: Prompter, articles: Sequence[Article]) -> Teacher:
    def teach(step: int, rng: Random) -> tuple[Pack, Losses]:
        epoch, place = divmod(step, len(articles))
        article = Random(f"{RECIPE.seed}/epoch{epoch}").sample(articles, len(articles))[place]
        lesson = make_lesson(article, rng.choice([a for a in articles if a != article]), rng)
        packed = LessonPack(lesson, prompter)
        return packed, partial(lesson_losses, lesson, packed, prompter.rating_ids)

    return teach


def training_articles(data: str | Path | None = None) -> list[Article]:
    """CNN/DailyMail counts twice: its summaries keep closer to their articles than XSum's."""
    return load_news("cnndm", data, held_out=False) * 2 + load_news("xsum", data, held_out=False)
