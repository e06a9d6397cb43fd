"""Finds and loads cuDNN and the CUDA libraries that go with it, before the frontend or CuPy can pick others."""

import ctypes
import functools
import importlib
import os
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..cache.entry import Software
from ..errors import SetupError

CUDNN = "libcudnn.so.9"
INSTALL = "pip install 'fe-tuner[cu12]' (or [cu13] beside a CUDA 13 PyTorch), from fe_tuner's checkout or git URL"

# cuDNN's parts find each other by name, so loading them all from one folder keeps versions from mixing.
_FIRST_PARTS = ("libcudnn_graph.so.9", "libcudnn_ops.so.9")
# Each CUDA library, in dependency order, and its folder in the CUDA 12 wheels.
_CUDA_LIBRARIES = {"cudart": "cuda_runtime", "nvrtc": "cuda_nvrtc", "cublasLt": "cublas", "cublas": "cublas"}
_ATTEMPTS = 3

_lock = threading.RLock()
_handles: dict[str, ctypes.CDLL] = {}  # in the order of loading; kept so that nothing is ever unloaded


class Libraries(NamedTuple):
    folder: Path
    version: str
    cuda: int  # the CUDA major that this cuDNN was built for
    missing: dict[str, str]  # CUDA libraries that did not load, and why


def mapped_files(pattern: str) -> list[Path]:
    """The shared libraries that this process has really loaded, whose names match."""
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        paths = dict.fromkeys(line[line.index("/") :].rstrip("\n") for line in maps if "/lib" in line)
    return [Path(path) for path in paths if re.match(pattern, os.path.basename(path))]


def loaded() -> list[str]:
    """What the loader has loaded so far, in order."""
    return list(_handles)


def load_in_order(paths: Sequence[Path | str]) -> dict[str, str]:
    """Load libraries, retrying those that failed, since one may need a later one. Returns the failures."""
    failures = dict.fromkeys(map(str, paths), "")
    for _ in range(_ATTEMPTS):
        for path in list(failures):
            try:
                if path not in _handles:
                    _handles[path] = ctypes.CDLL(path)
                del failures[path]
            except OSError as error:
                failures[path] = str(error)
    return failures


def wheel_files(folder: str, pattern: str) -> Iterator[Path]:
    for base in sys.path:
        yield from sorted(Path(base, "nvidia", folder, "lib").absolute().glob(pattern))


def libraries() -> Libraries:
    """Load everything once. A failure is not remembered, so a later call can succeed."""
    with _lock:
        return _load_libraries()


@functools.cache
def _load_libraries() -> Libraries:
    main = _find_cudnn()
    parts = sorted(main.parent.glob("libcudnn_*.so.9"), key=lambda part: (part.name not in _FIRST_PARTS, part.name))
    if failures := load_in_order([main, *parts]):
        raise SetupError(
            f"cuDNN in {main.parent} does not load: {'; '.join(failures.values())}. Reinstall it: {INSTALL}"
        )
    cudnn = _handles[str(main)]
    cuda = cudnn.cudnnGetCudartVersion() // 1000
    missing = {name: reason for name in _CUDA_LIBRARIES if (reason := _load_cuda_library(name, cuda))}
    # With two CUDA majors installed, the frontend would otherwise take the first runtime that it finds.
    os.environ.setdefault("CUDNN_FRONTEND_CUDART_LIB_NAME", f"libcudart.so.{cuda}")
    return Libraries(main.parent, _version(cudnn), cuda, missing)


def mixed_versions() -> str | None:
    """What is wrong, if this process has parts of more than one cuDNN."""
    files = mapped_files(r"libcudnn.*\.so\.9")
    folders = sorted({str(file.parent) for file in files})
    versions = {_version(ctypes.CDLL(str(file))) for file in files if re.match(r"libcudnn(_graph)?\.", file.name)}
    if len(folders) < 2 and len(versions) < 2:
        return None
    return (
        f"parts of more than one cuDNN are loaded ({', '.join(sorted(versions))}, from {' and '.join(folders)}). "
        "Take other copies off LD_LIBRARY_PATH and LD_PRELOAD, and reinstall cuDNN with pip --force-reinstall"
    )


def _version(library: ctypes.CDLL) -> str:
    number = library.cudnnGetVersion()
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


def _find_cudnn() -> Path:
    """The cuDNN that is loaded already (by PyTorch, say), else the wheel's, else the system's."""
    if sys.platform != "linux":
        raise SetupError(f"fe_tuner runs plans on Linux only, not on {sys.platform}")
    pattern = re.escape(CUDNN)
    found = mapped_files(pattern) or list(wheel_files("cudnn", CUDNN))
    if not found and not load_in_order([CUDNN]):
        found = mapped_files(pattern)
    if found:
        return found[0]
    old = mapped_files(r"libcudnn\.so\.8") or list(wheel_files("cudnn", "libcudnn.so.8"))
    if old or not load_in_order(["libcudnn.so.8"]):
        raise SetupError(f"only cuDNN 8 is installed, and fe_tuner needs cuDNN 9. Run: {INSTALL}")
    raise SetupError(f"cuDNN 9 is not installed: there is no wheel, and no {CUDNN} on the system. Run: {INSTALL}")


def _load_cuda_library(name: str, cuda: int) -> str | None:
    file = f"lib{name}.so.{cuda}"
    toolkits = filter(None, (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"))
    candidates: list[Path | str] = [
        *mapped_files(re.escape(file)),
        *wheel_files(_CUDA_LIBRARIES[name] if cuda == 12 else f"cu{cuda}", file),
        file,
        *(path for toolkit in toolkits for path in Path(toolkit).glob(f"lib*/{file}")),
    ]
    reasons: list[str] = []
    for candidate in candidates:
        # NVRTC opens its builtins by name when it first compiles.
        builtins = Path(candidate).parent.glob(f"libnvrtc-builtins.so.{cuda}.*") if name == "nvrtc" else ()
        failures = load_in_order([*builtins, candidate] if isinstance(candidate, Path) else [candidate])
        if str(candidate) not in failures:
            return None
        reasons += failures.values()
    return reasons[0]


def frontend() -> Any:
    """The `cudnn` module, bound to the loaded cuDNN."""
    with _lock:
        folder = libraries().folder
        if "cudnn" in sys.modules:
            return _import("cudnn")
        # On import, the frontend opens the first cuDNN on this variable, even when another is loaded.
        before = os.environ.get("LD_LIBRARY_PATH")
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, (str(folder), before)))
        try:
            return _import("cudnn")
        finally:
            if before is None:
                del os.environ["LD_LIBRARY_PATH"]
            else:
                os.environ["LD_LIBRARY_PATH"] = before


def cupy() -> Any:
    found = libraries()
    if found.missing:
        # Without NVRTC, cuDNN only says that no plan supports the graph.
        reasons = "; ".join(f"{name.upper()}: {reason}" for name, reason in found.missing.items())
        raise SetupError(f"CUDA {found.cuda} libraries are missing ({reasons}). Run: {remedy(found.cuda)}")
    return _import("cupy")


def remedy(cuda: int) -> str:
    return f"pip install 'fe-tuner[cu{cuda}]', from fe_tuner's checkout or git URL"


def _import(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise SetupError(f"cannot import {module}: {str(error).strip()}. Run: {remedy(libraries().cuda)}") from error


def software() -> Software:
    """The installed versions. Needs no GPU."""
    found = libraries()
    return Software(found.version, frontend().__version__, found.cuda)
