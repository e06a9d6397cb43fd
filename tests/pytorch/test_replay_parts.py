"""The parts of replay that need no GPU: what is read from a graph, how outputs are handed over, and the decisions."""

import ctypes
import gc
import weakref
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

from torch._inductor import inductor_prims  # noqa: E402
from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.fx.experimental.symbolic_shapes import ShapeEnv  # noqa: E402

import fe_tuner  # noqa: E402
from fe_tuner.pytorch import private  # noqa: E402
from fe_tuner.pytorch.compile.addresses import Addresses  # noqa: E402
from fe_tuner.pytorch.compile.options import checked  # noqa: E402
from fe_tuner.pytorch.compile.replay import arena, captures, trial  # noqa: E402
from fe_tuner.pytorch.compile.replay.casts import cast_in_place, defer_casts  # noqa: E402
from fe_tuner.pytorch.compile.replay.copies import Copier  # noqa: E402
from fe_tuner.pytorch.compile.replay.loans import Lender  # noqa: E402
from fe_tuner.pytorch.compile.replay.region import Region, region_of  # noqa: E402
from fe_tuner.pytorch.compile.replay.results import Results  # noqa: E402
from fe_tuner.pytorch.compile.replay.wiring import saved_places, wiring_of  # noqa: E402

aten, CPU, GPU = torch.ops.aten, torch.device("cpu"), torch.device("cuda", 0)


def traced(function, *devices, shape=(2, 2, 8, 8)):
    """A graph on tensors that only claim to be on a GPU. "scalar" stands for a number in a tensor on the CPU."""
    with FakeTensorMode(shape_env=ShapeEnv()):
        inputs = [torch.empty(()) if each == "scalar" else torch.empty(shape, device=each) for each in devices]
        return make_fx(function)(*inputs).graph


def test_only_an_input_that_may_move_is_copied():
    def function(x, weight, state, window, unused, scale):
        return aten.mul(aten.add(x, weight), scale), aten.copy_(state, x), aten.as_strided(window, [2], [3])

    region = region_of(traced(function, *[GPU] * 5, "scalar"), [1], None, False)
    assert (region.obstacle, region.copied, region.fixed, region.scalars) == ("", (0,), (1, 2, 3), (5,))
    assert region.name.startswith("inference([2, 2, 8, 8], ")


def test_a_graph_on_the_cpu_is_no_region():
    assert region_of(traced(aten.sin.default, CPU), [], None, False) is None


def test_seeds_become_the_last_input():
    graph = traced(lambda x: (aten.sin(x), inductor_prims.seeds(3, GPU)), GPU)
    region = region_of(graph, [], None, False)
    assert (region.obstacle, region.seeds, region.copied) == ("", (3,), (0, 1))
    assert graph.output_node().args[0][1] is graph.find_nodes(op="placeholder")[1]


