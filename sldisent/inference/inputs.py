"""The recordings that a run is applied to: videos, or keypoints that stand in for them."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path

import numpy as np

from sldisent.corpus.options import CorpusOptions
from sldisent.io.video import Video, mark_as_keypoint_source, open_video
from sldisent.keypoints.recording import is_keypoint_file, open_keypoint_recording


def find_recordings(paths: Iterable[str | PathLike]) -> list[Path]:
    """Return `paths`, with each directory replaced by the videos and keypoint files under it.

    Keypoint files that accompany videos are omitted.
    """
    files = []
    for path in map(Path, paths):
        if path.is_dir():
            from sldisent.corpus.layouts.directories import read_clips  # It imports every layout.

            rows = read_clips(path, CorpusOptions(signer_dependent=True))
            files += [path / (row.get("video") or row["keypoints"]) for row in rows]
        else:
            files.append(path)
    return files


def open_recording(
    source: str | PathLike | np.ndarray, fps: float, *, extracts: bool = False
) -> Video:
    """Open a video or keypoints, as a file or an array. `fps` applies if `source` states none.

    `extracts` states that any keypoints will be extracted from the video.
    """
    if isinstance(source, str | PathLike):
        is_keypoints = is_keypoint_file(source)
    else:
        source = np.asarray(source)
        is_keypoints = source.ndim == 3 and source.dtype != np.uint8
    if is_keypoints:
        return open_keypoint_recording(source, fps)
    video = open_video(source, fps)
    return mark_as_keypoint_source(video) if extracts else video
