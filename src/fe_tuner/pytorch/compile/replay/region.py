"""What replay must know of one of AOTAutograd's graphs. It is read from the graph once, and stored with the code."""

import math
import operator
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from ... import private
from ...aten import has_symbolic_sizes
from ...op import RUN
from ...tensors import example_size
from ..nodes import aten, has_streams, is_tensor, value
from .casts import Casts

# Any other operator may do things on the host, which a replay would leave out.
_NAMESPACES = {"aten", "prims", "inductor", "fe_tuner"}
_KERNELS_WITH_BODIES = {"triton_kernel_wrapper_functional", "flex_attention", "flex_attention_backward"}
# Of the kernels that Inductor leaves to PyTorch, those that are known to be captured well. No other is tried, since
# a failed capture can break a library such as cuSOLVER, and cuFFT may free a plan that a graph still uses.
_CAPTURED_WELL = re.compile(
    r"convolution|attention|pool|upsample|_pad\dd|grid_sampler|_norm|addb?mm|_cdist|sort|topk|cum|special_|view_as|^zeros"
)
_READS_VALUES = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)
_IN_CUBLAS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)
_SMALL = 2**29  # bytes, beside which the workspaces that cuBLAS takes on a second stream would count
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


class Region(NamedTuple):
    """The tuples hold places among the inputs. A replay does not look at an input that is in none."""

    name: str
    device: torch.device
    obstacle: str = ""  # why it cannot be captured
    fixed: tuple[int, ...] = ()  # tensors that are used where they are, so that each address needs its own graph
    copied: tuple[int, ...] = ()  # tensors that are copied into the graph's memory
    sized: tuple[int, ...] = ()  # tensors whose sizes or strides may change
    numbers: tuple[int, ...] = ()
    scalars: tuple[int, ...] = ()  # numbers in tensors on the CPU
    seeds: tuple[int, ...] = ()  # how many random seeds each of the last inputs has, which the caller does not pass
    returned: int | None = None  # in a forward pass of training, the outputs from here on are only saved
    is_backward: bool = False
    casts: Casts = ()  # the outputs that the code leaves to be cast to float32
    starts_inside: bool = False  # whether its first calls run in an arena, so that cuBLAS meets only that stream

    def freeing_its_inputs(self) -> "Region":
        """The region of a run that has the only references to its fixed inputs, and whose outputs are all copied."""
        return self._replace(fixed=())


def region_of(graph: fx.Graph, static: Collection[int], returned: int | None, is_backward: bool) -> Region | None:
    """None if it uses no GPU. `static` are the places of the weights. Its random seeds become inputs of the graph."""
    gpus = {value(node).device for node in graph.nodes if is_tensor(node) and value(node).is_cuda}
    if not gpus:
        return None
    inputs = graph.find_nodes(op="placeholder")

    def is_given(place: int, node: fx.Node) -> bool:
        """Whether an input is new in each call, unlike a weight or a saved tensor."""
        return node.name.startswith("tangents") if is_backward else place not in static

    given = [node for place, node in enumerate(inputs) if is_tensor(node) and is_given(place, node)]
    region = Region(_name(given, returned, is_backward), min(gpus, key=str), is_backward=is_backward)
    if obstacle := "it uses several GPUs" if len(gpus) > 1 else next(_obstacles(graph), ""):
        return region._replace(obstacle=obstacle)
    seeds, in_place = hoist_seeds(graph), _storages_needed_in_place(graph)
    inputs = graph.find_nodes(op="placeholder")
    used = [place for place, node in enumerate(inputs) if node.users and is_tensor(node)]
    tensors = [place for place in used if value(inputs[place]).is_cuda]
    fixed = [
        place
        for place in tensors
        if not is_given(place, inputs[place]) or value(inputs[place]).untyped_storage() in in_place
    ]
    copied = sorted(set(tensors) - set(fixed))
    varying = [place for place, node in enumerate(inputs) if is_tensor(node) and has_symbolic_sizes([value(node)])]
    numbers = [place for place, node in enumerate(inputs) if isinstance(node.meta.get("val"), _NUMBERS)]
    return region._replace(
        fixed=tuple(fixed),
        copied=tuple(copied),
        sized=tuple(sorted({*copied, *varying})),
        numbers=tuple(numbers),
        scalars=tuple(place for place in used if place not in tensors and not _is_an_unused_seed(inputs[place])),
        seeds=seeds,
        returned=returned,
        starts_inside=not is_backward and _may_use_cublas(graph, returned) and _least_bytes(graph) < _SMALL,
    )


def _may_use_cublas(graph: fx.Graph, returned: int | None) -> bool:
    """A forward pass cannot tell what its backward pass will call."""
    return returned is not None or any(node.target in _IN_CUBLAS for node in graph.nodes)


def _least_bytes(graph: fx.Graph) -> float:
    """Those of its inputs, its outputs and its largest tensor, in the call that is being compiled."""

    def nbytes(node: fx.Node) -> float:
        sizes = map(example_size, value(node).shape)
        return value(node).itemsize * math.prod(math.inf if size is None else int(size) for size in sizes)

    ends = {*graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes}
    return sum(map(nbytes, filter(is_tensor, ends))) + max(map(nbytes, filter(is_tensor, graph.nodes)))


