"""Finds plans of cuDNN's that read an operand while the kernel before them may still be writing it.

From compute capability 9.0 on, a kernel may start early, and must then wait before it touches memory. In cuDNN 9.19's
fused kernels for Hopper, the warps that read the epilogue's operands do not.
"""

import functools
from collections.abc import Sequence
from typing import Any

from ...ops import Computation
from ...ops.kernel import Kernel
from ...ops.tensor import DTYPES, Tensor, packed
from ...ops.triton_kernel import Constant, triton_kernel
from ...program import CudnnStep, Program
from ..runtime.cuda_graphs import CudaGraph
from ..runtime.executor import Executable
from ..runtime.step_kernels import Launch, kernel_launch
from ..system.device import Device
from .checker import guarded_run
from .memory import GpuMemory
from .watch import Watch

_WORDS = 16  # that one compilation of the kernel takes, so that it serves nearly every graph
_DELAY_US = 64


def late_writer(count: int) -> Kernel:
    words = tuple(packed(f"word{place}", (1,), "int32") for place in range(-(-count // _WORDS) * _WORDS))
    return triton_kernel("ordering:write_late", 1, {"words": words, "MICROSECONDS": Constant(_DELAY_US)}, warps=1)


def reads_early(graph: Computation, program: Program, executable: Executable, memory: GpuMemory, watch: Watch) -> bool:
    """Whether NaN reaches the outputs if each input of each cuDNN step starts with it until the kernel before ends.

    It writes to every input that has a buffer in `memory`.
    """
    device = executable.device
    if not program.uses_cudnn or float(device.platform.gpu.capability) < 9:
        return False
    launches = [
        _after_late_writes(device, launch, (step.graph or graph).cudnn_inputs, memory)
        if isinstance(step, CudnnStep)
        else launch
        for step, launch in zip(program.all_steps, executable.launches, strict=True)
    ]
    late = _Captured(device, graph, program, launches, executable.cudnn_bytes)
    bad = sum(guarded_run(late, memory, graph.outputs, watch))
    return bad > 0 and bad > sum(guarded_run(executable, memory, graph.outputs, watch))


def _after_late_writes(device: Device, launch: Launch, inputs: Sequence[Tensor], memory: GpuMemory) -> Launch:
    places = [
        place
        for place, tensor in enumerate(inputs)
        if DTYPES[tensor.dtype].rounding and tensor.role not in ("scalar", "opaque") and tensor.name not in memory.given
    ]
    if not places:
        return launch
    write_late = kernel_launch(device, kernel := late_writer(len(places)), b"")
    places += places[:1] * (len(kernel.operands) - len(places))

    def both(addresses: Any, workspace: int, stream: int) -> None:
        write_late([addresses[place] for place in places], workspace, stream)
        launch(addresses, workspace, stream)

    return both


class _Captured(Executable):
    """Runs as a CUDA graph if it can, so that each kernel is queued in time to start early."""

    def run(self, addresses: list[Any], workspace: int, stream: int, weights: int = 0) -> None:
        work = functools.partial(super().run, addresses, workspace)
        try:
            self._graph = CudaGraph(self.device, work)
        except self.device.faults:
            self.device.forget_error()
            return work(stream)
        self._graph.launch(stream)
