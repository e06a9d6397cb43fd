"""How the check fills and inspects a slice's gaps, in NumPy."""

from random import Random

import interpreted
import numpy as np
import pytest
from feature_cases import random_slice

import fe_tuner
from fe_tuner.gpu.measure.kernels import GUARD_PATTERN
from fe_tuner.gpu.measure.slices import changed_gaps, fill_gaps


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_a_write_counts_in_every_gap_and_nowhere_else(dtype, layout):
    layer = {"x": (2, 3, 2, 3), "w": (3, 3, 1, 1), "dtype": dtype, "layout": layout}
    strides = random_slice(Random(dtype), fe_tuner.conv(**layer).outputs[0], layout)
    [y] = fe_tuner.conv(**layer, y_strides=strides).outputs
    values = np.ones(y.span, interpreted.TYPES[dtype])
    words, is_gap = values.view(f"u{y.itemsize}"), np.ones(y.span, bool)
    is_gap[[np.dot(place, strides) for place in np.ndindex(y.shape)]] = False
    fill_gaps(np, words, y, 0xFF)
    assert (np.isnan(values) == is_gap).all() and (values[~is_gap] == 1).all()
    fill_gaps(np, words, y, GUARD_PATTERN)
    assert np.isfinite(values).all()  # or the scan would count the gaps as unwritten
    for place in range(y.span):
        spoilt = words.copy()
        spoilt[place] = 0
        assert changed_gaps(np, spoilt, y) == is_gap[place]
