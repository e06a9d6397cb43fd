"""A model's compiled code for one kind of call: Dynamo's bytecode and guards, and the graph that the bytecode runs."""

import builtins
import contextlib
import importlib
import io
import pickle
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from ....errors import Error, first_line
from ... import private
from ...models import Model
from .. import compile_module
from ..code import loaded_decisions
from ..session import Session
from .examples import Arguments, Outline
from .guards import Guards, Pickler, Scope, Unfit

# AOTAutograd then returns code that can be serialized, unless the graph calls code whose changes nobody could see.
_STORED = dict.fromkeys(("bundled_autograd_cache", "force_autograd_cache", "enable_autograd_cache"), True)
_NO_COMPILERS = {"cpp_cache_precompile_headers": False, "compile_threads": 1}  # the kernels come compiled
_MOST_TRACES = 4


def _entry(module: Any, method: Any, args: Any, kwargs: Any) -> Any:
    return module(*args, **kwargs) if method is None else method(module, *args, **kwargs)


def scope_of(model: Model, args: Any, kwargs: Any) -> Scope:
    """The arguments of the function that is compiled, as its guards read them."""
    return {"module": model.module, "method": model.method, "args": args, "kwargs": kwargs}


class Variant(NamedTuple):
    bytecode: Any
    imports: dict[str, str]  # the module behind each of the bytecode's names
    guards: Guards
    graph_name: str
    graph: bytes

    def dumps(self) -> bytes:
        try:
            Pickler(file := io.BytesIO()).dump(self)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise Unfit(f"its code holds an object that cannot be pickled ({error})") from None
        return file.getvalue()

    def names(self) -> Scope:
        """The globals of the bytecode and its guards. Raises Unfit."""
        try:
            names: Scope = {alias: importlib.import_module(name) for alias, name in self.imports.items()}
        except ImportError as error:
            raise Unfit(f"it was saved with a module that is now missing ({error})") from None
        return names | dict.fromkeys(("__builtins__", private.builtins_name(self.guards.state)), vars(builtins))

    def check_for(self, scope: Scope) -> Any:
        """The guards, built on this model. Raises Unfit if it is not like the one that was saved."""
        return self.guards.check_for(_entry.__code__, scope, self.names())

    def function(self, session: Session, config: dict[str, Any]) -> Callable[..., Any]:
        """Load the code, with its layers on this session's plans. It takes what `scope_of` gives."""
        with loaded_decisions() as decisions, private.compiler().config.patch(config | _NO_COMPILERS):
            graph = private.saving().load_code(pickle.loads(self.graph))
        for decision in decisions:
            decision.adopt(session)
        code = private.saving().SerializedCode.to_code_object(self.bytecode)
        return types.FunctionType(code, self.names() | {self.graph_name: graph})


def compile_variant(
    model: Model, example: Arguments, outline: Outline, session: Session, config: dict[str, Any]
) -> Variant:
    """Trace the model as one graph, and compile that. Raises Unfit if the result cannot be saved."""
    dynamo = private.saving()
    try:
        for _ in range(_MOST_TRACES):
            # The compiler asks for another trace when it must fix a float's value, such as that of a NumPy scalar.
            with contextlib.suppress(dynamo.Restart):
                return _traced_variant(model, example, outline, session, config)
    finally:
        dynamo.forget_restarts()
    raise Unfit("the compiler keeps asking for another trace")


def _traced_variant(
    model: Model, example: Arguments, outline: Outline, session: Session, config: dict[str, Any]
) -> Variant:
    dynamo, marked = private.saving(), example.copy()
    for tensor, shape in zip(marked.tensors(), outline.shapes):
        dynamo.mark_dynamic(tensor, [axis for axis, size in enumerate(shape) if size is None])
    entry = types.FunctionType(_entry.__code__, {"__name__": __name__, "__builtins__": vars(builtins)})
    with (
        dynamo.metrics(),
        dynamo.timed("save"),
        private.compiler().dynamo_config.patch(automatic_dynamic_shapes=False),
    ):
        try:
            captured = dynamo.capture(entry, (model.module, model.method, *marked))
        except dynamo.CompileError as error:
            raise Unfit(f"Dynamo cannot trace it as one graph ({first_line(error)})") from None
        traced, given = captured.graph_capture_output, captured.backend_input
        if given is None:
            raise Unfit("it does nothing to a tensor")
        if given.graph_module.state_dict():
            raise Unfit("its graph holds tensors, such as those whose addresses are marked as static")
        context = dynamo.TracingContext(given.fake_mode)
        context.tensor_to_context = given.tensor_to_context
        with dynamo.tracing(context), private.compiler().autograd_config.patch(_STORED):
            try:
                compiled: Any = compile_module(
                    given.graph_module, given.example_inputs, session, config | {"fx_graph_cache": True}
                )
            except (dynamo.Restart, Error):
                raise
            except Exception as error:  # noqa: BLE001  torch.compile may break the graph there, or else raises it again
                raise Unfit(f"it cannot be compiled as one graph ({first_line(error)})") from None
        guards = Guards.of(traced, _entry.__code__, context.guards_context.aotautograd_guards)
    if not (stored := getattr(compiled, "serialize", None) and compiled.serialize()):
        raise Unfit("AOTAutograd cannot store its graph, as it cannot one with a function under allow_in_graph")
    bytecode = dynamo.SerializedCode.from_code_object(traced.bytecode)
    modules = {name: each.__name__ for name, each in entry.__globals__.items() if isinstance(each, types.ModuleType)}
    variant = Variant(bytecode, modules | traced.import_sources, guards, given.backend_id, pickle.dumps(stored))
    if missing := traced.get_runtime_env().external_refs - {*variant.names(), *vars(builtins), given.backend_id}:
        raise Unfit(f"its code needs {min(missing)}, which exists only in this process")
    guards = guards.with_words(_entry.__code__, scope_of(model, *example.copy()), variant.names())
    return variant._replace(guards=guards)
