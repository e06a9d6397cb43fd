"""Runs a program of our own kernels on the CPU, under the address sanitizer, in float32 or bfloat16."""

import functools
import shutil
import subprocess
from pathlib import Path

import interpreted
import ml_dtypes
import numpy as np
import pytest
from definitions import evaluate, solved

from fe_tuner.ops.attention.passes import write_forward
from fe_tuner.ops.references import reference
from fe_tuner.program import CudnnStep

FLAGS = [
    "-std=c++20",
    "-w",
    "-fsanitize=address,alignment",
    "-fno-sanitize-recover",
    "-include",
    Path(__file__).with_name("on_the_cpu.h"),
]
TYPES = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16, "int32": np.int32, "bool": np.bool_}
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
interpreter = functools.cache(interpreted.process)


def run_on_the_cpu(program, graph, arrays, folder):
    sizes = {tensor.name: tensor.nbytes for tensor in graph.inputs + graph.outputs} | dict(program.temporaries)
    for name, size in sizes.items():
        np.full(size, 0xFF, np.uint8).tofile(folder / name)

    def view(tensor, operand=None):
        name, _, offset = (operand or tensor.name).partition("+")
        memory, strides = np.memmap(folder / name, np.uint8), [tensor.itemsize * step for step in tensor.strides]
        return np.ndarray(tensor.shape, TYPES[tensor.dtype], memory, int(offset or 0), strides)

    for tensor in graph.inputs:
        view(tensor)[...] = arrays[tensor.name]
    for kernel in program.steps:
        if isinstance(kernel, CudnnStep):  # a matrix product
            a, b, c = map(view, kernel.graph.inputs + kernel.graph.outputs, kernel.operands)
            c[...] = a.astype(np.float64) @ b.astype(np.float64)
            continue
        if kernel.language == "triton":  # a form's copies
            buffers = {name: np.fromfile(folder / name, np.uint8) for name in kernel.operands}
            for name, memory in interpreter().submit(interpreted.run, kernel, buffers).result().items():
                memory.tofile(folder / name)
            continue
        places = [(name, offset or 0) for name, _, offset in (operand.partition("+") for operand in kernel.operands)]
        opened = "".join(f'Operand o{n}("{name}", {sizes[name]}, {at});' for n, (name, at) in enumerate(places))
        call = f"{kernel.name}({', '.join(f'o{n}' for n in range(len(kernel.operands)))})"
        launch = f"launch({kernel.blocks}, {kernel.threads}, {kernel.shared_bytes}, [&] {{ {call}; }});"
        main = f"const int PER_REGISTER = {4 // graph.inputs[0].itemsize}; int main() {{ {opened} {launch} }}"
        (folder / "kernel.cpp").write_text(f"{kernel.source} {main}")
        subprocess.run(["g++", *FLAGS, "kernel.cpp", "-o", "kernel"], cwd=folder, check=True)
        subprocess.run(["./kernel"], cwd=folder, check=True, env={"ASAN_OPTIONS": "detect_leaks=0"})
    return {tensor.name: view(tensor).astype(np.float64) for tensor in graph.outputs}


def assert_right_on_the_cpu(program, graph, folder, hard=False, **inputs):
    """Against the operation's definition, and by the check that a search makes."""
    memory, tf32 = solved(graph, hard, **inputs), any(kernel.tf32 for kernel in program.kernels)

    def round_inputs():
        for tensor in graph.inputs:
            array = memory.arrays[tensor.name]
            memory.arrays[tensor.name] = (array > 0 if tensor.dtype == "bool" else array).astype(TYPES[tensor.dtype])
            memory.arrays[tensor.name] = memory.arrays[tensor.name].astype(np.float64)

    round_inputs()
    if graph.op == "sdpa_backward":
        write_forward(graph, memory)
        round_inputs()
    wanted = evaluate(graph, memory.arrays)
    memory.arrays |= run_on_the_cpu(program, graph, memory.arrays, folder)
    error = 3e-2 if graph.dtype == "bfloat16" else 1e-2 if tf32 else 2e-4
    for name, values in {} if hard else wanted.items():
        np.testing.assert_allclose(memory.arrays[name], values, error, error, err_msg=f"{name}, {program}: {graph}")
    for expected in reference(graph, memory, tf32):
        assert expected.error(memory) <= expected.tolerance, f"{expected.tensor.name}, {program}: {graph}"
