"""Corpora that are published with their videos."""

import re
from pathlib import Path

from sldisent.corpus.layouts.common import (
    Cells,
    disambiguate_class_names,
    find_matching_files,
    get_relative_path,
    index_videos_by_name,
    wrap_format_errors,
)
from sldisent.corpus.options import CorpusOptions
from sldisent.errors import UserError
from sldisent.io.files import get_base_directory
from sldisent.io.tables import read_table
from sldisent.io.video import find_videos

AUTSL = r"(train|val|validation|test)_labels\.csv"
BOSPHORUS = r"BosphorusSign22k\.csv"
LSA64 = r"0([0-5]\d|6[0-4])_0(0\d|10)_00[1-5]\.(mp4|avi)"  # 64 signs, 10 signers, 5 takes.
ASL_CITIZEN = r"(train|val|test)\.csv"
_BOSPHORUS_TEST_SIGNER = "User_4"


def read_autsl(source: Path, options: CorpusOptions) -> list[Cells]:
    """Read AUTSL's colour videos at `source`, with Turkish class names if their list exists."""
    names = {}
    videos = index_videos_by_name(source)
    rows = []
    for path in find_matching_files(get_base_directory(source), r"SignList_ClassId_TR_EN\.csv"):
        with wrap_format_errors(path, "AUTSL"):
            table = read_table(path, "classid", options.encoding)
            names = disambiguate_class_names(
                {row.cells["classid"]: row.cells["tr"] for row in table}
            )
    for path in find_matching_files(source, AUTSL):
        split = path.stem.partition("_")[0].lower().replace("validation", "val")
        with wrap_format_errors(path, "AUTSL"):
            for row in read_table(path, "sample", options.encoding, header=("sample", "class")):
                sample = row.cells["sample"]
                number = str(int(row.cells["class"]))
                rows.append(
                    {
                        "video": videos.get(f"{sample}_color", f"{split}/{sample}_color.mp4"),
                        "signer": sample[: sample.index("_sample")],
                        "split": split,
                        "gloss": names[number] if names else number,
                    }
                )
    return rows


def read_bosphorus(source: Path, options: CorpusOptions) -> list[Cells]:
    """Read BosphorusSign22k at `source`, with Turkish class names."""
    videos = index_videos_by_name(source)
    rows = []
    for path in find_matching_files(source, BOSPHORUS):
        with wrap_format_errors(path, "BosphorusSign22k"):
            table = [row.cells for row in read_table(path, "classid", options.encoding)]
            names = disambiguate_class_names({row["classid"]: row["classname_tr"] for row in table})
            for row in table:
                name = f"{int(row['classid']):04}/{row['userid']}_{int(row['repeatid']):03}"
                rows.append(
                    {
                        "video": videos.get(name, f"raw/{name}.mp4"),
                        "signer": row["userid"],
                        "split": "test" if row["userid"] == _BOSPHORUS_TEST_SIGNER else "train",
                        "gloss": names[row["classid"]],
                    }
                )
    return rows


def read_lsa64(source: Path, options: CorpusOptions) -> list[Cells]:
    """Read LSA64 at `source`, with class names if their table exists. It has no official split."""
    names = {}
    for path in find_matching_files(source, r"lsa64_signs(\.es)?\.md"):
        with wrap_format_errors(path, "LSA64"):
            table = read_table(path, "id", options.encoding, header=("id", "name", "hands"))
            names = disambiguate_class_names(
                {f"{int(r.cells['id']):03}": r.cells["name"] for r in table}
            )
    # The trimmed release has the same names, and must not count as more clips.
    videos = sorted({video.name: video for video in reversed(find_videos([source]))}.values())
    if unmatched := [
        video for video in videos if not re.fullmatch(LSA64, video.name, re.IGNORECASE)
    ]:
        raise UserError(f"{unmatched[0]}: is not named like LSA64's videos; see --pattern")
    return [
        {
            "video": get_relative_path(video, source),
            "signer": signer,
            "gloss": names.get(sign, sign),
        }
        for video in videos
        for sign, signer, _ in [video.stem.split("_")]
    ]


def read_asl_citizen(source: Path, options: CorpusOptions) -> list[Cells]:
    """Read ASL Citizen at `source`: the tables in splits/ and the videos in videos/."""
    videos = index_videos_by_name(source)
    rows = []
    for path in find_matching_files(source, ASL_CITIZEN):
        with wrap_format_errors(path, "ASL Citizen"):
            for row in read_table(path, "video file", options.encoding):
                name = row.cells["video file"]
                rows.append(
                    {
                        "video": videos.get(Path(name).stem, f"videos/{name}"),
                        "signer": row.cells["participant id"],
                        "split": path.stem,
                        "gloss": row.cells["gloss"],
                    }
                )
    return rows
