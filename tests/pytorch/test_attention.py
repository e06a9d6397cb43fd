"""Attention on a plan gives what PyTorch does, strides included, and keeps its plans when sizes vary."""

import pytest

torch = pytest.importorskip("torch")

from attention_cases import STRIDED, VARYING, viewed  # noqa: E402
from backend_cases import assert_like_eager  # noqa: E402
from by_definition import ByDefinition  # noqa: E402
from torch._inductor.utils import run_and_get_code  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

from fe_tuner.pytorch import recording  # noqa: E402
from fe_tuner.pytorch.aten import ATTENTION  # noqa: E402
from fe_tuner.pytorch.compile import backend  # noqa: E402
from fe_tuner.pytorch.compile.eager_orders import keep_eagers_order_for_attentions_gradient  # noqa: E402

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.mark.parametrize("name", STRIDED)
def test_an_eager_result_has_pytorchs_strides(name):
    session, operands = ByDefinition(), STRIDED[name](torch.randn)
    assert_like_eager(lambda: session.router.call(ATTENTION, operands, {}), lambda: ATTENTION.original(*operands))
    assert session.passes == 1


@pytest.mark.parametrize("name", STRIDED)
def test_a_view_of_the_result_works_wherever_it_does_in_eager(name):
    session, operands = ByDefinition(), STRIDED[name](torch.randn)
    model = viewed(operands)
    assert_like_eager(lambda: session.compile(model)(*operands), lambda: model(*operands))
    assert session.passes == 1
    with recording() as recorded:
        model(*operands)
    assert len(recorded.graphs) == 1


SIZES = [(2, 24, 192), (2, 40, 192), (2, 17, 192), (2, 24, 192)]


@torch.no_grad()
@pytest.mark.parametrize("name", VARYING)
def test_each_size_runs_on_the_graph_that_it_would_have_by_itself(name):
    model, session, tolerance = VARYING[name], ByDefinition(), 0.02 if name == "autocast" else 1e-4
    compiled = session.compile(model)
    for place, size in enumerate(SIZES):
        with torch.compiler.set_stance("fail_on_recompile" if place > 1 else "default"):
            assert_like_eager(compiled, model, torch.randn(size), atol=tolerance, rtol=tolerance)
    assert [graph.q[2] for graph in session.attended] == [size[1] for size in SIZES]
    assert session.attended[0] == session.attended[-1]


@torch.no_grad()
@pytest.mark.parametrize("name", ["packed and causal", "a scale from a size"])
def test_every_size_may_vary_and_a_size_with_no_plan_runs_on_pytorch(name):
    model, session = VARYING[name], ByDefinition(wins=lambda graph: graph.q[2] != 24)
    for size in [*SIZES, (3, 9, 384)]:
        assert_like_eager(session.compile(model, dynamic=True), model, torch.randn(size))
    assert [graph.q[2] for graph in session.attended] == [40, 17, 9]


@torch.no_grad()
def test_a_projections_slices_are_read_where_they_are():
    model, session = VARYING["packed and causal"], ByDefinition()
    with torch._inductor.config.patch(force_disable_caches=True):
        _, [code] = run_and_get_code(session.compile(model, dynamic=True), torch.randn(SIZES[0]))
    assert session.attended[0].inputs[0].strides[2] == 192 and "= torch.ops.fe_tuner" not in code


@torch.no_grad()
def test_decoding_with_a_cache_that_grows_waits_for_no_plan():
    session, q = ByDefinition(), torch.randn(2, 4, 1, 32)
    compiled = session.compile(model := lambda q, cache: ATTENTION.original(q, cache, cache))
    for length in range(5, 10):
        assert_like_eager(compiled, model, q, torch.randn(2, 4, length, 32))
    assert [graph.k[2] for graph in session.attended] == [5]


@torch.no_grad()
def test_a_recording_has_each_size():
    model, session = VARYING["packed and causal"], ByDefinition()
    for size in SIZES:
        session.compile(model)(torch.randn(size))
    torch.compiler.reset()
    with recording() as recorded:
        for size in SIZES:
            torch.compile(model, backend=backend)(torch.randn(size))
    assert list(recorded.graphs.values()) == session.attended[:3] and not recorded.skipped
    assert list(recorded.counts.values()) == [2, 1, 1]


@pytest.mark.parametrize(
    ("strides", "wanted"),
    [((96, 48, 1, 6), [96, 8, 16, 1]), ((0, 0, 0, 0), [96, 8, 16, 1]), ((96, 48, 8, 1), [96, 48, 8, 1])],
)
def test_cudnns_backward_pass_gets_its_gradient_in_the_order_that_eager_gives_it(strides, wanted):
    def backward(gradient, q):
        others = q, q, q, q, q[..., :1], q, q, None, None, None
        return torch.ops.aten._scaled_dot_product_cudnn_attention_backward(gradient, *others, 6, 6, 0.0, False)

    operands = [torch.empty_strided((3, 2, 6, 8), each) for each in (strides, (96, 8, 16, 1))]
    keep_eagers_order_for_attentions_gradient(graph := make_fx(backward, tracing_mode="fake")(*operands).graph)
    [call] = (node for node in graph.nodes if "attention" in str(node.target))
    assert call.args[0].args[1] == wanted == list(call.args[0].meta["val"].stride())
