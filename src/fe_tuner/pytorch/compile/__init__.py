"""`torch.compile(model, backend="fe_tuner")`: rewrites a model into tuned graphs, and leaves the rest to Inductor.

`prepare` works on Dynamo's graph. AOTAutograd then makes that a graph of ATen's operators with no mutation, in which
`rewrite` replaces the fusions that win, `constants` takes out what need run only once, and Inductor compiles the rest.
In training, `training` rewrites both passes at once, and `specializing` finds the sizes to do that for.
`replay` runs the result as one CUDA graph where it would wait for the host.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from ...errors import SetupError
from .. import private
from ..eager.interception import current
from ..lowering import NO_PADDING
from ..record.recorder import Recorder
from . import norm_operators, pooling, prepare, prepare_training, reflecting, rms_norm
from .attention import route_varying
from .batching import batch_preparations, batch_results
from .branching import run_weight_gradients_aside
from .caching import circumstances, past_the_cache, through_the_cache
from .code import Code
from .concatenations import share_buffers
from .constants import Hoisted, hoist_constants
from .decisions import Decision, journal
from .deferring import deferred, lacks_no_grad
from .eager_orders import keep_eagers_order_for_attentions_gradient, keep_eagers_order_for_random_numbers
from .folded import forget_constants
from .fusing import group_norm, layer_norm
from .fusing.convolution import merge_repeated_activations
from .fusing.pointwise import DERIVATIVES, KEPT_WHOLE
from .fusing.proposal import Context
from .fusing.upsampling import UPSAMPLE, upsampled
from .layouts import Moved, expecting, moved_inputs, restore_traced_strides, store_as_layers_do
from .nodes import decompose, has_streams, value
from .options import session_for
from .outputs import keep_strides_of_slices
from .rehearsal import recorded
from .replay.casts import Casts, defer_casts
from .replay.passes import Pair
from .replay.region import region_of
from .retracing import Compiled
from .rewrite import INFERENCE, rewrite
from .session import Session
from .specializing import specialized
from .training import Partitioner, rewrite_both_passes
from .weights import Kind, Weights, weights_among


def backend(
    module: fx.GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Compiled:
    """Compile one of Dynamo's graphs. The entry point `fe_tuner` names this, and docs/compile.md has the options."""
    return compile_in(module, inputs, *session_for(options or {}, mode))


def compile_in(module: fx.GraphModule, inputs: Sequence[Any], session: Session, config: dict[str, Any]) -> Compiled:
    """The backend, with a session and Inductor's settings in the place of its options."""
    as_it_is = functools.partial(compile_or_record, session=session, config=config)
    devices = {each.device for each in inputs if isinstance(each, torch.Tensor)}
    if not ((_is_recording() or any(map(session.takes, devices))) and prepare.trains(module)):
        return as_it_is(module, inputs)
    in_training = functools.partial(specialized, session=session, backend=as_it_is)
    return deferred(module, inputs, in_training) if lacks_no_grad(inputs) else in_training(module, inputs)


def _is_recording() -> bool:
    return isinstance(current.handler, Recorder) and not current.handler.is_paused


def compile_or_record(
    module: fx.GraphModule, inputs: Sequence[Any], session: Session, config: dict[str, Any]
) -> Compiled:
    # Dynamo guards on the modes that are on, so it uses a recording's code only in recordings.
    if _is_recording():
        return recorded(
            module, session, lambda rehearsal: compile_module(module, inputs, rehearsal, _rehearsed(inputs))
        )
    return compile_module(module, inputs, session, config)


backend.reset = forget_constants  # type: ignore[attr-defined]  # Dynamo calls it in torch.compiler.reset()


def _rehearsed(inputs: Sequence[Any]) -> dict[str, Any]:
    """Inductor's settings for a recording: no constant folding on the meta device, where it would remove all work."""
    return {"joint_graph_constant_folding": not any(getattr(each, "is_meta", False) for each in inputs)}


