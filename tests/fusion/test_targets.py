"""Every row of the table gives the same function on every target, and the check allows only what rounding explains."""

import math
from random import Random

import cards
import interpreted
import numpy as np
import pytest
from definitions import FUNCTIONS as DEFINITIONS
from definitions import evaluate, solved
from feature_cases import in_a_frame
from on_the_cpu import needs_compiler, run_on_the_cpu
from support import small_convolution

import fe_tuner
from fe_tuner.fusion.functions import FUNCTIONS, OPERATORS, Function
from fe_tuner.gpu.runtime.compiler import compile_kernel
from fe_tuner.ops.conv.mending import mending_kernel
from fe_tuner.ops.cuda_epilogue import fused_source
from fe_tuner.ops.differences import disputed
from fe_tuner.ops.kernel import Kernel
from fe_tuner.ops.references import gaps, reference
from fe_tuner.program import Program
from fe_tuner.workload.reader import read_workloads

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

CALLS = [
    f"y {name} b" if name in OPERATORS else f"{name}({', '.join('yby'[: len(row.parameters)])})"
    for name, row in FUNCTIONS.items()
]
CALLS += ["y ** 3", "y ** -2", "2 ** y", "b ** y", "maximum(b, y)", "minimum(b, y)"]
IN_FOURS = [CALLS[first : first + 4] for first in range(0, len(CALLS), 4)]  # which share a compilation
SIZES = [1e-6, 1e-3, 0.009, 0.03, 0.5, 1.0, 2.0, 2.9, 3.0, 5.5, 6.5, 19.0, 21.0, 80.0]
Y = np.array([0.0, *SIZES, *(-size for size in SIZES), math.nan], np.float32)
B = np.array([-2.0, 0.3, 3.0], np.float32)


def identity(calls):
    """A layer whose product is its input, and its inputs: every Y beside every B."""
    source = ", ".join(calls)
    operands = {"b": "channel"} if "b" in source.replace("abs", "") else {}
    graph = fe_tuner.conv((1, 3, len(Y)), (3, 1, 1), groups=3, dtype="float32", epilogue=source, operands=operands)
    return graph, {"x": np.tile(Y, (1, 3, 1)).astype(float), "w": np.ones((3, 1, 1)), "b": B.astype(float)}


def assert_is_the_definition(graph, arrays, found):
    for name, wanted in evaluate(graph, arrays).items():
        np.testing.assert_allclose(
            found[name].astype(np.float32), wanted.astype(np.float32), 2e-5, 1e-6, err_msg=f"{name} of {graph}"
        )
        assert np.isnan(found[name][..., -1]).all() or (np.isfinite(wanted[..., -1]).all() and "where" in repr(graph))


def test_each_function_has_a_definition_that_shares_nothing_with_the_table():
    assert DEFINITIONS.keys() == FUNCTIONS.keys() - OPERATORS.keys()


@pytest.mark.parametrize("calls", IN_FOURS, ids=str)
def test_float64(calls):
    graph, arrays = identity(calls)
    memory = solved(graph, **arrays)
    assert_is_the_definition(
        graph, arrays, {each.tensor.name: each.values.reshape(1, 3, -1) for each in reference(graph, memory, False)}
    )


def by_cuda(graph, arrays, folder):
    """A kernel that only applies the epilogue, to x in the place of the product."""
    code = """extern "C" __global__ void pointwise(const float* x, EPILOGUE_PARAMETERS) {
        const Epilogue epilogue = EPILOGUE;
        for (int at = 0; at < SAMPLE; at++)
            epilogue.write(read_floats<1>(x + at), epilogue.coefficients<1>(0, at * CHANNELS / SAMPLE),
                           epilogue.elements<1>(at), at);
    }"""
    operands = ("x", *(tensor.name for tensor in graph.operands + graph.outputs))
    kernel = Kernel("pointwise", fused_source(graph, code), operands, 1, 1)
    assert compile_kernel(kernel, "7.5")
    return run_on_the_cpu(Program((kernel,)), graph, arrays, folder)


@needs_compiler
@pytest.mark.parametrize("calls", IN_FOURS, ids=str)
def test_cuda(calls, tmp_path):
    graph, arrays = identity(calls)
    assert_is_the_definition(graph, arrays, by_cuda(graph, arrays, tmp_path))


@pytest.fixture(scope="module")
def interpreter():
    pytest.importorskip("triton")
    with interpreted.process() as process:
        yield process


