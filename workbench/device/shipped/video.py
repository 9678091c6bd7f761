"""A video through a shipped detector, frame by frame. Only this file needs PyAV."""

import contextlib
import json
import re
import time
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, TextIO

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, ColorTrc, VideoReformatter
from PIL import Image

from workbench.device.detector import Prepared, made_ahead, prepare
from workbench.device.schema.manifest import Manifest
from workbench.device.shipped.detector import ShippedDetector
from workbench.device.shipped.inputs import MARK, WRITTEN_VIDEOS
from workbench.device.system.errors import InputError, say, say_once
from workbench.device.system.storage import replacing
from workbench.processing.inputs import opencv, place, resize
from workbench.processing.photos import SIDEWAYS, upright

HDR = (ColorTrc.ARIB_STD_B67, ColorTrc.SMPTE2084)  # HLG, as phones record, and PQ
AS_PHOTOS_ARE: dict[str, Any] = {"dst_color_trc": ColorTrc.BT709, "dst_color_primaries": ColorPrimaries.BT709}
PLAIN_YUV = re.compile(r"yuvj?4\d\dp")  # three planes of bytes
# The shares of red and blue in Y, by FFmpeg's number for a colour space: BT.709, then unstated and BT.601's two.
LUMA_SHARES = {1: (0.2126, 0.0722)} | dict.fromkeys([2, 5, 6], (0.299, 0.114))
FINE_TICK = Fraction(1, 60_000)  # seconds. The usual rates are whole numbers of it, and MPEG-4 allows 65,535 at most.


def detect_video(detector: ShippedDetector, path: Path, output: TextIO, draw: Path | None) -> bool:
    """Print a line of JSON for each frame. Returns whether every frame could be read."""
    with contextlib.ExitStack() as stack:
        reader = _Reader(stack, path)
        writer = stack.enter_context(_drawn_video(draw, reader.rate)) if draw else None
        frames = stack.enter_context(contextlib.closing(made_ahead(reader.frames(detector.manifest, bool(draw)))))
        done, started = 0, time.perf_counter()
        try:
            for moment, prepared, whole in frames:
                found = detector(prepared)
                output.write(json.dumps(moment | {"detections": found}) + "\n")
                output.flush()
                done += 1
                if writer:
                    writer.write(detector.draw(whole, found), moment["time"])
        finally:
            say(_pace(detector, done, time.perf_counter() - started, drawn=bool(draw)))
        if not done:
            raise InputError(f"{path} holds no frame that can be read.")
    return not reader.damaged


def _pace(detector: ShippedDetector, frames: int, seconds: float, *, drawn: bool) -> str:
    text, row = f"{frames:,} frames at {frames / seconds:.1f} frames a second.", detector.row
    work = "decoding and drawing" if drawn else "decoding"
    return f"{text} The report promised {row.fps:.1f} on {row.record.host.name}, without {work}." if row.fps else text


class _Reader:
    def __init__(self, stack: contextlib.ExitStack, path: Path) -> None:
        try:  # A relative name with a colon would be taken for a protocol.
            self._file = stack.enter_context(av.open(str(path.absolute()), metadata_errors="replace"))
        except av.FFmpegError as error:
            raise InputError(f"{path} cannot be read as a video: {error.strerror}.") from None
        if not self._file.streams.video:
            raise InputError(f"{path} holds no video.")
        self._stream, self.damaged = self._file.streams.video[0], False
        self.rate = self._stream.guessed_rate or Fraction(25)

    def frames(self, manifest: Manifest, drawn: bool) -> Iterator[tuple[dict[str, Any], Prepared, Any]]:
        """Of each, its number and its seconds from the first, the model's inputs, and if `drawn` the whole picture."""
        converter = VideoReformatter()  # One for all frames: its tables for HDR take seconds to make.
        first = None
        for number, frame in enumerate(self._decoded()):
            if frame is None:
                continue
            moment = number / self.rate if frame.time is None else frame.time
            first = moment if first is None else first
            # As a player shows it: with square pixels, and turned or mirrored as the file says.
            orientation, width = _orientation(frame), round(frame.width * (self._stream.sample_aspect_ratio or 1))
            sideways = orientation in SIDEWAYS
            size = (width, frame.height) if sideways else (frame.height, width)
            _, _, rows, columns = place(size, manifest)
            small = _resized(frame, (columns, rows) if sideways else (rows, columns), manifest.antialias)
            whole: Any = None
            if drawn or small is None:
                colours = AS_PHOTOS_ARE if frame.color_trc in HDR else {}
                whole = upright(converter.reformat(frame, width, format="rgb24", **colours).to_ndarray(), orientation)
            inputs, _ = prepare(whole if small is None else upright(small, orientation), manifest)
            yield {"frame": number, "time": round(float(moment - first), 6)}, Prepared(inputs, size), whole

    def _decoded(self) -> Iterator[av.VideoFrame | None]:
        """None stands for a frame that is lost."""
        packets = 0
        try:
            for packets, packet in enumerate(self._file.demux(self._stream)):
                try:
                    yield from packet.decode()
                except av.FFmpegError as error:
                    self._complain(f"A frame near number {packets} is damaged, and is left out: {error.strerror}.")
                    yield None
        except av.FFmpegError as error:
            self._complain(f"The video cannot be read past frame {packets}: {error.strerror}.")
        listed = len(self._stream.index_entries)  # `frames` also counts those that were trimmed away.
        if not self.damaged and packets < listed:
            self._complain(f"The video ends after {packets:,} of its {listed:,} frames.")

    def _complain(self, text: str) -> None:
        self.damaged = True
        say(text)