def compile_module(module: fx.GraphModule, inputs: Sequence[Any], session: Session, config: dict[str, Any]) -> Compiled:
    if not (inductor := private.compiler()):
        raise SetupError(f"the backend does not know PyTorch {torch.__version__}'s compiler. Use backend='inductor'")
    tensors = [each for each in (*module.parameters(), *inputs) if isinstance(each, torch.Tensor)]
    if not any(session.takes(tensor.device) for tensor in tensors):
        return inductor.compile_fx(module, inputs, config_patches=config)
    session.watch(private.traced_modules())
    config = NO_PADDING | config
    prepare.keep_alphas(module)
    trains = prepare.trains(module)
    varying = [] if trains else route_varying(module, session)
    rms_norm.expose_rms_norms(module)
    prepare.route_attention(module, session.router.name)
    with inductor.config.patch(config):  # the table follows fallback_random
        table = inductor.decompositions() | {UPSAMPLE: upsampled} | norm_operators.DECOMPOSITIONS
    table |= rms_norm.DECOMPOSITIONS | reflecting.decompositions(table)
    in_training = (*DERIVATIVES, *norm_operators.DECOMPOSITIONS, *pooling.TARGETS, *layer_norm.GRADIENTS)
    whole = in_training if trains else (*group_norm.TARGETS, UPSAMPLE)
    kept = {operator for operator in (*KEPT_WHOLE, *layer_norm.TARGETS, *whole) if operator in table}
    given = weights_among(module, inputs, session.constant_weights and not trains)
    others = {operator: function for operator, function in table.items() if operator not in kept}
    if trains:
        session.fixed_sizes.note_or_exclude(module, inputs)
        prepare_training.expose_norms(module)
        prepare_training.merge_upsampling(module)
        passes = _BothPasses(session, given, table, kept)
        own = config.get("custom_partitioner_fn", inductor.config.custom_partitioner_fn)
        config |= {"custom_partitioner_fn": Partitioner(passes.rewrite, own)}
        return past_the_cache(lambda _: inductor.compile_fx(module, inputs, passes.compile, config, others))

    prepare.expose_patterns(module)

    def compile_with(more: dict[str, Any]) -> Compiled:
        with journal(session) as decisions:
            decisions += varying
            finish = functools.partial(_compile_aten, session, decisions, given, table, kept)
            return inductor.compile_fx(module, inputs, finish, config | {"freezing": False} | more, others)

    # A backward pass is compiled later, when our settings are no longer in force.
    if private.stored_code() and not (torch.is_grad_enabled() and any(each.requires_grad for each in tensors)):
        return through_the_cache(compile_with, session, circumstances(module, session, given))
    return past_the_cache(compile_with)


def _compile_aten(
    session: Session,
    decisions: list[Decision],
    given: list[Kind | None],
    table: dict[Any, Any],
    kept: set[Any],
    module: fx.GraphModule,
    inputs: Sequence[Any],
    **settings: Any,
) -> Compiled:
    """Rewrite one of AOTAutograd's graphs, and compile the result with Inductor."""
    inductor, weights = private.compiler(), Weights(module.graph, given)
    context = Context(weights, session.constant_weights)
    prepares_weights = settings.get("is_inference") and session.prepares_weights
    with torch.no_grad():
        if settings.get("is_inference"):
            merge_repeated_activations(module.graph)
            share_buffers(module.graph, weights, session.takes)
        has_layers = settings.get("is_inference") and rewrite(module.graph, session, context, INFERENCE, decisions)
        _decompose(module, table, kept)
        if has_layers:
            keep_strides_of_slices(module.graph)
        if has_layers and inductor.config.fallback_random:
            keep_eagers_order_for_random_numbers(module.graph)
        if prepares_weights and not session.constant_weights:
            batch_preparations(module.graph, Weights(module.graph, given))  # anew, as no layer's result is a weight

    hoisted = hoist_constants(module.graph, weights) if prepares_weights and session.constant_weights else None
    # Among our layers, a convolution that stays with Inductor must be channels last too.
    config = {"force_layout_optimization": True} if has_layers else {}
    if hoisted:
        inputs = hoisted.new_inputs(module.graph, inputs)
        settings["static_input_idxs"] = hoisted.new_places(settings["static_input_idxs"])
        config |= {"size_asserts": False} if hoisted.checks else {}
    return _finish(session, decisions, hoisted, config, module, inputs, **settings)


