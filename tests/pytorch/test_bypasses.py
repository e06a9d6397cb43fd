"""Each way to lose an accelerated model's plans either keeps them, or gives a warning."""

import copy
import io
import logging
import pickle

import pytest

from fe_tuner import conv, sdpa
from fe_tuner.cache import open_store
from fe_tuner.cache.choose import Miss
from fe_tuner.search.options import Options

torch = pytest.importorskip("torch")

from by_definition import ByDefinition  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch_cases import CALLS, Calling, StandInPlan, gradients, with_stand_in_plans  # noqa: E402

from fe_tuner.pytorch import accelerate, aten, native, op, summary, undo  # noqa: E402
from fe_tuner.pytorch.choose import Choice, Chooser, Tally  # noqa: E402
from fe_tuner.pytorch.peers import Peer  # noqa: E402
from fe_tuner.pytorch.switches import getters  # noqa: E402
from fe_tuner.pytorch.tensors import fits  # noqa: E402


@pytest.fixture(autouse=True)
def warnings(cache, caplog):
    cache.mkdir()
    op.warn_of_low_memory.cache_clear()
    # PyTorch's CPU build lacks one of the private names.
    return lambda: [each.message for each in caplog.records if each.name == "fe_tuner" and "lacks" not in each.message]


def sized(batch):
    return conv((batch, 2, 4, 4), (2, 2, 3, 3))


def test_one_line_counts_hits_misses_and_stale_plans(caplog):
    caplog.set_level(logging.INFO)
    tally = Tally("plans.zip", misses_are_served=False)
    tally.log()
    for miss in (None, None, Miss("no stored plan"), Miss("stored for cuDNN 9.0.0", stale=True)):
        tally.count(sized(3 if miss and miss.stale else 2 if miss else 1), miss)
        if not miss or miss.stale:
            tally.log(), tally.log()
    assert [(record.levelname, record.message.partition(", such")[0]) for record in caplog.records] == [
        ("INFO", "plans.zip: 1 hits, 0 misses, 0 stale"),
        ("WARNING", "plans.zip: 1 hits, 1 misses, 1 stale"),
    ]


def test_shapes_that_never_stop_changing_are_logged_ever_more_seldom(cache, warnings):
    chooser = Chooser(Options(), open_store(cache), "pytorch")
    for batch in range(1, 101):
        tensors = torch.zeros(batch, 2, 4, 4), torch.zeros(2, 2, 3, 3)
        chooser.choices(aten.describe(aten.FUNCTIONS["conv2d"], tensors, ((), {}), None), False, False)
        chooser.tally.log()
    assert [line.split(", ")[1] for line in warnings()] == [f"{2**power} misses" for power in range(7)]


@pytest.mark.parametrize(
    ("name", "on_miss", "warns"),
    [("plnas.zip", "pytorch", True), ("plnas.zip", "tune", True), ("plnas", "nearest", True), ("new", "tune", False)],
)
def test_a_cache_that_does_not_exist(tmp_path, warnings, name, on_miss, warns):
    accelerate(nn.Conv2d(2, 2, 3), cache=tmp_path / name, on_miss=on_miss)
    assert [str(tmp_path / name) in line for line in warnings()] == [True] * warns


def test_a_second_batch_size_under_plain_compile_warns_once(warnings):
    torch.compiler.reset()
    model = accelerate(nn.Sequential(nn.Conv2d(2, 2, 3), nn.Conv2d(2, 2, 3)))
    fast = torch.compile(model, backend="aot_eager", fullgraph=True)
    fast(torch.zeros(2, 2, 9, 9))
    assert not warnings()
    assert fast(torch.zeros(3, 2, 9, 9)).shape == (3, 2, 5, 5)
    [warning] = warnings()
    assert "dynamic=False" in warning and "symbolic" in summary(model)[-1].reason


def test_a_new_shape_is_seen_at_once():
    model = accelerate(Calling(lambda given: functional.conv2d(given["images"], torch.zeros(2, 2, 3, 3))))
    for batch in [1] * 20 + [2]:
        model({"images": torch.zeros(batch, 2, 4, 4)})
    assert [row.calls for row in summary(model)] == [20, 1]


