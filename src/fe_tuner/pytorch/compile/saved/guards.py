"""Dynamo's guards for saved code, which tell whether it may serve a call.

PyTorch's own precompilation drops every guard on a global or on an object's identity, such as which function a module
holds. Here all of them are built again, on the live model. They then expect whatever they found, so their words are
first compared with the words that they had when the code was saved.
"""

import dataclasses
import difflib
import functools
import itertools
import json
import pickle
import re
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ... import private
from .identities import identity, names_in, without_addresses

Scope = dict[str, Any]

_ID = re.compile(r"(___check_(?:type|obj)_id\(.*), (\d+)\)(?:, type=.*)?", re.DOTALL)
# Compiled code takes tensors from inference mode like any others, and a dictionary's version is a mere counter.
_IRRELEVANT = re.compile(r", (?:ADInplaceOrView|Autograd\w+)(?=[,)])|(?<=___dict_version\().*\) == \d+")
_SWITCHES, _NOT_THE_CODES_CONCERN = "___check_global_state", ("num_threads",)
_MOST_COMPARED = 200
_HINT = re.compile(r"\s+\(HINT: .*", re.DOTALL)
_REQUIRES_GRAD = re.compile(r"(?<=\bdevice=)(\w+), requires_grad=\w+")


class Unfit(Exception):
    """The saved code must not serve this call. The message says what differs."""


class Pickler(pickle.Pickler):
    """Pickles the sources of guards too, of which PyTorch 2.11 fails at some."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, private.saving().Source):
            return NotImplemented
        return type(value), tuple(getattr(value, field.name) for field in dataclasses.fields(value) if field.init)


class Guards(NamedTuple):
    """Dynamo's guards, with none of the objects that they are about."""

    state: Any
    guards: list[tuple[Any, Any]]  # each one's source, and the method that builds it
    shapes: Any
    methods: frozenset[str]
    words: frozenset[str] = frozenset()

    @classmethod
    def of(cls, captured: Any, entry: types.CodeType, others: list[Any]) -> "Guards":
        """`others` are the guards that AOTAutograd has added."""
        state, shapes = captured.output_graph.dump_guards_state(), _manager()(entry, captured.output_graph, save=True)
        guards = [(guard.originating_source, _unbound(guard.create_fn)) for guard in state.guards]
        sizes = {
            source: {name: private.saving().concrete(values) for name, values in geometry.items()}
            for source, geometry in state.input_source_to_sizes_strides.items()
        }
        fields: dict[str, Any] = {"local_scope": {}, "global_scope": {}, "input_source_to_sizes_strides": sizes}
        fields |= {"global_state_guard": None, "skip_guards_check": True, private.AOT_GUARDS: others}
        state = dataclasses.replace(state, **fields, **{private.GUARDS: None})
        return cls(state, guards, shapes.shape_code_parts, names_in(captured.traced_code))

    def with_words(self, entry: types.CodeType, local: Scope, names: Scope) -> "Guards":
        return self._replace(words=self._built(entry, local, names)[1])

    def check_for(self, entry: types.CodeType, local: Scope, names: Scope) -> Any:
        """The guards on these objects, with the methods `check` and `check_verbose`. Raises Unfit."""
        try:
            manager, words = self._built(entry, local, names)
        except (AttributeError, LookupError, TypeError, AssertionError) as error:
            raise Unfit(f"the model lacks something that the code reads ({type(error).__name__}: {error})") from None
        if words != self.words:
            raise Unfit(_difference(self.words - words, words - self.words))
        return manager

    def _built(self, entry: types.CodeType, local: Scope, names: Scope) -> tuple[Any, frozenset[str]]:
        dynamo = private.saving()
        switches = dynamo.GlobalStateGuard()
        fields = {"local_scope": local, "global_scope": names, "global_state_guard": switches}
        guards = dynamo.GuardsSet(dynamo.OrderedSet(itertools.starmap(dynamo.Guard, self.guards)))
        state = dataclasses.replace(self.state, **fields, **{private.GUARDS: guards})
        built = _manager()(entry, dynamo.OutputGraphCommon(state), shapes=self.shapes)
        named = functools.cache(lambda number: identity(built.objects[number], self.methods))
        words = {_portable(part, named) for part in _parts(built.guard_manager.root) if not part.startswith(_SWITCHES)}
        if "requires_grad" not in self.methods:  # the code records no gradient, so only the model could care
            words = {_REQUIRES_GRAD.sub(r"\1", each) for each in words}
        words |= {f"{path or 'the model'} has {hooks}" for path, hooks in private.forward_hooks(local["module"])}
        settings = json.loads(switches.__getstate__())
        words |= {f"{name} == {value}" for name, value in settings.items() if name not in _NOT_THE_CODES_CONCERN}
        return built.guard_manager, frozenset(words)


@functools.cache
def _manager() -> Any:
    class Manager(private.saving().CheckFunctionManager):  # type: ignore[misc]
        """Remembers the object behind each id that a guard checks, and pickles nothing."""

        def __init__(self, entry: types.CodeType, output: Any, save: bool = False, shapes: Any = None) -> None:
            self.objects: dict[int, Any] = {}
            super().__init__(entry, output, save_guards=save, shape_code_parts=shapes)

        def id_ref(self, value: Any, name: str) -> int:
            self.objects[id(value)] = value
            return super().id_ref(value, name)

        def serialize_guards(self, *arguments: Any) -> bytes:
            return b""

    return Manager


def _unbound(create: Any) -> Any:
    """A guard's method, without the tensor that it may hold. It then reads that from its source."""
    if isinstance(create, functools.partial) and create.func.__name__ == "TENSOR_MATCH":
        return create.func
    return create


def _parts(manager: Any) -> Iterator[str]:
    for guard in manager.get_leaf_guards():
        yield from map(str.strip, guard.verbose_code_parts())
    children = manager.get_child_managers()
    if hasattr(manager, "get_key_value_managers"):
        children = [each for pair in manager.get_key_value_managers().values() for each in pair if each]
    for child in children:
        yield from _parts(child)


def _portable(part: str, named: Callable[[int], str]) -> str:
    part = _HINT.sub("", part)
    if found := _ID.fullmatch(part):
        return f"{found[1]}, {named(int(found[2]))})"
    return _IRRELEVANT.sub("", without_addresses(part))


def _difference(saved: frozenset[str], found: frozenset[str]) -> str:
    """The shortest of the words that no longer hold, and what has taken its place."""
    before = min(saved, key=lambda words: (len(words), words), default="")
    alike = difflib.get_close_matches(before, sorted(found, key=len)[:_MOST_COMPARED], 1, cutoff=0)
    now = alike[0] if alike else ""
    if before and now:
        return f"it was saved for {before}, and now {now}"
    return f"it was saved for {before}" if before else f"now {now}"
