import struct

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageDraw

from benchmarks.paired_clips import make_texture
from videocontrolnet import open_video, propagate
from videocontrolnet.components.ops.masks import as_mask
from videocontrolnet.pictures import read_keyframes, read_mask, read_masks, read_picture
from videocontrolnet.writing import write_video

IMAGE = np.array([[(200, 40, 40), (40, 200, 40), (40, 40, 200)], [(200,) * 3, (90,) * 3, (0,) * 3]], np.uint8)
IMAGE = IMAGE.repeat(16, 0).repeat(16, 1)
SOFT_MASK = np.array([[0, 60, 255], [0, 0, 190]], np.uint8).repeat(16, 0).repeat(16, 1)
HARD_MASK = np.where(SOFT_MASK > 128, 255, 0).astype(np.uint8)
ZEROS = np.zeros_like(SOFT_MASK)
ROTATED_EXIF = Image.Exif()
ROTATED_EXIF[274] = 6


def merge_channels(*channels):
    return Image.fromarray(np.dstack(channels))


def make_palette_image(indices, palette):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(palette)
    return image


IMAGE_CASES = {
    "palette.png": (Image.fromarray(IMAGE).quantize(8), {}, IMAGE),
    "opaque.png": (merge_channels(IMAGE, ZEROS + 255), {}, IMAGE),
    "transparent.png": (merge_channels(IMAGE, SOFT_MASK), {}, IMAGE * (SOFT_MASK[..., None] / 255)),
    "gray.png": (Image.fromarray(SOFT_MASK), {}, np.dstack([SOFT_MASK] * 3)),
    "1-bit.png": (Image.fromarray(HARD_MASK > 0), {}, np.dstack([HARD_MASK] * 3)),
    "16-bit.png": (Image.fromarray(SOFT_MASK.astype(np.uint16) * 257), {}, np.dstack([SOFT_MASK] * 3)),
    "cmyk.jpg": (Image.fromarray(IMAGE).convert("CMYK"), {"quality": 98}, IMAGE),
    "rotated.jpg": (Image.fromarray(np.rot90(IMAGE)), {"exif": ROTATED_EXIF, "quality": 98, "subsampling": 0}, IMAGE),
    "invalid profile.png": (Image.fromarray(IMAGE), {"icc_profile": b"invalid"}, IMAGE),
}
MASK_CASES = {
    "gray.png": (Image.fromarray(SOFT_MASK), {}, SOFT_MASK),
    "rgb.png": (merge_channels(SOFT_MASK, SOFT_MASK, SOFT_MASK), {}, SOFT_MASK),
    "opaque.png": (merge_channels(SOFT_MASK, SOFT_MASK, SOFT_MASK, ZEROS + 255), {}, SOFT_MASK),
    "red.png": (merge_channels(SOFT_MASK, ZEROS, ZEROS), {}, SOFT_MASK),
    "dark red.png": (merge_channels(HARD_MASK // 2, ZEROS, ZEROS), {}, HARD_MASK),
    "black on transparent.png": (merge_channels(ZEROS, ZEROS, ZEROS, SOFT_MASK), {}, SOFT_MASK),
    "white on transparent.png": (merge_channels(ZEROS + 255, SOFT_MASK), {}, SOFT_MASK),
    "cut-out.png": (merge_channels(IMAGE, 255 - HARD_MASK), {}, 255 - HARD_MASK),
    "transparent margin.png": (merge_channels(HARD_MASK, np.where(SOFT_MASK == 60, 0, ZEROS + 255)), {}, HARD_MASK),
    "1-bit.png": (Image.fromarray(HARD_MASK > 0), {}, HARD_MASK),
    "16-bit.png": (Image.fromarray(SOFT_MASK.astype(np.uint16) * 257), {}, SOFT_MASK),
    "8 bits in 16.png": (Image.fromarray(HARD_MASK.astype(np.uint16)), {}, HARD_MASK),
    "labels.png": (Image.fromarray(SOFT_MASK // 100), {}, HARD_MASK),
    "davis.png": (make_palette_image(SOFT_MASK // 100, [0, 0, 0, 128, 0, 0, 0, 64, 0]), {}, HARD_MASK),
    "other labels.png": (make_palette_image(SOFT_MASK // 100, [0, 0, 0, 236, 95, 103, 102, 153, 204]), {}, HARD_MASK),
    "gray palette.png": (make_palette_image(255 - SOFT_MASK, np.arange(255, -1, -1).repeat(3).tolist()), {}, SOFT_MASK),
    "transparent palette.png": (
        make_palette_image(HARD_MASK // 255, [255, 255, 255, 0, 0, 255]),
        {"transparency": 0},
        HARD_MASK,
    ),
    "rotated.jpg": (Image.fromarray(np.rot90(SOFT_MASK)), {"exif": ROTATED_EXIF, "quality": 100}, SOFT_MASK),
    "labels in color.png": (merge_channels(*[SOFT_MASK // 100] * 3), {}, HARD_MASK),
    "empty.png": (Image.fromarray(ZEROS), {}, ZEROS),
}


@pytest.mark.parametrize("name", IMAGE_CASES)
def test_image_is_converted_to_srgb(tmp_path, name):
    image, options, expected = IMAGE_CASES[name]
    image.save(tmp_path / name, **options)
    pixels = read_picture(tmp_path / name)
    assert pixels.dtype == np.uint8
    np.testing.assert_allclose(pixels.astype(int), expected, atol=2)


def test_icc_profile_is_applied(tmp_path):
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    red, blue = profile.index(b"rXYZ"), profile.index(b"bXYZ")
    struct.pack_into("4s", profile, red, b"bXYZ")  # a profile whose first channel is blue
    struct.pack_into("4s", profile, blue, b"rXYZ")
    Image.fromarray(IMAGE[..., ::-1]).save(tmp_path / "a.png", icc_profile=bytes(profile))
    np.testing.assert_allclose(read_picture(tmp_path / "a.png").astype(int), IMAGE, atol=1)


@pytest.mark.parametrize("name", MASK_CASES)
def test_mask_file_is_decoded(tmp_path, name):
    image, options, expected = MASK_CASES[name]
    image.save(tmp_path / name, **options)
    np.testing.assert_array_equal(read_mask(tmp_path / name), expected, strict=True)
    np.testing.assert_array_equal(read_masks(tmp_path / name), expected, strict=True)


@pytest.mark.parametrize("name", MASK_CASES)
def test_as_mask_matches_read_mask(tmp_path, name):
    image, options, expected = MASK_CASES[name]
    image.save(tmp_path / name, **options)
    loaded_image = Image.open(tmp_path / name)
    np.testing.assert_array_equal(as_mask(loaded_image), expected, strict=True)
    if loaded_image.mode in ("L", "RGB", "RGBA", "LA") and not options:
        np.testing.assert_array_equal(as_mask(np.asarray(loaded_image)), expected, strict=True)


def draw_ellipse(background, fill="red", outline=None):
    image = Image.new("RGB", (96, 64), background) if isinstance(background, str) else Image.fromarray(background)
    ImageDraw.Draw(image).ellipse((30, 20, 60, 44), fill, outline, width=2)
    return image


TEXTURE = (make_texture(np.random.default_rng(0), 96, 64) * 255).astype(np.uint8)
AMBIGUOUS_MASKS = {
    "red on the frame.png": draw_ellipse(TEXTURE),
    "red on the frame.jpg": draw_ellipse(TEXTURE),
    "white on the frame.png": draw_ellipse(TEXTURE, "white"),
    "white on a low-contrast frame.png": draw_ellipse(TEXTURE // 10 + np.uint8([120, 110, 100]), "white"),
    "red on a frame with bars.png": draw_ellipse(np.pad(TEXTURE[8:-8, 8:-8], [(8, 8), (8, 8), (0, 0)])),
    "red on a palette frame.png": draw_ellipse(TEXTURE).quantize(),
    "red on white.png": draw_ellipse("white"),
    "red on white, outlined.png": draw_ellipse("white", outline="black"),
    "red on white, palette.png": make_palette_image(1 + HARD_MASK // 255, [0, 0, 0, 255, 255, 255, 255, 0, 0]),
    "red on cream, outlined palette.png": draw_ellipse("#e0d0b0", outline="black").convert(
        "P", dither=Image.Dither.NONE
    ),
}


@pytest.mark.parametrize("name", AMBIGUOUS_MASKS)
def test_ambiguous_mask_raises(tmp_path, name):
    AMBIGUOUS_MASKS[name].save(tmp_path / name)
    with pytest.raises(ValueError, match=f"{name}: .*white on black"):
        read_mask(tmp_path / name)
    with pytest.raises(ValueError, match="white on black"):
        as_mask(Image.open(tmp_path / name))


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp"])
@pytest.mark.parametrize(("fill", "outline"), [("maroon", None), ("lime", None), ("blue", "yellow"), ("white", "red")])
def test_colors_on_black_are_fully_selected(tmp_path, suffix, fill, outline):
    image = draw_ellipse("black", fill, outline).resize((288, 192), Image.Resampling.NEAREST)
    image.save(tmp_path / f"a.{suffix}", quality=90)
    mask, expected = read_mask(tmp_path / f"a.{suffix}"), np.asarray(image).any(axis=2)
    assert mask[96, 135] == 255 and ((mask > 127) != expected).sum() < 0.1 * expected.sum()


@pytest.mark.parametrize("name", ["a.png", "directory"])
def test_empty_mask_is_reported(tmp_path, name):
    write_video(tmp_path / "in", [IMAGE] * 2)
    write_video(tmp_path / "directory", [ZEROS] * 2)
    Image.fromarray(ZEROS).save(tmp_path / "a.png")
    video = open_video(tmp_path / "in")
    with pytest.raises(ValueError, match=f"{name}: the mask is empty"):
        read_masks(tmp_path / name, video)
    with pytest.warns(match="mask is empty"):
        list(propagate(video, painter=lambda request: request.source, mask=read_masks(tmp_path / name)))


def test_keyframe_alpha_is_preserved(tmp_path):
    merge_channels(IMAGE, SOFT_MASK).save(tmp_path / "0.png")
    merge_channels(IMAGE, ZEROS + 255).save(tmp_path / "1.png")
    layer, opaque = read_keyframes(tmp_path).values()
    np.testing.assert_array_equal(layer, np.dstack([IMAGE, SOFT_MASK]))
    np.testing.assert_array_equal(opaque, IMAGE)


def test_keyframe_accepts_batch_of_one():
    (frame,) = propagate([IMAGE], keyframes={0: 1 - IMAGE[None] / 255})
    np.testing.assert_array_equal(frame.image, 255 - IMAGE)


@pytest.mark.parametrize("name", ["directory", "a.mp4", "a.gif"])
def test_mask_sequence_is_reiterable(tmp_path, name):
    expected = np.array([np.roll(SOFT_MASK, 16 * index, axis=1) for index in range(3)])
    write_video(tmp_path / name, expected[..., None].repeat(3, -1))
    masks = read_masks(tmp_path / name)
    assert len(masks) == 3
    for frames, first in ((masks, 0), (masks, 0), (masks.frames(2), 2)):
        np.testing.assert_allclose(np.array(list(frames), int), expected[first:], atol=4)


def test_mask_video_compression_noise_is_removed(shared, tmp_path):
    expected = np.array([read_mask(shared / "clips" / "masks" / "camel" / f"{index:05}.png") for index in range(3)])
    write_video(tmp_path / "a.mp4", expected[..., None].repeat(3, -1))
    assert (np.array(list(read_masks(tmp_path / "a.mp4"))) != expected).mean() < 5e-4


def test_keyframe_numbers_are_parsed_from_file_names(tmp_path):
    for name, gray in (("0.png", 0), ("sh010_v002.0012.PNG", 12), ("key 7 final.jpg", 7)):
        Image.new("L", (8, 8), gray).save(tmp_path / name)
    (tmp_path / "._0.png").write_bytes(b"macOS")
    (tmp_path / "readme 3.txt").touch()
    assert {index: image[0, 0, 0] for index, image in read_keyframes(tmp_path).items()} == {0: 0, 7: 7, 12: 12}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "no images"),
        (["first.png"], "first.png: the file name has no frame number"),
        (["12.png", "frame_012.jpg"], "12.png and frame_012.jpg both have frame number 12"),
        (["3.heic"], "3.heic: unsupported image format"),
    ],
)
def test_invalid_keyframe_directory_raises(tmp_path, names, message):
    for name in names:
        (tmp_path / name).write_text("not an image")
    with pytest.raises(ValueError, match=message):
        read_keyframes(tmp_path)
