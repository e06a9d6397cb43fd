"""Finding the addresses in a plan's kernel parameters."""

import pytest

from fe_tuner.gpu.runtime.pointers import Pointer, find_pointers, trial_addresses

OWN = [7 << 40, 9 << 40, 3 << 40, 5 << 40]
ADDRESSES = [OWN, *trial_addresses(1 << 40, 4, workspace=3)]


def pointers(parameters):
    return find_pointers([parameters(*addresses) for addresses in ADDRESSES], ADDRESSES)


def test_each_word_that_follows_an_address_is_found_with_its_offset():
    found = pointers(lambda x, w, y, workspace: [64, y, x - 48, workspace + 512, OWN[1], w, y])
    assert found == [Pointer(1, 2, 0), Pointer(2, 0, -48), Pointer(3, 3, 512), Pointer(5, 1, 0), Pointer(6, 2, 0)]


@pytest.mark.parametrize(
    "word",
    [
        lambda x, w, y, workspace: x >> 4,
        lambda x, w, y, workspace: x - x % 128,
        lambda x, w, y, workspace: w % 32 == 0,
        lambda x, w, y, workspace: y - x,
        lambda x, w, y, workspace: -(-workspace // 1024) * 1024,
    ],
)
def test_any_other_use_of_an_address_is_refused(word):
    assert pointers(lambda *addresses: [word(*addresses), *addresses]) is None


def test_one_array_given_twice_is_still_told_apart():
    addresses = [[OWN[0], *OWN[:3]], *ADDRESSES[1:]]
    assert [pointer.buffer for pointer in find_pointers(addresses, addresses)] == [0, 1, 2, 3]
