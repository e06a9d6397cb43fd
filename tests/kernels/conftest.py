import interpreted
import numpy as np
import pytest
from definitions import evaluate, solved

from fe_tuner.ops.references import reference


@pytest.fixture(scope="module")
def run():
    pytest.importorskip("triton")
    with interpreted.process() as process:
        yield lambda graph, program, arrays: process.submit(interpreted.run_program, program, graph, arrays).result()


@pytest.fixture(scope="module")
def assert_right(run):
    def against_the_definition_and_the_reference(graph, program):
        memory = solved(graph)
        for tensor in graph.inputs:
            memory.arrays[tensor.name] = (
                memory.arrays[tensor.name].astype(interpreted.TYPES[tensor.dtype]).astype(float)
            )
        wanted = evaluate(graph, memory.arrays)
        memory.arrays |= run(graph, program, memory.arrays)
        error = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 5e-4}[graph.dtype]
        for name, values in wanted.items():
            # A form rounds its inner result, so its error follows the largest values.
            spread = np.abs(values).max() if len(program.steps) > 1 and "norm" not in graph.op else 0
            found = memory.arrays[name]
            np.testing.assert_allclose(found, values, error, error * max(1, spread), err_msg=f"{program}: {graph}")
        for expected in reference(graph, memory, False):
            assert expected.error(memory) <= expected.tolerance, f"{expected.tensor.name}, {program}: {graph}"

    return against_the_definition_and_the_reference


@pytest.fixture
def wide_offsets(monkeypatch):
    """Small tensors get the offsets of 64 bits that huge ones need."""
    monkeypatch.setattr("fe_tuner.ops.triton_kernel._FEWEST_WIDE", 0)
