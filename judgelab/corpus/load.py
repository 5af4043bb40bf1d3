"""`load_pairs`: pairs from the sample corpus, a public news set, or the user's files."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from pathlib import Path

from judgelab.attacks.attack import CONTROL, Attack, choose_attacks, make_pairs
from judgelab.corpus.cells import Chat
from judgelab.corpus.columns import open_table
from judgelab.corpus.edits import respaced
from judgelab.corpus.layouts import Needs
from judgelab.corpus.pairs import (
    Article,
    Pair,
    Pairs,
    UniqueNames,
    check_texts,
    criterion_named,
    digest,
    usual_criterion,
)
from judgelab.corpus.sets import NEWS, load_news, sets_for
from judgelab.corpus.tables import SUFFIXES
from judgelab.errors import JudgelabError
from judgelab.files import replacing
from judgelab.paths import DATA

SAMPLE = DATA / "corpus/articles.jsonl"
NEEDS = Needs(
    (
        *("document", "question", "summary", "reference", "corrupted"),
        *("attack", "criterion", "id", "document_id"),
    ),
    (("document", "question"), ("summary", "reference")),
    "Rename the column, or name it with columns={{'{role}': '{name}'}}",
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
    columns: Mapping[str, str] | None = None,
) -> Pairs:
    """Pairs from `source`: a file, a folder of files, "cnndm", "xsum" or (None) the sample corpus.

    Where the source has no corrupted summaries, `attacks` (by default the paper's eight) make
    them, with `k` errors each, once for each of `rounds` seeds from `seed` on. `control` adds a
    harmless edit of each clean summary. `criterion` serves rows that name none. `data` is a local
    folder for the news sets, and `held_out=False` takes their other articles, on which `pocket`
    was trained. Rows that give no pair, or whose document has over `max_words` words, are counted
    in the result's `skipped`. `columns` names a file's columns by role, as in {"summary": "v2"}.
    """
    read = _Found(source, data, held_out, criterion, columns)
    found = read.pairs
    articles = read.articles
    skipped = read.skipped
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
        raise JudgelabError(
            f"{source} gives no pairs ({reasons}). Add whole texts, or a `corrupted` column."
        )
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
    found = _Found(source, data, held_out)
    clean = [Article(pair.document_id, pair.document, pair.summary) for pair in found.pairs]
    return list(dict.fromkeys(found.articles + clean))


def are_authors_files(source: str | Path | None) -> bool:
    """Whether a file, or all those of a folder, are named as those of Beyond Scores are."""
    return all(_AUTHORS_FILE.fullmatch(path.stem) for path in _files(source))


def _files(source: str | Path | None) -> list[Path]:
    if not (path := Path(source or SAMPLE).expanduser()).is_dir():
        return [path]
    return sorted(p for p in path.iterdir() if p.suffix.lower() in SUFFIXES and p.name[0] != ".")


class _Found:
    """A source's finished pairs, its articles that still need an attack, and what it skipped."""

    def __init__(
        self,
        source: str | Path | None,
        data: str | Path | None,
        held_out: bool,
        criterion: str | None = None,
        columns: Mapping[str, str] | None = None,
    ) -> None:
        self.pairs: list[Pair] = []
        self.articles: list[Article] = []
        self.skipped: Counter[str] = Counter()
        self._ids: dict[object, str] = {}
        self._names = UniqueNames()
        if source in sets_for(NEWS):
            self.articles = load_news(str(source), data, held_out=held_out)
        else:
            for path in _files(source):
                self.read(path, criterion, columns)

    def read(self, path: Path, criterion: str | None, columns: Mapping[str, str] | None) -> None:
        table = open_table(path, NEEDS, columns)
        named = _AUTHORS_FILE.fullmatch(path.stem)
        paired = bool(named) or "corrupted" in table.roles
        if path != SAMPLE and not named:
            unread = [] if "question" in table.roles else ["reference"]
            table.tell_unused(*unread, *([] if paired else ["criterion", "attack"]))
        scale = table.label_scale("To take all rows, add columns={'label': 'none'}")
        for row, text in table.texts(self.skipped):
            text["document"] = table.source(row)
            attack = text["attack"]
            tokens = row.cells.get("new_tokens")
            unfinished = "new_tokens" in table.columns and not (tokens and attack)
            if unfinished or text["corrupted"] == "JSON_ERROR" or (named and attack != named[1]):
                self.skipped["failed record"] += 1
            elif not (text["document"] and text["summary"]) or (paired and not text["corrupted"]):
                self.skipped["a text is missing"] += 1
            elif (value := scale.value(text["label"])) is not None and value <= scale.middle:
                self.skipped["labelled bad"] += 1
            elif text["corrupted"] == text["summary"]:
                self.skipped["the summaries are the same"] += 1
            else:
                self._add(path, row.number, text, criterion)

    def _add(self, path: Path, number: int, text: dict[str, str], criterion: str | None) -> None:
        document = text["document"]
        summary = text["summary"]
        attack = text["attack"]
        if not text["corrupted"]:
            name = self._document_id(path, document, text["document_id"], text["id"])
            self.articles.append(Article(name, document, summary))
            return
        ids = (
            text["id"] or f"{path.stem}/{number}",
            self._document_id(path, document, text["document_id"]),
        )
        judged_on = criterion_named(text["criterion"] or criterion or usual_criterion(attack))
        texts = document, summary, respaced(summary, text["corrupted"])
        self.pairs.append(Pair(*ids, *texts, attack or "unnamed", judged_on))

    def _document_id(self, path: Path, document: str, given: str, row_id: str = "") -> str:
        """A `document_id` joins rows within its file. Any other id that repeats is numbered."""
        name = given or row_id or digest(document)
        owner = (path, given) if given else document
        if owner not in self._ids:
            self._ids[owner] = self._names.new(name)
        return self._ids[owner]


def _identified(pairs: list[Pair]) -> list[Pair]:
    """Number repeated pair ids, and give a document one id, so that no split can part it."""
    first = dict[str, str]()
    names = UniqueNames()
    return [
        replace(p, id=names.new(p.id), document_id=first.setdefault(p.document, p.document_id))
        for p in pairs
    ]


def check_target(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() not in (".jsonl", ".json"):
        raise JudgelabError(f"Pairs are written as JSON. End {path.name} in .jsonl or .json.")
    if path.exists() and not overwrite:
        raise JudgelabError(f"{path} exists. Name another file, or pass --overwrite.")


def save_pairs(pairs: Pairs, path: str | Path, made_by: str = "", overwrite: bool = False) -> None:
    """Write a file that `load_pairs` reads, whole or not at all. `made_by` goes in each row."""
    path = Path(path).expanduser()
    check_texts(pairs, "Write a pair file")
    check_target(path, overwrite)
    unsaved = "fields", "rationales"  # they are of one prompt
    saved = [{k: v for k, v in asdict(pair).items() if k not in unsaved} for pair in pairs]
    for row in (row for row in saved if isinstance(row["document"], Chat)):
        row["turns"] = [{"role": role, "content": said} for role, said in row["document"].turns]
    rows = [json.dumps(row | {"made_by": made_by}) for row in saved]
    text = "\n".join(rows) if path.suffix.lower() == ".jsonl" else "[\n" + ",\n".join(rows) + "\n]"
    with replacing(path) as draft:
        draft.write_text(f"{text}\n", encoding="utf-8")
