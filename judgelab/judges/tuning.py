"""From a judge to one with a new adapter: what `tune` and `repair` do before and after `fit`."""

import gc
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from judgelab.errors import JudgelabError
from judgelab.folders import Folder
from judgelab.judges.adapters import FILES, check_joinable, join
from judgelab.judges.devices import AUTO, QUANTISED
from judgelab.judges.judge import Judge
from judgelab.judges.load import adapters_of, find_judge, load_base, load_judge, outline_judge

WORK = "training"
"""The folder, inside the adapter's, of the checkpoint and of the newly trained part alone."""


@dataclass(frozen=True)
class Trainable:
    """What `load_judge` takes. A loaded judge is loaded anew, so that the user's stays as it is."""

    name: str | Path
    adapter: Any
    device: Any
    dtype: Any

    @classmethod
    def of(cls, judge: str | Path | Judge, adapter: Any, device: Any, dtype: Any) -> "Trainable":
        if callable(judge) or (isinstance(judge, Judge) and not judge.has_weights):
            raise JudgelabError("Training needs a judge's weights, and this one gives scores only.")
        if isinstance(judge, Judge):
            recipe = judge.recipe or {}
            parts = recipe.get("adapter_layers"), recipe.get("adapter_components")
            whole = recipe.get("strength") == 1 and parts == (None, None) and not judge.edits
            if not whole or adapter or device or dtype:
                raise JudgelabError(
                    "An adapter can be trained only for a judge as load_judge gives it, whole and "
                    "unedited. Name the model and its adapter."
                )
            found = cls(recipe["name"], recipe["adapter"], recipe["device"], recipe["dtype"])
        else:
            found = cls(judge, adapter, device, dtype)
        if found.device == AUTO:
            raise JudgelabError("An adapter trains on one device. Name it, or leave it out.")
        if found.dtype in QUANTISED:
            raise JudgelabError("An adapter trains on the whole weights. Use 16 or 32 bits.")
        for source in found.own:
            check_joinable(source)
        return found

    @property
    def own(self) -> list[str]:
        """The adapters that it has already."""
        return adapters_of(find_judge(self.name), self.adapter)

    def outline(self) -> tuple[Judge, Any]:
        return outline_judge(self.name, self.adapter, self.device, self.dtype)

    def load(self) -> Judge:
        return load_judge(self.name, adapter=self.adapter, device=self.device, dtype=self.dtype)

    def finish(self, folder: Folder, tokenizer: Any) -> Judge:
        """Put one adapter in `folder`, of its own and the trained one, and load it from there."""
        gc.collect()  # the model that was trained has to go first
        trained = folder.path / WORK
        if self.own:
            with tempfile.TemporaryDirectory() as joined:
                base = load_base(self.name, "cpu", self.own)
                join(base, tokenizer, self.own, trained, Path(joined))
                del base
                folder.copy(path for path in Path(joined).iterdir() if path.name != "README.md")
        else:
            folder.copy(trained / name for name in FILES)
        return load_judge(self.name, adapter=folder.path, device=self.device, dtype=self.dtype)
