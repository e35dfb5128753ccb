import io
import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from mmfsod.data.images import measure_value_ranges, read_image, read_image_header, to_rgb_array
from mmfsod.errors import UserError

RGB = np.random.default_rng(0).integers(0, 256, (12, 20, 3), dtype=np.uint8)
GRAY = RGB[..., 0]
# One palette entry per pixel, because `quantize` may merge colors.
PALETTE = Image.fromarray(np.arange(GRAY.size, dtype=np.uint8).reshape(GRAY.shape))
PALETTE.putpalette(RGB.tobytes())


def test_read_image_jpeg_equals_pillow_and_is_writable(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.jpg")
    pixels = read_image(tmp_path / "a.jpg")
    assert np.array_equal(pixels, Image.open(tmp_path / "a.jpg"))
    assert pixels.flags.writeable


@pytest.mark.parametrize("suffix", [".png", ".tif", ".webp", ".jpg"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_image_exif_orientation_is_applied_once(tmp_path, suffix, orientation):
    stored, path = Image.fromarray(RGB), tmp_path / f"a{suffix}"
    exif = Image.Exif()
    exif[274] = orientation
    stored.save(path, exif=exif, lossless=True)
    stored.info["exif"] = exif.tobytes()
    upright = ImageOps.exif_transpose(Image.open(path) if suffix == ".jpg" else stored)
    assert np.array_equal(read_image(path), upright)
    assert read_image_header(path)[:2] == upright.size


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("gray.png", Image.fromarray(GRAY), GRAY[..., None]),
        ("16-bit.png", Image.fromarray(GRAY.astype(np.uint16) * 257), GRAY[..., None]),
        ("12-bit.tif", Image.fromarray(np.rint(GRAY * (4095 / 255)).astype(np.uint16)), GRAY[..., None]),
        ("float.tif", Image.fromarray(GRAY.astype(np.float32) / 255), GRAY[..., None]),
        ("cmyk.tif", Image.fromarray(RGB).convert("CMYK"), RGB),
        ("opaque.png", Image.fromarray(RGB).convert("RGBA"), RGB),
        ("clear.png", Image.new("RGBA", (20, 12)), 255),
        ("palette.gif", PALETTE, RGB),
    ],
)
def test_read_image_any_mode_gives_rgb(tmp_path, name, image, expected):
    image.save(tmp_path / name)
    pixels = read_image(tmp_path / name)
    assert pixels.dtype == np.uint8
    assert np.array_equal(pixels, np.broadcast_to(expected, RGB.shape))


def test_to_rgb_array_arrays_are_converted_or_rejected():
    assert np.array_equal(to_rgb_array(RGB / 255), RGB)
    assert np.array_equal(to_rgb_array(RGB.astype(np.int64)), RGB)
    assert to_rgb_array(GRAY[..., None]).shape == RGB.shape
    with pytest.raises(UserError, match=r"\(3, 12, 20\)"):
        to_rgb_array(RGB.transpose(2, 0, 1))


def encode_image(image_format):
    buffer = io.BytesIO()
    Image.fromarray(RGB).save(buffer, image_format)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "content", [b"", b"<html>", encode_image("JPEG")[:-80], encode_image("PNG")[:-200]], ids=len
)
def test_read_image_unreadable_file_error_names_file(tmp_path, content):
    (tmp_path / "bad.jpg").write_bytes(content)
    with pytest.raises(UserError, match=r"bad\.jpg"):
        read_image(tmp_path / "bad.jpg")


