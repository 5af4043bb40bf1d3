"""Profiles: TOML files that name a judge, its pairs, and the size of each sweep."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

from judgelab.errors import JudgelabError
from judgelab.paths import DATA

FOLDER = DATA / "profiles"
SWEEPS = ("score", "last", "edit", "window", "control")


@dataclass(frozen=True)
class Profile:
    """`samples` gives each of `SWEEPS` its number of pairs.

    They come from `documents` documents, or from more if those have too few for "last".
    """

    name: str
    judge: str
    min_gap: float
    documents: int
    samples: dict[str, int]
    pairs: str | None = None

    def __post_init__(self) -> None:
        if set(self.samples) != set(SWEEPS):
            raise ValueError(f"[samples] must give {', '.join(SWEEPS)} and nothing else")
        if not all(type(n) is int and n > 0 for n in (self.documents, *self.samples.values())):
            raise ValueError("documents and samples must be whole numbers above 0")
        if not (isinstance(self.min_gap, int | float) and self.min_gap >= 0):
            raise ValueError("min_gap must be a number from 0 up")


def load_profile(source: str | Path | Profile) -> Profile:
    """A bundled profile by name, or the user's own by path."""
    if isinstance(source, Profile):
        return source
    bundled = {path.stem: path for path in sorted(FOLDER.glob("*.toml"))}
    path = bundled.get(str(source).strip().lower(), Path(source).expanduser())
    if not path.is_file():
        raise JudgelabError(
            f"Unknown profile {str(source)!r}. Use {', '.join(bundled)} or a TOML file."
        )
    try:
        return Profile(path.stem, **tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except (ValueError, TypeError) as error:
        raise JudgelabError(
            f"The profile {path} is malformed: {error}. Start from {bundled['laptop']}."
        ) from None
