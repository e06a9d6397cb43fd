"""The copies of attention's inputs that cuDNN reads, in Triton's interpreter."""

import interpreted
import numpy as np
import pytest

import fe_tuner
from fe_tuner.gpu.runtime.compiler import compile_kernel
from fe_tuner.ops.attention.safe_inputs import safe_inputs

pytest.importorskip("triton")


@pytest.fixture(scope="module")
def copies_of():
    def made(graph, **arrays):
        (kernels, copies), inputs = safe_inputs(graph), {tensor.name: tensor for tensor in graph.inputs}
        buffers = {name: interpreted.as_bytes(inputs[name], values) for name, values in arrays.items()}
        buffers |= {copy.name: np.full(copy.nbytes, 0xFF, np.uint8) for copy in copies.values()}
        for kernel in kernels:
            buffers = process.submit(interpreted.run, kernel, buffers).result()
        return {name: interpreted.view(copy, buffers[copy.name]).astype(float) for name, copy in copies.items()}

    with interpreted.process() as process:
        yield made


def test_lengths_and_pages_are_kept_in_range(copies_of):
    graph = fe_tuner.sdpa((3, 2, 4, 8), (3, 2, 400, 8), page_size=2, pages=50)
    table = np.random.default_rng(0).integers(-5, 60, (3, 200))
    copies = copies_of(graph, kv_len=[-1, 17, 2**31 - 1], q_len=[5, 0, 4], page_table=table)
    assert (copies["kv_len"].tolist(), copies["q_len"].tolist()) == ([0, 17, 400], [4, 0, 4])
    assert (copies["page_table"] == table.clip(0, 49)).all()


@pytest.mark.parametrize(("dtype", "huge"), [("float16", -np.inf), ("bfloat16", 1e38)])
@pytest.mark.parametrize("settings", [{}, {"layout": "bshd"}, {"packed_qkv": True}])
def test_the_padding_is_made_harmless_and_the_rest_is_kept(dtype, huge, settings, copies_of):
    graph, random = (
        fe_tuner.sdpa_backward((2, 3, 300, 24), lengths=True, dtype=dtype, **settings),
        np.random.default_rng(0),
    )
    lengths = {"q_len": np.array([300, 7]), "kv_len": np.array([0, 299])}
    arrays = {name: random.choice([1.5, -2, np.nan, np.inf, huge], graph.q) for name in ("q", "k", "v", "do")}
    copies = copies_of(graph, **arrays, **lengths)
    for name, values in arrays.items():
        is_real = np.arange(300)[:, None] < lengths["kv_len" if name in "kv" else "q_len"][:, None, None, None]
        np.testing.assert_allclose(copies[name], np.where(is_real | (abs(values) <= 2), values, 0), 1e-2)


def test_only_passes_that_cannot_be_mended_afterwards_copy_their_tensors():
    def copied(builder, **settings):
        return set(safe_inputs(builder((2, 2, 64, 64), **settings)).copies) - {"kv_len", "q_len"}

    assert not copied(fe_tuner.sdpa, lengths=True) | copied(fe_tuner.sdpa_backward, ragged=True, layout="bshd")
    assert copied(fe_tuner.sdpa, lengths=True, dropout=0.1) == {"k", "v"}
    assert copied(fe_tuner.sdpa_backward, lengths=True, dtype="fp8") == {"q", "k", "v", "do"}


@pytest.mark.parametrize(("dtype", "capability"), [("bfloat16", "8.0"), ("fp8", "9.0"), ("float16", "10.3")])
def test_the_kernels_compile(dtype, capability):
    for kernel in safe_inputs(fe_tuner.sdpa_backward((2, 2, 64, 128), lengths=True, dtype=dtype)).kernels:
        assert f".text.{kernel.name}".encode() in compile_kernel(kernel, capability)
