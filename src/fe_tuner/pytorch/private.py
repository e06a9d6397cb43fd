"""Every private name of PyTorch's that this package uses, by feature. A feature that lacks one gets None."""

import contextlib
import functools
import inspect
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from ..gpu.system.torch_private import find
from ..gpu.system.versions import release

DISLIKES_PADDING = "dislike_padding"  # a key of a node's meta, which Inductor reads
REPLICATE = "_replicate_for_data_parallel"  # the method by which nn.DataParallel copies a module
GUARDS, AOT_GUARDS = "_guards", "_aotautograd_guards"  # fields of the state of Dynamo's guards
_DEVICE_WAITS = ("_cuda_synchronize", "_accelerator_synchronizeDevice")
_MARK = re.compile(r"^_dynamo_.*(dynamic|unbacked)|^_has_dynamo_dim_marking")  # in the name of a tensor's attribute

version = operator.attrgetter("_version")  # how often PyTorch has changed a tensor in place
tensor_users = operator.methodcaller("_use_count")  # its references in C++, of which Python's object is one


def switches() -> Any:
    """The getters behind torch.backends, whose properties are slow to read at every call."""
    return find(
        "its switches are read more slowly",
        deterministic="_C:_get_deterministic_algorithms",
        cudnn_deterministic="_C:_get_cudnn_deterministic",
        cudnn_enabled="_C:_get_cudnn_enabled",
        cudnn_attention_enabled="_C:_get_cudnn_sdp_enabled",
        precision="_C:_get_fp32_precision_getter",
    )


def attention() -> Any:
    """Tells which of its kernels PyTorch would run for a call of attention."""
    return find("attention's result has its plan's strides", choice="_C:_VariableFunctions._fused_sdp_choice")


def trees() -> Any:
    """Takes nested arguments apart, and puts them together."""
    return find("no model can be saved", flatten="utils._pytree:tree_flatten", unflatten="utils._pytree:tree_unflatten")


def modes() -> Any:
    """Getters for the modes under which a call must stay with PyTorch, and Dynamo's quick check of tensors."""
    found = find(
        "every call stays with PyTorch",
        transforms_active="_C:_are_functorch_transforms_active",
        dispatch_modes="_C:_len_torch_dispatch_stack",
        tracing_state="_C:_get_tracing_state",
        saved_tensor_hooks="_C._autograd:_top_saved_tensors_default_hooks",
        forward_mode_is_on="_C:_is_fwd_grad_enabled",
        backward_pass="_C:_current_graph_task_id",
        TensorGuards="_C._dynamo.guards:TensorGuards",
        forward_ad="autograd:forward_ad",
        first_dual_level="autograd.forward_ad:_current_level",
    )
    if found:
        found.dual_level = functools.partial(getattr, found.forward_ad, "_current_level")
    return found


def dynamo() -> Any:
    """What routing a call needs while it is being compiled."""
    return find(
        "compiled calls stay with PyTorch",
        skip_module="_dynamo.trace_rules:add",
        FakeTensor="_subclasses.fake_tensor:FakeTensor",
        FunctionalTensor="_subclasses.functional_tensor:FunctionalTensor",
        with_symbolic_sizes="_dispatch.python:enable_python_dispatcher",
    )


def compiler() -> Any:
    """What the backend needs of Dynamo, AOTAutograd and Inductor."""
    return find(
        "the backend cannot run",
        compile_fx="_inductor.compile_fx:compile_fx",
        compile_inner="_inductor.compile_fx:compile_fx_inner",
        decompositions="_inductor.decomposition:select_decomp_table",
        lowerings="_inductor.lowering:lowerings",
        fallbacks="_inductor.lowering:fallbacks",
        assert_size_stride="_C._dynamo.guards:assert_size_stride",
        force_stride_order="_inductor.inductor_prims:force_stride_order",
        mode_options="_inductor:list_mode_options",
        config="_inductor.config",
        autograd_config="_functorch.config",
        dynamo_config="_dynamo.config",
        is_a_modules_own="_dynamo.source:is_from_unspecialized_param_buffer_source",
        tracer="_dynamo.symbolic_convert:InstructionTranslator.current_tx",
        partition="_functorch.partitioners:min_cut_rematerialization_partition",
        context="_guards:TracingContext.get",
        borrowed_storage="_C:_construct_storage_from_data_pointer",
    )


@functools.cache
def retracing() -> Any:
    """What compiling one of Dynamo's graphs a second time needs."""
    return find(
        "training is fused only at a function's first size, and inference only under no_grad",
        Steps="_dynamo.mutation_guard:GenerationTracker",
        first_step="_dynamo.mutation_guard:GenerationTracker.generation",
        CompileError="_dynamo.exc:TorchDynamoException",
        LimitError="_dynamo.exc:FailOnRecompileLimitHit",
        frames="_dynamo.eval_frame",
        first_stance="_dynamo.eval_frame:_stance.stance",
    )


