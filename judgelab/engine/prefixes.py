"""The keys and values of long prompts on disk, so that one sweep's articles serve the next.

On a CPU, loading them is far quicker than reading the article again. They are kept in blocks of
tokens, each named after all the tokens up to its end, so prompts share blocks as far as they agree.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from judgelab.corpus.pairs import digest
from judgelab.engine.attention import KVCache
from judgelab.files import replacing
from judgelab.judges.judge import Judge

VARIABLE = "JUDGELAB_PREFIXES"
BLOCK = 16
LONG = 96
"""New tokens that make a prompt worth keeping: more than most summaries, fewer than an article."""
LIMIT = 20 * 10**9
"""Bytes in the folder, past which nothing is added. It also leaves as much free as it takes."""


_folder = ContextVar("prefixes", default="")


@contextmanager
def kept_in(folder: str) -> Iterator[None]:
    """Engines that open in this block keep their prefixes there, unless `VARIABLE` is set."""
    token = _folder.set(folder)
    try:
        yield
    finally:
        _folder.reset(token)


class Prefixes:
    def __init__(self, folder: Path, fingerprint: str) -> None:
        self.folder = folder
        self.fingerprint = fingerprint

    @classmethod
    def of(cls, judge: Judge) -> "Prefixes | None":
        """None unless a folder is named and the judge is on a CPU.

        A judge that is edited at all positions is one of many that are tried once, and keeps none.
        """
        folder = os.environ.get(VARIABLE, _folder.get())
        on_cpu = judge.model.device.type == "cpu"
        suits = on_cpu and all(edit.site.position is not None for edit in judge.edits)
        return cls(Path(folder), judge.fingerprint()) if folder and suits else None

    def load(self, ids: list[int], known: int, caches: list[KVCache]) -> int:
        """Extend `caches`, which hold `known` tokens of `ids`. Gives how many they then hold."""
        first = known - known % BLOCK
        blocks = []
        with suppress(OSError, SafetensorError):  # the first block that is missing or damaged
            for end in range(first + BLOCK, len(ids) + 1, BLOCK):
                blocks.append(load_file(self._path(ids[:end]))["block"])
        if not blocks:
            return known
        for layer, cache in enumerate(caches):
            kept = [_span(cache, 0, first)] if first else []
            cache.keys, cache.values = torch.cat(kept + [b[layer] for b in blocks], dim=2)
        return first + BLOCK * len(blocks)

    def save(self, ids: list[int], known: int, caches: list[KVCache]) -> None:
        """Keep a prompt that was just read from `known` on, if that was long and there is room."""
        if len(ids) - known < LONG:
            return
        with suppress(OSError, SafetensorError):  # what is not kept is only computed again
            self.folder.mkdir(parents=True, exist_ok=True)
            used = sum(path.stat().st_size for path in self.folder.glob("*.safetensors"))
            room = min(LIMIT - used, (shutil.disk_usage(self.folder).free - used) // 2)
            for end in range(BLOCK, len(ids) + 1, BLOCK):
                if not (path := self._path(ids[:end])).exists():
                    block = torch.stack([_span(cache, end - BLOCK, end) for cache in caches])
                    if (room := room - block.nbytes) < 0:
                        return
                    with replacing(path) as draft:
                        save_file({"block": block}, draft)

    def _path(self, ids: list[int]) -> Path:
        return self.folder / f"{digest(self.fingerprint, ids)}.safetensors"


def _span(cache: KVCache, start: int, stop: int) -> Tensor:
    """[keys and values, groups, tokens, head size]"""
    assert cache.keys is not None and cache.values is not None
    return torch.stack([cache.keys[:, start:stop], cache.values[:, start:stop]])
