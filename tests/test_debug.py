import numpy as np
import pytest
from PIL import Image

from benchmarks.paired_clips import make_paired_clips
from videocontrolnet import propagate
from videocontrolnet.debug import PANEL_NAMES, build_debug_panels, write_debug_picture

GREEN = (0, 255, 0)


@pytest.fixture(scope="module")
def pan_result():
    """The source, target and output of a 12 px pan between two keyframes, which disoccludes the left columns."""
    source, target = make_paired_clips(5, size=(96, 64), pan=(3, 0))

    def generate_frame(request):
        request.notes["condition"] = np.full_like(request.source, GREEN)
        return target[request.index]

    return source, target, list(propagate(source, painter=generate_frame, preset="paper", gop_size=4, records=True))


def get_missing_panel_captions(frame):
    return {name: panel.caption for name, panel in build_debug_panels(frame).items() if panel.image is None}


def test_p_frame_panels_show_intermediate_results(pan_result):
    source, target, frames = pan_result
    panels = build_debug_panels(frames[4])
    assert set(panels) == set(PANEL_NAMES)
    assert np.array_equal(panels["source"].image, source[4])
    assert np.array_equal(panels["result"].image, frames[4].image)
    assert 11 < float(panels["flow"].caption.split()[2]) < 16
    for name, min_level in (("occlusion", 200), ("mask", 200), ("residual", 50)):
        assert panels[name].image[:, :8].mean() > min_level > 3 * panels[name].image[:, 24:].mean(), name
    assert np.abs(panels["warped"].image.astype(int) - target[4])[:, 24:].mean() < 4


def test_missing_panels_have_explanatory_captions(pan_result):
    source, _, frames = pan_result
    assert get_missing_panel_captions(frames[0]) == dict.fromkeys(
        ["flow", "occlusion", "residual", "warped"], "none in an I-frame"
    )
    first, last = propagate([source[0]] * 2, painter=lambda request: 255 - request.source, records=True)
    assert get_missing_panel_captions(first)["condition"] == "not set by the painter"
    assert get_missing_panel_captions(last) == dict.fromkeys(["condition", "mask"], "nothing was generated")


@pytest.mark.parametrize("index", [0, 4])
def test_contact_sheet_is_named_by_index_and_has_condition_as_second_panel(pan_result, tmp_path, index):
    path = write_debug_picture(tmp_path / "new" / "debug", pan_result[2][index])
    assert path == tmp_path / "new" / "debug" / f"0000{index}.png"
    contact_sheet = np.asarray(Image.open(path))
    rows, columns = np.nonzero((contact_sheet == GREEN).all(axis=2))
    assert len(rows) > 0.1 * contact_sheet[..., 0].size
    assert (rows.mean() / contact_sheet.shape[0], columns.mean() / contact_sheet.shape[1]) == pytest.approx(
        (1 / 4, 3 / 8), abs=0.03
    )


def test_repaired_b_frame_panels_show_mask_and_prediction(tmp_path):
    source = np.repeat(make_paired_clips(1, size=(96, 64))[0], 9, axis=0)
    source[4, 20:36, 40:56] = 255
    frame = list(propagate(source, painter=lambda request: 255 - request.source, records=True))[4]
    panels = build_debug_panels(frame)
    assert set(panels) == set(PANEL_NAMES) and panels["result"].caption == "B-frame, repairs: 1"
    assert panels["mask"].image[22:34, 42:54].all() and not panels["mask"].image[:, :30].any()
    assert np.array_equal(panels["warped"].image[22:34, 42:54], frame.repairs[0].canvas[22:34, 42:54])
    assert panels["warped"].image[22:34, 42:54].all() and not panels["result"].image[22:34, 42:54].any()
    assert write_debug_picture(tmp_path, frame).name == "00004.png"


def test_frame_without_record_raises(pan_result, tmp_path):
    with pytest.raises(ValueError, match=r"Frame 1 .*records=True"):
        write_debug_picture(tmp_path, pan_result[2][1])
