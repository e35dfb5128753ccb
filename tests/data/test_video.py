from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from mmfsod.data.video import open_video_writer, read_video
from mmfsod.errors import UserError

NOISE = np.random.default_rng(0).integers(0, 256, (48, 64, 3), dtype=np.uint8)


def write_video(path, codec, times_ms, pixels=NOISE, rotation=None, **container_options):
    with av.open(str(path), "w", options=container_options) as container:
        stream = container.add_stream(codec, 25)
        stream.cctx.height, stream.cctx.width = pixels.shape[:2]
        if path.suffix == ".webm":
            stream.cctx.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(*rotation)
        for index, time_ms in enumerate(times_ms):
            frame = av.VideoFrame.from_ndarray(np.roll(pixels, index * index, 1))
            frame.pts, frame.time_base = time_ms, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def read_indices_until_error(path):
    indices = []
    with pytest.raises(UserError, match="lost or damaged frames"):
        indices.extend(index for index, _, _ in read_video(path))
    return indices


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [
        *((suffix, "libx264") for suffix in (".mp4", ".mkv", ".avi", ".ts")),
        (".avi", "mpeg4"),
        (".mpg", "mpeg2video"),
        (".wmv", "wmv2"),
    ],
)
def test_read_video_intact_file_gives_every_frame(tmp_path, suffix, codec):
    frames = list(read_video(write_video(tmp_path / f"a{suffix}", codec, range(0, 800, 40))))
    assert [index for index, _, _ in frames] == list(range(20))
    assert [timing.timestamp for _, _, timing in frames] == pytest.approx(np.arange(20) * 0.04)


def test_video_round_trip_variable_rate_and_odd_size_are_kept(tmp_path):
    times_ms = [0, 33, 70, 500, 533, 1900]
    pixels = np.full((97, 161, 3), (200, 100, 30), np.uint8)
    with open_video_writer(tmp_path / "b.mp4") as write_frame:
        for _, frame, timing in read_video(write_video(tmp_path / "a.webm", "libvpx-vp9", times_ms, pixels)):
            write_frame(Image.fromarray(frame), timing)
    frames = list(read_video(tmp_path / "b.mp4"))
    assert [round(timing.timestamp * 1000) for _, _, timing in frames] == times_ms
    np.testing.assert_allclose(frames[-1][1], pixels, atol=6)


@pytest.mark.parametrize("degrees", [90, 180, 270])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_read_video_display_matrix_is_applied(tmp_path, degrees, is_mirrored):
    ((_, stored, _),) = read_video(write_video(tmp_path / "stored.mp4", "mpeg4", [0]))
    path = write_video(tmp_path / "a.mp4", "mpeg4", [0], rotation=(degrees, is_mirrored))
    ((_, pixels, _),) = read_video(path)
    expected = np.rot90(stored, degrees // 90)
    assert np.array_equal(pixels, expected[:, ::-1] if is_mirrored else expected)
    assert pixels.shape == cv2.VideoCapture(str(path)).read()[1].shape


def test_read_video_damaged_packets_later_frames_keep_their_indices(tmp_path):
    path = write_video(tmp_path / "a.mp4", "mpeg4", range(0, 800, 40))
    content = bytearray(path.read_bytes())
    with av.open(str(path)) as container:
        for packet in list(container.demux())[5:7]:
            content[packet.pos : packet.pos + packet.size] = bytes(packet.size)
    path.write_bytes(content)
    assert read_indices_until_error(path) == [*range(5), *range(7, 20)]


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi"])
@pytest.mark.parametrize("damage", ["truncated", "truncated between packets", "zeroed"])
def test_read_video_missing_data_raises_after_decodable_frames(tmp_path, suffix, damage):
    options = dict(movflags="faststart") if suffix == ".mp4" else {}
    path = write_video(tmp_path / f"a{suffix}", "mpeg4", range(0, 1600, 40), **options)
    content = path.read_bytes()
    with av.open(str(path)) as container:
        packet = list(container.demux())[20]
    end = packet.pos + (packet.size if damage == "truncated between packets" else packet.size // 2)
    path.write_bytes(content[:end] + (bytes(5000) + content[end + 5000 :] if damage == "zeroed" else b""))
    assert read_indices_until_error(path)[:20] == list(range(20))
