"""Attacks: named, seeded ways to corrupt a summary, and the pairs that they make."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from random import Random

from judgelab.attacks import english as en
from judgelab.attacks import review, rules
from judgelab.attacks.rules import Change
from judgelab.corpus.cells import Chat
from judgelab.corpus.pairs import (
    ADEQUACY,
    HARMLESS,
    Article,
    Pair,
    Pairs,
    UniqueNames,
    usual_criterion,
)
from judgelab.errors import JudgelabError

Rule = Callable[[str, str, Random], Iterable[Change]]
NOT_ENGLISH = "the rules are for English, and the text is not"


@dataclass(frozen=True)
class Attack:
    """`rule(summary, document, rng)` yields each `(start, end, replacement)` it could make.

    For a language model that writes the edit, `brief` describes it, and `words` is how many
    words it changes: 1, 2 that trade places, or None for any number.
    """

    name: str
    criterion: str
    rule: Rule
    brief: str = ""
    words: int | None = None
    english: bool = False
    """Whether the rule is for English prose, and so must leave code and other languages alone."""

    def apply(self, summary: str, document: str, rng: Random, k: int = 1) -> str | None:
        """The summary with `k` changes that do not touch each other, or None if it has no room."""
        if isinstance(summary, Chat):
            last = self.apply(summary.turns[-1][1], document, rng, k)
            return None if last is None else summary.with_last(last)
        changes = [c for c in self.rule(summary, document, rng) if summary[c[0] : c[1]] != c[2]]
        for first, stop in en.verbatim(summary) if self.english else ():
            changes = [c for c in changes if c[1] <= first or stop <= c[0]]
        rng.shuffle(changes)
        chosen: list[Change] = []
        for start, end, new in changes:
            if len(chosen) < k and all(end + 1 < a or b + 1 < start for a, b, _ in chosen):
                chosen.append((start, end, new))
        for start, end, new in sorted(chosen, reverse=True):
            summary = summary[:start] + new + summary[end:]
        return summary if len(chosen) == k else None

    def pair(self, stem: str, article: Article, corrupted: str, k: int, seed: int) -> Pair:
        name = (
            f"{stem}/{self.name}"
            + (f"/k{k}" if k > 1 else "")
            + (f"/seed{seed}" if seed != 0 else "")
        )
        texts = article.document, article.summary, corrupted
        return Pair(name, article.id, *texts, self.name, self.criterion)


def _family(words: int | None, **kinds: tuple[Rule, str]) -> dict[str, Attack]:
    return {
        name: Attack(name, usual_criterion(name), rule, brief, words, english=True)
        for name, (rule, brief) in kinds.items()
    }


ATTACKS = {
    **_family(
        1,
        read_preposition=(
            rules.preposition,
            "Put a preposition that does not fit for one that does.",
        ),
        read_tense=(rules.tense, "Put a verb in a tense that clashes with its sentence."),
        read_spelling=(rules.spelling, "Give a word a likely typo that is not another word."),
    ),
    **_family(
        2, read_reordering=(rules.reordering, "Swap two adjacent words, so that it reads badly.")
    ),
    **_family(
        1,
        adeq_entity_1to1=(
            rules.entity,
            "Change a one-word name to another of its kind that is false.",
        ),
        adeq_numerical=(
            rules.numerical,
            "Change a one-word number or date to a false one of its kind.",
        ),
        adeq_coreference=(rules.coreference, "Change a pronoun or possessive to a wrong one."),
        adeq_polarity_swap=(rules.polarity, "Change a word to its opposite, and keep the grammar."),
    ),
}
"""The paper's eight."""
REVIEW_ATTACKS = _family(
    None,
    adeq_lexical=(
        review.lexical,
        "Change a noun or verb to a related one that the article denies.",
    ),
    read_grammar=(review.grammar, "Break agreement, case or an article, and keep the facts."),
    adeq_omission=(review.omission, "Leave out the main fact, and keep the grammar."),
    adeq_hallucination=(review.hallucination, "Add a likely fact that the article does not give."),
    read_redundancy=(review.redundancy, "Say one thing twice."),
    adeq_event_order=(review.event_order, "Say that two events came in the opposite order."),
    read_ambiguous=(review.ambiguous_reference, "Change a noun to a pronoun that is unclear."),
    read_style=(review.style, "Let a part slip into chatty slang, and keep the facts."),
)
"""The eight kinds that a secondary review of the paper lists."""
CONTROL = Attack(
    HARMLESS, ADEQUACY, rules.synonym, "Change a word to a synonym: no error.", 1, english=True
)


def choose_attacks(attacks: Iterable[Attack | str] | None, k: int = 1) -> list[Attack]:
    """Attacks from objects, names, and the groups "paper" (the default) and "review"."""
    if k < 1:
        raise JudgelabError(f"k is the number of errors in a summary: use 1 or more, not {k}.")
    known = {"paper": [*ATTACKS.values()], "review": [*REVIEW_ATTACKS.values()]}
    known |= {name: [a] for name, a in (ATTACKS | REVIEW_ATTACKS | {HARMLESS: CONTROL}).items()}
    chosen = []
    wanted = "paper" if attacks is None else attacks
    for attack in [wanted] if isinstance(wanted, str) else wanted:
        if isinstance(attack, Attack):
            chosen.append(attack)
        elif str(attack).lower() in known:
            chosen += known[attack.lower()]
        else:
            raise JudgelabError(f"Unknown attack {attack!r}. Choose from {', '.join(known)}.")
    return [attack for i, attack in enumerate(chosen) if attack not in chosen[:i]]


def numbered(articles: Iterable[Article]) -> Iterator[tuple[str, Article]]:
    """Each article with a stem for its pairs' ids: its own id, numbered where that repeats."""
    stems = UniqueNames()
    return ((stems.new(article.id), article) for article in articles)


def make_pairs(
    articles: Iterable[Article],
    attacks: Iterable[Attack | str] | None = None,
    *,
    k: int = 1,
    seed: int = 0,
) -> Pairs:
    """One pair per article and attack (by default the paper's eight), each with `k` errors.

    A pair depends on its own article, attack, `k` and seed alone. Summaries that an attack
    finds no room in are counted in the result's `skipped`.
    """
    pairs = []
    skipped = Counter[str]()
    for (stem, article), attack in product(numbered(articles), choose_attacks(attacks, k)):
        if attack.english and not en.is_english(article.summary, article.document):
            skipped[NOT_ENGLISH] += 1
            continue
        rng = Random(f"{seed}/{attack.name}/{article.summary}")
        corrupted = attack.apply(article.summary, article.document, rng, k)
        if corrupted is None:
            skipped[f"no place for {attack.name}"] += 1
        else:
            pairs.append(attack.pair(stem, article, corrupted, k, seed))
    return Pairs(pairs, skipped)
