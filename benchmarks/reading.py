"""Time the readers: that they grow with the file's length, and that a limit stops them early."""

import random
import tempfile
import time
import tracemalloc
from pathlib import Path

import pandas as pd

import judgelab as jl
from judgelab.auditing.comparisons import read_file

ARTICLES = jl.load_pairs().articles()
WORDS = sorted({word for article in ARTICLES for word in article.document.split()})
WRITERS = {
    "csv": lambda table, path: table.to_csv(path, index=False),
    "jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "json": lambda table, path: table.to_json(path, orient="records"),
    "parquet": lambda table, path: table.to_parquet(path),
    "xlsx": lambda table, path: table.to_excel(path, index=False),
}


def rows(count, padding=0):
    """No two documents or summaries are the same, so no cache helps."""
    rng = random.Random(0)
    return pd.DataFrame(
        {
            "document": f"{a.document} {' '.join(rng.choices(WORDS, k=padding))} Report {n}.",
            "summary": f"{a.summary} Report {n}.",
        }
        for n in range(count)
        for a in [ARTICLES[n % len(ARTICLES)]]
    )


def seconds(work, *given, **named):
    start = time.perf_counter()
    work(*given, **named)
    return time.perf_counter() - start


def megabytes(work, *given):
    tracemalloc.start()
    work(*given)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


with tempfile.TemporaryDirectory() as folder:
    judge = jl.load_judge("tiny")
    path = Path(folder, "a.csv")
    readers = {
        "load_pairs": jl.load_pairs,
        "an audit's plan": lambda file: jl.audit(file, judge, dry_run=True),
    }
    for name, read in readers.items():
        for count in (500, 5000):
            rows(count).to_csv(path, index=False)
            print(
                f"{name}, {count} rows: {seconds(read, path):.1f} s, {megabytes(read, path):.0f} MB"
            )

    for suffix, write in WRITERS.items():
        packed = suffix in ("parquet", "xlsx")
        write(rows(18_000, 380 if packed else 40), path := Path(folder, f"b.{suffix}"))
        size = path.stat().st_size / 1e6
        taken = seconds(read_file, path, limit=5)
        print(f"5 rows of {size:.0f} MB of {suffix}: {taken:.2f} s")

    document = " ".join(article.document for article in ARTICLES * 10)[:300_000]
    long = jl.Article("long", document, " ".join(a.summary for a in ARTICLES * 2)[:9_900])
    taken = seconds(lambda: [pair.edits for pair in jl.make_pairs([long])])
    print(f"Eight attacks and their edits, on 9,900 characters about 300,000: {taken:.2f} s")
