"""`load_pairs`: pairs from the sample corpus, a public news set, or the user's files."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from judgelab.corpus.attacks import CONTROL, Attack, choose_attacks, make_pairs
from judgelab.corpus.news import NEWS, load_news
from judgelab.corpus.pairs import Article, Pair, Pairs, digest, usual_criterion
from judgelab.corpus.records import MAX_TEXT, Layout, Record, as_texts, read_records
from judgelab.corpus.tables import SUFFIXES
from judgelab.errors import JudgelabError
from judgelab.paths import DATA

SAMPLE = DATA / "corpus/articles.jsonl"
LAYOUT = Layout(
    {
        "document": ("document", "article", "doc", "source", "text"),
        "summary": ("summary", "reference_summary", "highlights", "reference"),
        "corrupted": (
            "corrupted",
            "corrupted_summary",
            "corrupt",
            "corrupt_summary",
            "perturbed_summary",
            "edited_summary",
        ),
        "attack": ("attack", "perturbation_type", "corrected_error_type", "error_type"),
        "criterion": ("criterion",),
        "id": ("pair_id", "id"),
        "document_id": ("document_id", "article_id", "doc_id"),
        "new_tokens": ("new_tokens",),
    },
    ("document", "summary"),
)

_AUTHORS_FILE = re.compile(r"(?:cnn_dailymail|xsum)_(\w+)_int\d+_\d+_\d+")


def load_pairs(
    source: str | Path | None = None,
    *,
    attacks: Iterable[Attack | str] | None = None,
    k: int = 1,
    seed: int = 0,
    rounds: int = 1,
    control: bool = False,
    criterion: str | None = None,
    data: str | Path | None = None,
    held_out: bool = True,
    max_words: int | None = None,
) -> Pairs:
    """Pairs from `source`: a file, a folder of files, "cnndm", "xsum" or (None) the sample corpus.

    Where the source has no corrupted summaries, `attacks` (by default the paper's eight) make
    them, with `k` errors each, once for each of `rounds` seeds from `seed` on. `control` adds a
    harmless edit of each clean summary. `criterion` serves rows that name none. `data` is a local
    folder for the news sets, and `held_out=False` takes their other articles, on which `pocket`
    was trained. Rows that give no pair, or whose document has over `max_words` words, are counted
    in the result's `skipped`.
    """
    found, articles, skipped = _gather(source, criterion, data, held_out)
    if max_words:
        rows = len(found) + len(articles)
        found = [pair for pair in found if len(pair.document.split()) <= max_words]
        articles = [article for article in articles if len(article.document.split()) <= max_words]
        skipped += Counter({f"over {max_words:,} words": rows - len(found) - len(articles)})
    if found and (attacks is not None or k != 1):
        raise JudgelabError(
            f"{source} has corrupted summaries already, so `attacks` and `k` do not apply. "
            "To attack its clean ones, use make_pairs(load_pairs(source).articles(), ...)."
        )
    if rounds < 1:
        raise JudgelabError(f"Use 1 round or more, not {rounds}.")
    chosen = choose_attacks(attacks, k)
    made: list[Pair] = []
    for number in range(seed, seed + rounds):
        earlier = {replace(pair, id="") for pair in made}
        drawn = make_pairs(articles, chosen, k=k, seed=number)
        fresh = [pair for pair in drawn if replace(pair, id="") not in earlier]
        made += fresh
        skipped += Counter({**drawn.skipped, "an earlier round's error": len(drawn) - len(fresh)})
    pairs = _identified([*found, *made])
    if not pairs:
        reasons = ", ".join(f"{count}: {why}" for why, count in skipped.items()) or "it is empty"
        raise JudgelabError(f"{source} gives no pairs ({reasons}). Add rows with whole texts.")
    if control:
        clean = dict.fromkeys(Article(p.document_id, p.document, p.summary) for p in pairs)
        harmless = make_pairs(clean, [CONTROL], seed=seed)
        skipped.update(harmless.skipped)
        pairs = _identified([*pairs, *harmless])
    return Pairs(pairs, skipped)


def load_articles(
    source: str | Path | None = None, *, data: str | Path | None = None, held_out: bool = True
) -> list[Article]:
    """The distinct documents and clean summaries of any source that `load_pairs` reads."""
    found, articles, _ = _gather(source, None, data, held_out)
    articles += [Article(pair.document_id, pair.document, pair.summary) for pair in found]
    return list(dict.fromkeys(articles))


def _gather(
    source: str | Path | None, criterion: str | None, data: str | Path | None, held_out: bool
) -> tuple[list[Pair], list[Article], Counter[str]]:
    """A source's finished pairs, its articles that still need an attack, and what it skipped."""
    found: list[Pair] = []
    articles: list[Article] = []
    skipped: Counter[str] = Counter()
    if source in NEWS:
        articles = load_news(str(source), data, held_out=held_out)
    else:
        for path in _files(Path(source or SAMPLE).expanduser()):
            _read(path, criterion, found, articles, skipped)
    return found, articles, skipped


def are_authors_files(source: str | Path | None) -> bool:
    """Whether a file, or all those of a folder, are named as those of Beyond Scores are."""
    paths = _files(Path(source or SAMPLE).expanduser())
    return all(_AUTHORS_FILE.fullmatch(path.stem) for path in paths)


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(p for p in path.iterdir() if p.suffix.lower() in SUFFIXES and p.name[0] != ".")


def _read(
    path: Path,
    criterion: str | None,
    pairs: list[Pair],
    articles: list[Article],
    skipped: Counter[str],
) -> None:
    """Add each row of one file to `pairs`, to `articles` or to `skipped`."""
    records = read_records(path, LAYOUT)
    columns = {column for record in records for column in record}
    named = _AUTHORS_FILE.fullmatch(path.stem)
    paired = bool(named) or "corrupted" in columns
    for number, record in enumerate(records, 1):
        text = _texts(record, f"Row {number} of {path.name}")
        document, summary, attack = text["document"], text["summary"], text["attack"]
        document_id = text["document_id"] or ("" if paired else text["id"]) or digest(document)
        unfinished = "new_tokens" in columns and not (record.get("new_tokens") and attack)
        if unfinished or text["corrupted"] == "JSON_ERROR" or (named and attack != named[1]):
            skipped["failed record"] += 1
        elif not (document and summary) or (paired and not text["corrupted"]):
            skipped["a text is missing"] += 1
        elif not paired:
            articles.append(Article(document_id, document, summary))
        elif text["corrupted"] == summary:
            skipped["the summaries are the same"] += 1
        else:
            judged_on = (text["criterion"] or criterion or usual_criterion(attack)).capitalize()
            name = text["id"] or f"{path.stem}/{number}"
            texts = document, summary, text["corrupted"]
            pairs.append(Pair(name, document_id, *texts, attack or "unnamed", judged_on))


def _texts(record: Record, where: str) -> dict[str, str]:
    texts = as_texts(record, [name for name in LAYOUT.columns if name != "new_tokens"], where)
    if max(len(texts["summary"]), len(texts["corrupted"])) > MAX_TEXT:
        raise JudgelabError(f"{where} has a summary of over {MAX_TEXT:,} characters. Shorten it.")
    return texts


def _identified(pairs: list[Pair]) -> list[Pair]:
    """Number repeated pair ids, and give a document one id, so that no split can part it."""
    first: dict[str, str] = {}
    seen: Counter[str] = Counter()
    result = []
    for pair in pairs:
        name = pair.id
        while seen[name]:
            seen[pair.id] += 1
            name = f"{pair.id}#{seen[pair.id]}"
        seen[name] += 1
        document_id = first.setdefault(pair.document, pair.document_id)
        result.append(replace(pair, id=name, document_id=document_id))
    return result
