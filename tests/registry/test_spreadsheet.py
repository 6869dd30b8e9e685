import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shrinkship_registry.display.spreadsheet import to_csv


def read(text, delimiter=","):
    return list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter))


@pytest.mark.parametrize(
    "text", ["=1+1", "+1", "-A1", "@SUM(A1)", " =1", "7e10", "007", "1.10", "3-4", "mar-1", "TRUE"]
)
def test_text_that_a_spreadsheet_would_run_or_rewrite_is_marked_as_text(text):
    assert read(to_csv([text], [[text]])) == [[f"'{text}"]] * 2


def test_numbers_and_ordinary_text_are_left_alone():
    row = [-1.5, 7, None, "sm8550", "14", 'a "b", c\nd', "小米"]
    assert read(to_csv("abcdefg", [row]))[1] == ["-1.5", "7", "", *row[3:]]


@given(st.lists(st.text('=+-@;,\t\r\n "a1\0'), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_no_cell_is_a_formula_whichever_separator_the_spreadsheet_splits_on(cells, delimiter):
    rows = read(to_csv(["name"] * len(cells), [cells]), delimiter)
    assert not any(cell.strip().startswith(tuple("=+-@")) for row in rows for cell in row)
