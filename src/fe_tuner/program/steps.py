"""A Program is what the search compares, the cache stores and the executor runs."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from ..ops import BUILDERS, Computation, Graph
from ..ops.conv.graph import Convolution
from ..ops.conv.mending import mending_kernel
from ..ops.graph import SAFE_COPY
from ..ops.kernel import Kernel
from ..ops.tensor import Tensor, is_fp8, packed
from ..ops.triton_kernel import triton_kernel
from ..ops.wrapped import Wrapped
from .choice import Choice, choices_from_json, in_words

_ALIGNMENT = 256  # of temporaries
_ADDED_BY_CHECKS = ("mending", "fence")
SEPARATE_EPILOGUE = Choice.of("separate_epilogue", "separate epilogue")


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


Step = TypeVar("Step", bound=CudnnStep | Kernel)


def on_copies(step: Step, copies: Mapping[str, Tensor]) -> Step:
    """The step with these copies in the place of the tensors that they are of."""
    operands = tuple(copies[name].name if name in copies else name for name in step.operands)
    return step._replace(operands=operands)  # type: ignore[return-value]


class Program(NamedTuple):
    steps: tuple[CudnnStep | Kernel, ...]
    temporaries: tuple[tuple[str, int], ...] = ()  # names and bytes; they count as workspace
    choices: tuple[Choice, ...] = ()  # its forms and tilings
    spreads_nonfinite: bool = False  # whether its steps are known to let an Inf or NaN reach other outputs than its own
    source: str = "listed"  # the name of the source that made its steps
    merged_groups: int = 1  # how many of the graph's groups its steps take as one
    mending: Kernel | None = None  # what puts those outputs right. A candidate has none until it has been checked
    frame: tuple[Choice, ...] = ()  # what the kernels round its inner graph do for a prologue, slices or sums
    closing_steps: int = 0  # how many of those come at the end, and so after the mending
    fence: Kernel | None = None  # what runs before each of cuDNN's steps, if a check has seen one read too early

    @classmethod
    def plain(cls, graph: Computation, step: CudnnStep) -> "Program":
        if copies := graph.safe_copies:
            step = step._replace(operands=tuple(copies.get(t.name, t).name for t in graph.cudnn_inputs + graph.outputs))
        temporaries = tuple((tensor.name, tensor.nbytes) for tensor in (*graph.temporaries, *copies.values()))
        return cls((*graph.first_kernels(), step, *graph.final_kernels()), temporaries)

    def mended(self, graph: object) -> "Program":
        """The program with its `mending`. Raises ValueError for a graph that has no such kernel."""
        copies = {}
        if isinstance(graph, Wrapped) and self.frame:  # the inner graph is mended, before its result is read
            inner = (self.uses_cudnn and not self.choices and self.cudnn_step.graph) or graph.inner
            copies, graph = graph.copies_for(inner), inner
        if not isinstance(graph, Convolution) or is_fp8(graph.dtype):
            raise ValueError("only a plain convolution in 16 or 32 bits can be mended")
        kernel = mending_kernel(graph, self.merged_groups if self.spreads_nonfinite else 0)
        return self._replace(mending=on_copies(kernel, copies))

    def fenced(self, graph: Computation) -> "Program":
        """The program with its `fence`, which holds cuDNN's kernels back until the kernel before them has ended."""
        unused = packed(graph.outputs[0].name, (1,), "uint8")
        return self._replace(fence=triton_kernel("ordering:fence", 1, {"unused": unused}, warps=1))

    def amended(self, graph: Computation, is_mended: bool, is_fenced: bool) -> "Program":
        program = self.mended(graph) if is_mended else self
        return program.fenced(graph) if is_fenced else program

    def kernels_to_compile(self, graph: object) -> list[Kernel]:
        """Its kernels, and the mending that its check is known to add."""
        with contextlib.suppress(ValueError):
            if self.spreads_nonfinite and (mending := self.mended(graph).mending):
                return [*self.kernels, mending]
        return self.kernels

    @property
    def added_kernels(self) -> list[Kernel]:
        return [kernel for kernel in (self.mending, self.fence) if kernel]

    @property
    def all_steps(self) -> tuple[CudnnStep | Kernel, ...]:
        return *self.steps, *self.added_kernels

    @property
    def running_order(self) -> list[int]:
        """The places in `all_steps` of the steps as they run."""
        closing, end = len(self.steps) - self.closing_steps, len(self.steps)
        places = [*range(closing), *[end] * bool(self.mending), *range(closing, end)]
        steps, fence = self.all_steps, [end + bool(self.mending)] * bool(self.fence)
        return [each for place in places for each in (*fence * isinstance(steps[place], CudnnStep), place)]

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
    def form(self) -> str:
        """Its choices in words. It is empty for a plan of cuDNN's for the graph as it is."""
        return in_words(self.choices)

    @property
    def variant(self) -> tuple[Choice, ...]:
        """Its choices, frame and separate epilogue. With the engine and knobs, they identify it in its source."""
        choices = self.choices + self.frame
        is_split = not choices and self.uses_cudnn and self.cudnn_step.graph
        return (SEPARATE_EPILOGUE,) if is_split else choices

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
        spreads, temporaries = self.spreads_nonfinite or own.spreads_nonfinite, self.temporaries + own.temporaries
        merged_groups = self.merged_groups * own.merged_groups
        return Program(tuple(steps), temporaries, self.choices + own.choices, spreads, merged_groups=merged_groups)

    def workspace_layout(self, cudnn_bytes: int) -> tuple[list[int], int]:
        """Each temporary's offset in the workspace, after cuDNN's part, and the workspace's size."""
        offsets, end = [], cudnn_bytes
        for _, nbytes in self.temporaries:
            offsets.append(-(-end // _ALIGNMENT) * _ALIGNMENT)
            end = offsets[-1] + nbytes
        return offsets, end

    def __str__(self) -> str:
        if self.frame:
            inner = [self.form] * bool(self.form) + ([str(self.cudnn_step)] if self.uses_cudnn else [])
            return f"{', '.join(inner)}, with {in_words(self.frame)}"
        if not self.form:
            return ", then ".join(str(step) for step in self.steps if not _makes_safe_copies(step))
        return f"{self.form}, {self.cudnn_step}" if self.uses_cudnn else self.form

    def to_json(self) -> dict[str, Any]:
        added = {name: (kernel := getattr(self, name)) and _step_to_json(kernel) for name in _ADDED_BY_CHECKS}
        return self._asdict() | {"steps": list(map(_step_to_json, self.steps))} | added

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Program":
        program = cls(**data)
        steps = tuple(_step_from_json(**step) for step in data["steps"])
        added: Any = {name: data.get(name) and _step_from_json(**data[name]) for name in _ADDED_BY_CHECKS}
        temporaries = tuple((name, size) for name, size in program.temporaries)
        choices, frame = map(choices_from_json, (program.choices, program.frame))
        return program._replace(steps=steps, temporaries=temporaries, choices=choices, frame=frame, **added)


def _makes_safe_copies(step: CudnnStep | Kernel) -> bool:
    """Such a kernel is in each of cuDNN's plans for a graph, so it tells none from another."""
    return isinstance(step, Kernel) and any(name.startswith(SAFE_COPY) for name in step.operands)


def _step_to_json(step: CudnnStep | Kernel) -> dict[str, Any]:
    if isinstance(step, Kernel):
        return {"kind": "kernel", **step._asdict()}
    data = {"kind": "cudnn", "engine": step.engine, "knobs": dict(step.knobs), "operands": step.operands}
    if graph := step.graph:
        data |= {"op": graph.op, "arguments": graph.arguments, "settings": graph.form_settings}
    return data


def _step_from_json(kind: str, **fields: Any) -> CudnnStep | Kernel:
    operands = tuple(fields.pop("operands", ()))
    if kind == "kernel":
        return Kernel(operands=operands, arguments=tuple(fields.pop("arguments", ())), **fields)
    if kind != "cudnn":
        raise ValueError(f"unknown kind of step {kind!r}")
    graph: Any = None
    if "op" in fields:
        settings = {
            name: tuple(value) if type(value) is list else value for name, value in fields.pop("settings").items()
        }
        graph = dataclasses.replace(BUILDERS[fields.pop("op")](**fields.pop("arguments")), **settings)  # type: ignore[type-var]
    return CudnnStep.of(**fields)._replace(graph=graph, operands=operands)
