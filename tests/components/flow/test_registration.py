import cv2
import numpy as np
import pytest

from benchmarks.cases.scenes import crop_viewport, make_rectangle_mask, make_texture, to_uint8_video
from benchmarks.paired_clips import make_paired_clips
from videocontrolnet import open_video, propagate
from videocontrolnet.components.flow.registration import align_image, estimate_misalignment


def make_misalignment(shape, shift=(5, 0), scale=1.02):
    """Return the affine transform [2,3] that scales about the center and then shifts."""
    center = (np.array(shape[1::-1]) - 1) / 2
    return np.column_stack([scale * np.eye(2), (1 - scale) * center + shift])


def apply_transform(image, transform):
    size = image.shape[1::-1]
    return cv2.warpAffine(image, transform, size, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)


def compute_position_errors(actual, expected, shape):
    """Return the per-pixel distance between two affine transforms, in pixels."""
    rows, columns = np.indices(shape[:2]).reshape(2, -1)
    return np.hypot(*((actual - expected) @ [columns, rows, np.ones_like(rows)]))


def restyle_image(source):
    """Swap channels, invert contrast and posterize."""
    return (255 - cv2.medianBlur(source, 3)[..., ::-1]) // 16 * 16


def measure_max_shift(image, expected):
    """Return the largest shift of the four quadrants in pixels, by phase correlation, which is independent of ECC."""
    rows, columns = (side // 2 for side in image.shape[:2])
    quadrants = [np.s_[top : top + rows, left : left + columns, 1] for top in (0, rows) for left in (0, columns)]
    window = cv2.createHanningWindow((columns, rows), cv2.CV_32F)
    pairs = ((np.float32(image[quadrant]), np.float32(expected[quadrant])) for quadrant in quadrants)
    return max(np.hypot(*cv2.phaseCorrelate(*pair, window)[0]) for pair in pairs)


@pytest.fixture(scope="module")
def paired_clips():
    return make_paired_clips(3, size=(200, 120), pan=(3, 0))


@pytest.mark.parametrize(("shift", "scale"), [((5, 0), 1.02), ((-3, 4), 0.98), ((0, 1.6), 1), ((11, -7), 1.04)])
def test_shift_and_scale_are_estimated(paired_clips, shift, scale):
    source = paired_clips[0][0]
    transform = make_misalignment(source.shape, shift, scale)
    estimate = estimate_misalignment(apply_transform(restyle_image(source), transform), source)
    assert compute_position_errors(estimate, transform, source.shape).max() < 0.2


def test_aligned_unrelated_blank_and_tiny_images_are_unchanged(paired_clips):
    source, unrelated = paired_clips[0][0], paired_clips[1][0]
    for stylized in (restyle_image(source), unrelated, np.zeros_like(source)):
        assert align_image(stylized, source) is stylized
    assert estimate_misalignment(apply_transform(source, make_misalignment(source.shape))[:8], source[:8]) is None


def test_single_common_outline_is_not_detected_as_misalignment():
    rng = np.random.default_rng(0)
    scenes = [
        (crop_viewport(make_texture(rng)), crop_viewport(make_texture(rng)), tint)
        for tint in ([0.5, 0.4, 0], [0, 0.1, 0.5])
    ]
    for left in range(10, 200, 25):
        source, stylized = to_uint8_video(
            np.where(make_rectangle_mask(left, 45, 36, 36), foreground / 2 + tint, background)
            for background, foreground, tint in scenes
        )
        assert estimate_misalignment(stylized, source) is None


def test_propagate_aligns_misaligned_painter_output(paired_clips):
    def painter(request):
        return apply_transform(restyle_image(request.source), make_misalignment(request.source.shape))

    for source, frame in zip(paired_clips[0], propagate(paired_clips[0], painter=painter), strict=True):
        expected = restyle_image(source)
        assert measure_max_shift(apply_transform(expected, make_misalignment(source.shape)), expected) > 4
        assert measure_max_shift(frame.image, expected) < 0.5


@pytest.mark.parametrize("name", ["blackswan", "bmx-trees", "camel", "car-roundabout", "dance-twirl"])
def test_style_transfer_strokes_neither_cause_nor_mask_misalignment(shared, name):
    stylized = next(iter(open_video(shared / "clips" / "painted" / f"{name}.mp4")))
    source = next(iter(open_video(shared / "clips" / f"{name}.mp4")))
    source = cv2.resize(source, stylized.shape[1::-1], interpolation=cv2.INTER_AREA)
    assert align_image(stylized, source) is stylized
    transform = make_misalignment(source.shape)
    estimate = estimate_misalignment(apply_transform(stylized, transform), source)
    # Check the mean, because the strokes are offset from the source edges by up to a pixel.
    assert compute_position_errors(estimate, transform, source.shape).mean() < 0.5
