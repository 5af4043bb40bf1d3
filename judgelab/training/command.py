"""Train the bundled adapters anew."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from judgelab.errors import JudgelabError
from judgelab.judges.adapters import join
from judgelab.judges.judge import Judge
from judgelab.judges.load import PRESETS, adapters_of, load_base, load_judge
from judgelab.judges.lora import Recipe, Teacher, fit
from judgelab.training import planted, pocket
from judgelab.training import pocket_multi as multi
from judgelab.training.items import Examples
from judgelab.training.stories import load_stories

ADAPTERS = ("pocket", "pocket-multi", "planted")
Teach = Callable[[Judge], Teacher]


def train(
    adapter: str | None, data: str | Path | None, out: Path, steps: int | None, seed: int = 0
) -> None:
    """One adapter or all, each into its folder in `out`. `data` holds the public sets.

    The bundled adapters are of `seed` 0. Another is for pocket alone, into `out/pocket-seed-N`.
    """
    if steps is not None and steps < 1:
        raise JudgelabError(f"Train for 1 step or more, not {steps}.")
    names = [adapter.strip().lower()] if adapter else ["pocket"] if seed else list(ADAPTERS)
    if names[0] not in ADAPTERS:
        raise JudgelabError(f"Unknown adapter {adapter!r}. Use {', '.join(ADAPTERS)}.")
    if seed and names != ["pocket"]:
        raise JudgelabError(f"Only pocket is trained with other seeds, not {names[0]}.")
    # Missing data stops the run before the first step.
    articles = pocket.training_articles(data) if "pocket" in names else []
    examples = Examples.load(data) if "pocket-multi" in names else Examples({}, [])

    def stage(folder: Path, teacher: Teach, recipe: Recipe, earlier: Path | None = None) -> None:
        base = load_judge("pocket-base")
        print(f"Training {folder.relative_to(out)} in {base.runs_on}.", flush=True)
        fit(
            base.model, teacher(base), folder, replace(recipe, steps=steps or recipe.steps), earlier
        )

    for name in names:
        folder = out / (f"{name}-seed-{seed}" if seed else name)
        first = folder / "first-stage"
        if name == "planted":
            _plant(folder, steps or planted.RECIPE.steps)
            continue
        if name == "pocket":
            stories, recipe = load_stories(held_out=False), replace(pocket.RECIPE, seed=seed)
            teach = partial(pocket.teacher, articles=articles, stories=stories, seed=seed)
            stage(folder, teach, recipe)
        else:
            stage(first, partial(multi.first_teacher, examples=examples), multi.FIRST_STAGE)
            stage(
                folder, partial(multi.second_teacher, examples=examples), multi.SECOND_STAGE, first
            )
        print(f"Use it with load_judge('pocket-base', adapter={str(folder)!r}).")


def _plant(folder: Path, steps: int) -> None:
    """On the bundled pocket-multi, with which it is then joined."""
    judge, own = load_judge("pocket-multi"), adapters_of(PRESETS["pocket-multi"], None)
    print(f"Training planted in {judge.runs_on}.", flush=True)
    recipe = replace(planted.RECIPE, steps=steps)
    fit(judge.model, planted.teacher(judge, steps), folder, recipe)
    join(load_base("pocket-base", "cpu"), judge.tokenizer, own, folder, folder / "joined")
    print(f"Use it with load_judge('pocket-base', adapter={str(folder / 'joined')!r}).")
