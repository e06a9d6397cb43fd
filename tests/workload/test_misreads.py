"""Workloads that could be read as another graph than their writer meant."""

import json
import re

import pytest

from fe_tuner import ArgumentError, conv, matmul, sdpa
from fe_tuner.workload.reader import read_workloads

CONV = "op: conv\nx: [2, 16, 12, 12]\nw: [16, 16, 3, 3]\n"
ATTENTION = "op: sdpa\nq: [4, 4, 4096, 64]\nlayout: bshd\n"
LAYER = "{op: conv, x: [2, 16, 12, 12], w: [16, 16, 3, 3]}"


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "w.yaml").write_text(text)
        return read_workloads([tmp_path / "w.yaml"])

    return read


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("op: conv\nx: (2, 2*8, 12, 12)\nw: (16, 2*8, 3, 3)", "x is ambiguous .* arithmetic"),
        ("op: conv\nx: [2, 2x8, 12]\nw: [16, 16, 3]", "x must be a shape"),
        (CONV + "stride: 2*2", "stride is ambiguous .* arithmetic"),
        (ATTENTION + "window: 2*1024", "window is ambiguous .* arithmetic"),
        (ATTENTION + "ragged: 8x1024", "ragged is ambiguous .* arithmetic"),
        (CONV + "sweep:\ndilation: [1, 2]", "sweep is empty, and dilation after it may be its axis"),
        (CONV + "sweep:\n  padding: 0, 1", r"write padding: \[0, 1\] for a graph with each"),
        (CONV + "sweep:\n  batch: 1 8", r"write the values of batch in brackets: \[1, 8\]"),
        (f"defaults: {{sweep: {{pass: [fwd, bwd]}}}}\ngraphs: [{LAYER}]", "pass backward fits none .* dgrad and wgrad"),
        (f"defaults: {{sweep: {{seq_len: [8, 16]}}}}\ngraphs: [{LAYER}]", "seq_len 8 fits none of the graphs"),
        (ATTENTION + "ragged: 1", "ragged is ambiguous .* write true"),
        (CONV.replace("conv", "conv1d"), "op is conv1d, but x has 2 spatial dimensions"),
        (CONV.replace("conv", "Conv_Transpose3d"), "op is conv_transpose3d, but x has 2"),
        (ATTENTION + "ragged: 9,216", "ragged may have a thousands separator"),
        (ATTENTION + "ragged: 8 192", "ragged may have a thousands separator"),
        (ATTENTION + "window: 1,024", "window .*thousands separator"),
        (ATTENTION + "sweep: {seq_len: [512, 1,536]}", "sweep may have a thousands separator"),
        ("op: matmul\na: [4, 4,608]\nb: [4,608, 768]", "a may have a thousands separator"),
        ("op: matmul\na: [2, 2,048]\nb: [2,048, 64]", "thousands separator"),
        ("op: conv\nx: [1, 8, 48.000]\nw: [8, 8, 3]", "x is ambiguous .* thousands separator"),
        (CONV + "max_workspace: 500.000", "max_workspace is ambiguous .* thousands separator"),
        (CONV + "max_workspace: 1.5", "max_workspace .* unit"),
        (CONV + "kernel_size: 3", r"it goes in the filter's shape, as in w: \["),
        (ATTENTION + "num_heads: 8", "it goes in the shapes of q and k"),
    ],
)
def test_what_could_mean_two_things_is_refused_with_the_cause(read, text, cause):
    with pytest.raises(ArgumentError) as caught:
        read(text)
    assert re.search(cause, str(caught.value)), caught.value


STEM = conv((32, 3, 224, 224), (64, 3, 7, 7))


@pytest.mark.parametrize(
    ("text", "graph"),
    [
        ("op: conv\nx: [32, 3, 224,224]\nw: [64, 3, 7,7]", STEM),
        ("op: conv\nx: [32,3,224,224]\nw: [64,3,7,7]", STEM),
        ("op: conv\nx: 32,3,224,224\nw: 64*3*7*7", STEM),
        ("op: conv2d\nx: 32 3 224 224\nw: [64.0, 3, 7, 7]", STEM),
        (
            json.dumps({"op": "matmul", "a": [4, 4, 608], "b": [4, 608, 768]}, separators=(",", ":")),
            matmul((4, 4, 608), (4, 608, 768)),
        ),
        (ATTENTION + "window: 4, 128", sdpa((4, 4, 4096, 64), layout="bshd", window=(4, 128))),
        (ATTENTION + "ragged: 9_216", sdpa((4, 4, 4096, 64), layout="bshd", ragged=9216)),
        (CONV + "sweep:\npadding: 1", conv((2, 16, 12, 12), (16, 16, 3, 3), padding=1)),
        (CONV + "sweep: {stride: [[1, 2]]}", conv((2, 16, 12, 12), (16, 16, 3, 3), stride=(1, 2))),
    ],
)
def test_what_has_one_meaning_is_read(read, text, graph):
    assert [item.graph for item in read(text)] == [graph]


def test_one_list_of_passes_serves_convolutions_with_no_attention(read):
    items = read(f"defaults: {{sweep: {{pass: [forward, dgrad, wgrad, backward]}}}}\ngraphs: [{LAYER}]")
    assert [item.graph.op for item in items] == ["conv", "conv_dgrad", "conv_wgrad"]


def test_a_default_that_fits_no_graph_warns(read, caplog):
    read(f"defaults:\n  layout: bshd\ngraphs: [{LAYER}]")
    assert "w.yaml:2: the default layout: bshd fits none of the graphs" in caplog.text


MANY = "".join(f"- {{a: [{rows}, 8], b: [8, 8]}}\n" for rows in range(1, 2501))


@pytest.mark.parametrize(
    "text",
    [
        f"graphs:\n{MANY}defaults: {{op: matmul}}\n",
        f"base: &base\n  defaults: {{op: matmul}}\ngraphs:\n{MANY}<<: *base\n",
    ],
    ids=["written", "merged"],
)
def test_a_long_file_is_not_judged_before_its_defaults(read, text):
    assert len(read(text)) == 2500


def test_a_fault_in_the_start_of_a_long_file_ends_the_reading(read):
    with pytest.raises(ArgumentError, match=r"(?s)faults in its start.*:3: .*casual"):
        read(f"defaults: {{op: matmul}}\ngraphs:\n- {{casual: true}}\n{MANY}")
