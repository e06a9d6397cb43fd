"""What each release stored on a real GPU must open in every later version. Never rewrite those files."""

import hashlib
import json
import shutil
from itertools import islice
from random import Random

import pytest
from entries import cli_json, snapshot
from feature_cases import for_own_attention, random_norm
from form_cases import CASES, large_filter, narrow_weight_gradient
from support import ROOT

import fe_tuner
from fe_tuner.cache import labels, open_store
from fe_tuner.cache.choose import look_up
from fe_tuner.cache.entry import decode
from fe_tuner.candidates import attention, banded, depthwise, implicit_gemm, norms, weight_gradient
from fe_tuner.candidates.attention import wide_heads
from fe_tuner.candidates.forms.exact_product import exact_program
from fe_tuner.candidates.forms.rules import all_forms
from fe_tuner.hardware import Gpu
from fe_tuner.ops import rebuild
from fe_tuner.program import CudnnStep, Recipe
from fe_tuner.workload.reader import read_workloads

FIRST, SECOND = ROOT / "tests" / "format_1", ROOT / "tests" / "release_fd2df08"
ITEMS = {kept: {item.name: item for item in read_workloads([kept / "workload.yaml"])} for kept in (FIRST, SECOND)}
CLAMPED, CLEANED = ["clamp_indices"], ["clean_padding"] * 4
REWORDED = {
    "depthwise",
    "depthwise_small_blocks",
    "implicit_gemm",
    "warpgroup_gemm",
}  # whose labels have changed


def served(kept, name, location="bundle.zip"):
    store, item = open_store(kept / location), ITEMS[kept][name]
    [stored] = store.entries(item.graph.key)
    assert look_up(store, item.graph, stored.platform, item.options.restrictions) == stored
    assert rebuild(stored.problem) == item.graph and stored.platform.software.cudnn == "9.19.0"
    assert decode(stored.encode()) == stored
    return stored


@pytest.mark.parametrize(
    ("kept", "name", "added"),
    [
        *((FIRST, name, added) for name, added in {"plain": [], "form": [], "lengths": CLAMPED}.items()),
        *((SECOND, name, []) for name in ("plain", "relu", "fused", "norm", "decode")),
        *((SECOND, name, ["mend_nonfinite"]) for name in ("folded", "banded", "wgrad")),
        (SECOND, "paged", CLAMPED),
        (SECOND, "padded", CLAMPED + CLEANED),
    ],
)
def test_an_entry_keeps_its_compiled_code_and_gains_the_kernels_that_put_it_right(kept, name, added):
    result = served(kept, name).result
    steps = list(zip(result.program.all_steps, result.built.blobs, strict=True))
    assert all(blob for step, blob in steps if isinstance(step, CudnnStep))
    assert [step.name for step, blob in steps if not blob] == added
    assert str(result.program) in [trial.candidate for trial in result.trials]


def test_the_entry_is_the_bundles():
    assert served(FIRST, "plain", "cache") == served(FIRST, "plain")


def test_the_fields_that_the_first_release_lacked_are_filled_in():
    form, lengths = (served(FIRST, name).result for name in ("form", "lengths"))
    assert form.program.temporaries and form.program.cudnn_step.graph.op == "conv"
    assert (form.recipe.source, form.sources, form.effort.timer) == ("forms", {}, 1)
    assert [kernel.may_start_early for kernel in lengths.program.kernels] == [True, True]


def test_cudnn_reads_the_safe_copies():
    operands = served(SECOND, "paged").result.program.cudnn_step.operands
    assert operands == ("q", "k", "v", "safe_kv_len'", "safe_q_len'", "safe_page_table'", "o")


def changed(name, **fields):
    """The bytes of one of the second release's entries, with other fields. A function gives one from the old."""
    [file] = open_store(SECOND / "bundle.zip").files(ITEMS[SECOND][name].graph.key)
    data = json.loads(file.data.splitlines()[1])
    data |= {key: new(data[key]) if callable(new) else new for key, new in fields.items()}
    body = json.dumps(data).encode() + b"\n"
    return json.dumps({"format": 1, "sha256": hashlib.sha256(body).hexdigest()}).encode() + b"\n" + body


def test_a_plan_that_was_kept_with_a_known_fault_is_withdrawn(cache):
    item, fault = ITEMS[SECOND]["padded"], "no plan is right on very negative attention scores (dq has NaN)"
    (store := open_store(cache)).add(item.graph.key, data := changed("padded", caveats=[fault]))
    miss = look_up(store, item.graph, decode(data).platform, item.options.restrictions)
    assert miss.stale and fault in miss.reason


def compiled_by_cudnn(program):
    return program | {"steps": [program["steps"][0] | {"engine": 4, "knobs": {"KERNEL_CFG": 39}}]}


