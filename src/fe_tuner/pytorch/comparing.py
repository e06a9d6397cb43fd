"""Times a stored plan against PyTorch's own way, once, and stores the outcome beside the plan."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from statistics import median

import torch

from ..cache.entry import Comparison, Entry
from ..gpu.runtime.arrays import torch_library
from ..gpu.runtime.calls import Runner
from ..gpu.runtime.planner import load_entry
from ..gpu.system import driver
from ..gpu.system.device import Device
from ..ops import Graph
from ..plans.request import Request
from ..plans.tuning import keep
from .peers import Peer
from .tensors import apart, empty

log = logging.getLogger("fe_tuner")

_BURST_US, _LONGEST_BURST, _SLOW_US = 300, 16, 20_000
_ROUNDS = 7


def comparison(request: Request, entry: Entry, peer: Peer) -> Comparison:
    """The times of the plan and its peer: stored ones if they apply, or else measured now and stored."""
    name, at_its_best = (peer.name(request.graph, benchmark) for benchmark in (torch.backends.cudnn.benchmark, True))
    for found in entry.comparisons:
        if found.peer == name or (found.peer == at_its_best and found.plan_us <= found.peer_us):
            return found
    found = Comparison(name, *apart(_measure, request.graph, peer, request.device, entry))
    if driver.launches_block():
        log.warning("CUDA_LAUNCH_BLOCKING spoils timings, so the comparison for %s is not stored", request.label)
    else:
        keep(request.store, entry._replace(comparisons=(*entry.comparisons, found)))
    return found


def _measure(graph: Graph, peer: Peer, device: Device, entry: Entry) -> list[float]:
    with contextlib.ExitStack() as stack:
        # The backward pass must stay in this thread: autograd's own thread may be waiting for this call.
        alone = (device.tuning_lock, torch.autograd.set_multithreading_enabled(False))
        for context in (torch_library().working_on(device), *alone):
            stack.enter_context(context)
        torch.cuda.synchronize()
        inputs, outputs = example_inputs(graph, device), [empty(wanted, "cuda") for wanted in graph.outputs]
        runner, library = Runner(load_entry(graph, device, entry)), torch_library()
        addresses = [tensor.data_ptr() for tensor in inputs + outputs]
        weights = library.scratch(runner.executable.weights_bytes)
        if address := library.scratch_address(weights):
            runner.executable.prepare_weights(addresses, address, library.current_stream(device.ordinal))
        return gpu_times(device, [lambda: runner.run(library, addresses, address), peer.call(graph, inputs)], _ROUNDS)


def example_inputs(graph: Graph, device: Device) -> list[torch.Tensor]:
    """The inputs that a search uses, as tensors. PyTorch's random numbers are left alone."""
    from ..gpu.measure.inputs import fill_with_examples

    inputs = [empty(wanted, f"cuda:{device.ordinal}") for wanted in graph.inputs]
    fill_with_examples(graph, [tensor.data_ptr() for tensor in inputs], device)
    return inputs


def gpu_times(device: Device, calls: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """Median µs per call between other kernels, by the timer that the search uses, with longer bursts."""
    from ..gpu.measure.timer import timer

    for call in calls:
        call()
    slowest = max(time for [time] in timer(device).time(calls, [1] * len(calls), 1))
    bursts = [max(1, min(_LONGEST_BURST, round(_BURST_US / slowest)))] * len(calls)
    return [median(times) for times in timer(device).time(calls, bursts, rounds if slowest < _SLOW_US else 3)]