@pytest.mark.parametrize("side", [12_500, 100_000])
def test_read_image_oversized_header_is_rejected(tmp_path, side):
    png = encode_image("PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    (tmp_path / "a.png").write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    with pytest.raises(UserError, match="150,000,000 pixels"):
        read_image(tmp_path / "a.png")


@given(st.sampled_from(["JPEG", "PNG", "WEBP"]), st.integers(0, 300), st.integers(0, 255))
def test_read_image_damaged_file_decodes_or_raises_user_error(
    tmp_path_factory, image_format, position, value
):
    content, path = bytearray(encode_image(image_format)), tmp_path_factory.getbasetemp() / "damaged.jpg"
    content[position % len(content)] = value
    path.write_bytes(content)
    try:
        assert read_image(path).shape[1::-1] == read_image_header(path)[:2]
    except UserError as error:
        assert path.name in str(error)


@pytest.mark.parametrize("suffix", [".avif", ".heic", ".jp2"])
def test_read_image_modern_format_gives_pixels(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    Image.new("RGB", (20, 12), (200, 100, 30)).save(path)
    assert read_image_header(path) == (20, 12, 1)
    np.testing.assert_allclose(read_image(path), np.broadcast_to((200, 100, 30), RGB.shape), atol=4)


@pytest.mark.parametrize("suffix", [".avif", ".heic"])
def test_read_image_container_rotation_is_applied_once(tmp_path, suffix):
    stored, exif, path = np.zeros((32, 64, 3), np.uint8), Image.Exif(), tmp_path / f"a{suffix}"
    stored[:, :32], exif[274] = 255, 6
    Image.fromarray(stored).save(path, exif=exif.tobytes())
    assert read_image_header(path)[:2] == (32, 64)
    assert np.array_equal(read_image(path) > 128, np.rot90(stored, -1) > 128)


@pytest.mark.parametrize(
    "metadata",
    [
        dict(exif=b"Exif\0\0not a TIFF header", dpi=(72, 72)),
        dict(exif=b"Exif\0\0II*\0\x08", dpi=(72, 72)),
        dict(exif=b"Exif\0\0II*\0\xff\xff\xff\x7f"),
        dict(xmp=b'<x tiff:Orientation="6"/>'),
    ],
)
def test_read_image_invalid_exif_or_xmp_orientation_is_ignored(tmp_path, metadata):
    Image.fromarray(RGB).save(tmp_path / "clean.jpg")
    Image.fromarray(RGB).save(tmp_path / "a.jpg", **metadata)
    assert read_image_header(tmp_path / "a.jpg") == (20, 12, 1)
    assert np.array_equal(read_image(tmp_path / "a.jpg"), read_image(tmp_path / "clean.jpg"))


@pytest.mark.parametrize("suffix", [".png", ".tif", ".ppm"])
@pytest.mark.parametrize("white", [4095, 65535])
def test_read_image_deep_color_equals_8_bit(tmp_path, suffix, white):
    cv2.imwrite(tmp_path / f"a{suffix}", np.rint(RGB[..., ::-1] * (white / 255)).astype(np.uint16))
    assert np.array_equal(read_image(tmp_path / f"a{suffix}"), RGB)
    assert measure_value_ranges([tmp_path / f"a{suffix}"]) == {"integer": [0, white]}


NEAR_INFRARED = np.full_like(GRAY, 20)
DEEP_GRAY = GRAY.astype(np.uint16) * 257


@pytest.mark.parametrize(
    ("samples", "options", "expected"),
    [
        (65535 - DEEP_GRAY, dict(photometric="miniswhite"), GRAY[..., None]),
        (255 - GRAY, dict(photometric="miniswhite"), GRAY[..., None]),
        (DEEP_GRAY, dict(byteorder=">", compression="lzw"), GRAY[..., None]),
        (GRAY.astype(np.int16), {}, GRAY[..., None]),
        (GRAY > 99, dict(photometric="minisblack"), 255 * (GRAY[..., None] > 99)),
        (RGB / 255, dict(photometric="rgb"), RGB),
        (RGB, dict(photometric="minisblack", planarconfig="contig"), RGB),
        (RGB.transpose(2, 0, 1), dict(photometric="rgb", planarconfig="separate"), RGB),
        (np.dstack([RGB, NEAR_INFRARED]), dict(photometric="rgb", extrasamples=["unassalpha"]), RGB),
        (np.dstack([RGB, NEAR_INFRARED]), dict(photometric="rgb", extrasamples=["unspecified"]), RGB),
        (np.dstack([RGB, 0 * GRAY]), dict(photometric="rgb", extrasamples=["unassalpha"]), 255),
    ],
)
def test_read_image_tiff_layout_gives_visible_pixels(tmp_path, samples, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", samples, **options)
    assert np.array_equal(read_image(tmp_path / "a.tif"), np.broadcast_to(expected, RGB.shape))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [((12, 20, 8), dict(planarconfig="contig"), "8 bands"), ((4, 12, 20), {}, "4 pages")],
)
@pytest.mark.parametrize("read", [read_image, read_image_header])
def test_read_image_tiff_with_bands_or_pages_error_names_them(tmp_path, shape, options, message, read):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros(shape, np.uint8), photometric="minisblack", **options)
    with pytest.raises(UserError, match=rf"a\.tif has {message}"):
        read(tmp_path / "a.tif")


def test_read_image_tiff_overview_is_not_a_page(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(RGB)
        file.write(RGB[::2, ::2], subfiletype=1)
    assert np.array_equal(read_image(tmp_path / "a.tif"), RGB)


def write_object_image(path, background, foreground, dtype=np.uint16, **options):
    samples = np.full((40, 40), background, dtype)
    samples[10:20, 10:20] = foreground
    tifffile.imwrite(path, samples, **options)
    return path


@pytest.mark.parametrize(
    ("background", "foreground", "dtype"),
    [(7600, 7800, np.uint16), (-900, -200, np.int16), (-1000, 3000, np.int16), (293.1, 310.2, np.float32)],
)
def test_read_image_narrow_or_signed_range_keeps_contrast(tmp_path, background, foreground, dtype):
    pixels = read_image(write_object_image(tmp_path / "a.tif", background, foreground, dtype))
    assert (pixels[0, 0, 0], pixels[15, 15, 0]) == (64, 191)


@given(st.integers(0, 39), st.integers(0, 39), st.integers(4096, 65535))
def test_to_rgb_array_hot_pixel_changes_no_other_pixel(row, column, value):
    samples = np.full((40, 40), 600, np.uint16)
    samples[10:20, 10:20] = 4000
    expected = np.where(samples == 600, 37, 249)
    samples[row, column], expected[row, column] = value, 255
    assert np.array_equal(to_rgb_array(samples)[..., 0], expected)


def test_measure_value_ranges_dark_and_bright_images_share_one_range(tmp_path):
    paths = [write_object_image(tmp_path / f"{peak}.tif", 200, peak) for peak in (250, 4000, 60000)]
    paths.append(write_object_image(tmp_path / "float.tif", 0.1, 0.9, np.float32))
    value_ranges = measure_value_ranges([*paths, tmp_path / "missing.png"])
    assert value_ranges == {"integer": [0, 65535], "float": [0, 1]}
    assert [read_image(path, value_ranges)[15, 15, 0] for path in paths[:3]] == [1, 16, 233]
    assert measure_value_ranges(paths[:1], value_ranges) == value_ranges


def test_measure_value_ranges_nodata_value_is_excluded(tmp_path):
    path = write_object_image(
        tmp_path / "a.tif", 0.5, -9999, np.float32, extratags=[(42113, "s", 0, "-9999")]
    )
    assert measure_value_ranges([path]) == {"float": [0, 1]}


def test_read_image_outside_stored_range_error_names_range(tmp_path):
    with pytest.raises(UserError, match=r"a\.tif has 100% of its values outside 0 to 4095"):
        read_image(write_object_image(tmp_path / "a.tif", 20000, 60000), {"integer": [0, 4095]})


@pytest.mark.parametrize("offset", [0, 120])
def test_to_rgb_array_low_contrast_array_equals_8_bit(offset):
    pixels = RGB // 16 + offset
    for array in (pixels / 255, pixels.astype(np.float32), pixels.astype(np.int64)):
        assert np.array_equal(to_rgb_array(array), pixels)
