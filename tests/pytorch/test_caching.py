"""A graph is traced and rewritten once for all processes, until the session would decide otherwise."""

import pytest

torch = pytest.importorskip("torch", minversion="2.11")

from backend_cases import IMAGE, Attending, Net, assert_like_eager, conv, randomized  # noqa: E402
from by_definition import ByDefinition  # noqa: E402
from support import run_python  # noqa: E402
from torch import nn  # noqa: E402
from torch._dynamo.utils import counters  # noqa: E402

import fe_tuner.pytorch  # noqa: E402
from fe_tuner.pytorch import compile as backend  # noqa: E402

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.fixture(autouse=True)
def rewrites(monkeypatch, tmp_path):
    """Gives a list that grows with each rewrite. No graph has been cached, but the C++ kernels may have been."""
    made, rewrite = [], backend.rewrite
    monkeypatch.setattr(backend, "rewrite", lambda *arguments: made.append(1) or rewrite(*arguments))
    with torch.compiler.config.patch(cache_key_tag=str(tmp_path) + str(torch.seed())):
        torch.manual_seed(0)
        yield made


def check_anew(session, model, *inputs, **settings):
    torch.compiler.reset()
    session.graphs, session.calls, session.passes = [], 0, 0
    assert_like_eager(compiled := session.compile(model, **settings), model, *inputs)
    return compiled


@pytest.mark.parametrize("constant", [False, True])
def test_a_second_process_rewrites_nothing(constant, tmp_path):
    code = """
        import sys, torch, fe_tuner.pytorch
        from backend_cases import IMAGE, Attending, assert_like_eager, randomized
        from by_definition import ByDefinition
        from torch._dynamo.utils import counters

        torch.compiler.config.cache_key_tag = sys.argv[1]
        model, session = randomized(Attending(), seed=int(sys.argv[3])), ByDefinition(sys.argv[2] == "True")
        with torch.no_grad():
            assert_like_eager(session.compile(model), model, torch.randn(IMAGE))
        print(counters["aot_autograd"]["autograd_cache_hit"], session.calls, session.passes)
        print(*sorted(fe_tuner.pytorch.summary(model)))
    """
    tag = torch.compiler.config.cache_key_tag
    first, second = (run_python(code, tag, constant, seed).splitlines() for seed in range(2))
    assert (first[0], second[0]) == ("0 3 1", "1 3 1") and first[1] == second[1]


@pytest.mark.parametrize("op", ["conv", "group_norm", "sdpa"])
def test_stored_code_serves_only_while_its_decisions_hold(op, rewrites):
    model, x, session = randomized(Attending()), torch.randn(IMAGE), ByDefinition()
    for loses, rewritten in ((True, 1), (False, 2), (True, 2), (False, 2)):
        session.wins = lambda graph, loses=loses: not (loses and graph.op == op)
        check_anew(session, model, x)
        assert (session.calls + session.passes, len(rewrites)) == (4 - loses, rewritten)


def test_stored_code_for_sizes_that_vary_finds_attentions_plans(rewrites):
    model, session = randomized(Attending()), ByDefinition()
    for _ in range(2):
        torch.compiler.reset()
        for size in (IMAGE, (3, 8, 9, 20)):
            assert_like_eager(session.compile(model, dynamic=True), model, torch.randn(size))
    assert (session.passes, len(rewrites)) == (4, 1)


def test_a_weight_and_an_input_of_one_shape_are_told_apart(rewrites):
    session, x, scale = ByDefinition(constant_weights=True), torch.randn(IMAGE), torch.randn(16, 1, 1)
    own = Net(lambda net, x: net.conv(x) * net.scale, conv=conv(), scale=nn.Buffer(scale))
    check_anew(session, own, x)
    given = Net(lambda net, x, scale: net.conv(x) * scale, conv=own.conv)
    compiled = check_anew(session, given, x, scale)
    scale.data.mul_(3)
    assert_like_eager(compiled, given, x, scale)
    assert len(rewrites) == 2


def test_each_dtype_of_autocast_has_its_own_code():
    model, x, session = nn.Sequential(conv(), nn.ReLU()), torch.randn(IMAGE), ByDefinition()
    for dtype in (torch.bfloat16, torch.float16):
        torch.compiler.reset()
        with torch.autocast("cpu", dtype):
            assert session.compile(model)(x).dtype == dtype


def test_code_for_sizes_that_vary_keeps_its_guards(rewrites):
    model = Net(lambda net, x: nn.functional.max_pool2d(net.conv(x).relu(), 2).flatten(2)[..., :30], conv=conv())
    session = ByDefinition(constant_weights=True)
    for _ in range(2):
        compiled, rewrites[:] = check_anew(session, model, torch.randn(2, 8, 16, 18), dynamic=True), []
        for size in ((20, 14), (4, 6)):
            assert_like_eager(compiled, model, torch.randn(3, 8, *size))
    assert not rewrites


def test_a_graph_that_aotautograd_cannot_store_still_has_inductors_cache(rewrites):
    opaque = torch.compiler.allow_in_graph(lambda y: y.cumsum(1))
    model, session = Net(lambda net, x: opaque(net.conv(x).relu()), conv=conv()), ByDefinition()
    check_anew(session, model, x := torch.randn(IMAGE))
    hits = counters["inductor"]["fxgraph_cache_hit"]
    check_anew(session, model, x)
    assert (len(rewrites), counters["inductor"]["fxgraph_cache_hit"]) == (2, hits + 1)


def test_the_summary_keeps_the_reasons_of_stored_code(rewrites):
    model, session = nn.Sequential(conv()).double(), ByDefinition()
    for _ in range(2):
        session.router._compiled.clear()
        check_anew(session, model, torch.randn(IMAGE).double())
        [row] = fe_tuner.pytorch.summary(model)
        assert "float64" in row.reason
    assert len(rewrites) == 1
