"""Train the bundled adapters anew."""

from dataclasses import replace
from pathlib import Path

from judgelab.errors import JudgelabError
from judgelab.judges.load import load_judge
from judgelab.training import pocket, pocket_multi
from judgelab.training.items import Drills
from judgelab.training.lora import fit

ADAPTERS = {"pocket": pocket.RECIPE, "pocket-multi": pocket_multi.RECIPE}


def train(adapter: str | None, data: str | Path | None, out: Path, steps: int | None) -> None:
    """One adapter or both, each into its folder in `out`. `data` holds the public sets."""
    if steps is not None and steps < 1:
        raise JudgelabError(f"Train for 1 step or more, not {steps}.")
    names = [adapter.strip().lower()] if adapter else list(ADAPTERS)
    if names[0] not in ADAPTERS:
        raise JudgelabError(f"Unknown adapter {adapter!r}. Use {' or '.join(ADAPTERS)}.")
    # Missing data stops the run before the first step.
    articles = pocket.training_articles(data) if "pocket" in names else []
    drills = Drills.load(data) if "pocket-multi" in names else Drills({}, [])
    for name in names:
        base, recipe = load_judge("pocket-base"), ADAPTERS[name]
        print(f"Training {name} in {base.runs_on}.", flush=True)
        if name == "pocket":
            teacher = pocket.teacher(base.prompter, articles)
        else:
            teacher = pocket_multi.teacher(base, drills)
        fit(base.model, teacher, out / name, replace(recipe, steps=steps or recipe.steps))
        print(f"Use it with load_judge('pocket-base', adapter={str(out / name)!r}).")
