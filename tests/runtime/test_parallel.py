"""Tests the thread pool and the aggregation of progress."""

import threading

import pytest

from multidiff.runtime.parallel import map_in_order, split_into_stages


@pytest.mark.parametrize("threads", [1, 2, 8])
def test_results_keep_their_order(threads):
    assert map_in_order(str, iter(range(5000)), threads) == [str(index) for index in range(5000)]
    assert map_in_order(str, [], threads) == []


def test_the_earliest_error_is_raised_once_every_thread_has_stopped():
    all_started, started, thread_count = threading.Barrier(3, timeout=60), [], threading.active_count()

    def fail(index):
        started.append(index)
        all_started.wait()
        raise ValueError(index)

    with pytest.raises(ValueError, match=r"^0$"):
        map_in_order(fail, range(100), 3)
    assert sorted(started) == [0, 1, 2] and threading.active_count() == thread_count


def test_stages_with_small_weights_report_every_step():
    fractions = []
    for stage in split_into_stages(lambda done, total: fractions.append(done / total), 1, 3):
        stage(1, 10)
        stage(10, 10)
    assert fractions == pytest.approx([0.025, 0.25, 0.325, 1], abs=1e-4)
