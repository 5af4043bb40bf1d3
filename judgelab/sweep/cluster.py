"""Spread a sweep's documents over Ray's workers, each of which holds one judge.

A worker loads the weights for itself, by the judge's recipe. All else is sent to it, and its rows
come back, so only the caller needs the result store.
"""

import io
import os
import pickle
import site
import socket
import tempfile
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import torch

from judgelab.environment import environment
from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge
from judgelab.judges.load import load_judge

Unit = TypeVar("Unit")
Result = TypeVar("Result")

WORKERS = "JUDGELAB_WORKERS"
ADDRESS = "JUDGELAB_RAY"
TRIES = 3
"""Workers that may die on one document, or in a row while they start."""
PATIENCE = 600
"""Seconds to wait for the first worker, on a cluster that has no room for one."""
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


def cluster_settings(
    workers: int | str | None = None, address: str | None = None
) -> dict[str, str]:
    """The variables that make sweeps use a cluster: as given, or as set. Refuses bad ones."""
    from importlib.util import find_spec

    workers = os.environ.get(WORKERS) if workers is None else workers
    address = address or os.environ.get(ADDRESS)
    settings = {
        name: str(x) for name, x in ((WORKERS, workers), (ADDRESS, address)) if x not in (None, "")
    }
    if WORKERS in settings and not (settings[WORKERS].isdecimal() and int(settings[WORKERS])):
        raise JudgelabError(f"Give the number of workers as 1 or more, not {workers!r}.")
    if settings and not find_spec("ray"):
        raise JudgelabError('Workers need Ray. In the checkout, run pip install -e ".[ray]".')
    return settings


def spread(
    work: Callable[[Unit], Iterable[Result]], units: Iterator[Unit], judge: Judge, fingerprint: str
) -> Iterator[tuple[Unit, Iterable[Result]]]:
    """Each unit with its results: here and in order, or from the cluster as they come."""
    settings = cluster_settings()
    if settings and (not judge.recipe or judge.has_user_hooks()):
        warnings.warn(f"No worker can load {judge.name}, so it runs in this process.", stacklevel=5)
    elif settings and judge.recipe:
        for first in units:  # a sweep that is all stored starts no cluster
            pool = _pool(
                int(settings.get(WORKERS, 0)), settings.get(ADDRESS), judge.recipe["device"]
            )
            yield from pool.map(
                (judge.recipe, fingerprint, _packed(judge, work)), chain([first], units)
            )
    for unit in units:
        yield unit, work(unit)


def _parts(model: Any) -> dict[str, Any]:
    return dict(chain(model.named_modules(), model.named_parameters(), model.named_buffers()))


def _packed(judge: Judge, work: object) -> bytes:
    """Both pickled, with a name in place of each part of the model."""
    from ray import cloudpickle

    names = {id(part): name for name, part in _parts(judge.model).items()}
    file = io.BytesIO()

    class Packer(cloudpickle.CloudPickler):
        def persistent_id(self, thing: object) -> str | None:
            return names.get(id(thing))

    Packer(file).dump((judge, work))
    return file.getvalue()


class Worker:
    """It keeps the last judge's weights, and the last sweep's engine."""

    def __init__(self, threads: int) -> None:
        torch.set_num_threads(threads)
        self.recipe: dict | None = None
        self.task: tuple | None = None
        self.parts: dict[str, Any] = {}
        self.work: Any = None

    def ready(self) -> None:
        """Answers once the worker has a place."""

    def run(self, task: tuple[dict, str, bytes], unit: object) -> list:
        if task != self.task:
            recipe, fingerprint, packed = task
            self.task = self.work = None
            if recipe != self.recipe:
                self.recipe = None
                self.parts = {}
                self.recipe = recipe
                self.parts = _parts(load_judge(**recipe).model)
            parts = self.parts

            class Unpacker(pickle.Unpickler):
                def persistent_load(self, name: str) -> object:
                    return parts[name]

            judge, self.work = Unpacker(io.BytesIO(packed)).load()
            if judge.fingerprint() != fingerprint:
                raise JudgelabError(
                    f"A worker loaded other weights for {judge.name} than this process holds. If "
                    "you changed them, save the model and load that folder. If not, give every "
                    "machine the same files, packages and kind of device."
                )
            self.task = task
        return list(self.work(unit))


