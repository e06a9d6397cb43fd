"""From one graph's settings, with its sweep and buckets, to the graphs that it stands for."""

import functools
import inspect
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .. import arguments
from ..errors import ArgumentError
from ..ops import BUILDERS, Graph
from ..ops.attention.builders import LAYOUTS as ATTENTION_LAYOUTS
from ..ops.conv.builders import LAYOUTS as CONV_LAYOUTS
from ..ops.epilogue import ACTIVATIONS, ARGUMENTS
from ..ops.framed.builders import ARGUMENTS as FRAME_ARGUMENTS
from ..ops.matmul.builders import LAYOUTS as MATMUL_LAYOUTS
from ..ops.summed.builders import ARGUMENTS as SUM_ARGUMENTS
from ..ops.tensor import dtype_name
from ..search.options import Options

Axes = Mapping[str, list[Any]]

LENGTH_AXES = ("seq_len", "q_len", "kv_len")
BUCKET_AXES = ("batch", *LENGTH_AXES)

_OPS = (
    {op: op for op in BUILDERS}
    | {f"conv{rank}d": "conv" for rank in (1, 2, 3)}
    | {f"conv_transpose{rank}d": "conv_transpose" for rank in (1, 2, 3)}
    | {"instance_norm": "instance_norm"}  # a group norm with a group for each channel
)
_PASS_NAMES = {name: name for name in ("forward", "dgrad", "wgrad", "backward")}
_PASS_NAMES |= {"fwd": "forward", "fprop": "forward", "bwd": "backward"}
_CONV_PASSES = {"forward": "conv", "dgrad": "conv_dgrad", "wgrad": "conv_wgrad"}
_ATTENTION_PASSES = {"forward": "sdpa", "backward": "sdpa_backward"}
_LAYOUTS = CONV_LAYOUTS | ATTENTION_LAYOUTS | MATMUL_LAYOUTS
WORDS = {"op": _OPS, "pass": _PASS_NAMES, "layout": _LAYOUTS, "activation": ACTIVATIONS}
_OF_ONE_PASS = ("bias_grad", *ARGUMENTS, *FRAME_ARGUMENTS, *SUM_ARGUMENTS)  # a sweep's other passes leave them out

# For each shape, the dimension that each axis sets.
_RESIZED = {
    **{name: {"batch": 0} for name in ("x", "a", "b")},
    "q": {"batch": 0, "q_len": 2},
    **{name: {"batch": 0, "kv_len": 2} for name in ("k", "v")},
    **{name: {"batch": 0, "q_len": 2, "kv_len": 3} for name in ("mask", "bias")},
}


class Item(NamedTuple):
    """One graph of a workload. A bucket belongs to a family, by whose name it is selected."""

    name: str
    graph: Graph
    options: Options
    family: str = ""
    bucket: tuple[tuple[str, int], ...] = ()
    unsized: Mapping[str, Any] | None = None  # a bucket's arguments, as they were written

    def resized(self, bucket: Mapping[str, int]) -> "Item":
        """Another bucket of the same family."""
        graph = BUILDERS[self.graph.op](**_resize(self.unsized or {}, bucket))
        return self._replace(name=labelled(self.family, bucket), graph=graph, bucket=tuple(bucket.items()))


def canonical(key: str, value: Any) -> Any:
    """Check what can be checked without the rest of the graph, and settle its spelling."""
    if value is None:
        return None
    if key in WORDS:
        return arguments.choice(key, value, WORDS[key])
    if key in ("dtype", "out_dtype", "bias_dtype", "affine_dtype"):
        return dtype_name(value, key)
    if key in BUCKET_AXES:
        return arguments.integer(key, value, 1)
    if key in Options._fields:
        return getattr(Options().updated(**{key: value}), key)
    return value


@functools.cache
def _parameters(op: str) -> dict[str, bool]:
    """A builder's parameters, and whether each is required."""
    if op == "instance_norm":
        return {name: required for name, required in _parameters("group_norm").items() if name != "groups"}
    return {name: p.default is p.empty for name, p in inspect.signature(BUILDERS[op]).parameters.items()}


def _passes(op: str) -> dict[str, str]:
    return next((passes for passes in (_CONV_PASSES, _ATTENTION_PASSES) if op in passes.values()), {})


def takes(op: str, key: str, value: Any) -> bool:
    """Whether a default can apply to a graph of this operation."""
    attention = op in _ATTENTION_PASSES.values()
    if key == "layout":
        return value in (ATTENTION_LAYOUTS if attention else MATMUL_LAYOUTS if op == "matmul" else CONV_LAYOUTS)
    if key == "bias" and key in _parameters(op):  # a layer's bias is no reason to give attention one on its scores
        return isinstance(value, list) == attention
    if key in ("stats", "eps") and op in ("conv", "conv_transpose"):  # as defaults, they are for norms and attention
        return False
    if key == "dtype":
        return not (attention and value == "float32")
    if key == "pass":
        return value in _passes(op)
    if key in LENGTH_AXES:
        return attention
    return key in ("op", "batch") or key in Options._fields or key in _parameters(op)


