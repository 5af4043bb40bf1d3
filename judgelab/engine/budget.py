"""How many tokens a batch may hold."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from judgelab.errors import JudgelabError
from judgelab.judges.devices import free_memory

Result = TypeVar("Result")

ON_CPU, ON_GPU = 2**27, 2**32
"""Bytes of working memory, past which a batch gets no faster."""
SMALLEST = 2**20


class Budget:
    """On a GPU it starts from half of the free memory, and is halved whenever that runs out."""

    def __init__(self, model: Any, size: int | None = None) -> None:
        on_gpu = model.device.type == "cuda"
        self.size = size or (min(ON_GPU, free_memory(model.device) // 2) if on_gpu else ON_CPU)
        config = model.config.get_text_config()
        self._heads = config.num_attention_heads
        self._token = 4 * (config.intermediate_size + config.hidden_size) * model.dtype.itemsize

    def tokens(self, keys: int) -> int:
        """How many fit, if each holds its attention scores for that many keys."""
        return max(1, self.size // (self._token + 16 * self._heads * keys))

    def halving(self, work: Callable[[], Result]) -> Result:
        """Run `work`, which sizes its batches by `tokens`, until it fits."""
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                if self.size <= SMALLEST:
                    raise
                self.size //= 2


@contextmanager
def within_memory(work: str) -> Iterator[None]:
    """Give the remedy, if the GPU runs out where no batch is left to halve. It decorates too."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise JudgelabError(
            f"The GPU has too little memory for {work}. "
            "Free some, or use 16 bits, shorter documents or a larger GPU."
        ) from None