@pytest.mark.parametrize(
    ("name", "capability", "is_fenced"), [("relu", "9.0", True), ("plain", "9.0", False), ("relu", "8.0", False)]
)
def test_a_fused_plan_that_cudnn_compiled_for_hopper_gains_a_fence(name, capability, is_fenced):
    result = decode(changed(name, program=compiled_by_cudnn, gpu=lambda gpu: gpu | {"capability": capability})).result
    assert bool(result.program.fence) == is_fenced and len(result.built.blobs) == 1 + is_fenced


@pytest.mark.parametrize("operands", [1, 2])
def test_such_a_plan_for_a_pygraph_is_withdrawn(operands):
    problem = {"op": "pygraph", "nodes": [{"type": "POINTWISE", "inputs": dict.fromkeys("ab"[:operands])}]}
    assert bool(decode(changed("relu", program=compiled_by_cudnn, problem=problem)).result.withdrawn) == (operands > 1)


@pytest.mark.parametrize(("kept", "added", "present"), [(FIRST, 2, 1), (SECOND, 10, 0)])
def test_a_bundle_merges_into_the_cache_and_leaves_its_entry_alone(kept, added, present, cache):
    shutil.copytree(FIRST / "cache", cache)
    before = snapshot(cache)
    assert cli_json("cache", "import", kept / "bundle.zip") == {"added": added, "already_present": present}
    assert before.items() <= snapshot(cache).items()


def test_the_plans_of_a_saved_model_open_and_merge_into_the_cache():
    store = open_store(file := ROOT / "tests" / "saved_model_1" / "model.zip")
    rows = cli_json("cache", "list", "--cache", file)
    assert sorted(row["op"] for row in rows) == sorted(["conv", "conv_transpose", "group_norm", "sdpa"] * 2)
    for row in rows:
        [stored] = store.entries(row["key"])
        assert rebuild(stored.problem).key == row["key"] and all(stored.result.built.blobs)
        assert not stored.result.withdrawn and stored.comparisons
    assert cli_json("cache", "import", file) == {"added": 8, "already_present": 0}


def test_a_label_of_format_1_gives_the_choices_that_its_source_makes_today():
    random, gpu, programs = Random(0), Gpu("H100", "9.0", 132), []
    for _ in range(12):
        for case in CASES.values():
            programs += [form.program(False) for form in all_forms(case(random))]
        programs += [*banded.programs(large_filter(random), gpu), norms.first_guess(random_norm(random), gpu)]
        programs += islice(weight_gradient.programs(narrow_weight_gradient(random), gpu), 9)
        programs += islice(attention.programs(for_own_attention(random, "sdpa_backward"), gpu), 1)
    programs += [
        exact_program(fe_tuner.matmul((4, 4), (4, 4))),
        wide_heads.program(fe_tuner.sdpa((1, 1, 1024, 512)), 2**29),
        *islice(weight_gradient.programs(fe_tuner.conv_wgrad((4, 64, 64, 64), (3, 64, 3, 3), padding=1), gpu), 9),
    ]
    for program in programs:
        assert labels.choices_of(program.form) == program.choices
    assert {choice.kind for program in programs for choice in program.choices} == labels._TEMPLATES.keys() - REWORDED


@pytest.mark.parametrize("last", ["turns=2", "lanes=16"])
def test_a_depthwise_recipe_of_format_1_finds_todays_nearest_tiling(last):
    recipe = Recipe("depthwise", 1, labels.choices_of(f"depthwise kernel (channels=4, strip=8, {last})"), None, {})
    graph = fe_tuner.conv((64, 64, 56, 56), (64, 1, 3, 3), groups=64, layout="nhwc")
    nearest = min(depthwise.direct_programs(graph), key=lambda program: recipe.distance(program.variant))
    assert "channels=4, strip=8" in nearest.form


@pytest.mark.parametrize(
    ("capability", "label"),
    [
        ("9.0", "warpgroup GEMM (tile=128x64x64, warps=4, teams=3, stages=1)"),
        ("8.0", "implicit GEMM (tile=128x64x64, warps=4x2x1, groups=1, stages=2)"),
    ],
)
def test_a_gemm_recipe_of_format_1_finds_todays_nearest_tiling(capability, label):
    recipe = Recipe("implicit GEMM", 1, labels.choices_of(label), None, {})
    graph = fe_tuner.conv((64, 64, 56, 56), (64, 64, 1, 1), layout="nhwc")
    programs = [each.program for each in implicit_gemm.candidates(graph, Gpu("any", capability, 132))]
    assert "tile=128x64x64" in min(programs, key=lambda program: recipe.distance(program.variant)).form
