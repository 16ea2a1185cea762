"""A pool of extractor processes. Videos are decoded here, so frames and keypoints always agree."""

import contextlib
import itertools
import queue
import struct
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import IO, Any

import cv2
import numpy as np

from sldisent.errors import UserError
from sldisent.io.parallel import get_cpu_count, map_in_threads
from sldisent.io.storage_errors import StorageError, wrap_write_errors
from sldisent.io.video import Frame, Video
from sldisent.io.workers import raise_if_cancelled
from sldisent.keypoints.environment import WorkerCommand, get_worker_command
from sldisent.keypoints.files import Keypoints
from sldisent.keypoints.person_tracking import (
    Detections,
    FrameDetections,
    select_signer,
    stack_detections,
)
from sldisent.keypoints.wholebody import KEYPOINT_COUNT

EXTRACTORS = ("mediapipe", "rtmlib")
# Hands are lost if the shoulders are much closer than 80 px. At this size, they are about 100 px
# apart in a landscape picture of a whole body.
_MAX_FRAME_SIDE = 960
_CHUNK_FRAMES = 250
_MAX_SPOOL_MEMORY_BYTES = 32 << 20  # Per chunk; a larger one is spooled to disk.

type _Size = tuple[int, int]  # Width and height, in pixels.


class ExtractorError(UserError):
    """The extractor itself failed, so the remaining videos would fail too."""


def catch_user_error[Result](
    function: Callable[..., Result], *arguments: Any
) -> Result | UserError:
    """Return `function(*arguments)` or its UserError. An ExtractorError propagates."""
    try:
        return function(*arguments)
    except (ExtractorError, StorageError):
        raise
    except UserError as error:
        return error


class Extractor:
    """A thread-safe extractor. Each thread gets a process, which ends with this object.

    With `keep_all_people`, `extract_all_frames` returns every person instead of only the signer.
    Frames are scaled down to at most `max_frame_side` pixels.
    """

    def __init__(
        self, name: str, *, keep_all_people: bool = False, max_frame_side: int = _MAX_FRAME_SIDE
    ) -> None:
        if name not in EXTRACTORS:
            raise UserError(f"the extractor must be {' or '.join(EXTRACTORS)}, not {name!r}")
        self.name = name
        self._keep_all_people = keep_all_people
        self._max_frame_side = max_frame_side
        self._idle_workers: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._command: WorkerCommand | None = None

    def extract_all_frames(self, video: Video) -> Keypoints | Detections:
        """Extract keypoints from every frame of `video`, which is treated as one clip."""
        frames = (frame for _, frame in video.iterate_frames())
        with self._detect_in_clips(video, [frames]) as results:
            detections = stack_detections(list(results))
        return detections if self._keep_all_people else select_signer(detections, str(video))

    def detect_people(
        self, video: Video, segments: Sequence[range]
    ) -> Generator[Detections, None, None]:
        """Yield the detections of each of `segments`, which are sorted, disjoint frame ranges."""
        frames = video.iterate_frames([index for segment in segments for index in segment])
        clips = ((next(frames)[1] for _ in segment) for segment in segments)
        with self._detect_in_clips(video, clips) as results:
            for segment in segments:
                yield stack_detections(list(itertools.islice(results, len(segment))))

    @contextlib.contextmanager
    def _detect_in_clips(
        self, video: Video, clips: Iterable[Iterable[Frame]]
    ) -> Iterator[Iterator[FrameDetections]]:
        """Yield an iterator over the people in each frame of `clips`, in the pixels of `video`.

        The calling thread decodes, and one process for each CPU takes a chunk of frames at a time.
        Tracking restarts with each chunk, so the result does not depend on the number of CPUs.
        """
        height, width = video.frame_shape
        scale = min(1, self._max_frame_side / max(height, width))
        size = (max(1, round(width * scale)), max(1, round(height * scale)))
        inverse_scale = np.array([width / size[0], height / size[1], 1], np.float32)
        files = (
            _spool_frames((frame for _, frame in chunk), size)
            for clip in clips
            for _, chunk in itertools.groupby(enumerate(clip), lambda x: x[0] // _CHUNK_FRAMES)
        )

        def process_chunk(file: IO[bytes]) -> list[FrameDetections]:
            with file, self._acquire_worker() as worker:
                return [people * inverse_scale for people in worker.process_chunk(file, size)]

        cpu_count = get_cpu_count()
        with map_in_threads(process_chunk, files, cpu_count, cpu_count + 1) as results:
            yield itertools.chain.from_iterable(results)

    @contextlib.contextmanager
    def _acquire_worker(self) -> Iterator["_Worker"]:
        try:
            worker = self._idle_workers.get_nowait()
        except queue.Empty:
            try:
                with self._lock:
                    self._command = self._command or get_worker_command(self.name)
            except UserError as error:
                raise ExtractorError(str(error)) from None
            worker = _Worker(self._command, self.name)
        try:
            yield worker
        finally:
            if not worker.busy:
                self._idle_workers.put(worker)


class _Worker:
    def __init__(self, command: WorkerCommand, name: str) -> None:
        self._name = name
        self.busy = False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the process)
        self._process: Any = subprocess.Popen(
            command.arguments,
            env=command.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
        )
        weakref.finalize(self, _stop_process, self._process, self._log)

    def process_chunk(self, file: IO[bytes], size: _Size) -> Iterator[FrameDetections]:
        """Yield the people in each frame of `file`, which is from `_spool_frames`."""
        width, height = size
        for index, pixels in enumerate(iter(lambda: file.read(height * width * 3), b"")):
            raise_if_cancelled()
            yield self._send_request(struct.pack("3i", height, width, index == 0) + pixels)

    def _send_request(self, request: bytes) -> FrameDetections:
        self.busy = True
        try:
            self._process.stdin.write(request)
            self._process.stdin.flush()
            (count,) = struct.unpack("i", self._process.stdout.read(4))
            people = np.frombuffer(
                self._process.stdout.read(count * KEYPOINT_COUNT * 12), np.float32
            )
        except (OSError, struct.error):
            self._process.wait()
            self._log.seek(0)
            last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise ExtractorError(f"the extractor {self._name} failed: {last_line}") from None
        self.busy = False
        return people.reshape(count, KEYPOINT_COUNT, 3)


def _spool_frames(frames: Iterable[Frame], size: _Size) -> IO[bytes]:
    """Return a temporary file of the pixels of `frames` at `size`, positioned at its start."""
    with wrap_write_errors(tempfile.gettempdir()), contextlib.ExitStack() as stack:
        file = stack.enter_context(tempfile.SpooledTemporaryFile(_MAX_SPOOL_MEMORY_BYTES))
        for frame in frames:
            file.write(cv2.resize(frame, size, interpolation=cv2.INTER_AREA).tobytes())
        file.seek(0)
        stack.pop_all()
    return file


def _stop_process(process: subprocess.Popen, log: Any) -> None:
    process.kill()
    with contextlib.suppress(OSError), log, process:  # Closes the pipes, and waits.
        pass
