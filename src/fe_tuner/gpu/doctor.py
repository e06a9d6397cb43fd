"""Says which libraries and GPU are in use, what is wrong, and how to mend it."""

import importlib.metadata
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..errors import Error
from . import driver, loader


class Finding(NamedTuple):
    topic: str
    ok: bool
    detail: str  # a fault ends with its remedy


def _installed(pattern: str) -> dict[str, str]:
    found = ((str(package.name).lower().replace("_", "-"), package) for package in importlib.metadata.distributions())
    return {name: package.version for name, package in found if re.fullmatch(pattern, name)}


def _packages() -> Iterator[Finding]:
    for topic, pattern in (("cuDNN wheel", r"nvidia-cudnn-cu\d+"), ("CuPy wheel", r"cupy(-cuda\d+x)?")):
        packages = _installed(pattern)
        listed = ", ".join(f"{name} {version}" for name, version in packages.items())
        if len(packages) > 1:
            remedy = f"Run: pip uninstall -y {' '.join(packages)}; then {loader.INSTALL}"
            yield Finding(topic, False, f"both {listed} are installed, and they write the same files. {remedy}")
        else:
            yield Finding(topic, True, listed or "none")


def _libraries() -> Iterator[Finding]:
    found = loader.libraries()
    yield Finding("cuDNN", True, f"{found.version} for CUDA {found.cuda}")
    for name, reason in found.missing.items():
        yield Finding(name.upper(), False, f"{name.upper()} is missing: {reason}. Run: {loader.remedy(found.cuda)}")
    for name in _installed(r"cupy-cuda\d+x"):
        if name != f"cupy-cuda{found.cuda}x":
            remedy = f"Run: pip uninstall -y {name}; then {loader.remedy(found.cuda)}"
            yield Finding("CUDA major", False, f"{name} does not match cuDNN's CUDA {found.cuda}. {remedy}")
    for version in _installed("torch").values():
        if (match := re.search(r"\+cu(\d\d)", version)) and int(match[1]) != found.cuda:
            detail = f"PyTorch {version} does not match cuDNN's CUDA {found.cuda}. Run: {loader.remedy(int(match[1]))}"
            yield Finding("CUDA major", False, detail)
    yield Finding("frontend", True, f"{loader.frontend().__version__}")
    if not found.missing:
        yield Finding("CuPy", True, f"{loader.cupy().__version__}")


def _gpu() -> Iterator[Finding]:
    version = driver.driver_version()
    yield Finding("driver", True, f"supports CUDA {version // 1000}.{version % 1000 // 10}")
    driver.require_driver_for(loader.libraries().cuda, version)
    count = driver.gpu_count()

    from ..ops.conv.builders import conv
    from ..search.options import Options
    from ..search.search import search
    from .bench import open_graph_bench
    from .device import open_device

    device, options = open_device(), Options(limit=1)
    yield Finding("GPU", True, f"{device.platform.gpu}, number {device.ordinal} of {count} visible")
    graph = conv((1, 8, 8, 8), (8, 8, 3, 3), layout="nhwc")
    with open_graph_bench(device, graph, options) as bench:
        search(bench, graph, options)
    yield Finding("self-test", True, "a small convolution ran and matched the float64 reference")


def _files() -> Iterator[Finding]:
    for path in loader.mapped_files(r"lib(cudnn|cudart|nvrtc|cublas|cuda\.)"):
        yield Finding("loaded", True, str(path))
    if fault := loader.mixed_versions():
        yield Finding("mixed versions", False, fault)


def examine() -> list[Finding]:
    findings: list[Finding] = []
    steps: dict[str, Callable[[], Iterator[Finding]]] = {"libraries": _libraries, "GPU": _gpu}
    findings += _packages()
    for topic, step in steps.items():
        try:
            findings.extend(step())
        except (Error, RuntimeError) as error:
            if not any(finding.detail == str(error) for finding in findings):
                findings.append(Finding(topic, False, str(error)))
    return [*findings, *_files()]