def _orientation(frame: av.VideoFrame) -> int:
    """Its display matrix, as EXIF would number it."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    (x_to_x, x_to_y), (y_to_x, y_to_y) = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2]
    first, across, down = (5, y_to_x, x_to_y) if abs(x_to_y) > abs(x_to_x) else (1, x_to_x, y_to_y)
    return first + [(False, False), (True, False), (True, True), (False, True)].index((across < 0, down < 0))


def _resized(frame: av.VideoFrame, size: tuple[int, int], antialias: bool) -> np.ndarray | None:
    """RGB, converted after each plane is resized: FFmpeg has neither maker's resize. None for an unusual frame."""
    is_plain = PLAIN_YUV.fullmatch(frame.format.name) and frame.planes[0].line_size > 0  # not stored bottom up
    if not is_plain or frame.colorspace not in LUMA_SHARES or frame.color_trc in HDR:
        return None
    planes = np.empty((3, *size), np.uint8)
    for plane, small in zip(frame.planes, planes, strict=True):
        padded = np.frombuffer(plane, np.uint8).reshape(plane.height, -1)  # type: ignore[call-overload]
        resize(padded[:, : plane.width], small, antialias)
    red, blue = LUMA_SHARES[frame.colorspace]
    luma = np.array([red, 1 - red - blue, blue])
    to_yuv = np.array([luma, ((0, 0, 1) - luma) / (2 - 2 * blue), ((1, 0, 0) - luma) / (2 - 2 * red)])
    full_range = frame.color_range == ColorRange.JPEG or frame.format.name.startswith("yuvj")
    to_rgb = np.linalg.inv(to_yuv) * (1 if full_range else 255 / np.array([219, 224, 224]))
    black = (0 if full_range else 16, 128, 128)
    return opencv().transform(opencv().merge(list(planes)), np.column_stack([to_rgb, -to_rgb @ black]))


class _Writer:
    def __init__(self, file: av.container.OutputContainer, rate: Fraction) -> None:
        self._file, self._one_rate, self.last = file, file.format.name == "avi", -1
        self._tick = (1 / rate).limit_denominator(FINE_TICK.denominator) if self._one_rate else FINE_TICK
        self.stream: Any = file.add_stream(file.default_video_codec, rate, time_base=self._tick)
        file.metadata["comment"] = MARK

    def write(self, picture: Image.Image, seconds: float) -> None:
        if self.last < 0:  # Players want 4:2:0, which needs even sides.
            self.stream.width, self.stream.height = (side + side % 2 for side in picture.size)
        ticks = round(seconds / self._tick)
        if self._one_rate and ticks <= self.last:
            say_once("An .avi has one frame rate, so frames that come faster are not drawn. An .mp4 takes them all.")
            return
        frame = av.VideoFrame.from_image(picture)
        frame.pts, frame.time_base = max(ticks, self.last + 1), self._tick
        self._file.mux(self.stream.encode(frame))
        self.last = frame.pts


@contextlib.contextmanager
def _drawn_video(path: Path, rate: Fraction) -> Iterator[_Writer]:
    """After Ctrl-C, the part that was drawn is kept and plays, unless that would cost an earlier video."""
    interrupted = False
    with replacing(path) as scratch, av.open(str(scratch.absolute()), "w", WRITTEN_VIDEOS[path.suffix.lower()]) as file:
        writer = _Writer(file, rate)
        try:
            yield writer
        except KeyboardInterrupt:
            if path.exists():
                say(f"The earlier {path} stays as it was.")
            if path.exists() or writer.last < 0:
                raise
            interrupted = True
        file.mux(writer.stream.encode())
    if interrupted:
        raise KeyboardInterrupt
