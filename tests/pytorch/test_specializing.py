"""In training, which sizes get fused code of their own after Dynamo has compiled a function for all sizes."""

import copy
import gc
import weakref

import pytest

torch = pytest.importorskip("torch")

from backend_cases import Net, randomized  # noqa: E402
from by_definition import ByDefinition  # noqa: E402
from mode_cases import MODES, modes_now  # noqa: E402
from torch import nn  # noqa: E402
from torch._dynamo.mutation_guard import GenerationTracker  # noqa: E402
from torch._dynamo.utils import counters  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import fe_tuner.pytorch  # noqa: E402
from fe_tuner.pytorch.compile import specializing  # noqa: E402

pytestmark = pytest.mark.usefixtures("fresh_compiler")

REPEATS = 3


@pytest.fixture(autouse=True)
def few_repeats(fresh_compiler, monkeypatch):
    monkeypatch.setattr(specializing, "REPEATS", REPEATS)
    torch.manual_seed(0)
    with torch.enable_grad():
        yield


class Block(nn.Module):
    """Halves the length. `way` calls its layers."""

    def __init__(self, inputs=8, outputs=8, way=lambda layers, x: layers(x)):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv1d(inputs, outputs, 3, 2, 1), nn.BatchNorm1d(outputs), nn.SiLU())
        self.way = way

    def forward(self, x):
        return self.way(self.layers, x)


def blocks():
    """The last two differ only in the length of their inputs."""
    return randomized(nn.Sequential(Block(4, 6), Block(6, 8), Block(), Block())).train()


def by_block(session, model):
    for block in model:
        block.compile(backend=session)
    return model


def fused_calls(model, compile, sizes, call=lambda model, x: model(x), tolerance=1e-4):
    """How many calls of layers each step makes. All steps must leave what eager's leave."""
    session, twin, counts = ByDefinition(), copy.deepcopy(model), []
    fast = compile(session, model)
    for size in sizes:
        x, session.calls = torch.randn(size), 0
        for side in (fast, twin):
            call(side, x).float().sin().sum().backward()
        counts.append(session.calls)
        for found, wanted in zip(left_in(model), left_in(twin)):
            assert (found - wanted).norm() <= tolerance * wanted.norm()
    return counts


def left_in(model):
    return [torch.cat([each.grad.flatten() for each in model.parameters()]), *map(torch.Tensor.float, model.buffers())]


def whole(session, model):
    return session.compile(model)


FIRST, OTHER, THIRD = (4, 4, 64), (3, 4, 80), (5, 4, 48)
ALL_LAYERS = 4 * 5 - 1  # a convolution's three passes and a norm's two, but for the input's gradient


def test_blocks_that_are_compiled_one_by_one_are_all_fused():
    assert fused_calls(blocks(), by_block, [FIRST] * 2) == [ALL_LAYERS] * 2


def test_blocks_that_share_a_function_after_a_graph_break_are_all_fused(without_inductor):
    model = Net(lambda net, x: each_in_turn(net.blocks, x), blocks=blocks())
    assert fused_calls(model, whole, [FIRST] * 2) == [ALL_LAYERS] * 2


def each_in_turn(blocks, x):
    for block in blocks:
        torch._dynamo.graph_break()
        x = block(x)
    return x


def test_a_block_is_fused_after_code_for_all_sizes_that_has_marked_its_result(without_inductor):
    def compile(session, model):
        for block in model:
            block.register_forward_pre_hook(lambda _, inputs: between(*inputs))
            block.forward = session.compile(block.forward)
        return model

    between = ByDefinition().compile(lambda x: x * 1)
    assert fused_calls(blocks(), compile, [FIRST] * 2) == [ALL_LAYERS] * 2


def test_a_frequent_size_is_fused_though_the_program_marks_it(without_inductor):
    def call(model, x):
        torch._dynamo.mark_dynamic(x, 2)
        y = model(x)
        assert x._dynamo_dynamic_indices == {2}
        return y

    assert fused_calls(blocks(), whole, [FIRST, *[OTHER] * (REPEATS + 2)], call)[-2:] == [ALL_LAYERS] * 2


