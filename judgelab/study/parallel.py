"""Run several notebooks at once, each on its share of the cores."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import TypeVar

import psutil
import torch

Item = TypeVar("Item")
Result = TypeVar("Result")


def share_cores(jobs: int) -> tuple[int, dict[str, str]]:
    """How many of `jobs` kernels to run at once, and the environment that gives each its share."""
    threads = torch.get_num_threads()
    kernels = 1 if torch.cuda.is_available() else max(1, min(jobs, threads))
    names = ("OMP_NUM_THREADS", "MKL_NUM_THREADS") if kernels > 1 else ()
    return kernels, dict.fromkeys(names, str(threads // kernels))


def in_parallel(
    work: Callable[[Item], Result],
    items: Sequence[Item],
    kernels: int,
    kind: Callable[[Item], Hashable] = id,
) -> Iterator[Result]:
    """Give each item's result as it comes.

    Items of one `kind` share results, which both would compute if they ran at once. So two of a
    kind run together only when nothing else is left.

    An interrupt reaches this thread alone, so it ends the kernels that the others wait for.
    """
    if kernels == 1:
        yield from map(work, items)
        return
    bystanders = set(psutil.Process().children())
    kinds = list(map(kind, items))
    waiting = list(range(len(items)))
    running: dict[Future[Result], Hashable] = {}
    with ThreadPoolExecutor(kernels) as pool:
        try:
            while waiting or running:
                while waiting and len(running) < kernels:
                    waiting.remove(n := min(waiting, key=lambda n: kinds[n] in running.values()))
                    running[pool.submit(work, items[n])] = kinds[n]
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    del running[future]
                    yield future.result()
        finally:
            while wait(running, timeout=0.2).not_done:
                for kernel in set(psutil.Process().children()) - bystanders:
                    with suppress(psutil.NoSuchProcess):
                        kernel.kill()