def labelled(name: str, point: Mapping[str, Any]) -> str:
    def text(value: Any, joint: str = "x") -> str:  # padding of [[1, 2], 3] is 1+2x3, and [1, [2, 3]] is 1x2+3
        return joint.join(text(item, "+") for item in value) if isinstance(value, list) else str(value).lower()

    return f"{name}[{','.join(f'{axis}={text(point[axis])}' for axis in sorted(point))}]" if point else name


def _points(axes: Axes) -> Iterator[dict[str, Any]]:
    names = sorted(axes)  # the order of a mapping's keys must mean nothing
    return (dict(zip(names, values)) for values in itertools.product(*(axes[name] for name in names)))


def expand(settings: Mapping[str, Any], defaults: Mapping[str, Any], sweep: Axes, buckets: Axes) -> Iterator[Item]:
    own = {key: value for key, value in settings.items() if key != "name"}
    for point in _points(sweep):
        for bucket in _points(buckets):
            try:
                graph, options, unsized = _build(own | point, defaults, bucket)
            except ArgumentError as error:
                raise ArgumentError(
                    f"at {labelled('', point | bucket)}: {error}" if point or bucket else error
                ) from None
            name = settings.get("name") or f"{graph.op}-{graph.key[:8]}"
            if bucket and not settings.get("name"):
                raise ArgumentError("a graph with buckets needs a name, by which to select them")
            family = labelled(name, point) if bucket else ""
            label = labelled(name, point | bucket)
            yield Item(label, graph, options, family, tuple(bucket.items()), unsized if bucket else None)


def _build(
    own: dict[str, Any], defaults: Mapping[str, Any], bucket: Mapping[str, int]
) -> tuple[Graph, Options, dict[str, Any]]:
    own |= bucket
    op = own.pop("op", None) or defaults.get("op")
    if not op:
        raise ArgumentError(f"op is missing; it is one of {', '.join(BUILDERS)}")
    if op == "instance_norm":
        if "groups" in own:
            raise ArgumentError("instance_norm takes no groups, since each channel is one; use op: group_norm")
        op, shape = "group_norm", own.get("x") or defaults.get("x") or []
        own["groups"] = shape[1] if len(shape) > 1 else 1
    if "pass" in own:
        if own["pass"] not in _passes(op):
            raise ArgumentError(f"{op} has no pass {own['pass']!r}; it has {', '.join(_passes(op)) or 'none to sweep'}")
        op = _passes(op)[own.pop("pass")]
        others = {name for other in _passes(op).values() for name in _parameters(other)} - _parameters(op).keys()
        own = {key: value for key, value in own.items() if key not in others.intersection(_OF_ONE_PASS)}
    parameters = _parameters(op)
    for key in own:
        if key not in parameters and not takes(op, key, own[key]):
            raise ArgumentError(f"{op} takes no {key}; it takes {', '.join(parameters)}")
    values = {key: value for key, value in defaults.items() if takes(op, key, value)} | own
    if missing := [name for name, required in parameters.items() if required and name not in values]:
        raise ArgumentError(f"{op} needs {' and '.join(missing)}")
    given = {key: value for key, value in values.items() if key in parameters}
    given = _resize(given, {axis: values[axis] for axis in BUCKET_AXES if axis in values and axis not in bucket})
    if any(axis in LENGTH_AXES for axis in bucket):
        given["lengths"] = True
    _require_one_way_to_size(values)
    graph = BUILDERS[op](**_resize(given, bucket))
    options = Options(**{key: value for key, value in values.items() if key in Options._fields})
    return graph, options.without(options.pointless_for(graph).keys() - own.keys()), given  # defaults that cannot apply


def _require_one_way_to_size(sizes: Mapping[str, Any]) -> None:
    if "seq_len" in sizes and ("q_len" in sizes or "kv_len" in sizes):
        raise ArgumentError("seq_len sets both q_len and kv_len, so it cannot be given with either")


def _is_shared(name: str, shape: list[int], dimension: int) -> bool:
    """Whether one matrix, or one row of a mask, serves the whole dimension."""
    return len(shape) == 2 if name == "b" else name in ("mask", "bias") and dimension < 3 and shape[dimension] == 1


def _resize(given: Mapping[str, Any], sizes: Mapping[str, int]) -> dict[str, Any]:
    """A builder's arguments with another batch or other sequence lengths."""
    if "seq_len" in sizes:
        sizes = {**sizes, "q_len": sizes["seq_len"], "kv_len": sizes["seq_len"]}
    result = dict(given)
    if "q" in result:
        for name, like in (("k", "q"), ("v", "k")):
            if result.get(name) is None:
                result[name] = result[like]
    if any(axis in sizes for axis in LENGTH_AXES) and any(f"{name}_strides" in result for name in "qkv"):
        raise ArgumentError("q_strides, k_strides and v_strides are fixed, so lengths cannot be swept or bucketed")
    for name, shape in result.items():
        for axis, dimension in _RESIZED.get(name, {}).items() if isinstance(shape, list) else ():
            if axis in sizes and len(shape) > dimension and not _is_shared(name, shape, dimension):
                result[name] = shape = [*shape[:dimension], sizes[axis], *shape[dimension + 1 :]]
    return result
