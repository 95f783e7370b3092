import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from robustqa_jax.data.packing import pack_best_fit, pack_round_robin

SIZES = st.lists(st.integers(1, 50), max_size=40)


@given(SIZES)
def test_best_fit_assigns_each_window_once_to_bins_that_cannot_merge(sizes):
    bins = pack_best_fit(sizes, 50)
    assert sorted(item for members in bins for item in members) == list(range(len(sizes)))
    totals = [sum(sizes[item] for item in members) for members in bins]
    assert totals == sorted(totals, reverse=True) and all(total <= 50 for total in totals)
    assert len(totals) < 2 or totals[-1] + totals[-2] > 50


@given(SIZES.filter(len), st.integers(1, 9))
def test_round_robin_assigns_each_window_once_to_balanced_bins(sizes, bin_count):
    bins = pack_round_robin(sizes, bin_count)
    assert sorted(item for members in bins for item in members) == list(range(len(sizes)))
    assert len(bins) == min(bin_count, len(sizes)) and np.ptp(list(map(len, bins))) <= 1
    assert np.ptp([sum(sizes[item] for item in members) for members in bins]) <= max(sizes)
