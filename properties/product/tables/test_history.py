"""Which rows of a log stand, when its steps do not only rise."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from worldlemma.tables.history import follow


def standing(steps, reached=0):
    return np.flatnonzero(follow(np.array(steps, np.int64), reached).stands).tolist()


@given(launches=st.lists(st.tuples(st.integers(2, 9), st.integers(2, 12)), max_size=4))
def test_an_entry_stands_unless_a_resume_went_back_before_it(launches):
    steps = list(range(10, 130, 10))
    for back, length in launches:  # each goes back, though not to the start, and logs as often
        start = max(steps[-1] - 10 * back + 3, 35)
        steps += range(start, start + 10 * length, 10) if start + 10 < steps[-1] else []
    later = [min(steps[row + 1 :], default=np.inf) for row in range(len(steps))]
    assert standing(steps) == [row for row, step in enumerate(steps) if step < later[row]]


@given(place=st.integers(5, 20), step=st.integers(0, 300))
def test_one_late_row_undoes_nothing(place, step):
    steps = list(range(100, 2100, 100))
    steps.insert(place, step)
    assert standing(steps) == [row for row in range(21) if steps[row]]


def test_a_few_rows_on_a_counter_of_their_own_undo_nothing():
    assert standing([1000, 2000, 3000, 1, 2, 3, 4000]) == list(range(7))


def test_a_new_training_undoes_all_unless_the_checkpoints_are_the_old_ones():
    steps = [100, 200, 300, 400, 500, 600, 110, 220]
    assert standing(steps) == standing(steps, reached=200) == [6, 7]
    assert standing(steps, reached=550) == list(range(6))
    assert follow(np.array(steps)).restart == 6
