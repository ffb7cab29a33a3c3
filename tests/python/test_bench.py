"""The benchmark's rows, shrunk and on the CPU: a ratio is only as good as its contenders."""

from dataclasses import replace

import pytest
import torch

from bench.accuracy import WrongResultError, largest_error
from bench.drawn import draw_rows
from bench.measure import as_called
from bench.operators import PROBLEMS
from bench.peers import own_f32
from bench.rows import CARDS, EXTRA, MARKED


def shrunk(row):
    def small(shape):
        return tuple(min(extent, 16) for extent in shape)

    options = {
        key: small(value)
        if isinstance(value, tuple)
        else min(value, 40)
        if key == "keys"
        else value
        for key, value in row.options.items()
    }
    return replace(row, device="cpu", shape=small(row.shape), options=options)


DRAWN = {row.operator: row for row in draw_rows(0)}.values()
ROWS = {row.name: row for row in map(shrunk, [*MARKED, *EXTRA, *CARDS, *DRAWN])}
AGAINST_F32 = {shrunk(row).name: shrunk(row) for row in MARKED if "own-f32" in row.peers}


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_a_row_passes_its_own_check_and_a_wrong_result_does_not(row):
    torch.manual_seed(0)
    problem = PROBLEMS[row.operator](row)
    expected = problem.expected()
    outputs = list(map(torch.as_tensor, as_called(row, problem.ours(*problem.our_inputs()))()))
    largest_error(outputs, expected, slack=1)
    with pytest.raises(WrongResultError):
        largest_error([output * 1.2 for output in outputs], expected, slack=1)


@pytest.mark.parametrize("row", AGAINST_F32.values(), ids=AGAINST_F32)
def test_the_f32_that_16_bits_are_held_against_is_f32_throughout(row):
    outputs = own_f32(PROBLEMS[row.operator](row))()
    assert {output.dtype for output in outputs} == {torch.float32}


def test_a_seed_fixes_a_draw_and_another_changes_most_of_it():
    first, again, other = ([row.name for row in draw_rows(seed)] for seed in (1, 1, 2))
    assert first == again
    assert len(set(first) & set(other)) < len(first) / 10
