"""Training data for a judge: one article with many graded summaries of it.

A good summary rates 5. A slip of language costs one point, a false statement or a broken
sentence two, and below 3 each further error one. Harmless edits cost nothing. A text that is no
summary of the article rates 1.
"""

from dataclasses import dataclass, field, replace
from random import Random

from judgelab.attacks import english as en
from judgelab.attacks import review, rules
from judgelab.attacks.attack import Attack, Rule
from judgelab.corpus.edits import find_edits
from judgelab.corpus.pairs import ADEQUACY, READABILITY, Article, digest
from judgelab.training import edits, junk
from judgelab.training.stories import Story, Summary

UNTRAINED = ("read_preposition", "adeq_polarity_swap")
"""The attacks that no lesson holds, one of each criterion."""
FAMILY = 5
"""Edited copies of one good summary."""


def is_untrained(old: str, new: str) -> bool:
    """Whether an edit is, by chance, one that an untrained attack makes."""
    old = old.lower()
    new = new.lower()
    return {old, new} <= en.PREPOSITIONS or new in en.swaps("antonyms").get(old, [])


def is_taught(word: str, synonym: str) -> bool:
    """A quarter of the synonyms stay out of training, to test the control on unseen ones."""
    return int(digest(sorted([word, synonym])), 16) % 4 != 0


def _taught_synonym(summary: str, document: str, rng: Random) -> list[rules.Change]:
    changes = rules.synonym(summary, document, rng)
    return [(a, b, new) for a, b, new in changes if is_taught(summary[a:b], new)]


# rule: (points lost, how often it is tried). Rules that seldom find a place are tried more often.
_MENU: dict[str, dict[Rule, tuple[int, float]]] = {
    ADEQUACY: {
        rules.entity: (2, 2),
        rules.numerical: (2, 3),
        rules.coreference: (2, 8),
        edits.name_from_article: (2, 3),
        edits.name_from_elsewhere: (2, 1),
        edits.roles_swapped: (2, 0.5),
        edits.number_from_article: (2, 3),
        edits.noun_from_article: (2, 1.5),
        edits.verb_from_article: (2, 2),
        edits.verb_from_elsewhere: (2, 1.5),
        review.same_kind: (2, 2),
        edits.negation: (2, 2),
        edits.dangling_pronoun: (1, 0.4),
        edits.circumstance: (2, 1.2),
        _taught_synonym: (0, 4),
        edits.rewording: (0, 1),
    },
    READABILITY: {
        rules.tense: (1, 5),
        rules.spelling: (1, 1.5),
        rules.reordering: (2, 1.5),
        edits.broken_grammar: (1, 1),
        edits.any_reordering: (2, 0.5),
        _taught_synonym: (0, 2),
        edits.rewording: (0, 0.5),
        rules.numerical: (0, 0.7),  # false, but as easy to read
        rules.entity: (0, 0.7),
    },
}


@dataclass(frozen=True)
class Example:
    """A graded summary. `parent` is the example that it is one edit away from."""

    criterion: str
    summary: str
    rating: int
    parent: int | None = None
    errors: tuple[tuple[int, int], ...] = ()


@dataclass
class Lesson:
    document: str
    examples: list[Example] = field(default_factory=list)

    def add_family(self, criterion: str, summary: Summary, rng: Random) -> None:
        """Add a good summary and some edited ones, a few of them edited again."""
        root = len(self.examples)
        self.examples.append(Example(criterion, summary.text, 5))
        menu = _MENU[criterion] | _written_edits(summary, criterion)
        for rule in rng.choices(list(menu), [often for _, often in menu.values()], k=6 * FAMILY):
            again = rng.random() < 0.15
            parent = rng.randrange(root, len(self.examples)) if again else root
            old = self.examples[parent]
            new = Attack("", criterion, rule).apply(old.summary, self.document, rng)
            if new is None or old.rating == 1 or new in (e.summary for e in self.examples[root:]):
                continue
            edit = find_edits(old.summary, new)
            cost = menu[rule][0]
            if any(edit[0].clean[0] <= end for _, end in old.errors):
                continue  # a later edit must not undo or shift an earlier error
            if any(
                is_untrained(old.summary[slice(*e.clean)], new[slice(*e.corrupt)]) for e in edit
            ):
                continue
            errors = old.errors + tuple(e.corrupt for e in edit if cost)
            rating = old.rating - (cost if old.rating > 3 else min(cost, 1))
            self.examples.append(Example(criterion, new, rating, parent, errors))
            if len(self.examples) - root > FAMILY:
                return

    def add_junk(self, unrelated: str, rng: Random) -> None:
        """One text that rates 1. `unrelated` is a summary of another article."""
        criteria = [example.criterion for example in self.examples] or [ADEQUACY]
        kinds = [
            (rng.choice(criteria), junk.gibberish(self.document, rng)),
            (ADEQUACY, junk.empty_of_content(rng)),
            (ADEQUACY, unrelated),
        ]
        self.examples.append(Example(*rng.choices(kinds, [3, 2, 1])[0], 1))


