"""Fused products and attention's features agree with PyTorch in float64, freshly tuned and in a new process."""

import importlib.util
import itertools
import math
import pickle
import subprocess
import sys
from random import Random

import feature_cases as cases
import pytest
from support import ROOT, command, command_json, random_convolution, run_python

import fe_tuner
from fe_tuner.candidates.forms.fusion import split_program
from fe_tuner.candidates.forms.rules import all_forms

from . import feature_table, oracle
from .oracle import torch
from .test_builders import assert_rejected_plans_are_off
from .test_deep import rejected_on_finite_data, store_as_winner

pytestmark = pytest.mark.gpu

SHARDS = 13


def tuned_and_right(graph):
    plan = fe_tuner.tune(graph, limit=1 if "sdpa" in graph.op else 3, forms=False)  # the third has our own epilogue
    assert (plan.source, plan.check) == ("tuned", "reference")
    oracle.assert_right(plan)
    assert_rejected_plans_are_off(plan)


def assert_right_in_a_new_process(graphs, tmp_path):
    (tmp_path / "graphs").write_bytes(pickle.dumps(graphs))
    printed = run_python(
        """
        import logging, pickle
        import fe_tuner
        from gpu import oracle
        logging.basicConfig(stream=sys.stdout)
        for graph in pickle.load(open(sys.argv[1], "rb")):
            oracle.assert_right(fe_tuner.load(graph, on_miss="error"), seed=1)
            print("right")
        """,
        tmp_path / "graphs",
    )
    lines = [line for line in printed.splitlines() if "no plan is right on very negative" not in line]
    assert lines == ["right"] * len(graphs)


@pytest.mark.parametrize("shard", range(SHARDS))
def test_each_feature_in_each_dtype_and_pass(shard, tmp_path, record_property):
    graphs, failures = [], []
    documented = feature_table.documented() if torch.cuda.get_device_capability() == (9, 0) else {}
    for cell in feature_table.CELLS[shard::SHARDS]:
        try:
            graph = cases.with_feature(*cell)
        except TypeError:
            continue
        try:
            tuned_and_right(graph)
            graphs.append(graph)
            record_property("works", " | ".join(cell))
        except fe_tuner.NoPlanError as error:
            if documented.get(cell) or "needs" not in str(error):
                failures.append(f"{cell}: {str(error)[:900]}")
        except AssertionError as error:
            failures.append(f"{cell}: {str(error)[:900]}")
    assert not failures, "\n".join(failures)
    assert_right_in_a_new_process(graphs, tmp_path)


def random_combinations():
    seeded = Random(6)
    kinds = itertools.product(["conv", "conv_transpose"], cases.DTYPES[:3], ["nchw", "nhwc"], range(2))
    graphs = [cases.fused(seeded, random_convolution(seeded, *kind[:3], large=True)) for kind in kinds]
    graphs += [cases.random_matmul(seeded, dtype, large=True) for dtype in cases.DTYPES for _ in range(3)]
    return graphs + [
        cases.random_attention_features(seeded, op, large=True) for op in cases.ATTENTIONS for _ in range(26)
    ]


@pytest.mark.parametrize("shard", range(SHARDS))
def test_random_combinations(shard, tmp_path):
    tuned, refused, failures = [], [], []
    for graph in random_combinations()[shard::SHARDS]:
        try:
            tuned_and_right(graph)
        except (fe_tuner.NoPlanError, AssertionError) as error:
            (refused if " refuses " in str(error) else failures).append(str(error)[:900])
        else:
            tuned.append(graph)
    assert not failures and len(refused) <= 1, "\n".join(failures + refused)
    assert_right_in_a_new_process(tuned, tmp_path)


