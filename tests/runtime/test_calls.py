"""The decisions in a call that need no GPU: which arrays fit, and where temporaries lie."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fe_tuner import ArgumentError, conv
from fe_tuner.gpu.runtime.checks import View, aligned, in_order, require_apart, require_fit
from fe_tuner.program import Program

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
    names, nbytes = ["x", "w", "y", "z"], [64, 64, 32, 32]
    require_apart(names, nbytes, [1000, 1000, 1064, 968], inputs=2)
    with pytest.raises(ArgumentError, match=r"out \(y\) shares memory with w"):
        require_apart(names, nbytes, [0, 1000, 1063, 2000], inputs=2)
    with pytest.raises(ArgumentError, match=r"out \(z\) shares memory with y"):
        require_apart(names, nbytes, [0, 100, 1000, 969], inputs=2)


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
