"""Corpora that are published as links, whose videos each user downloads."""

import re
from pathlib import Path
from typing import Any

from sldisent.corpus.layouts.common import (
    Cells,
    find_matching_files,
    index_videos_by_name,
    read_json,
    wrap_format_errors,
)
from sldisent.corpus.options import CorpusOptions
from sldisent.errors import UserError, format_truncated_list
from sldisent.io.files import get_base_directory
from sldisent.io.tables import read_table

_WLASL_FULL = r"(WLASL_v[\d.]+|asl\d+\w*)\.json"
WLASL = rf"{_WLASL_FULL}|nslt_\d+\.json"
MSASL = r"MSASL_(train|val|test)\.json"
# Signer ids that a model judged from frames to be one person. Joining them can only prevent a leak.
_EQUIVALENT_SIGNER_IDS = (
    *((14, 20), (18, 49, 72), (16, 83, 87), (15, 21, 59), (89, 101)),
    *((93, 107), (47, 82), (2, 26), (8, 37), (32, 70)),
)
_CANONICAL_SIGNER_IDS = {signer: group[0] for group in _EQUIVALENT_SIGNER_IDS for signer in group}
_SINGLE_SIGNER_SOURCE = "lillybauer"


def read_wlasl(source: Path, options: CorpusOptions) -> list[Cells]:
    """Read the first `options.classes` glosses of WLASL. Only YouTube downloads are trimmed."""
    paths = (
        (find_matching_files(source, _WLASL_FULL) or find_matching_files(source, WLASL))
        if source.is_dir()
        else [source]
    )
    if len(paths) != 1:
        raise UserError(
            f"{source}: has {len(paths)} WLASL files; name one ({format_truncated_list(paths)})"
        )
    videos = index_videos_by_name(source)
    with wrap_format_errors(paths[0], "WLASL"):
        content = read_json(paths[0])
        if isinstance(content, dict):
            return _read_wlasl_subset(content, source, videos, options)
        clips = [
            (entry["gloss"], clip)
            for entry in content[: options.classes]
            for clip in entry["instances"]
        ]
        canonical_ids = _CANONICAL_SIGNER_IDS | {
            clip["signer_id"]: _SINGLE_SIGNER_SOURCE
            for _, clip in clips
            if clip["source"] == _SINGLE_SIGNER_SOURCE
        }
        return [
            _locate_wlasl_clip(clip, videos)
            | {
                "signer": str(canonical_ids.get(clip["signer_id"], clip["signer_id"])),
                "split": str(clip["split"]),
                "gloss": str(gloss),
            }
            for gloss, clip in clips
        ]


def _locate_wlasl_clip(clip: dict[str, Any], videos: dict[str, str]) -> Cells:
    name = clip["video_id"]
    youtube_id = _parse_youtube_id(clip["url"])
    if name in videos or youtube_id not in videos:
        video = videos.get(f"videos/{name}") or videos.get(name, f"videos/{name}.mp4")
        return {"video": video, "start": "", "end": ""}
    # Frames are counted at the stated rate, which the download need not have.
    first = clip["frame_start"]
    last = clip["frame_end"]
    fps = clip["fps"]
    end = str(last / fps) if last > 0 else ""
    return {"video": videos[youtube_id], "start": str(max(0, first - 1) / fps), "end": end}


def _read_wlasl_subset(
    content: dict[str, Any], source: Path, videos: dict[str, str], options: CorpusOptions
) -> list[Cells]:
    """Read the `content` of nslt_*.json as one signer: it names none, and splits share them."""
    names = {
        int(row.cells["class"]): row.cells["gloss"]
        for path in find_matching_files(get_base_directory(source), r"wlasl_class_list\.txt")
        for row in read_table(path, "class", options.encoding, header=("class", "gloss"))
    }
    return [
        {
            "video": videos.get(name, f"videos/{name}.mp4"),
            "signer": "unnamed",
            "split": str(clip["subset"]),
            "gloss": names.get(number, str(number)),
        }
        for name, clip in content.items()
        for number in [clip["action"][0]]
        if not options.classes or number < options.classes
    ]


def read_msasl(source: Path, options: CorpusOptions) -> list[Cells]:
    """Read MS-ASL at `source`. Videos are untrimmed, and named "id" or "title [id]"."""
    videos = index_videos_by_name(source)
    videos |= {
        m[1]: cell for name, cell in videos.items() if (m := re.search(r"\[(.{11})]$", name))
    }
    rows = []
    for path in find_matching_files(source, MSASL):
        with wrap_format_errors(path, "MS-ASL"):
            rows += [
                {
                    "video": videos.get(youtube_id, f"videos/{youtube_id}.mp4"),
                    "signer": str(clip["signer_id"]),
                    "split": path.stem.partition("_")[2],
                    "start": str(clip["start_time"]),
                    "end": str(clip["end_time"]),
                    "gloss": str(clip["text"]),
                }
                for clip in read_json(path)
                for youtube_id in [_parse_youtube_id(clip["url"])]
                if not options.classes or clip["label"] < options.classes
            ]
    return rows


def _parse_youtube_id(url: str) -> str:
    match = re.search(r"(?:[?&]v=|youtu\.be/|/embed/)([\w-]{11})", url)
    return match[1] if match else ""
