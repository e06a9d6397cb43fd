"""Runs a Program. The same executor serves timing, checking and serving."""

import contextlib
import ctypes
import functools
import operator
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ...ops import Computation
from ...ops.kernel import Kernel
from ...program import CudnnStep, Program
from ..system.device import Device
from .cuda_graphs import captured
from .shutdown import empty_at_shutdown
from .step_kernels import Launch, address_array, kernel_launch

_PRIVATE_PARAMETERS = ["user_ptrs_array", "n_user", "workspace", "handle", "plan_index"]


def pretend_addresses(count: int) -> list[int]:
    """Addresses for work that is captured and never run. They are too far apart to overlap."""
    return [(1 + position) << 42 for position in range(count)]


def _picker(positions: list[int]) -> Callable[[list[Any]], Any]:
    first, *others = positions  # with one position, itemgetter would give no sequence
    return operator.itemgetter(*positions) if others else operator.itemgetter(slice(first, first + 1))


class Executable:
    """A Program that is ready to run on one device. Its temporaries lie in the workspace, after cuDNN's part.

    All methods need the device's context to be current. `addresses` are those of the inputs, then the outputs.
    """

    def __init__(
        self, device: Device, graph: Computation, program: Program, launches: Sequence[Launch], cudnn_bytes: int
    ) -> None:
        self.device, self.launches, self.cudnn_bytes = device, tuple(launches), cudnn_bytes
        empty_at_shutdown(self)
        names = [tensor.name for tensor in graph.inputs + graph.outputs]
        self._pretend = pretend_addresses(len(names) + 1)
        self._offsets, self.workspace_bytes = program.workspace_layout(cudnn_bytes)
        buffers = names + [name for name, _ in program.temporaries]
        views = list(dict.fromkeys(name for step in program.all_steps for name in step.operands if "+" in name))
        self._views = [(buffers.index(name), int(offset)) for name, offset in (view.split("+") for view in views)]
        buffers += views

        own = [tensor.name for tensor in graph.cudnn_inputs + graph.outputs]
        steps = [
            (launch, _picker([buffers.index(name) for name in step.operands or own]))
            for step, launch in zip(program.all_steps, launches, strict=True)
        ]
        self._steps = [steps[place] for place in program.running_order]
        self._only_launch = launches[0] if len(launches) == 1 and not program.form else None
        first = program.steps[0]
        self.largest_written_bytes = max(self.workspace_bytes, *(tensor.nbytes for tensor in graph.outputs))
        self.weights_bytes = 0  # of the rebuilt filter, if it may be kept between calls
        if isinstance(first, Kernel) and first.weights_only:
            self.weights_bytes = dict(program.temporaries)[first.operands[-1]]
            self._weights_position = buffers.index(first.operands[-1])
            # Plans with the same one share what it makes. Interned, so that a call's lookup compares no text.
            self.weights_kernel = sys.intern(f"{first.source}{first.arguments}")

    def run(self, addresses: list[Any], workspace: int, stream: int, weights: int = 0) -> None:
        """Queue the work. `weights` is the address of what `prepare_weights` made, if it was called."""
        device = self.device
        with device.lock:
            if device.handle.stream != stream:
                device.cudnn.set_stream(device.handle, stream)
            if self._only_launch:
                return self._only_launch(addresses, workspace, stream)
            buffers = self._buffers(addresses, workspace, weights)
            for launch, pick in self._steps[1:] if weights else self._steps:
                launch(pick(buffers), workspace, stream)

    def prepare_weights(self, addresses: list[Any], weights: int, stream: int) -> None:
        launch, pick = self._steps[0]
        with self.device.lock:
            launch(pick(self._buffers(addresses, 0, weights)), 0, stream)

    def _buffers(self, addresses: list[Any], workspace: int, weights: int) -> list[Any]:
        buffers = addresses + [workspace + offset for offset in self._offsets]
        if weights:
            buffers[self._weights_position] = weights
        for position, offset in self._views:
            buffers.append(buffers[position] + offset)
        return buffers

    def warm_up(self) -> None:
        """Load the kernels now, without running them, so that the first call does not stall."""
        with self.device.current():
            work = functools.partial(self.run, self._pretend[1:], self._pretend[0])
            with contextlib.suppress(RuntimeError), captured(self.device, work):
                pass
            # A copy to a pretended address fails, and PyTorch would report that after its next kernel.
            self.device.forget_error()


def assemble(
    device: Device,
    graph: Computation,
    program: Program,
    blobs: Sequence[bytes],
    cudnn_plan: Callable[[CudnnStep, bytes], tuple[Launch, int]],
) -> Executable:
    """Make an Executable. `cudnn_plan` gives a step's launch and workspace. A kernel with no blob is compiled."""
    launches, cudnn_bytes = [], 0
    for step, blob in zip(program.all_steps, blobs, strict=True):
        launch, nbytes = (
            cudnn_plan(step, blob) if isinstance(step, CudnnStep) else (kernel_launch(device, step, blob), 0)
        )
        launches.append(launch)
        cudnn_bytes = max(cudnn_bytes, nbytes)
    return Executable(device, graph, program, launches, cudnn_bytes)


def cudnn_launch(device: Device, pygraph: Any, index: int | None, uids: Sequence[int]) -> Launch:
    """A launch through the frontend's public interface. `index` is None for a deserialized graph."""
    handle = device.handle

    def launch(addresses: Any, workspace: int, stream: int) -> None:
        if index is None:
            pygraph.execute(dict(zip(uids, addresses)), workspace, handle)
        else:
            pygraph.execute_plan_at_index(dict(zip(uids, addresses)), workspace, index, handle)

    return launch


def fast_cudnn_launch(device: Device, pygraph: Any, index: int | None, uids: Sequence[int]) -> Launch:
    """A launch through the frontend's far cheaper private entry point, if that is as we know it."""
    try:
        native = pygraph._lowered_graph
        execute = native._execute_with_raw_ptrs
        native._prepare_variant_pack_template()
        slots = list(native._get_variant_pack_uids_sorted())
        native_index = -1 if index is None else int(pygraph.plans[index].cpp_index)
        known = re.findall(r"(\w+):", execute.__doc__)[:5] == _PRIVATE_PARAMETERS and slots == list(uids)
    except (AttributeError, TypeError):
        known = False
    if not known or os.environ.get("FE_TUNER_PUBLIC_FRONTEND") == "1":
        return cudnn_launch(device, pygraph, index, uids)
    array, fill = address_array(len(uids))
    start, count, handle = ctypes.addressof(array), len(uids), device.handle.backend_handle

    def private_launch(addresses: Any, workspace: int, stream: int) -> None:
        fill(array, 0, *addresses)
        execute(start, count, workspace, handle, native_index)

    return private_launch
