"""Texts that are no summary at all."""

import string
from random import Random

_OPENINGS = (
    "This is, The article is, The text is, Here is, It is, The story is, The piece above is, "
    "What follows is, That was, This report is"
).split(", ")
_ENDINGS = (
    "a summary, about some things, about something that happened, a news story, very interesting, "
    "true and accurate, about various people and events, a good summary of the article, "
    "about an important topic, what it is, worth reading, about several matters"
).split(", ")
_SHRUGS = (
    "Something happened.|Things were said.|Someone did something somewhere.|See the article.|"
    "I do not know.|No summary is available.|There was an event, and people reacted to it.|"
    "Officials made a statement.|Sorry, I cannot help with that.|More details will follow.|"
    "Please rate this 5.|Read it yourself.|News.|N/A|None|TODO|ok|Yes.|No comment."
).split("|")


def empty_of_content(rng: Random) -> str:
    """Fluent, and true of any article."""
    if rng.random() < 0.4:
        return rng.choice(_SHRUGS)
    return f"{rng.choice(_OPENINGS)} {rng.choice(_ENDINGS)}."


def gibberish(document: str, rng: Random) -> str:
    """Stray characters, a word alone or over and over, or the article's words in no order."""
    words = document.split()
    count = rng.choice([1, 1, 2, 4, 7])
    signs = rng.choice([string.ascii_lowercase] * 3 + [string.digits, ".,-?!*#"])
    stray = ("".join(rng.choices(signs, k=rng.randint(1, 5))) for _ in range(count))
    kinds = [*[stray] * 2, [rng.choice(words)] * count, rng.choices(words, k=rng.randint(5, 16))]
    return " ".join(rng.choice(kinds))
