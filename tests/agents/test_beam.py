import pytest

from kopt.agents.beam import Beam, Entry, has_collapsed


def started(children, width=4, plans=4):
    """A beam after its first iteration. The root takes 10 ms, and each child is (ms, chain)."""
    beam = Beam(Entry(10.0, 0, "root"), width, plans)
    beam.expand()
    beam.advance([Entry(ms, chain, None) for ms, chain in children])
    return beam


def kept(beam):
    return [(entry.ms, entry.chain) for entry in beam.entries]


def test_the_root_gets_every_first_plan_and_each_starts_a_chain():
    root = Entry(10.0, 0, None)
    assert Beam(root, 2, 4).expand() == [(root, 1), (root, 2), (root, 3), (root, 4)]
    assert root.expansions == 4


def test_later_plans_go_one_at_a_time_to_the_highest_bound():
    # All   1.4 sqrt(ln)   2 ms (1.0)   4 ms (0.5)   8 ms (0.25)   root (0.2, expanded 4 times)
    # 4     1.648          2.648 *      2.148        1.898         0.937
    # 5     1.776          2.256        2.276 *      2.026         0.994
    # 6     1.874          2.325 *      1.825        2.124         1.038
    # 7     1.953          2.128        1.881        2.203 *       1.073
    beam = started([(8.0, 1), (2.0, 2), (4.0, 3)])
    assert [(parent.ms, chain) for parent, chain in beam.expand()] == [(2.0, 2), (4.0, 3), (2.0, 2), (8.0, 1)]


def test_expansions_of_entries_that_left_the_beam_still_count():
    # The root is gone. With 4 and then 5 expansions: 2.648 > 2.148, and 2.256 < 2.276. With 0 and 1, 1.0 > 0.5 twice.
    beam = started([(2.0, 1), (4.0, 2)], width=2)
    assert [chain for _, chain in beam.expand()][:2] == [1, 2]


def test_a_later_plan_on_the_root_starts_a_new_chain():
    assert [chain for _, chain in started([]).expand()] == [5, 6, 7, 8]


@pytest.mark.parametrize(
    ("width", "expected"),
    [
        (1, [(1.0, 1)]),
        (2, [(1.0, 1), (7.0, 2)]),
        (3, [(1.0, 1), (7.0, 2), (10.0, 0)]),
        (4, [(1.0, 1), (7.0, 2), (10.0, 0), (12.0, 3)]),
        (5, [(1.0, 1), (2.0, 1), (7.0, 2), (10.0, 0), (12.0, 3)]),
    ],
)
def test_the_best_of_each_chain_comes_before_the_fastest_overall(width, expected):
    assert kept(started([(3.0, 1), (12.0, 3), (1.0, 1), (7.0, 2), (2.0, 1)], width)) == expected


def test_a_parent_stays_unless_its_child_is_faster():
    beam = started([(4.0, 1), (5.0, 2)], width=2)
    parent = beam.best
    beam.advance([Entry(4.0, 1, None), Entry(4.5, 2, None)])
    assert beam.best is parent and kept(beam) == [(4.0, 1), (4.5, 2)]


def test_it_stops_after_two_iterations_in_a_row_that_gain_under_one_percent():
    beam, finished = started([]), []
    for ms in (9.0, 8.95, 8.8, 8.75, 20.0):
        beam.advance([Entry(ms, 1, None)])
        finished.append(beam.finished)
    assert finished == [False, False, False, False, True]
    assert beam.best.ms == 8.75


@pytest.mark.parametrize(
    ("directions", "expected"),
    [
        ([], False),
        (["tiles"] * 3, False),
        (["Larger tiles", "larger_tiles", "Split-K", " split k."], True),
        (["a", "b", "c", "a"], False),
        (["c", "a", "b", "a", "b", "a"], False),
        (["c", "a", "b", "a", "b", "a", "b"], True),
    ],
)
def test_plans_have_collapsed_at_two_directions_or_fewer_among_the_last_six(directions, expected):
    assert has_collapsed(directions) is expected
