"""Comparing versions."""

import pytest

from fe_tuner.gpu.system.versions import release


@pytest.mark.parametrize(
    ("version", "numbers"),
    [
        ("2.9.0a0+50eac811a6.nv25.09", (2, 9, 0)),
        ("2.9.0.dev20250801+cu128", (2, 9, 0)),
        ("2.9.0rc1", (2, 9, 0)),
        ("2.8.1+cu128", (2, 8, 1)),
        ("2.13.0", (2, 13, 0)),
        ("12.0", (12, 0)),
    ],
)
def test_a_build_counts_as_the_release_that_it_leads_to(version, numbers):
    assert release(version) == numbers
