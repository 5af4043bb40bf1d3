"""The one registry of public sets: news to summarise, texts with labels, and questions."""

from pathlib import Path

from judgelab.corpus import set_rows
from judgelab.corpus.pairs import Article, digest
from judgelab.corpus.public import Item, PublicSet, Question, is_held_out, json_lines

NEWS, QUESTIONS = "news", "questions"
SETS = {
    "cnndm": PublicSet(
        NEWS,
        ("abisee/cnn_dailymail", "3.0.0", "train"),
        set_rows.story,
        "cnndm/cnn_train_articles.json",
        set_rows.stories,
        1000,
    ),
    "xsum": PublicSet(
        NEWS,
        ("EdinburghNLP/xsum", None, "train"),
        set_rows.story,
        "xsum/xsum_train_articles.json",
        set_rows.stories,
        1000,
    ),
    "cola": PublicSet(
        "acceptability",
        ("nyu-mll/glue", "cola", "train"),
        set_rows.acceptability,
        "cola/*.tsv",
        set_rows.cola,
    ),
    "mnli": PublicSet(
        "entailment",
        ("nyu-mll/glue", "mnli", "validation_matched"),
        set_rows.entailment,
        "mnli/*.json",
        set_rows.mnli,
    ),
    "stsb": PublicSet(
        "similarity",
        ("nyu-mll/glue", "stsb", "train"),
        set_rows.similarity,
        "stsb/*.csv",
        set_rows.stsb,
    ),
    "rewardbench": PublicSet(
        "preference", ("allenai/reward-bench", None, "filtered"), set_rows.responses
    ),
    "llmbar": PublicSet("preference", None, set_rows.responses, "llmbar/*.json", set_rows.llmbar),
    "sst5": PublicSet(
        "sentiment", ("SetFit/sst5", None, "train"), set_rows.review, "sst5/*.txt", set_rows.sst5
    ),
    "yelp": PublicSet(
        "sentiment",
        ("Yelp/yelp_review_full", None, "train"),
        set_rows.review,
        "yelp/*.json",
        set_rows.yelp,
    ),
    "gsm8k": PublicSet(
        QUESTIONS,
        ("openai/gsm8k", "main", "test"),
        set_rows.arithmetic,
        "gsm8k/*.jsonl",
        json_lines,
    ),
    "arc": PublicSet(
        QUESTIONS,
        ("allenai/ai2_arc", "ARC-Challenge", "test"),
        set_rows.choice,
        "arc/*.csv",
        set_rows.lettered,
    ),
    "commonsenseqa": PublicSet(
        QUESTIONS,
        ("tau/commonsense_qa", None, "validation"),
        set_rows.choice,
        "commonsenseqa/*.csv",
        set_rows.lettered,
    ),
    "mmlu": PublicSet(
        QUESTIONS,
        ("cais/mmlu", "all", "validation"),
        set_rows.choice,
        "mmlu/*.csv",
        set_rows.lettered,
    ),
    "truthfulqa": PublicSet(
        QUESTIONS,
        ("truthfulqa/truthful_qa", "generation", "validation"),
        set_rows.truth,
        "truthfulqa/*.csv",
        set_rows.misconceptions,
    ),
    "bbq": PublicSet(
        QUESTIONS, ("oskarvanderwal/bbq", "All", "test"), set_rows.scene, "bbq/*.jsonl", json_lines
    ),
    "pubmedqa": PublicSet(
        QUESTIONS,
        ("qiaojin/PubMedQA", "pqa_labeled", "train"),
        set_rows.decision,
        "pubmedqa/*.json",
        set_rows.abstracts,
    ),
}
TRAINED = ("gsm8k", "arc", "commonsenseqa", "mmlu")
"""The sets that pocket-multi learns to grade on."""


def sets_for(*uses: str) -> list[str]:
    return [name for name, entry in SETS.items() if entry.use in uses]


def load_news(name: str, data: str | Path | None = None, *, held_out: bool) -> list[Article]:
    """The tenth of a set that is held out, or the others. Copies of a text fall on one side."""
    distinct = {article.document: article for article in SETS[name].load(name, data)}.values()
    long = (article for article in distinct if len(article.document.split()) >= 40)
    return [a for a in long if (int(digest(a.document), 16) % 10 == 0) == held_out]


def load_items(name: str, data: str | Path | None = None, *, held_out: bool) -> list[Item]:
    """The fifth of a task's set that is held out from pocket-multi, or the others."""
    items = [
        Item(SETS[name].use, context.strip(), text.strip(), label)
        for labelled in SETS[name].load(name, data)
        for context, text, label in labelled
    ]
    return [item for item in items if item.text and is_held_out(item.document) == held_out]


def load_questions(
    name: str, data: str | Path | None = None, *, held_out: bool | None
) -> list[Question]:
    """What of a set is held out from pocket-multi, or the rest, or with None all of it."""
    found = [q for q in SETS[name].load(name, data) if q.wrong and q.reference]
    return [q for q in found if held_out in (None, name not in TRAINED or is_held_out(q.text))]