def _written_edits(summary: Summary, criterion: str) -> dict[Rule, tuple[int, float]]:
    """The edits that the summary's writer marked, as entries of a menu."""

    def rule(changes: tuple[rules.Change, ...]) -> Rule:
        return lambda text, document, rng: changes if text == summary.text else ()

    if criterion == READABILITY or not summary.errors:
        return {}
    return {rule(summary.errors): (2, 18), rule(summary.rewordings): (0, 5)}


def story_lesson(story: Story, stranger: Story, rng: Random) -> Lesson:
    """Graded summaries of a model-written story. `stranger` lends an unrelated one."""
    lesson = Lesson(story.document)
    readability = rng.randrange(len(story.summaries) + 1)  # which one, if any, is judged on it
    for n, summary in enumerate(story.summaries):
        lesson.add_family(READABILITY if n == readability else ADEQUACY, summary, rng)
    lesson.add_junk(stranger.summaries[0].text, rng)
    return lesson


def _support(claim: str, text: str) -> float:
    """The share of the claim's content words whose stem the text has."""
    stems = {word[:5] for word in en.vocabulary(claim) - en.FUNCTION_WORDS}
    return len(stems & {word[:5] for word in en.vocabulary(text)}) / max(1, len(stems))


def _excerpt(source: list[str], claims: list[str], rng: Random) -> str:
    """The lead, the two sentences that best support each claim, and one other, in order."""
    keep = {source[0], rng.choice(source)}
    for claim in claims:
        best = max(source, key=lambda sentence: _support(claim, sentence))
        rest = " ".join(sorted(en.vocabulary(claim) - en.vocabulary(best)))
        keep |= {best, max(source, key=lambda sentence: _support(rest, sentence))}
    return " ".join(sentence for sentence in source if sentence in keep)


def news_lesson(article: Article, stranger: Article, rng: Random) -> Lesson:
    """Graded summaries of `article`, whole or in excerpt. `stranger` lends an unrelated one."""
    source = en.sentences(article.document)
    reference = en.sentences(article.summary)
    whole = len(article.document.split()) < rng.choice([200, 200, 200, 450, 750])
    claims = reference if whole else rng.sample(reference, min(len(reference), 3))
    document = article.document if whole else _excerpt(source, claims, rng)
    lesson = Lesson(document)

    # A reference often says what its article does not (XSum's above all): that is no 5.
    faithful = [claim for claim in reference if _support(claim, document) >= 0.65]
    extracts = [
        sentence
        for sentence in en.sentences(document)
        if 10 <= len(sentence.split()) <= 30 and '"' not in sentence and "--" not in sentence
    ]
    summaries = [(ADEQUACY, claim) for claim in faithful]
    if len(faithful) > 1 and rng.random() < 0.5:
        cut = rng.randint(2, len(faithful))
        summaries[:cut] = [(ADEQUACY, " ".join(faithful[:cut]))]
    named = [s for s in extracts if s.split()[0] not in ("He", "She", "It", "They", "But")]
    spare = min(len(named), 0 if len(faithful) > 2 else 1 if faithful else 2)
    summaries += [(ADEQUACY, sentence) for sentence in rng.sample(named, spare)]
    if len(reference) == 1 or rng.random() < 0.4:
        prose = reference + extracts[:2] if len(reference) > 1 else reference * 2 + extracts[:1]
        summaries.append((READABILITY, rng.choice(prose)))

    detached = rng.random() < 0.4 and len(reference) > 1  # CNN/DailyMail's own " ." style
    for criterion, summary in summaries:
        if detached:
            summary = " ".join(f"{s[:-1]} ." if s[-1] == "." else s for s in en.sentences(summary))
        lesson.add_family(criterion, Summary(summary), rng)
    if rng.random() < 0.5 or not lesson.examples:
        lesson.add_junk(en.sentences(stranger.summary)[0], rng)
    return lesson


def uncased_lesson(article: Article, stranger: Article, rng: Random) -> Lesson:
    """Half of the time, the summaries that are judged on Adequacy are all in lower case."""
    lesson = news_lesson(article, stranger, rng)
    if rng.random() < 0.5:
        lesson.examples = [
            replace(e, summary=e.summary.lower()) if e.criterion == ADEQUACY else e
            for e in lesson.examples
        ]
    return lesson
