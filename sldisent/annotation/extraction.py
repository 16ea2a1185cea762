"""Keypoint extraction from one long video: in chunks, on every core, and resumable."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock
import numpy as np

from sldisent.annotation.signer_track import CHUNK_SAMPLES, SignerTrack
from sldisent.data.clips import prefix_errors
from sldisent.io.documents import create_file_atomically
from sldisent.io.files import get_cache_directory
from sldisent.io.progress import create_progress_bar
from sldisent.io.storage_errors import wrap_write_errors
from sldisent.io.video import VideoFile
from sldisent.keypoints.extractor import Extractor
from sldisent.keypoints.numpy_files import load_arrays

MIN_EXTRACTION_FPS = 12  # docs/annotating.md has the accuracy at each rate.


@contextlib.contextmanager
def extract_signer_track(video: VideoFile, extractor: Extractor) -> Iterator[SignerTrack]:
    """Yield the signer's keypoints in `video`, from `extractor`.

    Finished chunks stay in the cache directory until the block succeeds, so a later call resumes.
    """
    frame_step = max(1, int(round(video.fps) // MIN_EXTRACTION_FPS))
    frames = range(0, len(video.get_timestamps()), frame_step)
    chunks = [frames[i : i + CHUNK_SAMPLES] for i in range(0, len(frames), CHUNK_SAMPLES)]
    name = f"{video.compute_digest()}-{extractor.name}-{frame_step}-{CHUNK_SAMPLES}"
    directory = get_cache_directory() / "extraction" / name
    paths = [directory / f"{index}.npy" for index in range(len(chunks))]
    with wrap_write_errors(directory):
        directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with filelock.FileLock(f"{directory}.lock"):
        with wrap_write_errors(directory):
            directory.mkdir(exist_ok=True)
        _extract_chunks(video, extractor, dict(zip(paths, chunks, strict=True)))
        with prefix_errors(video):
            track = SignerTrack(
                lambda index: load_arrays(paths[index])["keypoints"], len(frames), frame_step
            )
        yield track
        shutil.rmtree(directory)


def _extract_chunks(video: VideoFile, extractor: Extractor, chunks: dict[Path, range]) -> None:
    """Write the detections of the frames in each of `chunks` to its path, unless that exists."""
    pending = [path for path in chunks if not path.exists()]
    total = sum(map(len, chunks.values()))
    done = total - sum(len(chunks[path]) for path in pending)
    with (
        create_progress_bar(f"keypoints of {video.path.name}", total, "frame", done=done) as bar,
        contextlib.closing(extractor.detect_people(video, [chunks[x] for x in pending])) as results,
    ):
        for path, detections in zip(pending, results, strict=True):
            with create_file_atomically(path) as temporary_path, temporary_path.open("wb") as file:
                np.save(file, detections)
            bar.update(len(detections))
