"""Attention on a plan gives what PyTorch does, strides included, and keeps its plans when sizes vary."""

import pytest

torch = pytest.importorskip("torch")

from attention_cases import STRIDED, viewed  # noqa: E402
from backend_cases import assert_like_eager  # noqa: E402
from by_definition import ByDefinition  # noqa: E402

from fe_tuner.pytorch import recording  # noqa: E402
from fe_tuner.pytorch.aten import FUNCTIONS  # noqa: E402

pytestmark = pytest.mark.usefixtures("fresh_compiler")
ATTENTION = FUNCTIONS["scaled_dot_product_attention"]


@pytest.mark.parametrize("name", STRIDED)
def test_an_eager_result_has_pytorchs_strides(name):
    session, operands = ByDefinition(), STRIDED[name](torch.randn)
    assert_like_eager(lambda: session.router.call(ATTENTION, operands, {}), lambda: ATTENTION.original(*operands))
    assert session.passes == 1


@pytest.mark.parametrize("name", STRIDED)
def test_a_view_of_the_result_works_wherever_it_does_in_eager(name):
    session, operands = ByDefinition(), STRIDED[name](torch.randn)
    model = viewed(operands)
    assert_like_eager(lambda: session.compile(model)(*operands), lambda: model(*operands))
    assert session.passes == 1
    with recording() as recorded:
        model(*operands)
    assert len(recorded.graphs) == 1
