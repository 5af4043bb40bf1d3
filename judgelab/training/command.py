"""Train the bundled adapters anew."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from judgelab.corpus.pairs import digest
from judgelab.errors import JudgelabError
from judgelab.folders import Folder
from judgelab.judges.adapters import Part
from judgelab.judges.judge import Judge
from judgelab.judges.load import PRESETS, load_judge, outline_judge
from judgelab.judges.lora import Recipe, Teacher, fit
from judgelab.judges.tuning import WORK, Trainable
from judgelab.training import planted, pocket
from judgelab.training import pocket_multi as multi
from judgelab.training.items import Examples

SMALL = ("pocket", "pocket-multi", "planted")
ADAPTERS = (*SMALL, "pocket-large")


def train(
    adapter: str | None = None,
    data: str | Path | None = None,
    out: str | Path = "runs/train",
    steps: int | None = None,
    seed: int = 0,
    layers: Iterable[int] | None = None,
) -> Path:
    """One adapter or the small ones, each into its folder in `out`. Gives the last one's folder.

    `data` holds the public sets. The bundled adapters are of `seed` 0. Another is for pocket alone,
    into `out/pocket-seed-N`. `layers` confines pocket's adapter to those.
    """
    is_variant = bool(seed) or layers is not None
    names = [adapter.strip().lower()] if adapter else ["pocket"] if is_variant else list(SMALL)
    if names[0] not in ADAPTERS:
        raise JudgelabError(
            f"Unknown adapter {adapter!r}. Use {', '.join(ADAPTERS)}. For yours, use judgelab tune."
        )
    if is_variant and names != ["pocket"]:
        raise JudgelabError(f"Only pocket is trained with other seeds or layers, not {names[0]}.")
    # Missing data stops the run before the first step.
    articles = pocket.training_articles(data) if names[0] in ("pocket", "pocket-large") else []
    examples = Examples.load(data) if "pocket-multi" in names else Examples({}, [])

    def stage(
        name: str,
        judge: str,
        teacher: Callable[[Judge], Teacher],
        recipe: Recipe,
        texts: object,
        earlier: Folder | None = None,
    ) -> Folder:
        recipe = replace(recipe, steps=recipe.steps if steps is None else steps)
        inputs = digest(judge, repr(recipe), repr(texts), earlier and earlier.inputs)
        folder = Folder(Path(out, name), inputs, f"{recipe.steps} steps of training")
        with folder.alone():
            base = load_judge(judge)
            print(f"Training {name} in {base.runs_on}.", flush=True)
            fit(base.model, teacher(base), folder, recipe, earlier.path if earlier else None)
        return folder

    for name in names:
        base = PRESETS.get(name, PRESETS["pocket"])["base"]
        if name == "planted":  # on the bundled pocket-multi, with which it is then joined
            teach = partial(planted.teacher, steps=steps or planted.RECIPE.steps)
            folder = stage(f"planted/{WORK}", "pocket-multi", teach, planted.RECIPE, None)
            folder = replace(folder, path=Path(out, name))
            Trainable.of("pocket-multi", None, "cpu", None).finish(
                folder, load_judge(base).tokenizer
            )
        elif name == "pocket-multi":
            teach = partial(multi.first_teacher, examples=examples)
            first = stage(f"{name}/first-stage", base, teach, multi.FIRST_STAGE, examples)
            teach = partial(multi.second_teacher, examples=examples)
            folder = stage(name, base, teach, multi.SECOND_STAGE, examples, first)
        else:
            large = name == "pocket-large"
            sources = pocket.large_sources(articles) if large else pocket.small_sources(articles)
            recipe = pocket.LARGE_RECIPE if large else replace(pocket.RECIPE, seed=seed)
            if layers is not None:
                count = outline_judge(base, None, None, None)[0].layers
                recipe = replace(recipe, part=Part.of(count, layers, None))
            teach = partial(pocket.teacher, sources=sources, seed=seed)
            texts = [items for _, items in sources]
            folder = stage(f"{name}-seed-{seed}" if seed else name, base, teach, recipe, texts)
        print(f"Use it with load_judge({base!r}, adapter={str(folder.path)!r}).")
    return folder.path
