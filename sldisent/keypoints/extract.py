"""`keypoints`: a file of keypoints for each video."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from sldisent.errors import UserError
from sldisent.io.documents import lock_directory
from sldisent.io.files import get_base_directory
from sldisent.io.parallel import get_cpu_count, map_with_prefetch
from sldisent.io.progress import create_progress_bar
from sldisent.io.video import VideoFile, find_videos
from sldisent.keypoints.extractor import Extractor, catch_user_error
from sldisent.keypoints.files import open_keypoints, write_keypoints


def extract_keypoints(
    paths: Sequence[str | os.PathLike] | str | os.PathLike,
    out: str | os.PathLike,
    *,
    extractor: str = "mediapipe",
) -> dict[Path, Path | UserError]:
    """Write an .npz file under `out` for each video in `paths`, in the same subdirectories.

    Existing files are not replaced. Returns each video's file, or its error.
    """
    sources = [Path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    targets = dict(_iterate_targets(sources, Path(out)))
    # A video may be a recording of many clips, whose signers `prepare` selects one by one.
    detector = Extractor(extractor, keep_all_people=True)

    def process_video(path: Path) -> Path | UserError:
        return catch_user_error(_extract_video, VideoFile(path), targets[path], detector)

    with (
        lock_directory(Path(out)),
        map_with_prefetch(process_video, list(targets), get_cpu_count()) as outcomes,
        create_progress_bar("keypoints", len(targets), "video") as bar,
    ):
        results = {}
        for video, outcome in zip(targets, outcomes, strict=True):
            results[video] = outcome
            bar.update()
    return results


def _iterate_targets(sources: list[Path], output_directory: Path) -> Iterator[tuple[Path, Path]]:
    root = os.path.commonpath(
        [os.path.normpath(get_base_directory(path).absolute()) for path in sources]
    )
    video_by_target: dict[Path, Path] = {}
    for video in find_videos(sources):
        target = output_directory / Path(os.path.relpath(video, root)).with_suffix(".npz")
        if video_by_target.setdefault(target, video) != video:
            raise UserError(
                f"{video_by_target[target]} and {video} would share {target}; rename one"
            )
        yield video, target


def _extract_video(video: VideoFile, target: Path, extractor: Extractor) -> Path:
    video.open_capture()
    text_metadata = {"extractor": extractor.name, "digest": video.compute_digest()}
    if not target.exists():
        keypoints = extractor.extract_all_frames(video)
        target.parent.mkdir(parents=True, exist_ok=True)
        write_keypoints(target, keypoints, fps=video.fps, **text_metadata)
    elif open_keypoints(target).text_metadata != text_metadata:
        raise UserError(
            f"{target}: exists, and was not made from {video} by {extractor.name}; remove it or "
            "choose another directory"
        )
    return target
