"""Times a stored plan against PyTorch's own way, once, and stores the outcome beside the plan."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import torch

from ..cache.entry import Comparison, Entry
from ..gpu.runtime.arrays import torch_library
from ..gpu.runtime.calls import Runner
from ..gpu.runtime.planner import load_entry
from ..gpu.system import driver
from ..gpu.system.device import Device
from ..ops import BUILDERS, Graph
from ..plans.request import Request
from ..plans.tuning import keep
from . import native
from .tensors import empty, laid_out

log = logging.getLogger("fe_tuner")

_BURST_US, _LONGEST_BURST, _SLOW_US = 300, 16, 20_000
_ROUNDS = 7


def peer_name(graph: Graph, benchmark: bool) -> str:
    return f"PyTorch {torch.__version__}" + (" with benchmark" if benchmark and "sdpa" not in graph.op else "")


def as_compiled(graph: Graph) -> Graph:
    """The graph that torch.compile would give to PyTorch's kernel: with no bias, and channels last."""
    if graph.op.startswith("sdpa"):
        return graph
    settings = {name: value for name, value in graph.arguments.items() if name != "bias"}
    return BUILDERS[graph.op](**settings | ({"layout": "nhwc"} if len(settings["w"]) == 4 else {}))


def comparison(request: Request, entry: Entry, compiled: bool) -> Comparison:
    graph, theirs = request.graph, as_compiled(request.graph) if compiled else request.graph
    suffix = ", compiled" if theirs != graph else ""
    peer, at_its_best = (peer_name(graph, benchmark) + suffix for benchmark in (torch.backends.cudnn.benchmark, True))
    for found in entry.comparisons:
        if found.peer == peer or (found.peer == at_its_best and found.plan_us <= found.peer_us):
            return found
    with ThreadPoolExecutor(1) as thread:  # a new thread has no autocast, no modes, and the default streams
        found = Comparison(peer, *thread.submit(_measure, graph, theirs, request.device, entry).result())
    if driver.launches_block():
        log.warning("CUDA_LAUNCH_BLOCKING spoils timings, so the comparison for %s is not stored", request.label)
    else:
        keep(request.store, entry._replace(comparisons=(*entry.comparisons, found)))
    return found


def _measure(graph: Graph, theirs: Graph, device: Device, entry: Entry) -> list[float]:
    with contextlib.ExitStack() as stack:
        # The backward pass must stay in this thread: PyTorch's own may be the one that waits for us.
        for context in (device.current(), device.tuning_lock, torch.autograd.set_multithreading_enabled(False)):
            stack.enter_context(context)
        torch.cuda.synchronize()
        inputs, outputs = example_inputs(graph, device), [empty(wanted, "cuda") for wanted in graph.outputs]
        runner, library = Runner(load_entry(graph, device, entry)), torch_library()
        addresses = [tensor.data_ptr() for tensor in inputs + outputs]
        pytorch = native.prepared_call(theirs, list(map(laid_out, inputs, theirs.inputs)))
        return gpu_times(device, [lambda: runner.run(library, addresses), pytorch], _ROUNDS)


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