class Blur(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter, self.inner = nn.Parameter(torch.ones(2, 2, 3, 3)), nn.Conv2d(2, 2, 1)

    def forward(self, x):
        return self.smooth(self.inner(x))

    @torch.no_grad()
    def smooth(self, x):
        return functional.conv2d(x, self.filter)

    def decode(self, x):
        return self.inner(x)


@pytest.mark.parametrize("entry", ["smooth", "decode"])
@pytest.mark.parametrize("depth", [0, 1, 2])
def test_a_model_that_is_entered_by_another_method(entry, depth):
    model = part = Blur()
    for _ in range(depth):
        model = nn.ModuleDict({"part": model})
    before, x = [set(vars(module)) for module in model.modules()], torch.ones(1, 2, 4, 4)
    wanted = getattr(part, entry)(x)
    accelerate(model)
    assert getattr(part, entry)(x).equal(wanted) and [row.calls for row in summary(model)] == [1]
    assert [set(vars(module)) for module in undo(model).modules()] == before


def test_pickling_warns_once_and_the_loaded_model_can_be_accelerated_again(warnings):
    model, x = accelerate(Blur()), torch.randn(1, 2, 4, 4)
    copy.deepcopy(model)
    assert not warnings()
    for _ in range(2):
        torch.save(model, file := io.BytesIO())
        assert b"fe_tuner.pytorch" not in file.getvalue()
        loaded = accelerate(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
        assert loaded(x).equal(model(x)) and len(summary(loaded)) == 2
        model = loaded
    assert ["call accelerate" in line for line in warnings()] == [True, True]


def test_pickling_never_drops_a_modules_own_forward():
    model = Blur()
    model.inner.forward = torch.relu
    with pytest.raises(pickle.PicklingError, match=r"undo\(model\)"):
        pickle.dumps(accelerate(model))
    assert pickle.loads(pickle.dumps(undo(model))).inner.forward is torch.relu


def test_a_data_parallel_replica_runs_on_its_own_weights():
    model, x = accelerate(nn.DataParallel(Blur())), torch.ones(1, 2, 4, 4)
    replica, replica_of_inner = (part._replicate_for_data_parallel() for part in (model.module, model.module.inner))
    replica_of_inner.weight, replica_of_inner.bias = torch.ones(2, 2, 1, 1), None  # as `replicate` sets them
    replica.filter, replica.inner = torch.full((2, 2, 3, 3), 2.0), replica_of_inner
    assert replica(x).unique().tolist() == [72.0] and [row.calls for row in summary(model)] == [1, 1]


def test_a_comparison_is_stored_for_the_switches_that_matter_to_its_graph():
    graphs = [conv((1, 2, 4, 4), (2, 2, 3, 3), dtype=dtype) for dtype in ("float32", "float16")] + [sdpa((1, 2, 8, 8))]
    names = [set(), set(), set()]
    for deterministic in (False, True):
        for tf32 in (False, True):
            with torch.backends.cudnn.flags(enabled=True, deterministic=deterministic, allow_tf32=tf32):
                for found, graph in zip(names, graphs):
                    found.add(Peer().name(graph, False))
    assert list(map(len, names)) == [4, 2, 1] and all(f"PyTorch {torch.__version__}" in found for found in names)


def test_float32_attention_follows_the_switch_for_matrix_products_and_may_always_miss(fresh_compiler):
    graph, chooser = sdpa((1, 2, 8, 8), dtype="float32"), Chooser(Options(), open_store(None), "error")
    for allowed in (False, True):
        torch.backends.cuda.matmul.allow_tf32 = allowed  # which the fixture puts back
        assert chooser.options_for(graph, False).tf32 == allowed


def no_room(*tensors):
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize("name", ["channels last", "transposed", "packed heads", "learned bias"])
def test_pytorch_runs_each_pass_whose_plan_finds_no_room(name, warnings):
    case = CALLS[name]
    function, (tensors, settings) = aten.FUNCTIONS[case.function], case.arguments("cpu", torch.bfloat16)
    call = aten.describe(function, tensors, ((), settings), None)

    def compute(graph, *operands):
        if graph.op != "sdpa":  # whose statistics PyTorch cannot give
            no_room()
        return function.original(*operands, **settings), torch.zeros(graph.outputs[1].shape)

    route = with_stand_in_plans(call, tensors, call.graphs, compute=compute)
    found, wanted = (gradients(y, tensors) for y in (route.apply(*tensors), function.original(*tensors, **settings)))
    torch.testing.assert_close(found, wanted, atol=0.05, rtol=0.02)
    assert ["too little free GPU memory" in line for line in warnings()] == [True]


def test_eager_and_compiled_calls_survive_a_plan_that_finds_no_room(conv2d_has_plans, monkeypatch, warnings):
    model, x = nn.Conv2d(2, 2, 3).requires_grad_(False), torch.randn(1, 2, 5, 5)
    wanted = model(x)
    monkeypatch.setattr(StandInPlan, "_run", no_room)
    assert accelerate(model)(x).equal(wanted) and len(warnings()) == 1
    call = aten.describe(aten.FUNCTIONS["conv2d"], tensors := (x, model.weight, model.bias), ((), {}), None)
    result = with_stand_in_plans(call, tensors, ["forward"], eager=False).apply(*tensors)
    assert result.equal(native.convolution(call.graphs["forward"], *tensors))
    assert fits(result, call.graphs["forward"].outputs[0])


@torch.no_grad()
def test_the_backends_layer_survives_a_plan_that_finds_no_room(warnings):
    class Cramped(ByDefinition):
        def _run_on_plan(self, chooser, blueprint, graph, device):
            return no_room

    torch.compiler.reset()
    model, x = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU()), torch.randn(2, 8, 5, 5)
    torch.testing.assert_close(Cramped().compile(model)(x), model(x))
    assert len(warnings()) == 1


@pytest.mark.parametrize("error", [MemoryError("Out of memory allocating 8 bytes"), torch.OutOfMemoryError("no room")])
def test_no_room_to_choose_a_side_leaves_the_call_to_pytorch(cache, error):
    class Cramped(Chooser):
        def _choose(self, *_):
            raise self.error

    chooser = Cramped(Options(), open_store(cache), "tune")
    chooser.error = error
    assert chooser.choice(sized(1), 0, Peer(), False, False) == Choice(None, str(error))
    chooser.error = RuntimeError("another fault")
    with pytest.raises(RuntimeError, match="another fault"):
        chooser.choice(sized(2), 0, Peer(), False, False)


def test_both_passes_of_a_reentrant_checkpoint_stay_with_pytorch():
    def reasons(x):
        call = aten.describe(aten.FUNCTIONS["conv2d"], (x, weight), ((), {}), None, eager=True)
        if isinstance(call, str):
            seen.append(call)
        states.append([getter() for getter in getters("conv", x.dtype)])
        return torch.conv2d(x, weight)

    x, weight, seen, states = torch.randn(1, 2, 4, 4, requires_grad=True), torch.randn(2, 2, 1, 1), [], []
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        mode()(reasons)(x)
    assert not seen
    torch.utils.checkpoint.checkpoint(reasons, x, use_reentrant=True).sum().backward()
    assert len(seen) == 2 and "checkpoint" in seen[0]
    assert states[3] != states[1] and states[4] != states[0]  # so no route is reused for them