@pytest.mark.parametrize("calls", IN_FOURS, ids=str)
def test_triton(calls, interpreter):
    """The mending computes all of a result that is all NaN."""
    graph, arrays = identity(calls)
    buffers = {t.name: interpreted.as_bytes(t, arrays.get(t.name, math.nan)) for t in graph.inputs + graph.outputs}
    found = interpreter.submit(interpreted.run, mending_kernel(graph, 0), buffers).result()
    assert_is_the_definition(graph, arrays, {t.name: interpreted.view(t, found[t.name]) for t in graph.outputs})


@needs_compiler
def test_a_sine_is_right_far_out_and_stays_within_its_range_beyond(tmp_path, monkeypatch):
    near, far = np.geomspace(1e-20, 2e4, 500), np.geomspace(1e7, 3e38, 100)
    monkeypatch.setitem(globals(), "Y", np.concatenate([near, -near, far, [math.inf]]).astype(np.float32))
    graph, arrays = identity(["sin(y)", "cos(y)"])
    found = by_cuda(graph, arrays, tmp_path)
    np.testing.assert_allclose(found["y"][0, 0, :100], np.sin(arrays["x"][0, 0, :100]), 2e-7)
    for name, function in (("y", np.sin), ("y2", np.cos)):
        np.testing.assert_allclose(found[name][..., :1000], function(arrays["x"][..., :1000]), atol=5e-7)
        assert (abs(found[name][..., :-1]) <= 1).all() and np.isnan(found[name][..., -1]).all()


@needs_compiler
def test_gelu_has_float32s_digits_and_keeps_what_is_not_finite(tmp_path, monkeypatch):
    values = [*np.linspace(-15, 15, 1995), -1e30, 1e30, -np.inf, np.inf, np.nan]
    monkeypatch.setitem(globals(), "Y", np.array(values, np.float32))
    graph, arrays = identity(["gelu(y)"])
    wanted = arrays["x"] * np.vectorize(math.erfc)(-arrays["x"] / math.sqrt(2)) / 2
    np.testing.assert_allclose(by_cuda(graph, arrays, tmp_path)["y"], wanted, rtol=3e-7, atol=5e-7)


def test_every_function_compiles_in_triton():
    pytest.importorskip("triton")
    graph, _ = identity([" + ".join(f"({call})" for call in CALLS), "y"])
    assert compile_kernel(mending_kernel(graph, 0), "9.0")


@pytest.mark.parametrize("calls", IN_FOURS, ids=str)
def test_pytorch(calls):
    torch = pytest.importorskip("torch")
    from fe_tuner.pytorch import native

    graph, arrays = identity(calls)
    found = native.layer(graph, *(torch.tensor(arrays[tensor.name]).float() for tensor in graph.inputs))
    found = found if len(calls) > 1 else [found]
    assert_is_the_definition(graph, arrays, {t.name: each.numpy() for t, each in zip(graph.outputs, found)})


@pytest.mark.parametrize("seed", range(20))
def test_pytorch_with_a_prologue_and_slices(seed):
    torch = pytest.importorskip("torch")
    from fe_tuner.pytorch import native

    random = Random(seed)
    graph = in_a_frame(random, small_convolution(random, ops=["conv", "conv_transpose"], dtypes=["float32"]))
    arrays = solved(graph).arrays
    found = native.layer(graph, *(torch.tensor(arrays[tensor.name].copy()).float() for tensor in graph.inputs))
    for tensor, each in zip(graph.outputs, found if isinstance(found, tuple) else [found], strict=True):
        np.testing.assert_allclose(each.numpy(), arrays[tensor.name], rtol=1e-3, atol=1e-3)


UNCHECKABLE = ["y ** b", "maximum(y, b)", "minimum(y, b)", "where(y, b, y)", "b ** y", "maximum(b, y)", "minimum(b, y)"]


def calls_without_a_plan_of_cudnns():
    card = cards.Card("A100")
    graphs = {
        call: fe_tuner.conv(
            (2, 16, 8, 8), (16, 16, 1, 1), layout="nhwc", epilogue=f"({call}) + b", operands={"b": "channel"}
        )
        for call in [*CALLS, "maximum(y, -1)", "y ** 1.5"]
    }
    return [
        call
        for call, graph in graphs.items()
        if not any(not each.cudnn_step.graph for each in card.planner(graph).listed())
    ]


def test_cudnn_lists_fused_plans_for_every_function_that_a_check_can_vouch_for():
    with cards.processes() as processes:
        assert processes.submit(calls_without_a_plan_of_cudnns).result() == UNCHECKABLE


def test_only_a_steep_function_magnifies_errors():
    y, step = np.linspace(0.01, 9, 2000) * [[1], [-1]], 1e-6
    for name, function in DEFINITIONS.items():
        more = [3.0] * (len(FUNCTIONS[name].parameters) - 1)
        slope = np.nanmax(abs(function(y + step, *more) - function(y, *more))) / step
        assert FUNCTIONS[name].is_steep == (slope > 1.6), name