def stance() -> str:
    """What `torch.compiler.set_stance` has set."""
    return retracing().frames._stance.stance


def take_back_a_step() -> None:
    """Undo in advance what calling a compiled function does to the count by which `reduce-overhead` tells steps."""
    retracing().Steps.generation -= 1


def addresses() -> Any:
    """Compares many tensors' addresses in one call. Only PyTorch's builds for a GPU have that."""
    if not torch.backends.cuda.is_built():
        return None
    return find("calls cost the host more", are_at="_C:_tensors_data_ptrs_at_indices_equal")


@functools.cache
def replaying() -> Any:
    """What replaying a region needs."""
    return find(
        "no compiled code is replayed as a CUDA graph",
        view="_C._dynamo.guards:_reinterpret_tensor",
        copy_each="_C:_VariableFunctions._foreach_copy_",
        extension="_C",
        keeps_graph="_C._autograd:_get_current_graph_task_keep_graph",
        mode_at="_C:_get_dispatch_stack_at",
        seeds="_inductor.inductor_prims:seeds",
        storage_count="_C:_storage_Use_Count",
    )


def storage_users(storage: torch.UntypedStorage) -> int:
    """How many tensors are on it."""
    return replaying().storage_count(storage._cdata) - 1


@functools.cache
def allocator() -> Any:
    """What `torch.cuda.caching_allocator_alloc` and its `delete` call. Only PyTorch's builds for a GPU have them."""
    prefix = "_C:_cuda_cudaCachingAllocator_raw"
    return find("no compiled code is replayed as a CUDA graph", allocate=f"{prefix}_alloc", free=f"{prefix}_delete")


def pooling() -> Any:
    """The operator by which Inductor makes max pooling's indices of the tap that each window chose."""
    return find(
        "max pooling's gradient is Inductor's",
        indices="_inductor.inductor_prims:_low_memory_max_pool_offsets_to_indices",
    )


def schema_of(operator: Any) -> Any:
    """None for anything but one of the dispatcher's operators."""
    return getattr(operator, "_schema", None)


def is_lowered(operator: Any) -> bool:
    """Whether Inductor has code of its own for the operator, and does not just call it."""
    return operator in compiler().lowerings and operator not in compiler().fallbacks


def only_checks_a_first_call() -> bool:
    """Whether the only dispatch mode is the one with which AOTAutograd looks for aliases in a graph's first call."""
    return modes().dispatch_modes() == 1 and type(replaying().mode_at(0)).__name__ == "_AnalyzeCustomOpInputOutputMode"


def returned_by_forward() -> int:
    """How many outputs of the forward pass that is being compiled go to its caller. The rest are only saved."""
    return compiler().context().fw_metadata.num_forward


@contextlib.contextmanager
def device_waits_through(wrapper: Callable[..., None]) -> Iterator[None]:
    """Make PyTorch's waits for a whole GPU, in every thread, call `wrapper(wait, *arguments)`."""
    names = vars(replaying().extension)
    waits = {name: names[name] for name in _DEVICE_WAITS if name in names}
    names.update({name: functools.partial(wrapper, wait) for name, wait in waits.items()})
    try:
        yield
    finally:
        names.update(waits)


def output_code() -> type:
    """The class of what AOTAutograd can store for a compiled graph."""
    return getattr(find("the backend cannot run", base="_inductor.output_code:OutputCode"), "base", object)


def partitioner() -> type:
    """The class of what cuts a joint graph into its forward and its backward pass."""
    found = find("the backend cannot run", base="_inductor.custom_graph_pass:CustomPartitionerFn")
    return getattr(found, "base", object)


def stored_code() -> Any:
    """What storing compiled code of our own needs. PyTorch has had that since 2.11."""
    if release(torch.__version__) < (2, 11):
        return None
    return find(
        "every process traces its models again",
        ByKey="_functorch._aot_autograd.aot_autograd_result:CompiledForward",
        InFull="_functorch._aot_autograd.aot_autograd_result:BundledCompiledForward",
        cache_dir="_inductor.runtime.cache_dir_utils:cache_dir",
        Bypass="_functorch._aot_autograd.autograd_cache:BypassAOTAutogradCache",
    )