@pytest.mark.parametrize("compile", [whole, by_block])
def test_a_last_batch_is_not_tuned(compile, without_inductor):
    assert fused_calls(blocks(), compile, [FIRST, OTHER, FIRST, THIRD]) == [ALL_LAYERS, 0, ALL_LAYERS, 0]


def test_each_block_keeps_its_own_float(without_inductor):
    model = blocks()
    for number, block in enumerate(model):
        block.layers[1].eps, block.layers[1].momentum = 0.1 * (1 + number), 0.2 * (1 + number)
    assert all(fused_calls(model, by_block, [FIRST] * 2))


def test_a_function_needs_no_more_of_dynamos_compilations_than_under_inductor(without_inductor):
    model = by_block(session := ByDefinition(), nn.Sequential(*(Block() for _ in range(4))))
    for _ in range(2):
        torch.compiler.reset()
        session.calls = 0
        with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
            model(torch.randn(4, 8, 64, requires_grad=True)).sum().backward()
        assert session.calls == 4 * 5


def test_a_frequent_size_is_fused_and_stays_so(without_inductor):
    counts = fused_calls(blocks(), whole, [FIRST, *[OTHER] * (REPEATS + 1), THIRD, OTHER, FIRST])
    assert counts == [ALL_LAYERS, *[0] * REPEATS, ALL_LAYERS, 0, ALL_LAYERS, ALL_LAYERS]


def test_a_size_that_is_a_small_share_of_the_calls_is_not(without_inductor, monkeypatch):
    monkeypatch.setattr(specializing, "_AMONG", 2 * REPEATS)
    assert not any(fused_calls(blocks(), whole, [FIRST, *[OTHER, THIRD] * 3 * REPEATS])[1:])


def test_only_so_many_sizes_are_compiled(without_inductor, monkeypatch):
    monkeypatch.setattr(specializing, "_MOST_SIZES", 1)
    assert fused_calls(blocks(), whole, [FIRST, *[OTHER, THIRD] * (REPEATS + 1)])[-2:] == [ALL_LAYERS, 0]


def test_inference_without_no_grad_keeps_its_code_for_all_sizes(without_inductor):
    fast = ByDefinition().compile(Block(4).eval())
    counters.clear()
    for size in (FIRST, *[OTHER] * (REPEATS + 2)):
        fast(torch.randn(size))
    assert counters["stats"]["unique_graphs"] == 2


@pytest.mark.parametrize("trains", [True, False])
def test_a_call_counts_as_one_step_for_reduce_overhead(trains, without_inductor):
    fast = ByDefinition().compile(Block(4).train(trains))
    for size in (FIRST, *[OTHER] * (REPEATS + 3)):
        before = GenerationTracker.generation
        fast(torch.randn(size)).sum().backward()
    assert GenerationTracker.generation == before + 1


def test_dynamic_true_compiles_once(without_inductor):
    counters.clear()
    counts = fused_calls(blocks(), lambda session, model: session.compile(model, dynamic=True), [FIRST] * (REPEATS + 2))
    assert not any(counts) and counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("stance", ["fail_on_recompile", "eager_on_recompile"])
def test_nothing_is_compiled_while_the_program_forbids_it(stance, without_inductor):
    def call(model, x):
        with torch.compiler.set_stance(stance if len(steps) > 3 else "default"):
            steps.append(x)
            return model(x)

    steps = []
    assert not any(fused_calls(blocks(), whole, [FIRST, *[OTHER] * (REPEATS + 2)], call)[1:])


@pytest.mark.parametrize("reentrant", [False, True])
def test_both_passes_of_a_checkpoint_round_each_block_run_the_same_code(reentrant, without_inductor):
    def call(model, x):
        x = x.clone().requires_grad_()
        for block in model:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return x

    counts = fused_calls(blocks(), by_block, [FIRST, FIRST, *[OTHER] * (REPEATS + 2)], call)
    assert counts[1] >= ALL_LAYERS + 2 * 4


