"""A Program is what the search compares, the cache stores and the executor runs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..ops.graph import Computation
from ..ops.kernel import Kernel


class CudnnStep(NamedTuple):
    """One of cuDNN's plans, named by engine and knobs, since positions in its lists are not stable."""

    engine: int
    knobs: tuple[tuple[str, int], ...] = ()

    @classmethod
    def of(cls, engine: int, knobs: Mapping[str, int]) -> "CudnnStep":
        return cls(engine, tuple(sorted(knobs.items())))

    def __str__(self) -> str:
        knobs = ", ".join(f"{name.lower()}={value}" for name, value in self.knobs)
        return f"engine {self.engine}" + (f" ({knobs})" if knobs else "")


class Program(NamedTuple):
    steps: tuple[CudnnStep | Kernel, ...]

    @classmethod
    def plain(cls, graph: Computation, step: CudnnStep) -> "Program":
        return cls((step, *graph.final_kernels()))

    def __str__(self) -> str:
        return ", then ".join(map(str, self.steps))

    def to_json(self) -> dict[str, Any]:
        return {"steps": [_step_to_json(step) for step in self.steps]}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Program":
        return cls(tuple(_step_from_json(**step) for step in data["steps"]))


def _step_to_json(step: CudnnStep | Kernel) -> dict[str, Any]:
    if isinstance(step, CudnnStep):
        return {"kind": "cudnn", "engine": step.engine, "knobs": dict(step.knobs)}
    return {"kind": "kernel", **step._asdict()}


def _step_from_json(kind: str, **fields: Any) -> CudnnStep | Kernel:
    if kind == "cudnn":
        return CudnnStep.of(**fields)
    if kind == "kernel":
        kernel = Kernel(**fields)
        return kernel._replace(operands=tuple(kernel.operands))
    raise ValueError(f"unknown kind of step {kind!r}")
