"""The arguments of the commands that read a corpus."""

from pathlib import Path

from sldisent.cli.argument_types import (
    AddArgument,
    parse_location,
    parse_names,
    parse_positive_integer,
)

RECORDING_OPTIONS = ("keypoints", "pattern", "tiers", "media", "fps")
SOURCE_OPTIONS = (
    *RECORDING_OPTIONS,
    *("layout", "extractor", "classes", "labels", "join", "join_on", "encoding", "skip_unreadable"),
)


def _add_extractor_argument(add: AddArgument, default: str | None, help_text: str) -> None:
    add("--extractor", choices=("mediapipe", "rtmlib"), default=default, help=help_text)


def add_keypoints_arguments(add: AddArgument) -> None:
    """Declare the arguments of `keypoints` with `add`."""
    add("videos", metavar="VIDEO_OR_DIR", nargs="+", type=Path, help="videos, or folders of them")
    add("--out", metavar="DIR", type=Path, required=True, help="gets an .npz file for each video")
    _add_extractor_argument(
        add, "mediapipe", "the program that finds them (default: mediapipe, installed on first use)"
    )


def add_prepare_arguments(add: AddArgument) -> None:
    """Declare the arguments of `prepare` with `add`."""
    add(
        "source",
        metavar="SOURCE",
        type=Path,
        help="a table (.csv, .tsv, .xlsx, .xls or .ods) with the columns video, gloss and signer; "
        "folders named by gloss; ELAN files; or a published corpus",
    )
    add("--out", metavar="DATA", type=parse_location, help="a new folder for the prepared data")
    add_source_arguments(add)
    add(
        "--reuse",
        metavar="DATA",
        type=parse_location,
        help="earlier prepared data, whose unchanged clips are copied instead of decoded again",
    )
    add(
        "--dry-run",
        action="store_true",
        help="only open the files, and print the summary and the faults; needs no --out",
    )
    add(
        "--view",
        choices=("full", "cues"),
        help="cues: crops of the upper body, face and hands, which finds any missing keypoints; "
        "full: whole frames (default: cues if keypoints are given, else full)",
    )
    for split in ("test", "val"):
        add(
            f"--{split}-signers",
            metavar="A,B",
            type=parse_names,
            default=[],
            help=f"the signers of the {split} split, in place of the given ones",
        )
    add(
        "--size",
        metavar="PIXELS",
        type=parse_positive_integer,
        help="side of the stored frames (default: 256 for full, 160 for cues)",
    )
    add(
        "--signer-dependent",
        action="store_true",
        help="allow a signer in several splits, as WLASL's official ones do; every score says so",
    )
    add("--seed", type=int, default=0, help="for splits that the table does not give (default: 0)")


def add_source_arguments(add: AddArgument) -> None:
    """Declare `SOURCE_OPTIONS` with `add`."""
    add(
        "--layout",
        metavar="NAME",
        help="manifest, folders, elan, autsl, bosphorus, wlasl, msasl, lsa64 or aslcitizen "
        "(default: recognised)",
    )
    add_recording_arguments(add)
    _add_extractor_argument(add, None, "extract the missing keypoints, whatever the view")
    add(
        "--classes",
        metavar="N",
        type=parse_positive_integer,
        help="the size of a subset of WLASL or MS-ASL",
    )
    add(
        "--labels",
        metavar="COLUMN",
        action="append",
        default=[],
        help="a label column besides gloss, location, movement and handshape, or LABEL=COLUMN to "
        "give it another name; may be repeated",
    )
    add(
        "--join",
        metavar="TABLE",
        type=Path,
        help="a second table, whose labels clips take by their gloss",
    )
    add(
        "--join-on",
        metavar="COLUMN",
        default="gloss",
        help="that table's column of glosses (default: gloss)",
    )
    add(
        "--encoding",
        metavar="NAME",
        help="the table's text encoding, such as cp932 (default: detected)",
    )
    add(
        "--skip-unreadable",
        action="store_true",
        help="leave out missing and unreadable clips, and copies in another split; every score "
        "counts them",
    )


def add_recording_arguments(add: AddArgument) -> None:
    """Declare `RECORDING_OPTIONS` with `add`."""
    add("--keypoints", metavar="DIR", type=Path, help="keypoint files, named like the videos")
    add("--pattern", help='the names of videos or ELAN files, as in "{gloss}_{signer}_{take}"')
    add(
        "--tier",
        dest="tiers",
        metavar="NAME",
        action="append",
        default=[],
        help="an ELAN tier of glosses, or LABEL=NAME for another label, as in handshape=HS; may "
        "have wildcards, and may be repeated. The other hand's tier is read too, unless excluded "
        "with !NAME",
    )
    add(
        "--media",
        metavar="NAME",
        action="append",
        help='which of an ELAN file\'s videos, as in "*front*" or "*{signer}*"; repeat it to pair '
        "each --tier with a video",
    )
    add(
        "--fps",
        type=float,
        help="the frame rate of keypoint files without a video, if they state none",
    )
