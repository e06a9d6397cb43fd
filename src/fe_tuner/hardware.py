"""The GPU and the software that a plan was timed with, as plain data."""

from typing import NamedTuple

SM_REGISTERS = 65536  # on every GPU that cuDNN 9 runs on
_RESERVED_BYTES = 1024  # of shared memory, for each block
_SHARED_KIB = {"7.5": 64, "8.0": 164, "8.7": 164, "9.0": 228, "10.0": 228, "10.3": 228}  # others from 8.0 on have 100


class Gpu(NamedTuple):
    model: str
    capability: str
    sm_count: int

    def __str__(self) -> str:
        return f"{self.model} (sm {self.capability}, {self.sm_count} SMs)"

    @property
    def shared_bytes(self) -> int:
        """The shared memory of one SM."""
        return 1024 * _SHARED_KIB.get(self.capability, 100)

    def resident_blocks(self, shared_bytes: int, registers: int = 1) -> int:
        """How many blocks an SM has the shared memory and the registers for, given what one block takes."""
        return min(self.shared_bytes // (shared_bytes + _RESERVED_BYTES), SM_REGISTERS // registers)

    def is_called(self, model: str) -> bool:
        """Whether the name has all the given words: "H100" fits "NVIDIA H100 80GB HBM3", and "A10" no A100."""
        wanted, own = (set(name.lower().replace("-", " ").split()) for name in (model, self.model))
        return bool(wanted) and wanted <= own


class Software(NamedTuple):
    cudnn: str
    frontend: str
    cuda: int

    def __str__(self) -> str:
        return self.apart_from(None)

    def apart_from(self, other: "Software | None") -> str:
        labels = ("cuDNN", "frontend", "CUDA")
        return ", ".join(f"{labels[i]} {value}" for i, value in enumerate(self) if not other or other[i] != value)


class Platform(NamedTuple):
    """Where plans are timed. Entries of kind "replay" come from a recording, and no real platform serves them."""

    gpu: Gpu
    software: Software
    kind: str = "plan"

    def has_gpu_of(self, other: "Platform") -> bool:
        """Whether the two differ in their software at most."""
        return (self.gpu, self.kind) == (other.gpu, other.kind)
