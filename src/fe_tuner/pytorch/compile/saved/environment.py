"""What saved code was made for, and the files of Inductor's that go with it."""

import contextlib
import os
import platform
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from .... import __version__
from ....gpu.system.device import open_device
from ....hardware import Platform
from ...aten import is_nvidia_gpu
from ..caching import source_digest

# Kernels in C++, and the winners of Inductor's own autotuning. Triton's cubins travel inside the code.
_KEPT = ("*.so", "*.best_config")


def platform_of(module: torch.nn.Module) -> Platform | None:
    devices = (tensor.device for tensor in (*module.parameters(), *module.buffers()))
    return next((open_device(device.index).platform for device in devices if is_nvidia_gpu(device)), None)


def made_for(module: torch.nn.Module) -> dict[str, str]:
    """All that must be the same for saved code to run, by name."""
    found = {"device": f"a CPU with {torch.backends.cpu.get_cpu_capability()}"}
    if own := platform_of(module):
        import triton

        found = {"device": str(own.gpu), "libraries": str(own.software), "Triton": triton.__version__}
    software = {"PyTorch": str(torch.__version__), "Python": platform.python_version()}
    return found | software | {"fe_tuner": f"{__version__} ({source_digest()[:12]})"}


@contextlib.contextmanager
def inductors_files_in(folder: Path) -> Iterator[None]:
    """Make Inductor and Triton read and write their files in this folder, and not in their caches."""
    wanted = {"TORCHINDUCTOR_CACHE_DIR": str(folder), "TRITON_CACHE_DIR": str(folder / "triton")}
    before = {name: os.environ[name] for name in wanted if name in os.environ}
    os.environ.update(wanted)
    try:
        yield
    finally:
        for name in wanted:
            os.environ.pop(name, None)
        os.environ.update(before)


def kept_files(folder: Path) -> dict[str, bytes]:
    return {str(file.relative_to(folder)): file.read_bytes() for kind in _KEPT for file in sorted(folder.rglob(kind))}


def restore_files(files: Mapping[str, bytes], folder: Path) -> None:
    for name, data in files.items():
        if (file := (folder / name).resolve()).is_relative_to(folder.resolve()):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
