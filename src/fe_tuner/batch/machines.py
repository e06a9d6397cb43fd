"""The GPUs that a batch runs on. Each is reached through a worker process, so a fault cannot take the batch down."""

import functools
import logging
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import NamedTuple

from ..errors import ArgumentError
from ..gpu.system import driver
from ..hardware import Platform
from ..ops import Graph
from ..search.bench import Bench
from ..search.options import Options
from .replay import Replay

log = logging.getLogger("fe_tuner")


class Machine(NamedTuple):
    """A GPU, or a replay of one."""

    platform: Platform
    open_bench: Callable[[Graph, Options], AbstractContextManager[Bench]]
    compiles: bool = False  # whether its benches need compiled kernels


def device_numbers(devices: str) -> list[int]:
    """The GPUs that "all" or "0,2" names, counting those that CUDA_VISIBLE_DEVICES leaves."""
    if devices.strip().lower() == "all":
        return list(range(driver.gpu_count()))
    if not re.fullmatch(r"\s*\d{1,4}\s*(,\s*\d{1,4}\s*)*", devices):
        raise ArgumentError(f"--devices must be all, or numbers such as 0,2, not {devices!r}")
    return list(dict.fromkeys(map(int, devices.split(","))))


def gpu_machine(number: int = 0, gpus_in_use: int = 1) -> Machine:
    from ..workers.remote_gpu import BUSY_GPU, RemoteGpu

    gpu = RemoteGpu(number, gpus_in_use)
    if gpu.facts.other_processes:
        log.warning(BUSY_GPU, number, gpu.facts.other_processes)
    return Machine(gpu.facts.platform, gpu.open_bench, compiles=True)


def gpu_machines(devices: str) -> list[Machine]:
    numbers = device_numbers(devices)
    with ThreadPoolExecutor(len(numbers)) as threads:
        return list(threads.map(functools.partial(gpu_machine, gpus_in_use=len(numbers)), numbers))


@functools.cache
def replay_machine() -> Machine:
    replay = Replay()
    return Machine(replay.platform, replay.open_bench)
