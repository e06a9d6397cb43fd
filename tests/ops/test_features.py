"""Fused products and attention's features, as far as they go with no GPU: rules, tensors, small inputs and files."""

import inspect
import re
import struct
from random import Random

import feature_cases as cases
import pytest
from support import ROOT

from fe_tuner import ArgumentError, conv, conv_transpose, matmul, sdpa, sdpa_backward
from fe_tuner.cache import open_store
from fe_tuner.gpu.runtime.catalog import brief
from fe_tuner.gpu.runtime.compiler import compile_kernel
from fe_tuner.gpu.runtime.warming import backend_text
from fe_tuner.ops import BUILDERS, rebuild
from fe_tuner.ops.host_values import host_bytes
from fe_tuner.workload.reader import read_workloads

BASE = {
    conv: {"x": (2, 16, 9, 9), "w": (8, 16, 3, 3)},
    conv_transpose: {"x": (2, 16, 9, 9), "w": (16, 8, 3, 3)},
    matmul: {"a": (2, 5, 16), "b": (16, 8)},
    sdpa: {"q": (2, 4, 16, 64), "k": (2, 2, 32, 64)},
    sdpa_backward: {"q": (2, 4, 16, 64), "k": (2, 2, 32, 64)},
}


@pytest.mark.parametrize(
    ("builder", "change", "message"),
    [
        (conv, {"activation": "gleu"}, "activation must be one of .* did you mean 'gelu'"),
        (conv, {"negative_slope": 0.2}, "negative_slope needs activation='leaky_relu'"),
        (conv, {"bias": (8,)}, "bias must be True or False"),
        (conv, {"padding": "causal"}, "which dimension is time"),
        (conv, {"out_dtype": "bf16"}, "only for FP8"),
        (conv, {"dtype": "fp8"}, "FP8 only with layout='nhwc'"),
        (conv, {"dtype": "fp8", "layout": "nhwc", "residual": True}, "needs an out_dtype"),
        (conv_transpose, {"dtype": "fp8", "layout": "nhwc"}, "forward convolution only"),
        (matmul, {"b": (8, 16)}, r"b is \(K, N\) in every layout"),
        (matmul, {"b": (3, 16, 8)}, "leave it out to share one b"),
        (sdpa, {"window": 8}, "needs causal"),
        (sdpa, {"window": (8, 2), "causal": "top_left"}, "which causal forbids"),
        (sdpa, {"alibi": True}, "alibi needs causal='top_left'"),
        (sdpa, {"causal": "bottom_right", "bias": True}, "put it into the mask"),
        (sdpa, {"mask": (2, 4, 16, 1)}, "mask must have shape"),
        (sdpa, {"page_size": 12}, "power of two"),
        (sdpa, {"pages": 8}, "pages needs a page_size"),
        (sdpa, {"dropout": 1.0}, "below 1"),
        (sdpa, {"dropout": 0.1, "q": (2, 4, 1, 64)}, "dropout needs more than one query"),
        (sdpa, {"packed_qkv": True}, "as many keys as queries"),
        (sdpa, {"q_strides": (4100, 1024, 64, 1)}, "multiples of 16 bytes"),
        (sdpa, {"dtype": "fp8", "mask": True}, "cannot be FP8 with mask"),
        (sdpa, {"dtype": "fp8", "dropout": 0.1}, "cannot be FP8 with dropout"),
        (sdpa, {"dtype": "fp8", "ragged": True}, "cannot be FP8 with ragged"),
        (sdpa_backward, {"dtype": "fp8", "q": (2, 4, 24, 64)}, "multiple of 16"),
        (sdpa_backward, {"bias_grad": True}, "bias_grad needs a bias"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(builder, change, message):
    with pytest.raises(ArgumentError, match=message):
        builder(**BASE[builder] | change)


@pytest.mark.parametrize("builder", BASE)
def test_an_argument_at_its_default_alters_no_key(builder):
    parameters = inspect.signature(builder).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    graph = builder(**defaults | BASE[builder])
    assert graph.key == builder(**BASE[builder]).key
    assert graph.arguments.keys() == {*BASE[builder], "dtype", "layout"}


def test_each_feature_has_a_key_of_its_own_and_is_rebuilt_from_its_entry():
    lacking = {("matmul", "causal padding"), ("matmul", "sample_bias")}
    features = [(op, name) for op in cases.PRODUCTS for name in cases.PRODUCT_FEATURES if (op, name) not in lacking]
    features += [("sdpa", name) for name in cases.ATTENTION_FEATURES if name != "bias_grad"]
    graphs = [cases.with_feature(*feature, "bfloat16") for feature in features]
    assert len({graph.key for graph in graphs}) == len(graphs)
    assert [rebuild(graph.problem) for graph in graphs] == [graph.anonymous for graph in graphs]


@pytest.mark.parametrize(
    ("builder", "change", "tensors"),
    [
        (conv, {"bias": True, "residual": True}, {"bias": (8,), "residual": (2, 8, 7, 7)}),
        (conv, {"padding": ["causal", 0]}, {"y": (2, 8, 9, 7)}),
        (conv_transpose, {"stride": 2, "padding": ["causal", 0]}, {"y": (2, 8, 18, 19)}),
        (matmul, {"dtype": "fp8"}, {"descale_a": (1,), "descale_b": (1,), "scale_c": (1,), "c": (2, 5, 8)}),
        (sdpa, {"ragged": (20, 50)}, {"q": (20, 4, 64), "v": (50, 2, 64), "q_offsets": (3,), "o": (20, 4, 64)}),
        (sdpa, {"page_size": 8, "pages": 5}, {"k": (5, 2, 8, 64), "page_table": (2, 4), "kv_len": (2,)}),
        (sdpa, {"mask": True, "dropout": 0.5}, {"mask": (2, 4, 16, 32), "seed": (1,)}),
    ],
)
def test_the_tensors_of_a_feature(builder, change, tensors):
    graph = builder(**BASE[builder] | change)
    assert tensors.items() <= {tensor.name: tensor.shape for tensor in graph.inputs + graph.outputs}.items()


def test_the_backward_pass_gives_each_query_its_own_row_of_a_shared_bias():
    settings = BASE[sdpa] | {"bias": (2, 1, 1, 32)}
    assert [sdpa(**settings).temporaries, [t.shape for t in sdpa_backward(**settings).temporaries]] == [
        (),
        [(2, 1, 16, 32)],
    ]


def test_a_need_names_the_feature_and_what_it_lacks():
    needs = sdpa(**BASE[sdpa], dtype="fp8").needs
    assert [need.unmet("9.0", "9.19.0") for need in needs] == [None, None]
    assert needs[1].unmet("8.9", "9.19.0") == "FP8 attention needs compute capability 9.0 or later, and this is 8.9"
    assert needs[1].unmet("10.0", "9.0.1") == "FP8 attention needs cuDNN 9.1 or later, and this is 9.0.1"


def test_a_refusal_keeps_each_engines_reason_and_drops_the_rest():
    text = """no engine proposed a plan for this graph (the backend declined: No valid engine configs for ____
    Warning: CUDNN_STATUS_NOT_SUPPORTED; Reason: ptr->isSupported() {"engineId":1}
    Warning: CUDNN_STATUS_NOT_SUPPORTED_SHAPE; Reason: FMHA decode does not support dropout at: p_dropout != 1.0f
    Warning: CUDNN_STATUS_NOT_SUPPORTED_ARCH_MISMATCH; Reason: only Blackwell is supported at: deviceVer < 1200"""
    assert brief(RuntimeError(text)) == "FMHA decode does not support dropout"


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("q_offsets", [0, 9], [0, 9, 9]),
        ("kv_len", 7, [7, 7]),
        ("kv_len", [32], [32, 0]),
        ("page_table", [[4, 1]], [4, 1, 0, 0, 0, 0, 0, 0]),
        ("q_offsets", [1, 9], "must start at 0"),
        ("q_offsets", [0, 17], "rise by 0 to 16"),
        ("q_offsets", [0, 9, 8], "rise by 0 to 16"),
        ("q_offsets", [0, 16, 21], "at most 20"),
        ("kv_len", [1, 2, 3], "takes at most 2"),
        ("page_table", [[5]], "at most 4"),
        ("page_table", [0, 1], "must be a list"),
    ],
)
def test_small_inputs_as_python_numbers(name, value, expected):
    tensor = sdpa(**BASE[sdpa], ragged=20, page_size=8, pages=5).tensors[name]
    if isinstance(expected, str):
        with pytest.raises(ArgumentError, match=expected):
            host_bytes(tensor, value)
    else:
        assert host_bytes(tensor, value) == struct.pack(f"{len(expected)}i", *expected)


def test_attentions_own_kernels_compile():
    seeded = Random(1)
    graphs = [cases.random_attention_features(seeded, op) for op in cases.ATTENTIONS for _ in range(8)]
    graphs += [cases.with_feature(op, "lengths", "float8_e4m3fn") for op in cases.ATTENTIONS]
    kernels = [kernel for graph in graphs for kernel in graph.first_kernels() + graph.final_kernels()]
    assert len(kernels) > 12 and all(compile_kernel(kernel, "9.0") for kernel in kernels)


def test_features_in_a_workload(tmp_path):
    (tmp_path / "w.yaml").write_text("""
defaults: {bias: true, activation: SiLU, dtype: bf16}
graphs:
  - {name: layer, op: conv, x: 2x16x9x9, w: 8x16x3x3, residual: yes, sweep: {pass: [forward, dgrad]}}
  - {name: linear, op: matmul, a: 2x5x16, b: 16x8, layout: linear, sweep: {batch: [3]}}
  - {name: masked, op: sdpa, q: 2x4x16x64, mask: 2x1x1x16, sweep: {batch: [3], kv_len: [32]}}
""")
    fused = {"bias": True, "activation": "silu", "dtype": "bf16"}
    assert [item.graph for item in read_workloads([tmp_path / "w.yaml"])] == [
        conv(**BASE[conv], residual=True, **fused),
        BUILDERS["conv_dgrad"](**BASE[conv], dtype="bf16"),
        matmul((3, 5, 16), (16, 8), layout="nt", **fused),
        sdpa((3, 4, 16, 64), (3, 4, 32, 64), mask=(3, 1, 1, 32), dtype="bf16"),
    ]


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*")), ids=lambda path: path.name)
def test_each_config_reads_and_names_its_source(path):
    assert read_workloads([path]) and re.search(r"^# Source: ", path.read_text(), re.MULTILINE)


def test_cudnns_own_text_is_found_in_a_real_plan_and_in_nothing_else():
    [bundle] = ROOT.glob("tests/format_1/*.zip")
    texts = [backend_text(blob) for entry in open_store(bundle).entries() for blob in entry.result.built.blobs]
    assert any(texts) and all(text[:1] + text.rstrip(b"\0")[-1:] == b"{}" for text in texts if text)
    assert backend_text(b"") is None
    blob = next(b for entry in open_store(bundle).entries() for b in entry.result.built.blobs if backend_text(b))
    start = blob.index(backend_text(blob))
    assert backend_text(blob[: start + 20]) is None and backend_text(blob[:start] + b"?" + blob[start + 1 :]) is None
