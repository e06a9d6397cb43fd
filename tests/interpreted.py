"""Runs a Triton kernel on the CPU, with the arguments that a launch on the GPU would give it."""

import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import ml_dtypes
import numpy as np
from definitions import evaluate

from fe_tuner.gpu.runtime.triton_compiler import function_and_constants
from fe_tuner.program import CudnnStep

TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "float32": np.float32, "int32": np.int32}
_GUARD, _PATTERN = 4096, 0xA5


def _interpret():
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter

    cast = interpreter.InterpreterBuilder.cast_impl

    def cast_as_a_gpu_does(builder, source, target):
        """The interpreter cuts digits off on the way to bfloat16, where a GPU rounds to the nearest."""
        if (source.dtype.scalar, target.scalar) == (tl.float32, tl.bfloat16):
            return interpreter.TensorHandle(source.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
        return cast(builder, source, target)

    interpreter.InterpreterBuilder.cast_impl = cast_as_a_gpu_does


def process():
    """A process for `run`. Triton takes up its interpreter when it is imported, and then compiles nothing."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _interpret)


def as_bytes(tensor, values):
    memory = np.full(tensor.nbytes, 0xFF, np.uint8)
    view(tensor, memory)[...] = values
    return memory


def view(tensor, memory):
    return np.ndarray(tensor.shape, TYPES[tensor.dtype], memory, 0, [tensor.itemsize * step for step in tensor.strides])


def run(kernel, buffers):
    """Takes and returns the bytes of each buffer, by name."""
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    source = json.loads(kernel.source)
    function, constants = function_and_constants(source)
    guarded = {name: np.pad(memory, _GUARD, constant_values=_PATTERN) for name, memory in buffers.items()}
    words = iter([*(guarded[name].ctypes.data + _GUARD for name in kernel.operands), *kernel.arguments])

    def argument(kind):
        if isinstance(kind, list):
            return tuple(map(argument, kind))
        own, word = tl.str_to_ty(kind, None), {"i32": np.int32, "i64": np.int64}.get(kind, np.uint64)
        return tl.tensor(TensorHandle(np.array([next(words)], word), own), own)

    arguments = {name: argument(source["types"][name]) for name in function.arg_names if name in source["types"]}
    with np.errstate(all="ignore"):
        function[(kernel.blocks,)](**arguments, **constants, STARTS_EARLY=False)
    assert all({*memory[:_GUARD], *memory[-_GUARD:]} == {_PATTERN} for memory in guarded.values()), "it overran"
    return {name: memory[_GUARD:-_GUARD] for name, memory in guarded.items()}


def run_program(program, graph, arrays):
    """Takes the inputs and returns the outputs, by name. A step of cuDNN's is computed by its definition."""
    sizes = {tensor.name: tensor.nbytes for tensor in graph.outputs} | dict(program.temporaries)
    buffers = {name: np.full(size, 0xFF, np.uint8) for name, size in sizes.items()}
    buffers |= {tensor.name: as_bytes(tensor, arrays[tensor.name]) for tensor in graph.inputs}
    for step in (program.all_steps[place] for place in program.running_order):
        if isinstance(step, CudnnStep):
            tensors = step.graph.inputs + step.graph.outputs
            views = {tensor.name: view(tensor, buffers[name]) for tensor, name in zip(tensors, step.operands)}
            inputs = {tensor.name: views[tensor.name].astype(float) for tensor in step.graph.inputs}
            for name, values in evaluate(step.graph, inputs).items():
                views[name][...] = values
        else:
            buffers = run(step, buffers)
    results = {tensor.name: view(tensor, buffers[tensor.name]) for tensor in graph.outputs}
    for tensor in graph.outputs:
        assert (as_bytes(tensor, results[tensor.name]) == buffers[tensor.name]).all(), "it wrote in the gaps"
    return {name: values.astype(float) for name, values in results.items()}
