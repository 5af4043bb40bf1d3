"""`judgelab pairs`: make pairs by rule or by a language model, and write them to a file."""

from pathlib import Path

from judgelab.attacks.attack import make_pairs
from judgelab.attacks.writer import Writer, write_pairs
from judgelab.corpus.load import check_target, load_articles, save_pairs
from judgelab.errors import JudgelabError


def export_pairs(
    source: str | None,
    out: Path,
    attacks: str | None = None,
    k: int = 1,
    seed: int = 0,
    limit: int | None = None,
    data: str | None = None,
    held_out: bool = True,
    overwrite: bool = False,
    model: str | None = None,
    base_url: str | None = None,
    temperature: float = Writer.temperature,
    tries: int = Writer.tries,
) -> None:
    """Attack the first `limit` clean summaries of `source`. With `model`, it writes the errors."""
    check_target(out, overwrite)
    if base_url and not model:
        raise JudgelabError("--base-url needs --model, the model that writes the errors.")
    if limit is not None and limit < 1:
        raise JudgelabError(f"--limit is a number of articles: use 1 or more, not {limit}.")
    articles = load_articles(source, data=data, held_out=held_out)[:limit]
    names = attacks.replace(",", " ").split() if attacks else None
    try:
        if model:
            writer = Writer(model, base_url, temperature, tries)
            pairs = write_pairs(articles, writer, f"{out}.replies", names, k=k, seed=seed)
        else:
            pairs = make_pairs(articles, names, k=k, seed=seed)
        if not pairs:
            raise JudgelabError(f"Nothing to write: {pairs!r}. Try other attacks or summaries.")
        save_pairs(pairs, out, model or "rules", overwrite)
    except OSError as error:
        raise JudgelabError(f"Cannot write {out} ({error}). Name another file.") from None
    print(f"Wrote {out}: {pairs!r}.")
