import io

import numpy as np
import pytest
from matplotlib.figure import Figure

from jaxreplay.plot import learning_curves


def test_rows_in_any_order_give_the_mean_and_the_range():
    ax = Figure().subplots()
    assert learning_curves([20, 10, 20, 10, 10], [8, 1, 2, 3, np.nan], ax=ax) is ax
    assert ax.lines[0].get_xydata().tolist() == [[10, 2], [20, 5]]
    corners = {tuple(point) for point in ax.collections[0].get_paths()[0].vertices}
    assert corners == {(10, 1), (10, 3), (20, 2), (20, 8)}


def test_label_is_not_parsed_as_math():
    ax = learning_curves([1], [1], label=r"$\nonsense{$", ax=Figure().subplots())
    ax.figure.savefig(io.BytesIO())
    assert ax.get_legend().get_texts()[0].get_text() == r"$\nonsense{$"


def test_mismatched_shapes_are_rejected():
    with pytest.raises(ValueError, match=r"\[seeds, T\]"):
        learning_curves([1, 2, 3], np.ones((3, 2)))
