"""Says which libraries and GPU are in use, what is wrong, and how to mend it."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ..errors import Error
from .system import driver, loader

_CUDNN_WHEELS, _CUPY_WHEELS = r"nvidia-cudnn-cu\d+", r"cupy(-cuda\d+x)?"


class Finding(NamedTuple):
    topic: str
    ok: bool
    detail: str  # a fault ends with its remedy


def _replace(packages: Iterable[str], cuda: int) -> str:
    return f"Run: pip uninstall -y {' '.join(packages)} && {loader.remedy(cuda)}"


def _packages() -> Iterator[Finding]:
    for topic, pattern in (("cuDNN wheel", _CUDNN_WHEELS), ("CuPy wheel", _CUPY_WHEELS)):
        packages = dict(sorted(loader.installed(pattern).items()))
        listed = " and ".join(f"{name} {package.version}" for name, package in packages.items())
        if len(packages) > 1:
            remedy = _replace(packages, loader.likely_cuda())
            yield Finding(topic, False, f"both {listed} are installed, and they write the same files. {remedy}")
        else:
            yield Finding(topic, True, listed or "none")


def _libraries() -> Iterator[Finding]:
    found = loader.libraries()
    yield Finding("cuDNN", True, f"{found.version} for CUDA {found.cuda}")
    for name, reason in found.missing.items():
        remedy = loader.remedy_for(found.cuda, name)
        yield Finding(name.upper(), False, f"{name.upper()} is missing: {reason}. Run: {remedy}")
    cupys, torch = loader.installed(r"cupy-cuda\d+x"), loader.torch_cuda()
    if torch and torch != found.cuda:
        wheels = sorted(loader.installed(f"{_CUDNN_WHEELS}|{_CUPY_WHEELS}"))
        remedy = _replace(wheels, torch) if torch >= 12 else f"Install a PyTorch built for CUDA {found.cuda}"
        yield Finding("CUDA major", False, f"PyTorch is for CUDA {torch}, and cuDNN for CUDA {found.cuda}. {remedy}")
    elif cupys and f"cupy-cuda{found.cuda}x" not in cupys:
        detail = f"{' and '.join(cupys)} does not match cuDNN's CUDA {found.cuda}. {_replace(cupys, found.cuda)}"
        yield Finding("CUDA major", False, detail)
    yield Finding("frontend", True, f"{loader.frontend().__version__}")
    if not found.missing:
        yield Finding("CuPy", True, f"{loader.cupy().__version__}")


def _gpu() -> Iterator[Finding]:
    version = driver.driver_version()
    driver.require_driver_for(loader.libraries().cuda, version)
    yield Finding("driver", True, f"supports CUDA {version // 1000}.{version % 1000 // 10}")
    count = driver.gpu_count()

    from ..candidates import listed
    from ..ops.conv.builders import conv
    from ..search.options import Options
    from ..search.search import search
    from .measure.bench import open_graph_bench
    from .system.device import open_device

    device, options = open_device(), Options(limit=1)
    yield Finding("GPU", True, f"{device.platform.gpu}, number {device.ordinal} of {count} visible")
    graph = conv((1, 8, 8, 8), (8, 8, 3, 3), layout="nhwc")
    with open_graph_bench(device, graph, options) as bench:
        search(bench, graph, options, [listed.SOURCE])
    yield Finding("self-test", True, "a small convolution ran and matched the float64 reference")


def _files() -> Iterator[Finding]:
    for path in loader.mapped_files(r"lib(cudnn|cudart|nvrtc|cublas|cuda\.)"):
        yield Finding("loaded", True, str(path))
    if fault := loader.mixed_versions():
        yield Finding("mixed versions", False, fault)


def examine() -> list[Finding]:
    findings: list[Finding] = []
    steps: dict[str, Callable[[], Iterator[Finding]]] = {
        "packages": _packages,
        "libraries": _libraries,
        "GPU": _gpu,
        "files": _files,
    }
    for topic, step in steps.items():
        try:
            findings.extend(step())
        except Exception as error:  # noqa: BLE001  (a broken install can raise anything, and the rest still helps)
            detail = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
            if not any(finding.detail == detail for finding in findings):
                findings.append(Finding(topic, False, detail))
    return findings