def _name(given: list[fx.Node], returned: int | None, is_backward: bool) -> str:
    kind = "backward" if is_backward else "inference" if returned is None else "forward"
    return f"{kind}({', '.join(str(list(value(node).shape)) for node in given[:3])}{', ...' * (len(given) > 3)})"


def _obstacles(graph: fx.Graph) -> Iterator[str]:
    if has_streams(graph):
        yield "it chooses its own streams"
    for node in graph.nodes:
        if node.op == "call_function":
            yield from _obstacles_of_call(node)
        elif (
            node.op == "placeholder" and node.users and not isinstance(node.meta.get("val"), (torch.Tensor, *_NUMBERS))
        ):
            yield "it takes an object that is no tensor"
        if is_tensor(node) and node.users and not _is_an_unused_seed(node):
            if not (value(node).is_cuda or _is_a_setting(node)):
                yield "it has a tensor on the CPU"
            elif value(node).layout != torch.strided or value(node).is_conj() or value(node).is_neg():
                yield "it has a sparse or a conjugated tensor"


def _obstacles_of_call(node: fx.Node) -> Iterator[str]:
    target = node.target
    if not (schema := private.schema_of(target)):
        is_arithmetic = isinstance(node.meta.get("val"), _NUMBERS)
        if not (is_arithmetic or target is operator.getitem or target.__name__ in _KERNELS_WITH_BODIES):
            yield f"{target.__name__} runs on the host"
        return
    named = dict(zip((each.name for each in schema.arguments), node.args)) | node.kwargs
    is_random = named.get("dropout_p") if _is_attention(node) else torch.Tag.nondeterministic_seeded in target.tags
    if target.namespace not in _NAMESPACES:
        yield f"{target} may do work on the host"
    elif is_random and target is not private.replaying().seeds:
        yield f"{target} draws random numbers in a kernel of PyTorch's"
    elif _reads_values(target, named):
        yield f"{target} waits for a value from the GPU"
    elif schema.is_mutable and target is not aten.copy_.default:
        yield f"{target} changes a tensor's storage or state"
    elif not (target is RUN or private.is_lowered(target) or _CAPTURED_WELL.search(target.__name__)):
        yield f"{target} is not known to work in a CUDA graph"


def _reads_values(target: Any, named: dict[str, Any]) -> bool:
    if not isinstance(indices := named.get("indices"), list | tuple):
        return any(tag in target.tags for tag in _READS_VALUES)
    # Indexing must count a mask's elements, unless it only fills them with one number.
    fills = len(indices) == 1 and "values" in named and not value(named["values"]).ndim
    return not fills and any(is_tensor(each) and value(each).dtype in (torch.bool, torch.uint8) for each in indices)


def _is_a_setting(node: fx.Node) -> bool:
    """Whether a tensor on the CPU follows from constants and single numbers, so that a graph may hold its value."""
    if any(user.op == "output" or user.target is aten.copy_.default for user in node.users):
        return False
    if node.op == "placeholder":
        return not value(node).ndim
    return not any(is_tensor(each) and value(each).is_cuda for each in node.all_input_nodes)


def _is_attention(node: fx.Node) -> bool:
    return (
        node.op == "call_function"
        and "attention" in str(node.target)
        and getattr(node.target, "namespace", "") == "aten"
    )


def _is_an_unused_seed(node: fx.Node) -> bool:
    """Attention hands its seed from pass to pass even with no dropout, and may keep it on the CPU."""
    is_passed_on = all(user.op == "output" or _is_attention(user) for user in node.users)
    comes_from_it = node.op == "placeholder" or (node.target is operator.getitem and _is_attention(node.args[0]))
    return is_passed_on and comes_from_it and value(node).dtype in (torch.int64, torch.uint64) and not value(node).ndim


def _storages_needed_in_place(graph: fx.Graph) -> set[Any]:
    """Those that are written, or that may be read outside a tensor's own elements."""
    targets = (aten.copy_.default, aten.as_strided.default, aten.as_strided_scatter.default)
    return {value(node.args[0]).untyped_storage() for node in graph.nodes if node.target in targets}


def hoist_seeds(graph: fx.Graph) -> tuple[int, ...]:
    """Turn Inductor's random seeds into the graph's last inputs, and return how many each has.

    PyTorch could capture their drawing, but any other thread that drew a number meanwhile would get an error.
    """
    draws = graph.find_nodes(op="call_function", target=private.replaying().seeds)
    counts = tuple(node.args[0] for node in draws)
    for number, node in enumerate(draws):
        with graph.inserting_before(next(each for each in graph.nodes if each.op != "placeholder")):
            seeds = graph.placeholder(f"seeds{number}")
        seeds.meta["val"] = value(node)
        node.replace_all_uses_with(seeds)
        graph.erase_node(node)
    return counts


def drawn_seeds(count: int, device: torch.device) -> torch.Tensor:
    """The seeds that Inductor's code would draw."""
    return torch.randint(-(2**63), 2**63 - 1, (count,), device=device)
