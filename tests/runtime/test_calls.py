"""The decisions in a call that need no GPU: which arrays fit, and where temporaries lie."""

import itertools
import json
import threading
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
from feature_cases import random_slice
from hypothesis import given
from hypothesis import strategies as st

from fe_tuner import ArgumentError, conv
from fe_tuner.gpu.runtime.checks import View, aligned, in_order, require_apart, require_fit
from fe_tuner.gpu.runtime.executor import Executable
from fe_tuner.ops.tensor import packed
from fe_tuner.program import CudnnStep, Program, framed

X = conv((1, 8, 4, 6), (8, 8, 3, 3), layout="nhwc").inputs[0]
FITS = View((1, 8, 4, 6), (192, 1, 48, 8), "float16", device=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"device": -1}, "x is not on a GPU"),
        ({"device": 1}, "x is on GPU 1"),
        ({"dtype": "bfloat16"}, "x has dtype bfloat16"),
        ({"shape": (1, 8, 6, 4)}, "x has shape"),
        ({"strides": (192, 24, 6, 1)}, "x has strides"),
        ({"strides": (192, 1.5, 48, 8)}, "x has strides"),
        ({"needs_grad": True}, "x requires grad"),
    ],
)
def test_an_array_that_differs_in_one_way_is_refused_for_that(change, message):
    require_fit("x", FITS._replace(strides=(7, 1, 48, 8)), X, "float16", 0)  # a batch of 1 has any stride
    with pytest.raises(ArgumentError, match=message):
        require_fit("x", FITS._replace(**change), X, "float16", 0)


@pytest.mark.parametrize("address", [0, 8, 4098])
def test_an_address_must_be_a_multiple_of_16(address):
    assert aligned("x", 4112) == 4112
    with pytest.raises(ArgumentError, match="aligned"):
        aligned("x", address)


def test_inputs_may_overlap_and_outputs_may_not():
    nbytes = [64, 64, 32, 32]
    tensors = [packed(name, (size,), "uint8") for name, size in zip("xwyz", nbytes)]
    require_apart(tensors, nbytes, [1000, 1000, 1064, 968], inputs=2)
    with pytest.raises(ArgumentError, match=r"out \(y\) shares memory with w"):
        require_apart(tensors, nbytes, [0, 1000, 1063, 2000], inputs=2)
    with pytest.raises(ArgumentError, match=r"out \(z\) shares memory with y"):
        require_apart(tensors, nbytes, [0, 100, 1000, 969], inputs=2)


def are_apart(x, y, distance):
    try:
        require_apart([x, y], [x.nbytes, y.nbytes], [4096, 4096 + distance * x.itemsize], inputs=1)
    except ArgumentError:
        return False
    return True


@pytest.mark.parametrize(("layout", "strides"), [("nhwc", (144, 1, 72, 24)), ("nchw", (144, 6, 3, 1))])
def test_a_layer_may_read_some_channels_of_a_buffer_and_write_others(layout, strides):
    graph = conv((2, 8, 2, 3), (4, 8, 1, 1), layout=layout, x_strides=strides, y_strides=strides)
    for read, written in itertools.product(range(17), range(21)):
        is_free = written + 4 <= read or read + 8 <= written
        assert are_apart(graph.inputs[0], graph.outputs[0], (written - read) * strides[1]) == is_free


def test_slices_that_share_an_element_are_always_refused():
    random, interleaved = Random(0), 0
    for _ in range(200):
        layer = {"x": (2, 2, 2, 3), "w": (2, 2, 1, 1), "layout": random.choice(["nchw", "nhwc"])}
        strides = [random_slice(random, conv(**layer).inputs[0], layer["layout"]) for _ in range(2)]
        graph = conv(**layer, x_strides=strides[0], y_strides=random.choice([*strides, None]))
        x, y = graph.inputs[0], graph.outputs[0]
        read, written = ({np.dot(place, each.strides) for place in np.ndindex(each.shape)} for each in (x, y))
        for distance in range(1 - y.span, x.span):
            if are_apart(x, y, distance):
                assert read.isdisjoint(offset + distance for offset in written), (graph, distance)
                interleaved += 1
    assert interleaved > 1000


def test_the_executor_mends_before_a_frame_moves_the_result():
    graph = conv((2, 8, 4), (8, 8, 1), y_strides=(64, 4, 1))
    program, calls = framed(graph, Program.plain(graph.plain, CudnnStep(0))).mended(graph), []
    launches = [lambda at, *_, name=name: calls.append((name, *at)) for name in ("product", "copy", "mending")]
    device = SimpleNamespace(lock=threading.Lock(), handle=SimpleNamespace(stream=0))
    Executable(device, graph, program, launches, 0).run([1, 2, 3], workspace=4096, stream=0)
    assert calls == [("product", 1, 2, 4096), ("mending", 1, 2, 4096), ("copy", 4096, 3)]


def test_a_fence_runs_straight_before_each_of_cudnns_steps():
    graph = conv((2, 8, 4), (8, 8, 1), x_strides=(64, 4, 1), y_strides=(64, 4, 1))
    program = framed(graph, Program.plain(graph.plain, CudnnStep(0))).amended(graph, is_mended=True, is_fenced=True)
    names, calls = ("copy in", "product", "copy out", "mending", "fence"), []
    launches = [lambda *_, name=name: calls.append(name) for name in names]
    device = SimpleNamespace(lock=threading.Lock(), handle=SimpleNamespace(stream=0))
    Executable(device, graph, program, launches, 0).run([1, 2, 3], workspace=4096, stream=0)
    assert calls == ["copy in", "fence", "product", "mending", "copy out"]
    assert Program.from_json(json.loads(json.dumps(program.to_json()))) == program
    assert Program((CudnnStep(1), CudnnStep(2))).fenced(graph).running_order == [2, 0, 2, 1]


def test_inputs_come_by_position_or_by_name():
    assert in_order(["q", "k", "q_len"], (1,), {"k": 2}) == (1, 2, None)
    for inputs, named, fault in [((1, 2, 3), {}, "got 3"), ((1,), {"q": 1}, "q twice"), ((1,), {}, "not get k")]:
        with pytest.raises(ArgumentError, match=fault):
            in_order(["q", "k"], inputs, named)


@given(st.integers(0, 10**6), st.lists(st.integers(1, 10**6), max_size=5))
def test_temporaries_are_aligned_and_follow_each_other_after_cudnns_part(cudnn_bytes, sizes):
    offsets, total = Program((), tuple((str(n), size) for n, size in enumerate(sizes))).workspace_layout(cudnn_bytes)
    ends = [cudnn_bytes, *(offset + size for offset, size in zip(offsets, sizes, strict=True))]
    assert all(offset % 256 == 0 and 0 <= offset - end < 256 for offset, end in zip(offsets, ends))
    assert total == ends[-1]
