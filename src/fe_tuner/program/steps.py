"""A Program is what the search compares, the cache stores and the executor runs."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..ops import BUILDERS, Computation, Graph
from ..ops.kernel import Kernel

_ALIGNMENT = 256  # of temporaries


class CudnnStep(NamedTuple):
    """One of cuDNN's plans, named by engine and knobs, since positions in its lists are not stable."""

    engine: int
    knobs: tuple[tuple[str, int], ...] = ()
    graph: Graph | None = None  # what runs in place of the problem's own graph
    operands: tuple[
        str, ...
    ] = ()  # the buffer behind each of that graph's inputs and outputs; "q+64" starts 64 bytes in

    @classmethod
    def of(cls, engine: int, knobs: Mapping[str, int]) -> "CudnnStep":
        return cls(engine, tuple(sorted(knobs.items())))

    def __str__(self) -> str:
        knobs = ", ".join(f"{name.lower()}={value}" for name, value in self.knobs)
        return f"engine {self.engine}" + (f" ({knobs})" if knobs else "")


class Program(NamedTuple):
    steps: tuple[CudnnStep | Kernel, ...]
    temporaries: tuple[tuple[str, int], ...] = ()  # names and bytes; they count as workspace
    form: str = ""  # in words
    spreads_nonfinite: bool = False  # whether an Inf or NaN can reach outputs that do not depend on it
    source: str = "listed"  # the name of the source that made its steps

    @classmethod
    def plain(cls, graph: Computation, step: CudnnStep) -> "Program":
        temporaries = tuple((tensor.name, tensor.nbytes) for tensor in graph.temporaries)
        return cls((*graph.first_kernels(), step, *graph.final_kernels()), temporaries)

    @property
    def uses_cudnn(self) -> bool:
        return any(isinstance(step, CudnnStep) for step in self.steps)

    @property
    def cudnn_step(self) -> CudnnStep:
        """The first, whose engine and knobs a search varies."""
        return next(step for step in self.steps if isinstance(step, CudnnStep))

    @property
    def kernels(self) -> list[Kernel]:
        return [step for step in self.steps if isinstance(step, Kernel)]

    @property
    def variant(self) -> str:
        """Words that tell it from its source's other programs for the graph, whatever the engine and knobs."""
        if not self.form and self.uses_cudnn and self.cudnn_step.graph:
            return "separate epilogue"
        return self.form

    def with_plan(self, plan: CudnnStep, inner: Graph | None = None) -> "Program":
        """The same program with another engine or other knobs for an inner graph: by default, the first."""
        inner = inner or self.cudnn_step.graph

        def changed(step: CudnnStep | Kernel) -> CudnnStep | Kernel:
            if isinstance(step, CudnnStep) and step.graph == inner:
                return step._replace(engine=plan.engine, knobs=plan.knobs)
            return step

        return self._replace(steps=tuple(map(changed, self.steps)))

    def with_kernels(self, own: "Program") -> "Program":
        """The same program with another's steps in the place of cuDNN's."""
        steps = (part for step in self.steps for part in (own.steps if isinstance(step, CudnnStep) else [step]))
        words = ", ".join(filter(None, (self.form, own.form)))
        spreads = self.spreads_nonfinite or own.spreads_nonfinite
        return Program(tuple(steps), self.temporaries + own.temporaries, words, spreads)

    def workspace_layout(self, cudnn_bytes: int) -> tuple[list[int], int]:
        """Each temporary's offset in the workspace, after cuDNN's part, and the workspace's size."""
        offsets, end = [], cudnn_bytes
        for _, nbytes in self.temporaries:
            offsets.append(-(-end // _ALIGNMENT) * _ALIGNMENT)
            end = offsets[-1] + nbytes
        return offsets, end

    def __str__(self) -> str:
        if not self.form:
            return ", then ".join(map(str, self.steps))
        return f"{self.form}, {self.cudnn_step}" if self.uses_cudnn else self.form

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"steps": [_step_to_json(step) for step in self.steps]}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Program":
        program = cls(**data)
        steps = tuple(_step_from_json(**step) for step in data["steps"])
        program = program._replace(steps=steps, temporaries=tuple((name, size) for name, size in program.temporaries))
        if "source" not in data and program.form:  # an older entry, from when only these two sources made forms
            return program._replace(source="forms" if program.uses_cudnn else "depthwise")
        return program


def _step_to_json(step: CudnnStep | Kernel) -> dict[str, Any]:
    if isinstance(step, Kernel):
        return {"kind": "kernel", **step._asdict()}
    data = {"kind": "cudnn", "engine": step.engine, "knobs": dict(step.knobs)}
    if graph := step.graph:
        data |= {"op": graph.op, "arguments": graph.arguments, "settings": graph.form_settings}
        data["operands"] = step.operands
    return data


def _step_from_json(kind: str, **fields: Any) -> CudnnStep | Kernel:
    operands = tuple(fields.pop("operands", ()))
    if kind == "kernel":
        fields.setdefault("may_start_early", "await_previous_kernel();" in fields["source"])  # for older entries
        return Kernel(operands=operands, **fields)
    if kind != "cudnn":
        raise ValueError(f"unknown kind of step {kind!r}")
    graph: Any = None
    if "op" in fields:
        settings = {
            name: tuple(value) if type(value) is list else value for name, value in fields.pop("settings").items()
        }
        graph = dataclasses.replace(BUILDERS[fields.pop("op")](**fields.pop("arguments")), **settings)  # type: ignore[type-var]
    return CudnnStep.of(**fields)._replace(graph=graph, operands=operands)
