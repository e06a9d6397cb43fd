"""`benchmark`: times copies of a model in eager mode, under torch.compile and under the backend."""

import contextlib
import copy
import dataclasses
import inspect
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from ...errors import ArgumentError, SetupError, first_line
from ...ops import Graph
from ...workers import ahead
from .. import private
from ..api.tracing import recording
from ..choose import Choice, listening
from ..eager.acceleration import undo
from ..models import Model, model_of
from ..switches import kept_random_state, random_state
from .steps import WARM_UP, Step, Timing, captured, marked, peak_bytes, timing
from .verdict import LayerGain, Times, Verdict

# Our difference from eager may be so many times torch.compile's, or so many roundings of the outputs.
_TIMES_THEIRS, _ROUNDINGS = 4, 8
_TF32_ROUNDING = 2**-10
_REDUCE_OVERHEAD = {"triton.cudagraphs": True}
_DEEPEST = 8  # levels of an input or an output, which may refer to itself


def benchmark(model: Any, /, *inputs: Any, **keywords: Any) -> Verdict:
    """Tune a call of a module or of one of its methods, check it, and time it beside eager and torch.compile.

    Keywords are the backend's options, and else the model's own arguments. A model in training mode is timed with its
    backward pass. The model is left as it was.
    """
    model = model_of(model)
    given = _tensors([*model.module.parameters(), inputs, keywords])
    if not torch.version.cuda or not any(tensor.is_cuda for tensor in given):
        raise ArgumentError("the model and its inputs must be on an NVIDIA GPU")
    return contest(model, inputs, keywords)


def contest(model: Model, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Verdict:
    """Do the work of `benchmark`, on any device."""
    from ..compile import backend
    from ..compile.options import is_an_argument, session_for
    from ..compile.replay.captures import replays

    named = {name: value for name, value in keywords.items() if is_an_argument(model.call, name)}
    options = {name: value for name, value in keywords.items() if name not in named}
    call, module = (inputs, named), model.module
    session, config = session_for(options, None)
    if not (compiler := private.compiler()):
        raise SetupError(f"the backend does not know PyTorch {torch.__version__}'s compiler")
    if config.get("triton.cudagraphs"):
        raise ArgumentError("leave out the mode: benchmark times every side with and without a CUDA graph")
    trains = module.training and torch.is_grad_enabled() and any(each.requires_grad for each in module.parameters())
    frozen = {"freezing": session.constant_weights and not trains}
    gpus = sorted({tensor.device.index for tensor in _tensors([*module.parameters(), call]) if tensor.is_cuda})
    with contextlib.ExitStack() as stack:
        stack.enter_context(kept_random_state())
        stack.enter_context(torch.cuda.device(gpus[0]) if gpus else contextlib.nullcontext())
        stack.enter_context(private.unlimited_compilations())
        stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        torch.backends.cudnn.benchmark = True  # PyTorch at its best
        twins = [model.copy() for _ in range(4 if gpus else 3)]
        sides = [twin._replace(module=undo(twin.module)).call for twin in twins]
        sides[1] = torch.compile(sides[1], dynamic=False, options=config | frozen)
        sides[2] = torch.compile(sides[2], dynamic=False, backend=backend, options=options)
        sides[3:] = [
            torch.compile(side, dynamic=False, options=config | frozen | _REDUCE_OVERHEAD) for side in sides[3:]
        ]

        def new_steps() -> list[Step]:
            return [_step(side, twin.module, call, trains) for side, twin in zip(sides, twins)]

        eager, theirs, ours, *reducing = new_steps()
        reducing = list(map(marked, reducing))

        with _progress() as bar:
            layers = _tune(ours, bar)
            bar.update(bar.task_ids[0], description="Compiling with Inductor, and timing")
            with compiler.config.patch(frozen):
                for step in (theirs, *reducing * 3):  # which warms up, and then records
                    step()
            ahead.stop_idle_processes()  # or they might end, and tear down their CUDA contexts, during the timing
            errors, agree = _compare(*new_steps()[:3])
            steps = eager, theirs, ours
            found, in_graph, why_not = timing([eager, *reducing, theirs, ours], WARM_UP), None, ""
            is_replayed = replays(ours)
            peaks = _peaks(module, *steps, *reducing) if gpus else {}
            try:
                in_graph = _times(timing([captured(step) for step in steps], warm_up=2))
            except (RuntimeError, AssertionError) as error:
                why_not = first_line(error)
        place = torch.cuda.get_device_name() if gpus else "the CPU"
    setting = f"{model.name}, {'forward and backward' if trains else 'inference'}, on {place}"
    setting += f" with PyTorch {torch.__version__}" + ("; torch.compile has freezing" if frozen["freezing"] else "")
    return Verdict(
        setting,
        options,
        _times(found),
        in_graph,
        errors,
        agree,
        layers,
        why_not,
        method=model.method and model.method.__name__,
        reduce_overhead_ms=found.others_ms[1] if reducing else None,
        peak_bytes=peaks,
        is_replayed=is_replayed,
    )


def _peaks(module: torch.nn.Module, *steps: Step) -> dict[str, int]:
    weights = sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()) if tensor.is_cuda)
    sides = ("eager", "torch.compile", "fe_tuner", "reduce-overhead")
    return {side: weights + peak_bytes(step, side == "reduce-overhead") for side, step in zip(sides, steps)}