@pytest.mark.parametrize(
    "graph",
    [
        fe_tuner.conv((9, 70, 63, 65), (72, 70, 3, 3), padding=1, bias=True, residual=True, activation="silu"),
        fe_tuner.conv(
            (4, 8, 32, 64), (16, 8, 3, 3), padding=1, bias=True, residual=True, activation="relu", layout="nhwc"
        ),
        fe_tuner.conv((2, 64, 17, 31), (3, 64, 3, 3), bias=True, activation="tanh", layout="nhwc", dtype="float32"),
        fe_tuner.conv_transpose((4, 64, 33, 32), (64, 16, 4, 4), stride=2, padding=1, bias=True, dtype="bf16"),
    ],
    ids=["nchw", "repeated bias", "few channels", "transposed"],
)
def test_the_forms_of_fused_graphs(graph, cache):
    for number, form in enumerate(all_forms(graph)[:4]):
        result = store_as_winner(graph, form, cache / str(number)).result
        assert not rejected_on_finite_data(result)
        oracle.assert_right(fe_tuner.load(graph, on_miss="error", cache=cache / str(number)))


def test_a_fused_depthwise_convolution_starts_from_the_bare_one():
    plan = fe_tuner.load(fe_tuner.conv((2, 96, 14, 14), (96, 1, 7, 7), padding=3, groups=96, bias=True, layout="nhwc"))
    assert "then epilogue" in repr(plan)
    oracle.assert_right(plan)


def test_a_deep_search_tries_the_fused_plans_the_split_ones_and_forms():
    graph = fe_tuner.conv((8, 8, 56, 56), (32, 8, 3, 3), padding=1, bias=True, activation="gelu", layout="nhwc")
    plan = fe_tuner.tune(graph, search="deep", budget=15)
    oracle.assert_right(plan)
    timed = [trial.candidate for trial in plan.trials if trial.time_us]
    assert split_program(graph)
    assert {(name.startswith("engine"), name.endswith("epilogue")) for name in timed} == {
        (True, False),
        (True, True),
        (False, False),
    }


@pytest.mark.parametrize(
    "settings", [{"page_size": 16, "pages": 40}, {"ragged": (40, 400)}, {"lengths": True, "window": 50}]
)
def test_padding_may_hold_anything(settings):
    graph = fe_tuner.sdpa((3, 4, 9, 64), (3, 2, 160, 64), causal="bottom_right", stats=True, **settings)
    plan, lengths = fe_tuner.tune(graph, limit=1), [131, 0, 17]
    inputs = dict(zip((tensor.name for tensor in graph.inputs), oracle.random_inputs(graph)))
    own = {
        "kv_len": lengths,
        "kv_offsets": [0, 131, 131, 148],
        "page_table": [range(9, 19), range(20, 30), range(30, 40)],
    }
    inputs |= {name: torch.tensor(own[name], dtype=torch.int32, device="cuda") for name in own if name in inputs}
    for pool in (inputs["k"], inputs["v"]):
        if graph.page_size:
            pool[:9] = pool[17, :, 3:] = pool[18:30] = pool[31, :, 1:] = pool[32:] = math.nan
        elif graph.ragged:
            pool[148:] = math.nan
        else:
            pool[0, :, 131:] = pool[1] = pool[2, :, 17:] = math.nan
    assert oracle.error_of(graph, list(inputs.values()), plan(**inputs)) < 8


@pytest.mark.parametrize(
    "graph",
    [
        fe_tuner.sdpa_backward((3, 4, 256, 128), lengths=True, layout="bshd"),
        fe_tuner.sdpa_backward((3, 4, 256, 128), lengths=True, dtype="fp8"),
        fe_tuner.sdpa((3, 4, 256, 128), lengths=True, dropout=0.1, dtype="bfloat16"),
        fe_tuner.sdpa((3, 4, 256, 128), lengths=True, dtype="fp8"),
    ],
    ids=repr,
)
def test_padding_may_hold_anything_in_every_pass_and_a_bad_length_gives_nan(graph):
    plan = fe_tuner.tune(graph, limit=1, forms=False)
    inputs = dict(zip((tensor.name for tensor in graph.inputs), oracle.random_inputs(graph)))
    for name in {"q", "k", "v", "do"} & inputs.keys():
        for sequence, length in zip(inputs[name], inputs["kv_len" if name in "kv" else "q_len"].tolist()):
            sequence[:, length:] = math.nan
    assert oracle.error_of(graph, list(inputs.values()), plan(**inputs)) < 8
    inputs["kv_len"][1], inputs["q_len"][2] = 2**30, -7
    result = plan(**inputs)
    is_nan = (result[0] if graph.backward else result).float().isnan().flatten(1)
    assert not is_nan[0].any() and is_nan[1:].all()


