"""Adds to Triton's interpreter what the products need: bfloat16 and TF32, and a model of the Gluon that they use.

The model runs a kernel's own source, but knows nothing of layouts, threads or barriers. Shared memory starts as NaN.
A copy spoils its target at once and lands only when it is awaited, and a product reads only when it is awaited.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from types import ModuleType, SimpleNamespace

import interpreted
import ml_dtypes
import numpy as np


def process():
    """A process for `interpreted.run`."""
    return ProcessPoolExecutor(1, get_context("spawn"), _prepare)


def _prepare():
    interpreted._interpret()
    import triton.language as tl
    from triton.runtime import interpreter

    def dot(builder, a, b, sums, *_):
        a, b = (_tf32(each.data) if each.data.dtype == np.float32 else _numbers(each) for each in (a, b))
        return interpreter.TensorHandle(a @ b + sums.data, sums.dtype.scalar)

    def patch_tensor(tensor, scope):  # NumPy 2.4 no longer takes an array of one element for a loop's bound
        patch_others(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    def splat(builder, target, scalar):  # a comparison of scalars keeps their type, and would spread as numbers
        own = interpreter.TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar
        return splat_others(builder, target, own)

    splat_others, interpreter.InterpreterBuilder.create_splat = interpreter.InterpreterBuilder.create_splat, splat
    patch_others, interpreter._patch_lang_tensor = interpreter._patch_lang_tensor, patch_tensor
    interpreter.InterpreterBuilder.create_dot = dot
    _model_gluon()


def _tf32(values):
    return (np.ascontiguousarray(values).view(np.int32) & -0x2000).view(np.float32)


def _numbers(handle):
    return (handle.data.view(ml_dtypes.bfloat16) if handle.data.dtype == np.uint16 else handle.data).astype(np.float32)


class Shared:
    """A view of shared memory, which may not reach outside the view that it comes from."""

    dtype = layout = None

    def __init__(self, values):
        self.values, self.shape = values, values.shape

    def index(self, place):
        return Shared(self.slice(range(len(self.values))[place], 1).values[0])

    def slice(self, first, count):
        assert 0 <= first <= len(self.values) - count
        return Shared(self.values[first : first + count])

    def reinterpret(self, dtype, shape, layout):
        return Shared(self.values.reshape(shape))

    def permute(self, order):
        return Shared(self.values.transpose(order))


def _model_gluon():
    import triton
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    batches, copies = [], []

    def allocate(dtype, shape, layout):
        copies.clear()
        batches.clear()
        return Shared(np.full(shape, np.nan, np.float32))

    def start_copy(to, pointers, wanted):
        assert list(to.shape) == list(pointers.shape)
        to.values[...] = np.nan
        copies.append((to, _numbers(tl.load(pointers, wanted, 0.0).handle)))

    def commit():
        batches.append(copies.copy())
        copies.clear()

    def await_copies(left):
        while len(batches) > left:
            for to, values in batches.pop(0):
                to.values[...] = values

    def start_product(a, b, sums, is_async):
        return [*(sums if isinstance(sums, list) else [sums]), (a, b)]

    def await_products(left, pending):
        [[sums, *products]] = pending
        total = sums.handle.data + sum(a.values @ b.values for a, b in products)
        return tl.tensor(TensorHandle(total, tl.float32), sums.type)

    def module(name, **members):
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(members)
        return sys.modules[name]

    name, layouts = (
        "triton.experimental.gluon",
        "Blocked DistributedLinear NVMMADistributed NVMMAShared SharedLinear Slice SwizzledShared",
    )
    language = module(
        f"{name}.language",
        **{f"{layout}Layout": type(layout, (), {"__init__": lambda *_: None}) for layout in layouts.split()},
        __getattr__=lambda member: getattr(tl, member),
        shared_memory_descriptor=Shared,
        allocate_shared_memory=allocate,
        arange=lambda start, end, layout: tl.arange(start, end),
        zeros=lambda shape, dtype, layout: tl.full(shape, 0, dtype),
        convert_layout=lambda values, layout, assert_trivial: values,
        num_warps=lambda: 4,
        barrier=lambda: None,
    )
    hopper = module(
        f"{name}.language.nvidia.hopper",
        async_copy=SimpleNamespace(async_load=start_copy, commit_group=commit, wait_group=await_copies),
        fence_async_shared=lambda: None,
        warpgroup_mma=start_product,
        warpgroup_mma_wait=await_products,
    )
    module(f"{name}.language.nvidia", hopper=hopper)
    gluon = module(name, jit=triton.jit, constexpr_function=lambda function: lambda *_: None, language=language)
    module("triton.experimental", gluon=gluon)
