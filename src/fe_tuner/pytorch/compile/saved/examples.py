"""The calls that a model is saved for, and the sizes that vary among them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ....errors import ArgumentError
from ... import private
from ...aten import is_plain

_PLAIN = (bool, int, float, str, type(None))
_NEVER_VARY = (0, 1)  # PyTorch compiles these sizes in


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in private.trees().flatten(tuple(self))[0] if isinstance(leaf, torch.Tensor)]

    def copy(self) -> "Arguments":
        """With new tensors, which have the strides of the old."""
        leaves, structure = private.trees().flatten(tuple(self))
        copies = {id(leaf): _copy(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)}
        return Arguments(*private.trees().unflatten([copies.get(id(leaf), leaf) for leaf in leaves], structure))


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    if not (is_plain(tensor) and tensor.numel()):
        return tensor.detach().clone()
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    storage = tensor.detach().as_strided([span], [1]).clone().untyped_storage()
    return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())


def checked_examples(examples: Any) -> list[Arguments]:
    if not isinstance(examples, list | tuple) or not examples:
        raise ArgumentError("examples must be a list with at least one example, such as [(x,)]")
    return [_checked(example, f"examples[{number}]") for number, example in enumerate(examples)]


def _checked(example: Any, name: str) -> Arguments:
    if isinstance(example, tuple):
        return Arguments(tuple(example), {})
    if not isinstance(example, Mapping):
        wanted = "a tuple of arguments, such as (x,), or a dict of keyword arguments"
        raise ArgumentError(f"{name} must be {wanted}, not a {type(example).__name__}")
    kwargs = {key: value for key, value in example.items() if isinstance(key, str)}
    places = range(len(example) - len(kwargs))
    if not all(place in example for place in places):
        raise ArgumentError(f"{name} must have names for its keys, or 0, 1 and so on for arguments by position")
    return Arguments(tuple(example[place] for place in places), kwargs)


class Outline(NamedTuple):
    """The look of a call, which tells cheaply whether some code may be for it."""

    structure: str  # the nesting, the plain values, and each tensor's dtype and device
    shapes: tuple[tuple[int | None, ...], ...]  # None for a size that may vary

    @classmethod
    def of(cls, call: Arguments) -> "Outline":
        leaves, structure = private.trees().flatten(tuple(call))
        args, kwargs = private.trees().unflatten([_Word(_word(leaf)) for leaf in leaves], structure)
        words = ", ".join([*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())])
        return cls(words, tuple(tuple(leaf.shape) for leaf in leaves if isinstance(leaf, torch.Tensor)))

    def takes(self, other: "Outline") -> bool:
        if self.structure != other.structure:
            return False
        sizes = (each for pair in zip(self.shapes, other.shapes) for each in zip(*pair))
        return all(ours == theirs or (ours is None and theirs not in _NEVER_VARY) for ours, theirs in sizes)

    def __str__(self) -> str:
        sizes = ("any" if size is None else size for shape in self.shapes for size in shape)
        first, *rest = self.structure.split(_SIZE)
        return f"({first}{''.join(f'{size}{text}' for size, text in zip(sizes, rest))})"


_SIZE = "\0"  # stands for a size in a structure. No repr has one


class _Word(str):
    __repr__ = str.__str__


def _word(leaf: Any) -> str:
    if isinstance(leaf, torch.Tensor):
        return f"{str(leaf.dtype).removeprefix('torch.')}[{', '.join(_SIZE * leaf.ndim)}] on {leaf.device}"
    return repr(leaf) if isinstance(leaf, _PLAIN) else f"a {type(leaf).__name__}"


def with_varying_sizes(examples: Sequence[Arguments]) -> Iterator[tuple[Arguments, Outline]]:
    """Each example that differs from others in sizes alone, with an outline that leaves those open. Largest first."""
    outlines = list(map(Outline.of, examples))
    for example, own in sorted(zip(examples, outlines), key=lambda pair: -sum(t.numel() for t in pair[0].tensors())):
        alike = [other.shapes for other in outlines if other.structure == own.structure]
        shapes = tuple(
            tuple(size if size in _NEVER_VARY or len(set(sizes)) == 1 else None for size, *sizes in zip(shape, *others))
            for shape, *others in zip(own.shapes, *alike)
        )
        if shapes != own.shapes:
            yield example, own._replace(shapes=shapes)
