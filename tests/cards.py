"""GPUs that cuDNN knows by a description alone. It lists and builds their plans, and can run none.

Use `Card` only in `processes()`, since it loads a driver that has no GPU.
"""

import contextlib
import ctypes
import functools
import json
import multiprocessing
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from fe_tuner import NoPlanError
from fe_tuner.gpu.runtime.catalog import brief
from fe_tuner.gpu.runtime.compiler import compile_kernel
from fe_tuner.gpu.runtime.planner import GraphPlanner
from fe_tuner.gpu.system import loader
from fe_tuner.hardware import Gpu, Platform
from fe_tuner.search.options import Restrictions


class Limits(NamedTuple):
    capability: str
    sms: int
    block_shared_kib: int  # the most that one block may ask for
    sm_threads: int
    sm_blocks: int
    l2_mib: int


# Not read from real cards. Clocks and memory only steer cuDNN's ranking, so all cards get the same.
LIMITS = {
    "T4": Limits("7.5", 40, 64, 1024, 16, 4),
    "A100": Limits("8.0", 108, 163, 2048, 32, 40),
    "L4": Limits("8.9", 58, 99, 1536, 24, 48),
    "H100": Limits("9.0", 132, 227, 2048, 32, 50),
    "B200": Limits("10.0", 148, 227, 2048, 32, 126),
    "RTX 5090": Limits("12.0", 170, 99, 1536, 24, 96),
}
OTHERS = [name for name in LIMITS if name != "H100"]


def gpu(name):
    return Gpu(f"NVIDIA {name}", LIMITS[name].capability, LIMITS[name].sms)


def properties(name):
    """The card, as cuDNN serializes one."""
    limits = LIMITS[name]
    major, minor = map(int, limits.capability.split("."))
    return {
        "deviceName": gpu(name).model,
        "deviceVer": 100 * major + 10 * minor,
        "multiProcessorCount": limits.sms,
        "maxSharedMemoryPerBlock": 48 * 1024,
        "maxSharedMemoryPerBlockOptin": limits.block_shared_kib * 1024,
        "reservedSharedMemoryPerBlock": 1024 if major >= 8 else 0,
        "maxThreadsPerSM": limits.sm_threads,
        "maxCtasPerSM": limits.sm_blocks,
        "l2CacheSize": limits.l2_mib * 2**20,
        "warpSize": 32,
        "maxThreadsPerBlock": 1024,
        "maxBlockSize": [1024, 1024, 64],
        "maxGridSize": [2**31 - 1, 2**16 - 1, 2**16 - 1],
        "regsPerBlock": 2**16,
        "maxRegistersPerSM": 2**16,
        "supportCoopLaunch": 1,
        "totalGlobalMem": 16 * 2**30,
        "memoryBusWidth": 1024,
        "memClockRateKHz": 2_000_000,
        "smClockRateKHz": 1_500_000,
        "driverVer": 13000,
        "cudaDeviceId": 0,
        "pciDeviceId": 0,
        "isTccDriver": 0,
    }


@functools.cache
def load_idle_driver():
    """cuDNN compiles only if it finds a driver. Each function of this one says that CUDA has not been started."""
    engines = loader.libraries().folder / "libcudnn_engines_runtime_compiled.so.9"
    names = set(re.findall(rb"\0(cu[A-Z]\w+)(?=\0)", engines.read_bytes()))
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, "driver.c"), Path(folder, "libcuda.so.1")
        source.write_text("".join(f"int {name.decode()}(void) {{ return 3; }}\n" for name in names))
        subprocess.run(["gcc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, source], check=True)
        return ctypes.CDLL(str(library))


def processes():
    return ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))


class Card:
    """As much of a Device as listing and building need. Our own rules take its cuDNN to be `version`, if given."""

    def __init__(self, name, version=None, forms=True):
        load_idle_driver()
        self.restrictions = Restrictions(forms=forms)
        self.cudnn = loader.frontend()
        self.faults = (self.cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError)
        software = loader.software()
        self.platform = Platform(gpu(name), software._replace(cudnn=version or software.cudnn))
        self.description = {
            "device_property": self.cudnn.create_device_properties(json.dumps(properties(name))),
            "sm_version": int(LIMITS[name].capability.replace(".", "")),
        }

    def planning(self):
        return contextlib.nullcontext()

    def planner(self, graph):
        return GraphPlanner(graph, self, self.restrictions)

    def build(self, planner, program):
        """All of `Planner.build` but loading the code into a GPU."""
        if program.uses_cudnn:
            planner.catalog(program.cudnn_step.graph).select(program.cudnn_step)
        for kernel in program.kernels:
            compile_kernel(kernel, self.platform.gpu.capability)

    def refusal(self, graph, builds=True):
        """Why none of the graph's listed plans builds, or without `builds` why none is listed. Otherwise None."""
        planner = self.planner(graph)
        try:
            programs = planner.listed()
        except NoPlanError as error:
            return str(error)
        if not builds:
            return None
        for program in programs:
            try:
                self.build(planner, program)
            except self.faults as error:
                reason = brief(error)
            else:
                return None
        return reason