def _decompose(module: fx.GraphModule, table: dict[Any, Any], kept: set[Any]) -> None:
    """Inductor refuses operators that it has decompositions for, including those that a rewrite has added."""
    decompose(module, kept | (table.keys() - private.compiler().lowerings.keys()), table)


class _BothPasses:
    """Compiles a graph of training. AOTAutograd calls `rewrite` on the joint graph, and `compile` on each pass."""

    def __init__(self, session: Session, given: list[Kind | None], table: dict[Any, Any], kept: set[Any]) -> None:
        self._session, self._given, self._table, self._kept, self._has_layers = session, given, table, kept, False
        self._pair = Pair()

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def rewrite(self, module: fx.GraphModule) -> None:
        self._has_layers |= rewrite_both_passes(module.graph, self._session)
        _decompose(module, self._table, self._kept)

    def compile(self, module: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Compiled:
        if settings.get("is_inference"):  # as a reentrant checkpoint's first pass is
            self.rewrite(module)
        pooling.expand_gradients(module)
        keep_eagers_order_for_attentions_gradient(module.graph)
        is_backward = settings.get("is_backward", False)
        casts = defer_casts(module.graph) if is_backward and self._may_replay(inputs) else ()
        if not self._has_layers:
            return _finish(self._session, [], None, {}, module, inputs, None, self._pair, casts, **settings)
        moved = moved_inputs(module.graph, inputs) if is_backward else {}
        self._lay_out(module.graph, moved, _returned(settings), is_backward)
        config = {"force_layout_optimization": True}
        if is_backward and self._session.prepares_weights and run_weight_gradients_aside(module.graph):
            config["reorder_for_peak_memory"] = False  # which would put each end next to its beginning
        return _finish(self._session, [], None, config, module, inputs, moved, self._pair, casts, **settings)

    def _may_replay(self, inputs: Sequence[Any]) -> bool:
        on_a_gpu = any(getattr(each, "is_cuda", False) for each in inputs)
        return on_a_gpu and self._session.cuda_graphs and bool(private.replaying())

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def _lay_out(self, graph: fx.Graph, moved: Moved, returned: int | None, is_backward: bool) -> None:
        keep_strides_of_slices(graph, returned)
        if private.compiler().config.fallback_random:
            keep_eagers_order_for_random_numbers(graph)
        if self._session.prepares_weights:
            batch_preparations(graph, Weights(graph, [] if is_backward else self._given))
            batch_results(graph)
            if private.inductor():
                if not has_streams(graph):
                    store_as_layers_do(graph, returned)
                restore_traced_strides(graph, moved)


def _returned(settings: Mapping[str, Any]) -> int | None:
    """How many outputs go to the caller, if the graph is a forward pass that saves the rest."""
    return None if settings.get("is_backward") or settings.get("is_inference") else private.returned_by_forward()


def _finish(
    session: Session,
    decisions: list[Decision],
    hoisted: Hoisted | None,
    config: dict[str, Any],
    module: fx.GraphModule,
    inputs: Sequence[Any],
    moved: Moved | None = None,
    pair: Pair | None = None,
    casts: Casts = (),
    **settings: Any,
) -> Compiled:
    """Compile one of AOTAutograd's graphs with Inductor, to be replayed where that pays."""
    inductor, region = private.compiler(), None
    # Inductor can only cache a graph that is compiled with its own table of decompositions.
    settings.pop("get_decomp_fn", None)
    if private.replaying():
        returned, is_backward = _returned(settings), settings.get("is_backward", False)
        region = region_of(module.graph, settings.get("static_input_idxs") or (), returned, is_backward)
        region = region and region._replace(casts=casts)
        inputs = [*inputs, *map(value, module.graph.find_nodes(op="placeholder")[len(inputs) :])]
    module.recompile()
    # Bundling turns Inductor's own cache off, which must still serve the graphs that AOTAutograd cannot store.
    with inductor.config.patch(config), inductor.autograd_config.patch(bundled_autograd_cache=session.is_portable):
        compiled = session.compile_rest(module, inputs, **settings)
    return Code(expecting(moved, compiled) if moved else compiled, hoisted, region, decisions, session, pair)
