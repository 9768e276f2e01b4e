"""Hypothesis strategies that several test files share."""

from hypothesis import strategies as st

from scripts.fuzzing.mutation import mutate_bytes


def draw_mutations(paths):
    return st.builds(
        lambda path, rng: mutate_bytes(path.read_bytes(), rng),
        st.sampled_from(sorted(paths)),
        st.randoms(use_true_random=True),
    )