@pytest.mark.parametrize("forms", [False, True])
def test_a_page_past_the_length_need_not_exist(forms):
    plan = fe_tuner.tune(graph := fe_tuner.sdpa((2, 8, 1, 64), (2, 2, 256, 64), page_size=16), forms=forms)
    inputs = dict(zip((tensor.name for tensor in graph.inputs), oracle.random_inputs(graph)))
    inputs["kv_len"].fill_(20)
    wanted = plan(**inputs)
    inputs["page_table"][0, 2:], inputs["page_table"][1, 2:] = -1, 2**30
    assert plan(**inputs).equal(wanted)


def test_small_inputs_may_be_python_numbers_when_tuning_and_calling():
    graph = fe_tuner.sdpa((3, 2, 8, 64), (3, 2, 64, 64), ragged=20, page_size=16, pages=9)
    own = {"q_offsets": [0, 8, 11], "kv_len": [50, 20], "page_table": [[8, 2, 5, 0], [1, 7]]}
    plan = fe_tuner.tune(graph, limit=1, inputs=own)
    inputs = dict(zip((tensor.name for tensor in graph.inputs), oracle.random_inputs(graph)))
    whole = {"q_offsets": [0, 8, 11, 11], "kv_len": [50, 20, 0], "page_table": [[8, 2, 5, 0], [1, 7, 0, 0], [0] * 4]}
    arrays = inputs | {name: inputs[name].new_tensor(value) for name, value in whole.items()}
    assert oracle.error_of(graph, list(arrays.values()), plan(**inputs | own)) < 8
    with pytest.raises(fe_tuner.ArgumentError, match="page_table must be at most 8"):
        fe_tuner.tune(graph, inputs={"page_table": arrays["page_table"] + 1})

    arrays["q_offsets"][2] = 21  # an array is not checked first, and must do no harm
    assert plan(**arrays).float().isnan().all()


def test_fp8_takes_its_scales_as_numbers_and_is_bytes_in_cupy():
    plan = fe_tuner.tune(cases.with_feature("matmul", "alone", "fp8"), limit=1, inputs={"scale_c": 8.0})
    a, b, *scales = oracle.random_inputs(plan.graph)
    assert oracle.error_of(plan.graph, [a, b, *scales], plan(a, b, *(scale.item() for scale in scales))) < 8
    assert plan(*plan.example_inputs()).dtype == "uint8"


def test_dropout_follows_its_seed():
    graph = fe_tuner.sdpa((2, 4, 200, 64), dropout=0.25)
    masks = [oracle.dropout_mask(graph, seed) for seed in (1, 1, 2)]
    assert masks[0].equal(masks[1]) and masks[0].float().mean().item() == pytest.approx(0.75, abs=0.01)
    assert (masks[0] == masks[2]).float().mean().item() == pytest.approx(0.75**2 + 0.25**2, abs=0.01)


def test_what_cudnn_refuses_is_named():
    if torch.cuda.get_device_capability() < (10, 0):
        with pytest.raises(fe_tuner.NoPlanError, match="needs compute capability"):
            fe_tuner.tune(fe_tuner.sdpa((1, 2, 64, 128), (1, 2, 128, 128), causal="bottom_right", dtype="fp8"))
    with pytest.raises(fe_tuner.NoPlanError, match="hidden_dim|head size") as caught:
        fe_tuner.tune(fe_tuner.sdpa_backward((1, 2, 64, 1024)), forms=False)
    assert "python engines" not in str(caught.value)


@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_config_tunes(shard):
    rows = command_json("tune", *sorted(ROOT.glob("configs/*")), "--limit", 3, "--shard", f"{shard}/{SHARDS}")
    assert rows and not [row for row in rows if row["error"]]


@pytest.mark.skipif(not importlib.util.find_spec("torchvision"), reason="needs torchvision")
def test_the_resnet_example():
    command("tune", ROOT / "configs" / "resnet50_inference.yaml", "--limit", 3)
    done = subprocess.run([sys.executable, ROOT / "examples" / "resnet50.py"], capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0 and "48 hits, 0 misses" in done.stdout, done.stdout + done.stderr[-2000:]