class Pool:
    """Workers that last as long as this process. One that dies is replaced."""

    def __init__(self, count: int, threads: int, gpus: float) -> None:
        import ray

        self._start = lambda: ray.remote(num_cpus=threads, num_gpus=gpus)(Worker).remote(threads)
        self.workers = [self._start() for _ in range(count)]

    def map(self, task: tuple, units: Iterator[Unit]) -> Iterator[tuple[Unit, list]]:
        """A unit goes only to a worker that has answered, so none waits for a lost machine."""
        import ray

        shared = ray.put(task)
        deaths = Counter[int]()
        calls: dict[Any, tuple[int, Unit | None]] = {
            worker.ready.remote(): (n, None) for n, worker in enumerate(self.workers)
        }
        idle = list[int]()
        again = deque([next(units)])
        while again or any(unit is not None for _, unit in calls.values()):
            working = idle or any(unit is not None for _, unit in calls.values())
            answered, _ = ray.wait(list(calls), timeout=None if working else PATIENCE)
            if not answered:
                raise JudgelabError(
                    f"The cluster had no room for a worker in {PATIENCE} s. See `ray status`."
                )
            n, unit = calls.pop(answered[0])
            try:
                results = ray.get(answered[0])
            except ray.exceptions.RayTaskError as error:
                if not isinstance(error.cause, JudgelabError):
                    raise
                raise error.cause from None
            except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError):
                deaths[id(unit)] += 1
                if deaths[id(unit)] >= TRIES * (len(self.workers) if unit is None else 1):
                    raise JudgelabError(
                        f"{TRIES} workers in a row died, most often for want of memory. Use fewer "
                        "workers. The same command resumes from here."
                    ) from None
                again += [] if unit is None else [unit]
                self.workers[n] = self._start()
                unit = None
                calls[self.workers[n].ready.remote()] = n, None
            else:
                idle.append(n)
                del deaths[id(unit)]
            while (
                idle and (following := again.popleft() if again else next(units, None)) is not None
            ):
                n = idle.pop()
                calls[self.workers[n].run.remote(shared, following)] = n, following
            if unit is not None:
                yield unit, results


@cache
def _pool(count: int, address: str | None, device: str) -> Pool:
    """On a cluster that runs already, a worker for each GPU, or each machine, unless told."""
    if address:
        _join(address)
    else:
        _start_local(count)
    import ray

    resources = ray.cluster_resources()
    gpus = resources.get("GPU", 0) if device == "cuda" else 0
    if device == "cuda" and not gpus:
        raise JudgelabError(
            "The judge is on a GPU, and the cluster has none. Start its nodes with --num-gpus."
        )
    nodes = [
        node["Resources"]["CPU"]
        for node in ray.nodes()
        if node["Alive"] and "CPU" in node["Resources"]
    ]
    if not nodes:
        raise JudgelabError("No node of the cluster offers a CPU. See `ray status`.")
    count = count or int(gpus) or len(nodes)
    threads = 1 if gpus else max(1, int(min(nodes) // -(-count // len(nodes))))
    return Pool(count, threads, gpus and 1 / -(-count // gpus))


def _join(address: str) -> None:
    import ray

    if not ray.is_initialized():
        try:
            head = urlsplit(address if "//" in address else f"//{address}")
            if head.port:  # Ray itself would go on trying for minutes
                socket.create_connection((head.hostname, head.port), timeout=10).close()
            ray.init(address, log_to_driver=False, logging_level="ERROR")
        except (OSError, ValueError, ray.exceptions.RayError) as error:
            raise JudgelabError(
                f"Cannot join a Ray cluster at {address} ({str(error).splitlines()[0]}). Give the "
                "address that `ray start --head` printed, and put its token in ~/.ray/auth_token."
            ) from None


def _start_local(count: int) -> None:
    """It listens on the loopback address alone, and asks no cloud's metadata service.

    Ray asks unless it finds a cluster's configuration in the home folder, so it gets a home of
    its own. Workers take the last GPUs, since this process has its judge on the first.
    """
    from huggingface_hub.constants import HF_HOME

    home = _scratch_home().name
    settings = _LOOPBACK | {"HOME": home, "HF_HOME": HF_HOME, "PYTHONUSERBASE": site.getuserbase()}
    if gpus := torch.cuda.device_count():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        names = visible[:gpus] if visible[0] else map(str, range(gpus))
        settings["CUDA_VISIBLE_DEVICES"] = ",".join(list(names)[-count:])
    with environment(settings):
        import ray
        from ray._private import ray_constants

        if not ray.is_initialized():
            ray_constants.ENABLE_RAY_CLUSTER = False  # in case Ray was imported before
            ray.init(
                "local",
                num_cpus=max(count, torch.get_num_threads()),
                num_gpus=min(count, gpus),
                object_store_memory=2**28,
                include_dashboard=False,
                log_to_driver=False,
                logging_level="ERROR",
            )


@cache
def _scratch_home() -> tempfile.TemporaryDirectory:
    home = tempfile.TemporaryDirectory()
    Path(home.name, "ray_bootstrap_config.yaml").write_text("{}", encoding="utf-8")
    return home
