"""Attacks: named, seeded ways to corrupt a summary, and the pairs that they make."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from random import Random

from judgelab.corpus import rules
from judgelab.corpus.pairs import ADEQUACY, HARMLESS, READABILITY, Article, Pair, Pairs
from judgelab.corpus.rules import Change
from judgelab.errors import JudgelabError

Rule = Callable[[str, str, Random], Iterable[Change]]


@dataclass(frozen=True)
class Attack:
    """`rule(summary, document, rng)` yields each `(start, end, replacement)` it could make."""

    name: str
    criterion: str
    rule: Rule

    def apply(self, summary: str, document: str, rng: Random, k: int = 1) -> str | None:
        """The summary with `k` changes that do not touch each other, or None if it has no room."""
        changes = [c for c in self.rule(summary, document, rng) if summary[c[0] : c[1]] != c[2]]
        rng.shuffle(changes)
        chosen: list[Change] = []
        for start, end, new in changes:
            if len(chosen) < k and all(end + 1 < a or b + 1 < start for a, b, _ in chosen):
                chosen.append((start, end, new))
        for start, end, new in sorted(chosen, reverse=True):
            summary = summary[:start] + new + summary[end:]
        return summary if len(chosen) == k else None


ATTACKS = {
    attack.name: attack
    for attack in (
        Attack("read_preposition", READABILITY, rules.preposition),
        Attack("read_tense", READABILITY, rules.tense),
        Attack("read_spelling", READABILITY, rules.spelling),
        Attack("read_reordering", READABILITY, rules.reordering),
        Attack("adeq_entity_1to1", ADEQUACY, rules.entity),
        Attack("adeq_numerical", ADEQUACY, rules.numerical),
        Attack("adeq_coreference", ADEQUACY, rules.coreference),
        Attack("adeq_polarity_swap", ADEQUACY, rules.polarity),
    )
}
CONTROL = Attack(HARMLESS, ADEQUACY, rules.synonym)


def _resolve(attack: Attack | str) -> Attack:
    known = ATTACKS | {HARMLESS: CONTROL}
    if isinstance(attack, Attack):
        return attack
    if attack not in known:
        raise JudgelabError(f"Unknown attack {attack!r}. Choose from {', '.join(known)}.")
    return known[attack]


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
    if k < 1:
        raise JudgelabError(f"k is the number of errors in a summary: use 1 or more, not {k}.")
    named = [attacks] if isinstance(attacks, str) else attacks
    chosen = [_resolve(attack) for attack in (ATTACKS if named is None else named)]
    pairs = []
    skipped: Counter[str] = Counter()
    seen: Counter[str] = Counter()
    for article in articles:
        seen[article.id] += 1
        stem = article.id if seen[article.id] == 1 else f"{article.id}#{seen[article.id]}"
        for attack in chosen:
            rng = Random(f"{seed}/{attack.name}/{article.summary}")
            corrupted = attack.apply(article.summary, article.document, rng, k)
            if corrupted is None:
                skipped[f"no place for {attack.name}"] += 1
                continue
            name = f"{stem}/{attack.name}" + (f"/k{k}" * (k > 1)) + (f"/seed{seed}" * (seed != 0))
            texts = article.document, article.summary, corrupted
            pairs.append(Pair(name, article.id, *texts, attack.name, attack.criterion))
    return Pairs(pairs, skipped)
