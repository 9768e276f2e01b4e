import random

import numpy as np

from multidiff.encoding.plan.parent_tree import choose_parents
from multidiff.encoding.plan.sketch import compute_sketch, compute_threshold
from multidiff.runtime.parallel import NO_PARENT

SIZE = 100_000


def choose_parents_for(contents, format):
    sketches = [compute_sketch(data, compute_threshold(SIZE), False) for data in contents]
    return choose_parents(sketches, [format] * len(contents), 2, np.zeros((len(contents), len(contents)), bool))


def overwrite_range(data, start, size):
    return data[:start] + random.Random(start).randbytes(size) + data[start + size :]


def test_cubin_gets_no_parent_with_little_shared_content():
    base = random.Random(-1).randbytes(SIZE)
    distant = [base, overwrite_range(base, SIZE // 10, SIZE - SIZE // 10)]
    assert choose_parents_for(distant, "cubin") == [NO_PARENT, NO_PARENT]
    assert choose_parents_for(distant, "hsaco").count(NO_PARENT) == 1
    assert choose_parents_for([base, overwrite_range(base, 0, SIZE // 2)], "cubin").count(NO_PARENT) == 1


def test_machine_code_prefers_shallow_tree_in_near_tie():
    base = random.Random(-1).randbytes(SIZE)
    close_variant = overwrite_range(base, 0, 2000)
    family = [
        base,
        overwrite_range(base, 20_000, 20_000),
        close_variant,
        overwrite_range(close_variant, 50_000, 20_000),
    ]
    family += [overwrite_range(base, 75_000, 20_000), overwrite_range(base, 5000, 10_000)]
    assert choose_parents_for(family, "hsaco") == [NO_PARENT, 0, 0, 0, 0, 0]
    assert choose_parents_for(family, "ptx") == [NO_PARENT, 0, 0, 2, 0, 0]
