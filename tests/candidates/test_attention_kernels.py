"""Our attention kernels, run on the CPU with each warp's instructions written out, give attention."""

import itertools
import json
from random import Random

import numpy as np
import pytest
from definitions import solved
from feature_cases import for_own_attention
from on_the_cpu import assert_right_on_the_cpu, needs_compiler, run_on_the_cpu

import fe_tuner
from fe_tuner.candidates import attention
from fe_tuner.candidates.attention import wide_heads
from fe_tuner.gpu.runtime.compiler import compile_cubin
from fe_tuner.hardware import Gpu
from fe_tuner.program import Program
from fe_tuner.search.options import Options, Restrictions

H100, L4, T4 = Gpu("H100", "9.0", 132), Gpu("L4", "8.9", 58), Gpu("T4", "7.5", 40)


def drawn_program(random, graph, tf32=True):
    gpu = H100._replace(sm_count=random.choice([1, 132]))
    return random.choice(list(itertools.islice(attention.programs(graph, gpu, tf32), 40)))


def with_splits(graph, split):
    return next(p for p in attention.programs(graph, H100) if split == ("attention_merge" in str(p.steps)))


@needs_compiler
@pytest.mark.parametrize("seed", range(16))
def test_a_kernel_gives_attention(seed, tmp_path):
    random = Random(seed)
    graph = for_own_attention(random, ["sdpa", "sdpa_backward"][seed % 2], ["bfloat16", "float32"])
    lengths = {
        tensor.name: [random.choice([0, 1, tensor.limits[0]]) for _ in range(tensor.span)]
        for tensor in graph.inputs
        if tensor.role == "lengths" and random.random() < 0.5
    }
    assert_right_on_the_cpu(drawn_program(random, graph, random.random() < 0.5), graph, tmp_path, **lengths)


@needs_compiler
@pytest.mark.parametrize(("dtype", "tf32"), [("bfloat16", True), ("float32", True), ("float32", False)])
def test_gradients_are_right_on_very_negative_scores(dtype, tf32, tmp_path):
    graph = fe_tuner.sdpa_backward((1, 2, 1, 32), (1, 1, 70, 32), dtype=dtype)
    assert_right_on_the_cpu(next(attention.programs(graph, H100, tf32)), graph, tmp_path, hard=True)


@needs_compiler
@pytest.mark.parametrize("split", [False, True])
def test_padding_is_never_read_and_a_length_out_of_range_gives_nan(split, tmp_path):
    graph = fe_tuner.sdpa((3, 2, 1, 16), (3, 1, 150, 16), lengths=True, stats=True, dtype="float32")
    arrays = solved(graph, kv_len=[70, 0, 1], q_len=[1, 1, 1]).arrays
    arrays["k"][0, :, 70:] = arrays["v"][0, :, 70:] = np.nan
    arrays["kv_len"][2] = 151
    found = run_on_the_cpu(with_splits(graph, split), graph, arrays, tmp_path)
    for name in ("o", "stats"):
        np.testing.assert_allclose(found[name][:2], arrays[name][:2], atol=5e-3)
        assert np.isnan(found[name][2]).all()


@needs_compiler
def test_many_lone_warps_share_a_block(tmp_path):
    graph = fe_tuner.sdpa((7, 5, 3, 16), dtype="bfloat16", layout="bshd")
    program = next(attention.programs(graph, H100._replace(sm_count=1)))
    assert (program.kernels[0].blocks, program.kernels[0].threads) == (9, 128)
    assert_right_on_the_cpu(program, graph, tmp_path)


@pytest.mark.parametrize("gpu", [H100, L4])
@pytest.mark.parametrize("op", [fe_tuner.sdpa, fe_tuner.sdpa_backward])
def test_programs_fit_their_gpu_compile_and_survive_storage(op, gpu):
    graph = op((2, 4, 300, 256), (2, 2, 300, 256), causal=True, lengths=True, dtype="float32")
    found = list(itertools.islice(attention.programs(graph, gpu), 12))
    assert len(set(map(str, found))) == len(found) > 1
    for program in found:
        assert Program.from_json(json.loads(json.dumps(program.to_json()))) == program
        assert all(kernel.shared_bytes < gpu.shared_bytes for kernel in program.kernels)
    assert all(compile_cubin(kernel.source, gpu.capability) for kernel in found[0].kernels)


@needs_compiler
@pytest.mark.parametrize(
    ("q", "keys", "most_bytes", "blocks"), [((3, 1, 130, 8), 13, 26_000, 2), ((1, 2, 259, 8), 5, 8000, 4)]
)
def test_wide_heads_as_two_products_in_blocks(q, keys, most_bytes, blocks, tmp_path):
    graph = fe_tuner.sdpa(q, (*q[:2], keys, 8), stats=True, dtype="bfloat16", layout="bshd")
    program = wide_heads.program(graph, most_bytes)
    assert len(program.steps) == 3 * blocks and sum(size for _, size in program.temporaries) <= most_bytes
    assert Program.from_json(json.loads(json.dumps(program.to_json()))) == program
    assert_right_on_the_cpu(program, graph, tmp_path)


def test_only_a_request_that_allows_tf32_gets_it():
    graph = fe_tuner.sdpa((1, 2, 64, 64), dtype="float32")
    assert [
        attention.SOURCE.first_guess(graph, L4, Restrictions(tf32=tf32)).kernels[0].tf32 for tf32 in (True, False)
    ] == [True, False]


def test_none_is_offered_where_it_cannot_run_or_win():
    decode, applies = {"q": (1, 8, 2, 64), "k": (1, 2, 4096, 64)}, attention.SOURCE.applies
    assert applies(fe_tuner.sdpa(**decode), Options()) and not list(attention.programs(fe_tuner.sdpa(**decode), T4))
    assert not applies(fe_tuner.sdpa(**decode), Options(forms=False))
    assert applies(fe_tuner.sdpa(**decode, dtype="float32"), Options(forms=False))
    assert not applies(fe_tuner.sdpa(**decode, dropout=0.1), Options())
    assert not applies(fe_tuner.sdpa(**decode, dtype="fp8"), Options())
    assert not applies(fe_tuner.sdpa((1, 8, 4096, 64)), Options())
    with pytest.raises(fe_tuner.NoPlanError, match="too large"):
        attention.SOURCE.first_guess(fe_tuner.sdpa((1, 1, 64, 2048), dtype="float32"), L4, Restrictions(tf32=True))
