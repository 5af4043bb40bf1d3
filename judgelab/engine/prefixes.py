"""The keys and values of long prompts on disk, so that one sweep's articles serve the next.

On a CPU, loading them is far quicker than reading the article again. They are kept in blocks of
tokens, each named after all the tokens up to its end, so prompts share blocks as far as they agree.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from judgelab.corpus.pairs import digest
from judgelab.engine.attention import Memory
from judgelab.files import replacing
from judgelab.judges.judge import Judge

VARIABLE = "JUDGELAB_PREFIXES"
BLOCK = 16
LONG = 96
"""New tokens that make a prompt worth keeping: more than most summaries, fewer than an article."""
LIMIT = 20 * 10**9
"""Bytes in the folder, past which nothing is added. It also leaves as much free as it takes."""


class Prefixes:
    def __init__(self, folder: Path, fingerprint: str) -> None:
        self.folder, self.fingerprint = folder, fingerprint

    @classmethod
    def of(cls, judge: Judge) -> "Prefixes | None":
        """None unless the environment names a folder and the judge is on a CPU.

        A judge that is edited at all positions is one of many that are tried once, and keeps none.
        """
        folder = os.environ.get(VARIABLE)
        on_cpu = judge.model.device.type == "cpu"
        suits = on_cpu and all(edit.site.position is not None for edit in judge.edits)
        return cls(Path(folder), judge.fingerprint()) if folder and suits else None

    def load(self, ids: list[int], known: int, memories: list[Memory]) -> int:
        """Extend `memories`, which hold `known` tokens of `ids`. Gives how many they then hold."""
        first = known - known % BLOCK
        blocks = []
        with suppress(OSError, SafetensorError):  # the first block that is missing or damaged
            for end in range(first + BLOCK, len(ids) + 1, BLOCK):
                blocks.append(load_file(self._path(ids[:end]))["block"])
        if not blocks:
            return known
        for layer, memory in enumerate(memories):
            kept = [_span(memory, 0, first)] if first else []
            memory.keys, memory.values = torch.cat(kept + [b[layer] for b in blocks], dim=2)
        return first + BLOCK * len(blocks)

    def save(self, ids: list[int], known: int, memories: list[Memory]) -> None:
        """Keep a prompt that was just read from `known` on, if that was long and there is room."""
        if len(ids) - known < LONG:
            return
        with suppress(OSError, SafetensorError):  # what is not kept is only computed again
            self.folder.mkdir(parents=True, exist_ok=True)
            used = sum(path.stat().st_size for path in self.folder.glob("*.safetensors"))
            room = min(LIMIT - used, (shutil.disk_usage(self.folder).free - used) // 2)
            for end in range(BLOCK, len(ids) + 1, BLOCK):
                if not (path := self._path(ids[:end])).exists():
                    block = torch.stack([_span(memory, end - BLOCK, end) for memory in memories])
                    if (room := room - block.nbytes) < 0:
                        return
                    with replacing(path) as draft:
                        save_file({"block": block}, draft)

    def _path(self, ids: list[int]) -> Path:
        return self.folder / f"{digest(self.fingerprint, ids)}.safetensors"


def _span(memory: Memory, start: int, stop: int) -> Tensor:
    """[keys and values, groups, tokens, head size]"""
    assert memory.keys is not None and memory.values is not None
    return torch.stack([memory.keys[:, start:stop], memory.values[:, start:stop]])
