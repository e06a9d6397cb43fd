"""The tensor-core kernels, run on the CPU with each warp's instructions written out, give the convolution."""

import json
from random import Random

import pytest
from form_cases import for_tensor_cores, on_warpgroups
from on_the_cpu import assert_right_on_the_cpu, needs_compiler

import fe_tuner
from fe_tuner.candidates.implicit_gemm import candidates
from fe_tuner.gpu.runtime.compiler import compile_cubin
from fe_tuner.hardware import Gpu
from fe_tuner.program import Program

H100, L4, T4 = Gpu("H100", "9.0", 132), Gpu("L4", "8.9", 58), Gpu("T4", "7.5", 40)


def programs(graph, gpu, **settings):
    return [candidate.program for candidate in candidates(graph, gpu, **settings)]


@needs_compiler
@pytest.mark.parametrize("seed", range(14))
def test_a_kernel_gives_the_product(seed, tmp_path):
    random, found = Random(seed), []
    while not found:
        graph = for_tensor_cores(random)
        found = programs(graph, H100._replace(sm_count=random.choice([1, 132])), most=60)
    assert_right_on_the_cpu(random.choice(found), graph, tmp_path)


@needs_compiler
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("in_teams", [False, True])
def test_warpgroups_give_the_product(in_teams, seed, tmp_path):
    graph, program = on_warpgroups(Random(seed), in_teams, sizes=[7, 14])
    assert_right_on_the_cpu(program, graph, tmp_path)


@pytest.mark.parametrize("capability", ["8.0", "8.9", "9.0", "10.0", "12.0"])
def test_only_hopper_is_offered_warpgroups(capability):
    graph = fe_tuner.conv((8, 64, 56, 56), (64, 64, 3, 3), layout="nhwc")
    names = {program.kernels[0].name for program in programs(graph, H100._replace(capability=capability), most=40)}
    assert names == {"implicit_gemm", *["warpgroup_gemm"] * (capability == "9.0")}


@pytest.mark.parametrize("gpu", [H100, L4])
def test_programs_fit_their_gpu_compile_and_survive_storage(gpu):
    graph = fe_tuner.conv((1, 128, 28, 28), (128, 128, 3, 3), padding=1, layout="nhwc", bias=True, activation="gelu")
    found = programs(graph, gpu)
    assert len(set(map(str, found))) == len(found) > 5
    for program in found:
        assert Program.from_json(json.loads(json.dumps(program.to_json()))) == program
        assert program.kernels[0].shared_bytes < gpu.shared_bytes
    assert compile_cubin(found[0].kernels[0].source, gpu.capability)


def test_none_is_offered_where_it_cannot_run_or_win():
    settings = {"x": (2, 16, 9, 9), "w": (16, 16, 3, 3), "layout": "nhwc"}
    assert programs(fe_tuner.conv(**settings), L4)
    assert not programs(fe_tuner.conv(**settings), T4)
    assert not programs(fe_tuner.conv(**settings, dtype="float32"), L4)
    assert not programs(fe_tuner.conv_wgrad(**settings), L4)
    assert not programs(fe_tuner.conv(**settings | {"x": (2**11, 16, 256, 256)}), L4)
    large = fe_tuner.conv((64, 2048, 14, 14), (2048, 2048, 1, 1), layout="nhwc")
    assert not programs(large, H100._replace(capability="10.0"))
    assert all(candidate.promise < 1 for candidate in candidates(large, H100))  # which is cuDNN's first guess
