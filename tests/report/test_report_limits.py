"""The least time that a GPU allows a graph."""

import pytest
from entries import A100, H100, entry

import fe_tuner
from fe_tuner.ops.limits import bytes_moved, limit
from fe_tuner.report.peaks import published_limit
from fe_tuner.search.options import Restrictions


@pytest.mark.parametrize("builder", [fe_tuner.conv, fe_tuner.conv_dgrad, fe_tuner.conv_wgrad])
def test_every_pass_of_a_convolution_has_the_same_work(builder):
    graph = builder((2, 8, 10, 10), (16, 4, 3, 3), groups=2)
    assert graph.multiplies == (2 * 16 * 8 * 8) * (4 * 3 * 3)
    assert bytes_moved(graph) == 2 * (2 * 8 * 10 * 10 + 16 * 4 * 3 * 3 + 2 * 16 * 8 * 8)


@pytest.mark.parametrize(("queries", "keys"), [(16, 16), (5, 40), (40, 5), (1, 9)])
def test_attention_counts_the_scores_that_its_masks_leave(queries, keys):
    def scores(**settings):
        return fe_tuner.sdpa((2, 3, queries, 8), (2, 3, keys, 8), **settings).multiplies / (2 * 3 * 16)

    leads = [key - query for query in range(queries) for key in range(keys)]
    assert scores() == len(leads)
    assert scores(causal="top_left") == sum(lead <= 0 for lead in leads)
    if queries <= keys:
        assert scores(causal="bottom_right") == sum(lead <= keys - queries for lead in leads)
        assert scores(window=(3, 2)) == sum(-3 <= lead <= 2 for lead in leads)


def test_attention_has_five_products_backward_and_packing_moves_no_more():
    forward = fe_tuner.sdpa((2, 4, 64, 32), layout="bshd")
    assert fe_tuner.sdpa_backward((2, 4, 64, 32)).multiplies == 2.5 * forward.multiplies
    assert bytes_moved(fe_tuner.sdpa((2, 4, 64, 32), layout="bshd", packed_qkv=True)) == bytes_moved(forward)


def test_a_norm_is_limited_by_memory_alone():
    graph = fe_tuner.group_norm((1, 8, 10, 10), groups=2, affine=False)
    assert limit(graph, bytes_per_us=100, multiplies_per_us=1).time_us == 2 * 2 * 800 / 100


@pytest.mark.parametrize(
    ("dtype", "tf32", "teraflops"),
    [("bfloat16", True, 989), ("float32", True, 495), ("float32", False, 67), ("fp8", True, 1979)],
)
def test_the_published_rate_follows_the_type_and_the_restrictions(dtype, tf32, teraflops):
    graph = fe_tuner.matmul((8192, 8192), (8192, 8192), dtype=dtype, layout="nt")
    found = published_limit(entry(graph, restrictions=Restrictions(tf32=tf32)))
    assert found.time_us == pytest.approx(2 * 8192**3 / teraflops / 1e6)


def test_a_limit_that_cannot_be_known_says_why():
    later = entry()._replace(problem={"op": "conv", "arguments": {"from_a_later_version": True}})
    unknown = {
        "no published peak rates": entry(gpu=H100._replace(sm_count=16)),
        "no published rate for float8": entry(fe_tuner.matmul((64, 64), (64, 64), dtype="fp8", layout="nt"), gpu=A100),
        "depends on the lengths": entry(fe_tuner.sdpa((1, 2, 8, 64), lengths=True)),
        "cannot count the work": later,
    }
    for words, each in unknown.items():
        found = published_limit(each)
        assert found.time_us is None and words in found.basis