@torch.library.custom_op("fe_tuner_tests::on_the_host", mutates_args=())
def on_the_host(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


on_the_host.register_fake(torch.empty_like)


def attention(dropout):
    return lambda x: aten._scaled_dot_product_efficient_attention(x, x, x, None, True, dropout)


@pytest.mark.parametrize(
    ("function", "devices", "obstacle"),
    [
        (attention(0.0), [GPU], ""),
        (attention(0.1), [GPU], "draws random numbers"),
        (lambda x: aten.rand_like(x), [GPU], "draws random numbers"),
        (lambda x: aten._linalg_eigh(x), [GPU], "not known to work"),
        (lambda x: aten.cumsum(aten.sort(x)[0], 0), [GPU], ""),
        (lambda x: aten.index(x, [aten.argmax(x, 0)]), [GPU], ""),
        (lambda x: aten.index_put(x, [aten.gt(x, 0)], aten.sum(x)), [GPU], ""),
        (lambda x: aten.index_put(x, [aten.gt(x, 0)], aten.view(x, [-1])), [GPU], "waits for a value"),
        (lambda x: on_the_host(x), [GPU], "may do work on the host"),
        (lambda x, y: (aten.sin(x), aten.sin(y)), [GPU, CPU], "a tensor on the CPU"),
        (lambda x, y: (aten.sin(x), aten.sin(y)), [GPU, "scalar"], "a tensor on the CPU"),
        (lambda x, y: (aten.sin(x), aten.sin(y)), [GPU, "cuda:1"], "several GPUs"),
    ],
)
def test_what_stands_in_the_way_of_a_capture(function, devices, obstacle):
    found = region_of(traced(function, *devices), [], None, False).obstacle
    assert obstacle in found and bool(found) == bool(obstacle)


def test_indexing_by_a_mask_is_not_captured():
    graph = traced(lambda x: (aten.gt(x, 0), aten.index(x, [aten.argmax(x, 0)])), GPU)
    mask, indexed = graph.output_node().args[0]
    indexed.update_arg(1, [mask])  # some builds need a GPU to trace this
    assert "waits for a value" in region_of(graph, [], None, False).obstacle


def handed_over(outputs, inputs, callers=None, **region):
    results = Results(Region("", CPU, **region), inputs, outputs, region.get("copied", ()), ctypes.memmove)
    return results.take(callers or inputs, results.allocate(torch._C._dynamo.guards._empty_strided_cpu))


def test_outputs_are_copied_with_their_aliases_and_strides():
    x, y, callers = torch.zeros(4, 6), torch.randn(4, 6), torch.randn(5, 6)[1:]
    others = [torch.randn(3).to(dtype) for dtype in (torch.half, torch.half, torch.int64, torch.bool, torch.half)]
    outputs = [
        y,
        y[1:, ::2],
        y.view(torch.int16),
        y,
        y[:0],
        y[0].expand(2, 6),
        None,
        7,
        *others,
        x,
        x[2:].view(torch.int32),
    ]
    wanted = [each.clone() if torch.is_tensor(each) else each for each in outputs[:-2]]
    found, lent = handed_over(outputs, [x], [callers], copied=(0,))
    for each in (y, *others):
        each.zero_()
    torch.testing.assert_close(found[:-2], wanted, atol=0, rtol=0)
    assert (
        lent is None
        and found[3] is found[0]
        and [each.stride() for each in found[:6]] == [each.stride() for each in outputs[:6]]
    )
    assert found[-2] is callers and found[-1].data_ptr() == callers[2:].data_ptr() and found[-1].dtype == torch.int32
    found[0].zero_()
    assert not found[1].any() and not found[2].any()


@pytest.mark.parametrize("count", [1, 3])
def test_inputs_are_staged_with_all_that_lies_between_their_elements(count):
    memories = [torch.randn(20).to(dtype) for dtype in (torch.half, torch.float) * count]
    staged = [memory.new_zeros(10) for memory in memories]
    inputs = [memory[3:].as_strided((2, 3), (5, 2)) for memory in memories]
    Copier([torch.empty(0), *staged], ctypes.memmove).fill_from([torch.empty(0, 2), *inputs])
    torch.testing.assert_close(staged, [memory[3:13] for memory in memories], atol=0, rtol=0)


def test_what_is_only_saved_is_lent_until_the_last_of_it_dies():
    memory, weight = torch.randn(1024), torch.randn(3)
    x, y, mask = memory[256:260], memory[512:520].view(2, 4), memory[768:770].view(torch.uint8)
    staged = torch.randn(4)
    found, lent = handed_over(
        [y, y, mask, weight, staged], [staged, weight], [x, weight], copied=(0,), fixed=(1,), returned=1
    )
    assert found[0].equal(y) and found[0].data_ptr() != y.data_ptr() and found[3] is weight
    assert [(each.data_ptr(), each.dtype) for each in found[1:3] + found[4:]] == [
        (each.data_ptr(), each.dtype) for each in (y, mask, staged)
    ]
    alive, last = weakref.ref(lent), found[2]
    del lent, found
    gc.collect()
    assert alive() is not None
    del last
    assert alive() is None


class Saving(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, saved):
        ctx.save_for_backward(saved)
        return x + 1


@pytest.mark.parametrize(
    "keep",
    [None, lambda x: x, torch.detach, lambda x: x[1:], lambda x: Saving.apply(torch.ones(1, requires_grad=True), x)],
    ids=["nothing", "itself", "an alias", "a view", "autograd"],
)
def test_lent_tensors_are_used_again_only_if_nothing_else_reaches_them(keep):
    memory = torch.randn(1024)
    lender = Lender({3: memory[256:260], 5: memory[512:520].view(torch.uint8)})
    lent = lender.lend()
    kept = keep and keep(lent[0])
    assert lender.take_back(lent) == (kept is None)
    assert (lender.lend()[0] is lent[0]) == (kept is None)
    assert lender.lend()[0] is not lent[0]


def test_a_gradient_in_the_place_of_a_saved_tensor_is_copied_alone():
    saved = torch.randn(1000)
    [found], _ = handed_over([saved[10:14]], [saved], fixed=(0,), is_backward=True)
    assert found.equal(saved[10:14]) and found.untyped_storage().nbytes() == 16


@pytest.mark.parametrize(
    ("function", "size", "returned", "starts_inside"),
    [
        (lambda x: aten.mm(x, x), 8, None, True),
        (lambda x: aten.mm(x, x), 2**14, None, False),
        (lambda x: aten.sin(x), 8, None, False),
        (lambda x: aten.sin(x), 8, 1, True),
    ],
)
def test_a_small_region_that_may_call_cublas_starts_in_an_arena(function, size, returned, starts_inside):
    graph = traced(lambda x: [function(x)], GPU, shape=(size, size))
    assert region_of(graph, [], returned, False).starts_inside == starts_inside


def test_casts_that_are_left_to_the_copies_give_the_same_gradients(monkeypatch):
    def gradients(x, y):
        def wide(tensor):
            return torch.ops.prims.convert_element_type(tensor, torch.float32)

        product, shared = aten.mm(x, y), wide(aten.mm(y, x))
        return wide(product), wide(aten.t(aten.mm(x, x))), shared, shared, product, wide(aten.sin(x)), wide(x[:, ::2])

    monkeypatch.setattr("fe_tuner.pytorch.compile.replay.casts._GROUP", 48)
    inputs = [torch.randn(4, 4).bfloat16() for _ in range(2)]
    module, wanted = make_fx(gradients, tracing_mode="fake")(*inputs), list(gradients(*inputs))
    casts = defer_casts(module.graph)
    assert casts == ((0, 1, 2), (3,))
    module.recompile()
    narrow = list(module(*inputs))
    assert [each.dtype for each in narrow] == [torch.bfloat16] * 5 + [torch.float32] * 2
    copied, _ = handed_over(narrow, inputs, is_backward=True, casts=casts)
    cast_in_place(narrow, casts)
    torch.testing.assert_close([copied, narrow], [wanted, wanted], atol=0, rtol=0, check_stride=True)


def test_a_step_shows_which_outputs_a_backward_pass_takes():
    def outputs():
        memory = torch.randn(2, 3, 3)
        return [memory[0], memory[0], memory[0].t(), memory[1], torch.randn(3), 5]

    seen, later, gradient = outputs(), outputs(), torch.randn(3, 2).t()
    places, backward = saved_places(Region("", CPU, returned=1), seen), Region("", CPU, fixed=(1, 2, 3), copied=(4,))
    inputs = [5, *(seen[place].detach() for place in (3, 2, 1)), gradient]
    size, *saved, blank = wiring_of(backward, inputs, places).inputs(later)
    assert size == 5 and [*map(id, saved)] == [id(later[place]) for place in (3, 2, 1)]
    assert (blank.shape, blank.stride()) == (gradient.shape, gradient.stride()) and blank is not gradient
    assert wiring_of(backward, [5, later[3], *inputs[2:]], places) is None


def test_addresses_follow_a_tensor_that_moves_or_is_replaced():
    addresses, inputs = Addresses([3, 1]), [7, torch.ones(2), torch.ones(2), torch.ones(2)]
    first, old = addresses.of(inputs), inputs[1].data
    assert first == (inputs[3].data_ptr(), old.data_ptr()) and addresses.of([8, inputs[1], None, inputs[3]]) is first
    inputs[1].data = inputs[2]
    assert addresses.of(inputs) == (first[0], inputs[2].data_ptr()) and addresses.of([7, old, 7, inputs[3]]) == first


def test_a_call_is_known_to_have_been_replayed():
    kept = captures.Captures()
    assert captures.replays(lambda: kept.count_replay(SimpleNamespace())) and not captures.replays(list)


def test_an_arenas_requests_take_whole_blocks():
    blocks = [{"size": size, "state": state} for size, state in ((512, "active_allocated"), (2**21 - 512, "inactive"))]
    [(size, address, is_small)] = arena._free_blocks({"address": 2**30, "segment_type": "small", "blocks": blocks})
    assert (address, arena._requests(size, is_small)) == (2**30 + 512, [2**20, 2**20 - 512])
    assert arena._covers([(8, 12), (4, 8)], [(5, 12)]) and not arena._covers([(9, 12), (4, 8)], [(5, 12)])
    assert not arena._covers([(4, 8)], [(2, 3)])


def sampling(monkeypatch, *times):
    samples = (SimpleNamespace(times=lambda each=each: each and trial.Times(*each)) for each in times)
    monkeypatch.setattr(trial, "sampled", lambda call: (call(), next(samples)))


def verdict_after(monkeypatch, launched, *replayed):
    sampling(monkeypatch, launched, *replayed)
    size = trial.Trial(())
    for size.calls in (1, 2):
        size.launch(list)
    for _ in replayed:
        size.replay(list)
    verdict = size.verdict()
    return verdict and verdict.replays


@pytest.mark.parametrize(
    ("launched", "replayed", "replays"),
    [
        (None, [], None),
        ((4.0, 4.0), [(0.1, 1.0)] * 3, None),
        ((4.0, 4.0), [(0.9, 9.0), (0.1, 1.0), (0.1, 5.0), (0.1, 1.0)], True),
        ((1.0, 9.0), [], False),
        ((0.6, 1.0), [(0.1, 1.3)] * 4, False),
        ((0.03, 0.03), [(0.04, 0.02)] * 4, False),
    ],
)
def test_timing_decides(launched, replayed, replays, monkeypatch):
    assert verdict_after(monkeypatch, launched, *replayed) is replays


def test_a_loser_is_timed_again_ever_more_rarely():
    size = trial.Trial(())
    size.calls = 3
    size.lose()
    assert [size.has_lost() for size.calls in (4, 47, 48)] == [True, True, False]


def calls_until_due(kept, key):
    return next(number for number in range(1, 1000) if kept.is_due(key))


def test_captures_that_nothing_replays_make_the_next_wait_and_the_least_used_go(monkeypatch):
    monkeypatch.setattr(captures, "_MOST_KEYS", 3)
    kept, hot = captures.Captures(), SimpleNamespace(holds=True, used_at=0)
    kept.add(("hot",), hot)
    waits = []
    for size in range(50):
        waits.append(calls_until_due(kept, (size,)))
        kept.add((size,), new := SimpleNamespace(holds=True, used_at=0))
        kept.count_replay(new)
        kept.count_replay(hot)
    assert waits[0] == 3 and waits[-1] > 6 and kept.sizes() == {"hot", 48, 49}
    for _ in range(1000):
        kept.count_replay(hot)
    assert calls_until_due(kept, ("new",)) == 3


def test_a_wait_for_the_device_goes_through_the_wrapper_only_meanwhile(monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_synchronize", wait := object(), raising=False)
    with private.device_waits_through(lambda own: [own]):
        assert torch._C._cuda_synchronize() == [wait]
    assert torch._C._cuda_synchronize is wait


@pytest.mark.parametrize(
    ("options", "is_on"), [({}, True), ({"cuda_graphs": False}, False), ({"mode": "reduce-overhead"}, False)]
)
def test_the_option(options, is_on):
    assert checked(options)[0].cuda_graphs is is_on


def test_the_option_is_a_flag():
    with pytest.raises(fe_tuner.ArgumentError, match="cuda_graphs"):
        checked({"cuda_graphs": "no"})
