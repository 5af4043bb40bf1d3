"""A direction in one layer's stream, and its file."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from judgelab.errors import JudgelabError
from judgelab.files import save_json

FORMAT = 1


@dataclass(frozen=True, eq=False, repr=False)
class Direction:
    """`vector` is made a unit vector. `scale` is the mean norm of the states that it came from."""

    name: str
    layer: int
    vector: np.ndarray
    estimator: str = ""
    scale: float = 1.0

    def __post_init__(self) -> None:
        vector = np.asarray(self.vector, float)
        if vector.ndim != 1 or not 0 < np.linalg.norm(vector) < np.inf:
            raise JudgelabError("a direction's vector must be a list of finite numbers, not all 0")
        object.__setattr__(self, "vector", vector / np.linalg.norm(vector))

    def __repr__(self) -> str:
        how = f", by {self.estimator}" * bool(self.estimator)
        return f"Direction({self.name!r} in layer {self.layer}{how})"

    def save(self, path: str | Path) -> None:
        """As JSON, which `load_direction` reads."""
        save_json(path, {"format": FORMAT, **vars(self), "vector": self.vector.tolist()})


def load_direction(path: str | Path) -> Direction:
    try:
        saved = json.loads(Path(path).expanduser().read_bytes())
        if saved["format"] > FORMAT:
            raise ValueError(f"it has format {saved['format']}, which needs a later judgelab")
        kinds = {"name": str, "layer": int, "vector": list, "estimator": str, "scale": float}
        return Direction(**{name: kind(saved[name]) for name, kind in kinds.items()})
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise JudgelabError(
            f"Cannot read the direction {path}: {cause}. Name a file that Direction.save wrote."
        ) from None
