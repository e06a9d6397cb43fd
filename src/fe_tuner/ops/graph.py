"""What all operations have in common."""

import hashlib
import json
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, NamedTuple, Self

from ..gpu.system.loader import frontend
from ..gpu.system.versions import release
from .kernel import Kernel
from .tensor import DTYPES, Tensor

SAFE_COPY = "safe_"  # how the name of one starts


def digest(value: Any) -> str:
    """A digest of JSON data that is the same in every process."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def cudnn_type(cudnn: Any, dtype: str) -> Any:
    return getattr(cudnn.data_type, DTYPES[dtype].cudnn_name)


class Need(NamedTuple):
    """The oldest GPU and cuDNN that have a feature."""

    feature: str
    capability: tuple[int, int] = (0, 0)
    cudnn: tuple[int, ...] = (0, 0)
    only_below: tuple[int, int] | None = None  # a compute capability from which on this need falls away

    def unmet(self, capability: str, cudnn: str) -> str | None:
        if self.only_below and release(capability) >= self.only_below:
            return None
        for wanted, found, what in ((self.capability, capability, "compute capability"), (self.cudnn, cudnn, "cuDNN")):
            if release(found) < wanted:
                return f"{self.feature} needs {what} {'.'.join(map(str, wanted))} or later, and this is {found}"
        return None


class Computation(ABC):
    """Anything that can be tuned and stored: a builder's Graph, or the description of a user's pygraph."""

    op: str

    @property
    def has_hard_inputs(self) -> bool:
        return False

    @property
    @abstractmethod
    def inputs(self) -> tuple[Tensor, ...]: ...

    @property
    @abstractmethod
    def outputs(self) -> tuple[Tensor, ...]: ...

    @property
    @abstractmethod
    def problem(self) -> dict[str, Any]:
        """Everything that defines the computation, as JSON data."""

    @cached_property
    def key(self) -> str:
        return digest(self.problem)

    @property
    @abstractmethod
    def can_use_tf32(self) -> bool: ...

    @property
    def anonymous(self) -> Self:
        """The same computation without the names that a user gave to its operands. Searches and stored plans use it."""
        return self

    @property
    def has_weights(self) -> bool:
        return False

    @property
    def cudnn_inputs(self) -> tuple[Tensor, ...]:
        """What cuDNN reads: inputs, and temporaries that `first_kernels` fill."""
        return self.inputs

    @property
    def temporaries(self) -> tuple[Tensor, ...]:
        return ()

    @property
    def safe_copies(self) -> dict[str, Tensor]:
        """The temporaries that cuDNN reads in the place of some inputs, by those inputs' names."""
        return {}

    def first_kernels(self) -> tuple[Kernel, ...]:
        """What must run before cuDNN, whichever plan is chosen."""
        return ()

    def final_kernels(self) -> tuple[Kernel, ...]:
        """What must run after cuDNN, whichever plan is chosen."""
        return ()


class Graph(Computation):
    """An immutable description of one computation, made by a builder such as `conv` or `sdpa`."""

    dtype: str
    layout: str

    @property
    def tensor_names(self) -> tuple[str, ...]:
        """Those of its inputs, and then of its outputs."""
        return tuple(tensor.name for tensor in self.inputs + self.outputs)

    @property
    def plain(self) -> "Graph":
        """The graph with no prologue, slices or sums. Sources of candidates see only this."""
        return self

    @property
    def has_forms(self) -> bool:
        """If not, `forms=False` rules out none of its plans."""
        return True

    @property
    def compiles_every_plan(self) -> bool:
        """Whether cuDNN has no precompiled engine for it."""
        return True

    @property
    def can_use_tf32(self) -> bool:
        return self.dtype == "float32"

    @property
    def has_finite_results(self) -> bool:
        """Whether that is sure on the inputs that a search draws. A logarithm, for one, gives NaN for some."""
        return True

    @property
    def needs(self) -> list[Need]:
        return []

    def faulty_engines(self, capability: str, cudnn: str) -> dict[int, str]:
        """The engines that must not run it on such a GPU and cuDNN, each with the reason."""
        return {}

    @property
    @abstractmethod
    def arguments(self) -> dict[str, Any]:
        """The builder's arguments as JSON data. Defaults are left out, so that a new argument changes no key."""

    @abstractmethod
    def lower(self, cudnn: Any, pygraph: Any, inputs: dict[str, Any], deterministic: bool) -> list[Any]:
        """Add the operation to a pygraph, and return its output tensors."""

    @property
    @abstractmethod
    def product_sizes(self) -> tuple[int, int, int]:
        """The output's rows and columns, and the length of each sum, seen as a matrix product."""

    @property
    def multiplies(self) -> int:
        """The multiplications in its matrix products."""
        return 0

    @property
    def is_in_cudnn(self) -> bool:
        """If not, its first guess is a kernel of our own."""
        return True

    @property
    def form_settings(self) -> dict[str, Any]:
        """Fields that only an equivalent form sets, and no builder takes."""
        return {}

    def cudnn_geometry(self, tensor: Tensor) -> tuple[list[int], list[int]]:
        """The shape and strides by which cuDNN knows a tensor."""
        return list(tensor.shape), list(tensor.strides)

    @property
    def problem(self) -> dict[str, Any]:
        graph = self.anonymous
        tensors = {t.name: [list(t.shape), list(t.strides), t.dtype] for t in graph.inputs + graph.outputs}
        return {"op": self.op, "arguments": graph.arguments, "tensors": tensors}

    def to_cudnn(self, handle: Any = None, *, deterministic: bool = False, **settings: Any) -> Any:
        """Make a fresh `cudnn.pygraph`. Tensors carry their names, and uids from 1: inputs first, then outputs.

        `settings` are further arguments of `cudnn.pygraph`.
        """
        cudnn = frontend()
        types = {name: cudnn_type(cudnn, name) for name in DTYPES}
        pygraph = cudnn.pygraph(
            name=self.op,
            io_data_type=types[self.dtype],
            intermediate_data_type=types["float32"],
            compute_data_type=types["float32"],
            handle=handle,
            **settings,
        )
        inputs = {
            tensor.name: pygraph.tensor(*self.cudnn_geometry(tensor), types[tensor.dtype], name=tensor.name, uid=uid)
            for uid, tensor in enumerate(self.cudnn_inputs, 1)
        }
        results = self.lower(cudnn, pygraph, inputs, deterministic)
        for uid, (tensor, result) in enumerate(zip(self.outputs, results, strict=True), len(inputs) + 1):
            # cuDNN's own inference is wrong for grouped gradients, so nothing is left to it.
            shape, strides = self.cudnn_geometry(tensor)
            result.set_output(True).set_dim(shape).set_stride(strides).set_data_type(types[tensor.dtype])
            result.set_name(tensor.name).set_uid(uid)
        return pygraph

    def __repr__(self) -> str:
        return call_text(self.op, self.arguments | self.form_settings)


def call_text(op: str, arguments: dict[str, Any]) -> str:
    return f"{op}({', '.join(f'{name}={value!r}' for name, value in arguments.items())})"
