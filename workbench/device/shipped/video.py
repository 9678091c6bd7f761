"""A video through a shipped detector, frame by frame. Only this file needs PyAV."""

import contextlib
import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from PIL import Image

from workbench.device.detector import Prepared
from workbench.device.shipped.detector import ShippedDetector
from workbench.device.shipped.inputs import MARK, WRITTEN_VIDEOS
from workbench.device.system.errors import InputError
from workbench.device.system.progress import say, say_once
from workbench.device.system.storage import replacing

HDR = (ColorTrc.ARIB_STD_B67, ColorTrc.SMPTE2084)  # HLG, as phones record, and PQ
AS_PHOTOS_ARE: dict[str, Any] = {"dst_color_trc": ColorTrc.BT709, "dst_color_primaries": ColorPrimaries.BT709}
FINE_TICK = Fraction(1, 60_000)  # seconds. The usual rates are whole numbers of it, and MPEG-4 allows 65,535 at most.


class Frame(NamedTuple):
    number: int
    time: float  # in seconds from the first frame
    pixels: np.ndarray
    prepared: Prepared


def detect_video(detector: ShippedDetector, path: Path, output: TextIO, draw: Path | None) -> bool:
    """Print a line of JSON for each frame. Returns whether every frame could be read."""
    with contextlib.ExitStack() as stack:
        reader = _Reader(stack, path)
        writer = stack.enter_context(_drawn_video(draw, reader.rate)) if draw else None
        frames, done, started = reader.frames(detector), 0, time.perf_counter()
        # The next frame is decoded and prepared while the model runs.
        ahead = stack.enter_context(ThreadPoolExecutor(1))
        following = ahead.submit(next, frames, None)
        try:
            while frame := following.result():
                following = ahead.submit(next, frames, None)
                found = detector(frame.prepared)
                output.write(json.dumps({"frame": frame.number, "time": frame.time, "detections": found}) + "\n")
                output.flush()
                done += 1
                if writer:
                    writer.write(detector.draw(frame.pixels, found), frame.time)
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
        self._converter = VideoReformatter()  # One for all frames: its tables for HDR take seconds to make.
        self.rate = self._stream.guessed_rate or Fraction(25)

    def frames(self, detector: ShippedDetector) -> Iterator[Frame]:
        first = None
        for number, frame in enumerate(self._decoded()):
            if frame is not None:
                moment = number / self.rate if frame.time is None else frame.time
                first = moment if first is None else first
                pixels = self._as_shown(frame)
                yield Frame(number, round(float(moment - first), 6), pixels, detector.prepare(pixels))

    def _as_shown(self, frame: av.VideoFrame) -> np.ndarray:
        """As a player shows it: in ordinary colours, with square pixels, and turned or mirrored as the file says."""
        width = round(frame.width * (self._stream.sample_aspect_ratio or 1))
        colours = AS_PHOTOS_ARE if frame.color_trc in HDR else {}
        pixels = self._converter.reformat(frame, width, format="rgb24", **colours).to_ndarray()
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
            return pixels
        (x_to_x, x_to_y), (y_to_x, y_to_y) = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2]
        across, down = x_to_x, y_to_y
        if abs(x_to_y) > abs(x_to_x):  # It lies on its side.
            pixels, across, down = pixels.swapaxes(0, 1), y_to_x, x_to_y
        return pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]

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


class _Writer:
    def __init__(self, file: av.container.OutputContainer, rate: Fraction) -> None:
        self._file, self._one_rate, self.last = file, file.format.name == "avi", -1
        self._tick = (1 / rate).limit_denominator(FINE_TICK.denominator) if self._one_rate else FINE_TICK
        self._stream: Any = file.add_stream(file.default_video_codec, rate, time_base=self._tick)
        file.metadata["comment"] = MARK

    def write(self, picture: Image.Image, seconds: float) -> None:
        if self.last < 0:  # Players want 4:2:0, which needs even sides.
            self._stream.width, self._stream.height = (side + side % 2 for side in picture.size)
        ticks = round(seconds / self._tick)
        if self._one_rate and ticks <= self.last:
            say_once("An .avi has one frame rate, so frames that come faster are not drawn. An .mp4 takes them all.")
            return
        frame = av.VideoFrame.from_image(picture)
        frame.pts, frame.time_base = max(ticks, self.last + 1), self._tick
        self._file.mux(self._stream.encode(frame))
        self.last = frame.pts

    def finish(self) -> None:
        self._file.mux(self._stream.encode())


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
        writer.finish()
    if interrupted:
        raise KeyboardInterrupt