def saving() -> Any:
    """What a saved model's code needs of Dynamo's precompilation."""
    return stored_code() and find(
        "a saved model holds only its plans",
        capture="_dynamo.convert_frame:fullgraph_capture",
        metrics="_dynamo.utils:get_metrics_context",
        timed="_dynamo.utils:dynamo_timed",
        mark_dynamic="_dynamo:maybe_mark_dynamic",
        Restart="_dynamo.exc:TensorifyScalarRestartAnalysis",
        forget_restarts="_dynamo.symbolic_convert:TensorifyState.clear",
        CompileError="_dynamo.exc:TorchDynamoException",
        TracingContext="_guards:TracingContext",
        tracing="_guards:tracing",
        Source="_guards:Source",
        Guard="_guards:Guard",
        GuardsSet="_guards:GuardsSet",
        CheckFunctionManager="_dynamo.guards:CheckFunctionManager",
        concrete="_dynamo.guards:convert_to_concrete_values",
        GlobalStateGuard="_C._dynamo.guards:GlobalStateGuard",
        OutputGraphCommon="_dynamo.output_graph:OutputGraphCommon",
        SerializedCode="_dynamo.package:SerializedCode",
        load_code="_functorch._aot_autograd.aot_autograd_result:deserialize_bundled_cache_entry",
        clear_caches="_inductor.utils:clear_caches",
        OrderedSet="utils._ordered_set:OrderedSet",
    )


def move_to_inductors_folder(compiled: Any) -> None:
    """Make stored code's Triton kernels look for their tuned configurations here, and not where they were compiled."""
    for stored in getattr(compiled._triton_bundle, "static_autotuners", ()):
        if stored.kernel.filename:
            stored.kernel.filename = str(Path(stored_code().cache_dir(), *Path(stored.kernel.filename).parts[-2:]))


def builtins_name(guards_state: Any) -> str:
    """The global under which Dynamo's guards look for Python's builtins."""
    return guards_state.name_of_builtins_dict_key_in_fglobals


def unlimited_compilations() -> Any:
    """A context in which Dynamo compiles each new call, where past its own limit it would run them eagerly."""
    return compiler().dynamo_config.patch(recompile_limit=1024)


def cache_key_of(compiled: Any) -> str | None:
    """The key under which Inductor has cached some compiled code."""
    return getattr(compiled, "_fx_graph_cache_key", None)


def source_of(placeholder: Any) -> Any:
    """Where Dynamo found an input of its graph. None if an earlier part of the graph computes it."""
    return getattr(placeholder, "_dynamo_source", None)


def has_marked_range(tensor: Any) -> bool:
    """Whether `mark_dynamic` has given one of its sizes bounds, within which Dynamo allows no guard."""
    return any((each.min, each.max) != (None, None) for each in getattr(tensor, "_dynamo_dynamic_range", ()))


@contextlib.contextmanager
def unmarked(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Hide the marks by which a program, or code for all sizes, asks Dynamo to let these tensors' sizes vary."""
    attributes = [vars(tensor) for tensor in tensors]
    marks = [(own, {name: own.pop(name) for name in [*own] if _MARK.search(name)}) for own in attributes]
    try:
        yield
    finally:
        for own, hidden in marks:
            own.update(hidden)


def traced_modules() -> list[torch.nn.Module]:
    """The modules that Dynamo has met in the graph that it is compiling."""
    try:
        return [each for each in compiler().tracer().output.side_effects.keepalive if isinstance(each, torch.nn.Module)]
    except AttributeError:  # the backend was called without Dynamo
        return []


def forward_hooks(model: Any) -> Iterator[tuple[str, str]]:
    """The path of each module that has hooks round its forward, and how many. Dynamo does not guard their absence."""
    for path, module in model.named_modules():
        if module._forward_pre_hooks or module._forward_hooks:
            yield path, f"{len(module._forward_pre_hooks)} hooks before it, and {len(module._forward_hooks)} after"


def boxed(function: Any) -> Any:
    """Mark a function, for AOTAutograd, as taking one list of arguments, which it may empty."""
    function._boxed_call = True
    return function


def uncompiled(model: Any) -> Any:
    """The module or function that `torch.compile` has wrapped, or else the model itself."""
    if inspect.isfunction(model):
        return getattr(model, "_torchdynamo_orig_callable", model)
    return getattr(model, "_orig_mod", model)


def inductor() -> Any:
    """What the operator's lowering needs."""
    return find(
        "compiled code calls plans through the dispatcher",
        FixedLayout="_inductor.ir:FixedLayout",
        ExternKernelAlloc="_inductor.ir:ExternKernelAlloc",
        MultiOutput="_inductor.ir:MultiOutput",
        MultiOutputLayout="_inductor.ir:MultiOutputLayout",
        realize="_inductor.ir:ExternKernel.realize_input",
        require_strides="_inductor.ir:ExternKernel.require_exact_strides",
        box="_inductor.ir:TensorBox.create",
        fallback="_inductor.lowering:fallback_handler",
        register="_inductor.lowering:register_lowering",
        extern_kernels="_inductor.select_algorithm:extern_kernels",
        state="_inductor.virtualized:V",
        last_passes="_inductor.fx_passes.post_grad:pass_patterns",
        on_pattern="_inductor.pattern_matcher:register_graph_pattern",
        Call="_inductor.pattern_matcher:CallFunctionVarArgs",
    )