class Doubled(torch.autograd.Function):
    """Its gradient is not that of its forward pass."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


WAYS = {
    "a checkpoint": (lambda layers, x: layers[1:](checkpoint(layers[0], x, use_reentrant=False)), True),
    "arithmetic on sizes": (lambda layers, x: F.interpolate(layers(x), x.shape[2] // 2) / len(x), True),
    "a sum of sizes": (lambda layers, x: layers(x) / torch.sym_sum([x.shape[0], x.shape[2], 1 + len(x)]), True),
    "a float from sizes": (lambda layers, x: layers(x[..., : int(x.shape[2] * 0.75)]) / x.shape[2] ** 0.5, True),
    "an autograd function": (lambda layers, x: Doubled.apply(layers(x)), False),
}


@pytest.mark.parametrize("name", WAYS)
def test_a_graph_means_the_same_when_it_is_traced_again(name, without_inductor):
    way, is_fused = WAYS[name]
    counts = fused_calls(Block(4, way=way), whole, [FIRST, *[OTHER] * (REPEATS + 1)])
    assert counts[-1] == counts[0] * is_fused and counts[0]


@pytest.mark.parametrize("name", MODES)
def test_a_mode_that_the_model_switches_is_left_as_it_was(name, without_inductor):
    before = modes_now()
    sizes, tolerance = [FIRST, *[OTHER] * (REPEATS + 1)], 0.03 if name == "autocast" else 1e-4
    counts = fused_calls(Block(4, way=MODES[name]), whole, sizes, tolerance=tolerance)
    assert modes_now() == before and (counts[-1] == counts[0] > 0 or name != "no_grad")


@pytest.mark.parametrize(("outside", "inside"), [(False, True), (True, False)])
def test_a_region_keeps_its_own_autocast(outside, inside, without_inductor):
    def way(layers, x):
        with torch.autocast("cpu", enabled=inside):
            y = layers(x)
        return y, F.conv1d(x, layers[0].weight)

    def call(model, x):
        with torch.autocast("cpu", enabled=outside):
            first, second = model(x)
            assert torch.is_autocast_enabled("cpu") == outside
        assert [each.dtype == torch.bfloat16 for each in (first, second)] == [inside, outside]
        return first.float().mean() + second.float().mean()

    counts = fused_calls(Block(4, way=way), whole, [FIRST, *[OTHER] * (REPEATS + 1)], call, 0.03)
    assert counts[0] and counts[-1] == counts[0] * (torch.__version__ >= "2.13")


def test_a_compilation_that_fails_leaves_the_code_for_all_sizes(without_inductor):
    def compile(session, model):
        def wins(graph):
            if graph.inputs[0].shape[0] == OTHER[0]:
                asked.append(graph)
                raise fe_tuner.CacheMiss("no stored plan for this size")
            return True

        session.wins = wins
        return session.compile(model)

    asked, model = [], blocks()
    assert not any(fused_calls(model, compile, [FIRST, *[OTHER] * (REPEATS + 3)])[1:]) and len(asked) == 1
    assert any("no stored plan for this size" in row.reason for row in fe_tuner.pytorch.summary(model))


def test_ddps_buckets_keep_their_code_for_all_sizes(process_group, without_inductor):
    def compile(session, model):
        return session.compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))

    wide = nn.Sequential(Block(4, 320), Block(320, 320), Block(320, 320))  # a filter fills a bucket
    model = Net(lambda net, x: net.wide(x), wide=wide)
    counts = fused_calls(model, compile, [FIRST, *[OTHER] * (REPEATS + 1)])
    assert counts[0] and not counts[-1]


def test_a_recording_has_the_graphs_of_every_block(without_inductor):
    model, session = Net(lambda net, x: each_in_turn(net.blocks, x), blocks=blocks()), ByDefinition()
    trace = fe_tuner.pytorch.trace(model, x := torch.randn(FIRST), backend_options={})
    session.compile(model)(x)
    assert {graph.key for graph in trace.graphs.values()} == {graph.key for graph in session.graphs}
    assert len(session.graphs) == ALL_LAYERS


def test_the_weights_are_not_kept(without_inductor):
    model = by_block(ByDefinition(), blocks())
    model(torch.randn(FIRST)).sum().backward()
    storage = weakref.ref(model[3].layers[0].weight.untyped_storage())
    del model
    gc.collect()
    assert storage() is None
