"""Decoding and encoding of video, with each frame's timestamp."""

import heapq
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import av.logging
import numpy as np
from av.container import InputContainer
from PIL import Image

from mmfsod.data.images import orient_pixels
from mmfsod.errors import UserError

FALLBACK_FRAME_RATE = 25
OUTPUT_TIME_BASE = Fraction(1, 90_000)
# EXIF orientation by the signs of the display matrix's elements a, b, c and d.
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


class FrameTiming(NamedTuple):
    """How a frame is displayed. Times are in seconds from the first frame."""

    timestamp: float
    duration: float
    pixel_aspect_ratio: Fraction = Fraction(1)


def read_video(path: Path) -> Iterator[tuple[int, np.ndarray, FrameTiming]]:
    """Decode every frame that can be decoded.

    Args:
        path: The video file.

    Yields:
        The frame's index, in which undecodable frames count; its upright (H, W, 3) RGB pixels; its timing.

    Raises:
        UserError: After the last frame, if any frame was lost or damaged.
    """
    errors: list[str] = []
    frame_count = 0
    try:
        with _capture_log() as log:
            container = av.open(str(path.absolute()))
        with container:
            for frame in _convert_frames(container, _decode_frames(container, log, errors)):
                frame_count += 1
                yield frame
    except av.FFmpegError as error:
        errors.append(error.strerror or str(error))
    if not frame_count:
        cause = errors[0] if errors else "no frames"
        raise UserError(f"{path} cannot be read as a video ({cause}). Replace or remove it.")
    if errors:
        raise UserError(
            f"{path} has lost or damaged frames (errors: {len(errors)}; first: {errors[0]}). "
            f"The {frame_count} frames that decode were processed. Restore the file."
        )


@contextmanager
def open_video_writer(path: Path) -> Iterator[Callable[[Image.Image, FrameTiming], None]]:
    """Yield a function that appends a frame to an H.264 MP4 file. The first frame sets the size."""
    with av.open(str(path.absolute()), "w", format="mp4") as container:
        # Without B-frames, packets are in presentation order.
        stream = container.add_stream("libx264", options={"preset": "veryfast", "crf": "20", "bf": "0"})
        codec = stream.cctx
        durations: dict[int | None, int] = {}

        def encode_frame(frame: av.VideoFrame | None) -> None:
            for packet in stream.encode(frame):
                packet.duration = durations.pop(packet.pts, 1)
                container.mux(packet)

        def write_frame(image: Image.Image, timing: FrameTiming) -> None:
            if not codec.is_open:
                codec.width, codec.height = image.size
                codec.pix_fmt = "yuv444p" if image.width % 2 or image.height % 2 else "yuv420p"
                codec.sample_aspect_ratio = timing.pixel_aspect_ratio
                codec.framerate = 1 / Fraction(timing.duration).limit_denominator(60_000)
                codec.time_base = stream.time_base = OUTPUT_TIME_BASE
                codec.colorspace = 6  # BT.601, which the conversion from RGB uses.
            frame = av.VideoFrame.from_image(image)
            frame.pts, frame.time_base = round(timing.timestamp / OUTPUT_TIME_BASE), OUTPUT_TIME_BASE
            durations[frame.pts] = round(timing.duration / OUTPUT_TIME_BASE)
            encode_frame(frame)

        yield write_frame
        encode_frame(None)


@contextmanager
def _capture_log() -> Iterator[list[tuple[int, str, str]]]:
    """Demuxers skip damaged data without an error code, and report it only in FFmpeg's log."""
    level, skip_repeated = av.logging.get_level(), av.logging.get_skip_repeated()
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture() as log:
            yield log
    finally:
        av.logging.set_level(level)
        av.logging.set_skip_repeated(skip_repeated)


def _decode_frames(
    container: InputContainer, open_log: list[tuple[int, str, str]], errors: list[str]
) -> Iterator[tuple[int, av.VideoFrame]]:
    """Yield frames with their indices. Appends a description of each loss to `errors`."""
    stream = container.streams.best("video")
    if not isinstance(stream, av.VideoStream) or stream.cctx is None:
        return
    packets, log = container.demux(stream), list(open_log)
    lost_timestamps: list[int] = []
    index = packet_count = end = 0
    while True:
        with _capture_log() as packet_log:
            packet = next(packets, None)
        log += packet_log
        if packet is None:
            break
        packet_count += packet.size > 0
        end = max(end, (packet.pts or packet.dts or 0) + 2 * (packet.duration or 0))
        try:
            frames = stream.decode(packet)
        except av.FFmpegError:
            errors.append(f"frame {index + len(lost_timestamps)} does not decode")
            heapq.heappush(lost_timestamps, packet.pts or 0)
            continue
        if packet.is_corrupt:
            errors.append(f"incomplete data near frame {index}")
        for frame in frames:
            while lost_timestamps and (frame.pts is None or lost_timestamps[0] < frame.pts):
                heapq.heappop(lost_timestamps)
                index += 1
            if frame.is_corrupt or frame.decode_error_flags:
                errors.append(f"frame {index} is damaged")
            yield index, frame
            index += 1
    errors += [message.strip() for _, source, message in log if source == container.format.name]
    # Edit lists and dropped AVI frames also lower the count, but do not shorten the duration.
    declared_end = stream.frames if container.format.name == "avi" else stream.duration or 0
    if packet_count < stream.frames and end < declared_end:
        errors.append(f"it ends after {packet_count} of {stream.frames} frames")


def _convert_frames(
    container: InputContainer, frames: Iterator[tuple[int, av.VideoFrame]]
) -> Iterator[tuple[int, np.ndarray, FrameTiming]]:
    previous, origin = None, 0.0
    for index, frame in frames:
        stream = container.streams.best("video")
        assert isinstance(stream, av.VideoStream)
        time_base = float(stream.time_base)
        duration = frame.duration * time_base or 1 / float(stream.average_rate or FALLBACK_FRAME_RATE)
        # AVI stores only decoding times.
        ticks = frame.dts if container.format.name == "avi" else frame.best_effort_timestamp
        source_time = (ticks or 0) * time_base
        # Timestamps may be absent, or restart where recordings were concatenated.
        if previous is None:
            origin = source_time
        elif source_time - origin < previous.timestamp + 2 * OUTPUT_TIME_BASE:
            origin = source_time - previous.timestamp - previous.duration
        orientation = _get_orientation(frame)
        ratio = Fraction(float(stream.sample_aspect_ratio or 1)).limit_denominator(1000)
        ratio = 1 / ratio if orientation >= 5 else ratio
        previous = FrameTiming(source_time - origin, max(duration, 2.0 * OUTPUT_TIME_BASE), ratio)
        yield index, orient_pixels(frame.to_ndarray(format="rgb24"), orientation), previous


def _get_orientation(frame: av.VideoFrame) -> int:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 1
    a, b, _, c, d = np.sign(np.frombuffer(matrix, np.int32)[:5]).tolist()
    return _ORIENTATIONS.get((a, b, c, d), 1)
