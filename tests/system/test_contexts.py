"""Which GPU a thread is on. tests/gpu/test_two_gpus.py tries the same on two real ones."""

import pytest

from fe_tuner.gpu.system.contexts import must_restore, torch_is_elsewhere

NONE, SOME = 0, 0x7F00


@pytest.mark.parametrize(
    ("previous", "ordinal", "in_worker", "restored"),
    [
        (SOME, 0, False, True),
        (SOME, 1, False, True),
        (SOME, 1, True, True),
        (NONE, 0, False, False),
        (NONE, 1, False, True),
        (NONE, 1, True, False),
    ],
)
def test_a_callers_thread_stays_on_its_gpu(previous, ordinal, in_worker, restored):
    assert must_restore(previous, ordinal, in_worker) is restored


def test_pytorch_is_switched_when_it_counts_another_gpu_as_current():
    assert torch_is_elsewhere(lambda: 0, 1)
    assert not torch_is_elsewhere(lambda: 1, 1)


def test_a_call_on_gpu_0_does_not_ask_pytorch():
    assert not torch_is_elsewhere(lambda: pytest.fail("it was asked"), 0)
