"""Describes a user's own `cudnn.pygraph` by its content, so that it can be keyed."""

import enum
from typing import Any

from ..errors import ArgumentError
from .graph import Computation
from .tensor import DTYPES, Role, Tensor

_DTYPE_NAMES = {dtype.cudnn_name: name for name, dtype in DTYPES.items()} | {"UINT32": "int32", "UINT8": "uint8"}
_TENSOR_ATTRIBUTES = (
    "dim",
    "stride",
    "is_virtual",
    "is_pass_by_value",
    "pass_by_value",
    "scalar_type",
    "reordering_type",
    "ragged_offset",
    "ragged_offset_multiplier",
    "alignment_value",
)
_UNKEYED_SETTINGS = ("name", "kernel_cache", "cuda_graph_retention")


class UserGraph(Computation):
    """A user's pygraph, described after planning, which settles the strides of its outputs.

    Tensors are numbered by first use, so names, uids and the order of declaration do not count.
    `own_filters` are note filters that fe_tuner added: they are restrictions, and not part of the problem.
    """

    op = "pygraph"

    def __init__(self, pygraph: Any, own_filters: frozenset[Any] = frozenset()) -> None:
        self.pygraph = pygraph
        self.unkeyable: list[str] = []  # what the key cannot capture
        self._numbers: dict[Any, int] = {}
        self._tensors: list[dict[str, Any]] = []
        nodes = [self._node(node) for node in pygraph.nodes]
        self._problem = {"op": self.op, "nodes": nodes, "tensors": self._tensors, **self._settings(own_filters)}

        produced = {tensor for node in pygraph.nodes for tensor in node.outputs.values()}
        self.uids: dict[str, int] = {}
        self._inputs: list[Tensor] = []
        self._outputs: list[Tensor] = []
        for tensor in self._numbers:
            if not tensor.is_virtual and tensor.pass_by_value is None:  # a scalar with a value needs no array
                name = tensor.name if tensor.name not in self.uids else f"{tensor.name} (uid {tensor.uid})"
                self.uids[name] = tensor.uid
                (self._outputs if tensor in produced else self._inputs).append(_describe(name, tensor))
        if not self._outputs:
            raise ArgumentError("the pygraph has no output: call set_output(True) on its result")

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(self._inputs)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(self._outputs)

    @property
    def problem(self) -> dict[str, Any]:
        return self._problem

    @property
    def can_use_tf32(self) -> bool:
        """Whether a product has float32 operands. A float32 bias or scale does not count."""
        return any(
            all(_dtype(tensor) == "float32" for tensor in node.inputs.values())
            for node in self.pygraph.nodes
            if node.node_type.name.startswith(("CONV", "MATMUL", "SDPA"))
        )

    def _node(self, node: Any) -> dict[str, Any]:
        where = f"node {node.name!r}"
        return {
            "type": node.node_type.name,
            "compute": self._plain(node.compute_data_type, where),
            **{part: self._plain(dict(getattr(node, part)), where) for part in ("inputs", "outputs", "params")},
        }

    def _settings(self, own_filters: frozenset[Any]) -> dict[str, Any]:
        pygraph = self.pygraph
        try:  # the frontend has no public way to read these back
            flags = {name: value for name, value in pygraph._cpp_graph_kwargs.items() if name not in _UNKEYED_SETTINGS}
            notes = {f"{kind} {note.name} {keep}" for kind, note, keep in set(pygraph._note_filters) - own_filters}
            filters = [sorted(notes), sorted(pygraph._barred_names), pygraph._workspace_limit]
        except AttributeError:
            self.unkeyable.append("this frontend's filters cannot be read")
            return {}
        flags |= {
            "replay_expected": pygraph.is_cuda_graph_replay_expected,
            "intermediate": pygraph.context.intermediate_data_type,
            "compute": pygraph.context.compute_data_type,
        }
        return {"flags": self._plain(flags, "the graph"), "filters": filters}

    def _plain(self, value: Any, where: str) -> Any:
        """The value as JSON data."""
        if isinstance(value, enum.Enum) or hasattr(type(value), "__members__"):
            return str(value.name)
        if value is None or isinstance(value, int | str):
            return value
        if isinstance(value, float):
            return float(value).hex()
        if isinstance(value, dict):
            given = sorted(name for name in value if value[name] is not None)
            return {name: self._plain(value[name], f"{name} of {where}") for name in given}
        if isinstance(value, list | tuple):
            return [self._plain(item, where) for item in value]
        if isinstance(value, slice):
            return ["slice", *self._plain([value.start, value.stop, value.step], where)]
        if hasattr(value, "ragged_offset"):
            return {"tensor": self._number(value)}
        if type(value).__module__ == "numpy" and value.ndim == 0:
            return self._plain(value.item(), where)
        if type(value).__module__ == "torch" and type(value).__name__ == "dtype":
            dtype = DTYPES.get(str(value).removeprefix("torch."))
            return dtype.cudnn_name if dtype else str(value)
        self.unkeyable.append(f"{where} is a {type(value).__name__}")
        return None

    def _number(self, tensor: Any) -> int:
        if tensor not in self._numbers:
            self._numbers[tensor] = len(self._tensors)
            description: dict[str, Any] = {}
            self._tensors.append(description)  # holds the place while a ragged offset is numbered
            attributes = {name: getattr(tensor, name) for name in _TENSOR_ATTRIBUTES}
            description |= self._plain(attributes | {"dtype": tensor.get_data_type()}, f"tensor {tensor.name!r}")
        return self._numbers[tensor]


def _dtype(tensor: Any) -> str | None:
    return _DTYPE_NAMES.get(getattr(tensor.get_data_type(), "name", ""))


def _describe(name: str, tensor: Any) -> Tensor:
    """The pygraph's tensor as ours. It is opaque if its bytes are not laid out as shape and strides suggest."""
    dtype = _dtype(tensor)
    opaque = dtype is None or tensor.ragged_offset is not None or tensor.reordering_type is not None
    role: Role = "scalar" if tensor.is_pass_by_value else "opaque" if opaque else "data"
    return Tensor(name, tuple(tensor.dim), tuple(tensor.stride), dtype or "uint8", role)