def _tensors(value: Any, depth: int = 0) -> Iterator[torch.Tensor]:
    """The tensors in containers and in the attributes of plain objects, such as a distribution."""
    if isinstance(value, torch.Tensor):
        yield value
    elif depth < _DEEPEST:
        for part in _parts(value):
            yield from _tensors(part, depth + 1)


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, list | tuple):
        return value
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return () if callable(value) or inspect.ismodule(value) else getattr(value, "__dict__", {}).values()


def _step(model: Callable[..., Any], module: torch.nn.Module, call: tuple[Any, Any], trains: bool) -> Step:
    inputs, named = copy.deepcopy(call, {id(tensor): tensor.detach().clone() for tensor in _tensors(call)})
    if not trains:
        return torch.no_grad()(lambda: model(*inputs, **named))
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]

    def step() -> Any:
        outputs = list(_tensors(model(*inputs, **named)))
        losses = [output.float().square().mean() for output in outputs if output.requires_grad]
        if not losses:
            raise ArgumentError("no output of the model has a gradient; call model.eval() to time inference")
        torch.autograd.grad(losses, parameters, allow_unused=True)
        return [output.detach() for output in outputs]

    return step


def _progress() -> Any:
    from rich.console import Console
    from rich.progress import Progress

    return Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())


def _tune(ours: Step, bar: Any) -> tuple[LayerGain, ...]:
    """Run our side's first step, which tunes. Returns the layers that went to plans."""
    task = bar.add_task("Finding the layers", total=None)
    with recording() as trace:
        ours()
    calls: Counter[Graph] = Counter()
    for name, graph in trace.graphs.items():
        calls[graph] += trace.counts[name]
    choices: dict[Graph, Choice] = {}

    def listen(graph: Graph, choice: Choice) -> None:
        choices[graph] = choice
        bar.update(task, completed=len(choices.keys() & calls.keys()))

    bar.update(task, description="Tuning", total=len(calls) + 1)
    with listening(listen):
        ours()
    layers = (
        LayerGain(repr(graph), calls[graph] or 1, choice.time_us + choice.saved_us, choice.time_us)
        for graph, choice in choices.items()
        if choice.plan
    )
    return tuple(sorted(layers, key=lambda layer: -layer.saved_us))


def _compare(eager: Step, theirs: Step, ours: Step) -> tuple[dict[str, float] | None, bool | None]:
    """Each compiled side's difference from eager, and whether ours is near enough. None for random outputs."""
    before = random_state()
    wanted = list(_tensors(eager()))
    if not wanted or not all(map(torch.equal, before, random_state())):
        return None, None
    errors = {"torch.compile": _difference(theirs(), wanted), "fe_tuner": _difference(ours(), wanted)}
    roundings = [torch.finfo(output.dtype).eps for output in wanted if output.is_floating_point()]
    bound = _ROUNDINGS * max(_TF32_ROUNDING, *roundings, 0.0)
    if math.isfinite(errors["torch.compile"]):
        bound = max(bound, _TIMES_THEIRS * errors["torch.compile"])
    return errors, errors["fe_tuner"] <= bound


def _difference(outputs: Any, wanted: list[torch.Tensor]) -> float:
    """The largest relative error of any output. It is infinite if shapes, or the places of finite values, differ."""
    found, largest = list(_tensors(outputs)), 0.0
    if [tensor.shape for tensor in found] != [tensor.shape for tensor in wanted]:
        return math.inf
    for our, their in zip(found, wanted):
        if not torch.equal(finite := their.isfinite(), our.isfinite()):
            return math.inf
        our, their = our[finite].double(), their[finite].double()
        largest = max(largest, float((our - their).norm() / their.norm().clamp(min=1e-30)))
    return largest


def _times(found: Timing) -> Times:
    return Times(found.others_ms[0], found.pytorch_ms, found.ours_ms, found.gain, found.error)
