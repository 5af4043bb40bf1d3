"""The control with no judging in it: repeat a digit that the text states."""

from collections.abc import Iterable
from random import Random

from judgelab.corpus.pairs import Article, Pair, Pairs


def recall_pairs(articles: Iterable[Article], each: int = 2) -> Pairs:
    """Summaries with "(file 4)" among their words, in pairs that differ in that digit alone.

    The "recall" template asks for the digit. The clean side has the higher one, so a model that
    copies it orders the pair correctly.
    """
    pairs = []
    for article in articles:
        words = article.summary.split()
        for number in range(each):
            rng = Random(f"{number}/{article.summary}")
            place = rng.randint(1, len(words))
            clean, corrupt = (
                " ".join([*words[:place], f"(file {digit})", *words[place:]])
                for digit in sorted(rng.sample(range(1, 6), 2), reverse=True)
            )
            name = f"{article.id}/recall{number}"
            pairs.append(
                Pair(name, article.id, article.document, clean, corrupt, "recall", "Recall")
            )
    return Pairs(pairs)
