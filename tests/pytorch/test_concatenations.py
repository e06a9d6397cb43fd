"""Layers share a concatenation's buffer, and a program cannot tell."""

import itertools

import pytest

torch = pytest.importorskip("torch")

from backend_cases import CASES, IMAGE, Net, assert_like_eager, conv, randomized  # noqa: E402
from by_definition import ByDefinition  # noqa: E402
from torch._inductor.utils import run_and_get_code  # noqa: E402

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.mark.parametrize("dynamic", [False, True])
def test_layers_share_a_buffer_with_no_copy_at_any_size(dynamic):
    model = randomized(CASES["concatenations that grow at the front"].build()).to(memory_format=torch.channels_last)
    compiled, inputs = (session := ByDefinition(True)).compile(model, dynamic=dynamic), [IMAGE, (3, 8, 4, 5)]
    inputs = [torch.randn(shape).contiguous(memory_format=torch.channels_last) for shape in inputs]
    _, [code] = run_and_get_code(compiled, inputs[0])
    assert code.count("empty_strided_cpu(") == 1 and "cpp_fused" not in code
    outputs = list(map(compiled, inputs))
    torch.testing.assert_close(outputs, list(map(model, inputs)), atol=1e-4, rtol=1e-4)
    assert session.calls == 12


@pytest.mark.parametrize("setting", ["cpp_wrapper", "memory_planning"])
def test_concatenations_stay_where_inductor_could_not_keep_their_buffer(setting, without_inductor):
    session, model = ByDefinition(), randomized(CASES["concatenations that grow at the front"].build())
    assert_like_eager(session.compile(model, options={setting: True}), model, torch.randn(IMAGE))
    assert session.calls == 4 and not any("y_strides" in graph.arguments for graph in session.graphs)


def test_a_layer_whose_plan_is_gone_still_writes_its_slice():
    session, model = ByDefinition(), randomized(CASES["a dense block"].build())
    assert_like_eager(compiled := session.compile(model), model, torch.randn(IMAGE))
    calls, session.wins = session.calls, lambda graph: False
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        assert_like_eager(compiled, model, torch.randn(IMAGE))
    assert session.calls == calls


def joined(net, x):
    first = net.first(x)
    second = net.second(first).relu()
    return first, second, torch.cat([first, second], 1)


def returns_everything(net, x):
    first, second, both = joined(net, x)
    return both, both.clone(), first.clone(), torch.cat([first, second], 1), torch.cat([both, net.last(both)], 1)


def changes_both_in_place(net, x):
    first, second, both = joined(net, x)
    first.mul_(2)
    both[:, 4:12] += 1
    return net.last(both), net.last(torch.cat([first, second], 1))


def writes_its_input(net, x):
    first, _, both = joined(net, x)
    result = net.last(both)
    x.copy_(first)
    return result, net.last(torch.cat([x, result], 1))


def reads_by_strides(net, x):
    first, _, both = joined(net, x)
    return net.last(both), both.as_strided((5, 3), (70, 2)) + 1, both.flatten(1), first.sum((2, 3))


def repeats_a_part(net, x):
    first, second, both = joined(net, x)
    return net.last(torch.cat([second, second], 1)), net.last(torch.cat([second, first], 1)), net.last(both)


def joins_a_weight(net, x):
    return (net.last(torch.cat([net.grid.expand_as(x) * 2, net.first(x)], 1)),)


def shares_memory(tensors):
    return [a.untyped_storage() is b.untyped_storage() for a, b in itertools.combinations(tensors, 2)]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "forward",
    [returns_everything, changes_both_in_place, writes_its_input, reads_by_strides, repeats_a_part, joins_a_weight],
)
def test_a_program_sees_eagers_tensors(forward, layout):
    parts = {"first": conv(8, 8), "second": conv(8, 8), "last": conv(16, 8)}
    model = Net(forward, **parts, grid=torch.nn.Parameter(torch.randn(8, 9, 7))).eval().to(memory_format=layout)
    compiled = (session := ByDefinition(constant_weights=True)).compile(model)
    inputs = [torch.randn(IMAGE).contiguous(memory_format=layout) for _ in range(2)]
    found, wanted = ([y for x in map(torch.clone, inputs) for y in (*side(x), x)] for side in (compiled, model))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4, check_stride=True)
    assert shares_memory(found) == shares_memory(wanted)
    assert any("y_strides" in graph.arguments for graph in session.graphs)