HARD = [
    "y / b",
    "1 / y",
    "exp(3 * y)",
    "log(y)",
    "sqrt(y) * b",
    "y ** 8",
    "y + sin(9 * b * y) ** 2 / b",
    "y - y * 0.999",
]


@pytest.mark.parametrize("source", HARD)
def test_the_check_allows_a_rounded_product_and_finds_a_wrong_output(source):
    operands = {"b": "channel"} if "b" in source else {}
    graph = fe_tuner.conv((4, 8, 40), (16, 8, 3), epilogue=source, operands=operands)
    memory = solved(graph)
    [expected], product = reference(graph, memory, False), evaluate(graph.bare, memory.arrays)["y"]
    values = {"y": product.astype(np.float16).astype(float), "b": memory.arrays.get("b", np.zeros(1))[:, None]}
    right = memory.arrays["y"] = eval(source, DEFINITIONS | values).astype(np.float16).astype(float)
    assert expected.error(memory) <= expected.tolerance / 2
    assert expected.is_checked.mean() > 0.4
    for wrong in (np.roll(right, 1, axis=1) + 1, np.where(np.arange(40 - 2) == 7, math.nan, right)):
        memory.arrays["y"] = wrong
        assert not expected.error(memory) <= expected.tolerance


@pytest.mark.parametrize("source", ["relu(y - 100)", "y * 1e-4 + r", "log(y - 10)", "sin(1000 * y)", "exp(99 * y)"])
@pytest.mark.parametrize("op", ["conv", "group_norm"])
def test_no_epilogue_hides_a_wrong_core_from_the_check(op, source):
    settings = {"w": (8, 8, 3)} if op == "conv" else {"groups": 2}
    graph = getattr(fe_tuner, op)(
        (4, 8, 40), **settings, epilogue=source, operands={"r": "element"} if "+ r" in source else {}
    )
    memory = solved(graph)
    [expected], second = reference(graph, memory, False), graph.inputs[1].name
    assert expected.error(memory) <= expected.tolerance
    memory.arrays |= evaluate(graph, memory.arrays | {second: memory.arrays[second] * 1.25})
    assert not expected.error(memory) <= expected.tolerance


def test_an_epilogue_that_is_never_finite_has_no_plan():
    with pytest.raises(fe_tuner.NoPlanError, match="cannot be checked"):
        solved(fe_tuner.conv((4, 8, 40), (8, 8, 3), epilogue="log(-1 - y * y)"))


def test_a_pole_does_not_hide_a_difference_between_two_plans():
    graph = fe_tuner.conv((4, 8, 40), (16, 8, 3), epilogue="1 / y")
    ours, theirs = solved(graph), solved(graph)
    sample = reference(graph, ours, False)
    assert not list(disputed(graph, sample, ours, theirs, False))
    ours.arrays["y"].flat[abs(ours.arrays["y"]).argmin()] += 0.2
    assert list(disputed(graph, sample, ours, theirs, False))


@pytest.mark.parametrize(
    ("source", "fewest"),
    [
        ("y * 2 + b", 64),
        ("relu(y + b)", 1),
        ("sin(y * b)", 1),
        ("tanh(y + b)", 0),
        ("b / y", 0),
        ("minimum(y * b, 1)", 1),
    ],
)
def test_a_plan_may_lose_only_the_infinities_that_the_definition_loses(source, fewest):
    graph = fe_tuner.conv((1, 4, 9), (64, 4, 1), epilogue=source, operands={"b": "channel"})
    assert [gap.fewest for gap in gaps(graph, solved(graph))] == [64, fewest, 64]


@needs_compiler
def test_a_new_function_takes_one_row(monkeypatch, tmp_path):
    monkeypatch.setitem(FUNCTIONS, "softsign", Function("x / (1 + abs(x))"))
    monkeypatch.setitem(DEFINITIONS, "softsign", lambda x: x / (1 + abs(x)))
    graph, _ = identity(["softsign(y)"])
    (tmp_path / "w.yaml").write_text(
        "{op: conv, x: [1, 3, 30], w: [3, 1, 1], groups: 3, dtype: float32, epilogue: softsign(y)}"
    )
    assert read_workloads([tmp_path / "w.yaml"])[0].graph == graph
    test_float64(["softsign(y)"])
    test_cuda(["softsign(y)"], tmp_path)
    pytest.importorskip("triton")
    assert compile_kernel(mending_kernel(graph, 0), "9.0")
