"""Run notebooks side by side. On a small judge, two kernels get more from the cores than one."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from contextlib import suppress
from typing import TypeVar

import psutil
import torch

Item = TypeVar("Item")
Result = TypeVar("Result")


def share_cores(jobs: int) -> tuple[int, dict[str, str]]:
    """How many of `jobs` kernels to run at once, and the environment that gives each its share."""
    threads = torch.get_num_threads()
    lanes = 1 if torch.cuda.is_available() else max(1, min(jobs, threads))
    names = ("OMP_NUM_THREADS", "MKL_NUM_THREADS") if lanes > 1 else ()
    return lanes, dict.fromkeys(names, str(threads // lanes))


def in_lanes(work: Callable[[Item], Result], items: Sequence[Item], lanes: int) -> Iterator[Result]:
    """Start the items in order, and give each result as it comes.

    An interrupt reaches this thread alone, so it ends the kernels that the others wait for.
    """
    if lanes == 1:
        yield from map(work, items)
        return
    bystanders = set(psutil.Process().children())
    with ThreadPoolExecutor(lanes) as pool:
        futures = [pool.submit(work, item) for item in items]
        try:
            yield from (future.result() for future in as_completed(futures))
        finally:
            running = [future for future in futures if not future.cancel()]
            while wait(running, timeout=0.2).not_done:
                for kernel in set(psutil.Process().children()) - bystanders:
                    with suppress(psutil.NoSuchProcess):
                        kernel.kill()
