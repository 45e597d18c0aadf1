import numpy as np

from videocontrolnet.ui.widgets import rasterize_strokes


def test_stroke_is_rasterized_as_line_with_round_caps():
    mask = np.asarray(rasterize_strokes([{"width": 20, "points": [[50, 50], [150, 50]]}], 200, 100))
    rows, columns = mask.nonzero()
    assert (columns.min(), columns.max(), rows.min(), rows.max()) == (40, 160, 40, 60)
    assert mask[50, 40:161].all()
