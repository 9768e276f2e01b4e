"""Sorting, binary search and move-to-front."""

from typing import Any

from multidiff.core.language import Span, Words, helper, inlined


@helper
def count_below(sorted_values: Span[Any], value: int) -> int:
    low, count = 0, len(sorted_values)
    while count > 0:
        half = count >> 1
        if sorted_values[low + half] < value:
            low, count = low + half + 1, count - half - 1
        else:
            count = half
    return low


@helper
def _sift_down(heap: Words, parent: int) -> None:
    while 2 * parent + 1 < len(heap):
        child = 2 * parent + 1
        if child + 1 < len(heap) and heap[child + 1] > heap[child]:
            child += 1
        if heap[parent] >= heap[child]:
            return
        heap[parent], heap[child] = heap[child], heap[parent]
        parent = child


@helper
def sort_words(keys: Words) -> None:
    """Sort `keys` in place. Heapsort needs no extra memory and has no quadratic worst case."""
    for parent in range(len(keys) // 2 - 1, -1, -1):
        _sift_down(keys, parent)
    for last in range(len(keys) - 1, 0, -1):
        keys[0], keys[last] = keys[last], keys[0]
        _sift_down(keys[:last], 0)


@inlined
def move_value_to_front(recent: Span[Any], value: int) -> None:
    """Move `value` to index 0 of `recent`. If `value` is absent, the last element is dropped."""
    displaced = value
    for rank in range(len(recent)):
        recent[rank], displaced = displaced, recent[rank]
        if displaced == value:
            break
