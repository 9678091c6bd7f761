"""A video through a shipped detector, frame by frame. Only this file needs PyAV."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import av
import numpy as np
from PIL import Image

from workbench.device.detector import Prepared
from workbench.device.shipped.boxes_on_photo import with_boxes
from workbench.device.shipped.detector import ShippedDetector
from workbench.device.system.errors import InputError
from workbench.device.system.progress import say


class Frame(NamedTuple):
    number: int
    time: float  # in seconds from the first frame
    pixels: np.ndarray
    prepared: Prepared


def detect_video(detector: ShippedDetector, path: Path, output: TextIO, draw: Path | None) -> bool:
    """Print a line of JSON for each frame. Returns whether every frame could be read."""
    with contextlib.ExitStack() as stack:
        reader = _Reader(stack, path)
        write = stack.enter_context(_writer(draw, reader.rate)) if draw else None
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
                if write:
                    write(with_boxes(frame.pixels, found), frame.time)
        finally:
            say(_pace(detector, done, time.perf_counter() - started, drawn=bool(draw)))
    return bool(done and not reader.damaged)


def _pace(detector: ShippedDetector, frames: int, seconds: float, *, drawn: bool) -> str:
    work = "decoding and drawing" if drawn else "decoding"
    promised = f"The report promised {detector.row.fps:.1f} on {detector.row.record.host.name}, without {work}."
    return f"{frames:,} frames at {frames / seconds:.1f} frames a second. {promised}"


class _Reader:
    def __init__(self, stack: contextlib.ExitStack, path: Path) -> None:
        try:  # A relative name with a colon would be taken for a protocol.
            self._file = stack.enter_context(av.open(str(path.absolute()), metadata_errors="replace"))
        except av.FFmpegError as error:
            raise InputError(f"{path} cannot be read as a video: {error.strerror}.") from None
        if not self._file.streams.video:
            raise InputError(f"{path} holds no video.")
        self._stream, self.damaged = self._file.streams.video[0], False
        self.rate = self._stream.guessed_rate or 25

    def frames(self, detector: ShippedDetector) -> Iterator[Frame]:
        first, converter = None, av.video.reformatter.VideoReformatter()
        for number, frame in enumerate(self._decoded()):
            if frame is not None:
                moment = number / self.rate if frame.time is None else frame.time
                first = moment if first is None else first
                pixels = converter.reformat(frame, format="rgb24").to_ndarray()
                pixels = np.rot90(pixels, round(frame.rotation / 90))  # as a phone was held
                yield Frame(number, round(float(moment - first), 6), pixels, detector.prepare(pixels))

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
        if not self.damaged and packets < self._stream.frames and self._file.format.name != "avi":
            self._complain(f"The video ends after {packets:,} of its {self._stream.frames:,} frames.")

    def _complain(self, text: str) -> None:
        self.damaged = True
        say(text)


@contextlib.contextmanager
def _writer(path: Path, rate: Any) -> Iterator[Callable[[Image.Image, float], None]]:
    """The file is finished also after an error or Ctrl-C, so that it plays."""
    with av.open(str(path.absolute()), "w") as file:
        stream: Any = file.add_stream(file.default_video_codec, rate)
        last = -1

        def write(picture: Image.Image, seconds: float) -> None:
            nonlocal last
            if last < 0:  # Players want 4:2:0, which needs even sides.
                stream.width, stream.height = (side + side % 2 for side in picture.size)
            frame = av.VideoFrame.from_image(picture)
            frame.pts = last = max(last + 1, round(seconds * rate))
            file.mux(stream.encode(frame))

        try:
            yield write
        finally:
            if last >= 0:
                file.mux(stream.encode())
