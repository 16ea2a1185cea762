"""The arguments of the commands that apply a run."""

import argparse
from pathlib import Path

from sldisent.cli.argument_types import AddArgument, parse_location, parse_positive_integer
from sldisent.cli.corpus_arguments import add_recording_arguments, add_source_arguments


def add_report_arguments(add: AddArgument) -> None:
    """Declare the arguments of `report` with `add`."""
    add("sources", metavar="RUN_OR_SWEEP", nargs="+", help="shown side by side")
    add("--out", metavar="FILE.html", type=Path, required=True, help="a new file")
    add(
        "--data",
        metavar="DATA",
        type=parse_location,
        help="prepared data to score on (default: each run's own)",
    )
    add("--split", choices=("train", "val", "test"), help="the clips to score (default: test)")
    add("--figures", metavar="DIR", type=Path, help="also save each figure as PDF and SVG")
    add(
        "--frames",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="show video frames, which identify the signers, instead of keypoint drawings",
    )


def _add_run_arguments(add: AddArgument) -> None:
    # Runs stay strings, since a Path does not distinguish ./asl2000 from the shipped asl2000.
    add("run", metavar="RUN", help="a directory made by train, enroll or convert, or asl2000")
    add(
        "--checkpoint",
        choices=("best", "latest"),
        default="best",
        help="which weights to use (default: the best on validation)",
    )


def _add_inference_arguments(add: AddArgument) -> None:
    _add_run_arguments(add)
    add(
        "--windows",
        type=int,
        choices=(1, 3),
        default=1,
        help="VKNet only: 3 averages a clip's first, central and last window (default: 1)",
    )
    add(
        "--fuse",
        metavar="RUN",
        action="append",
        default=[],
        help="another run, whose probabilities are averaged in; may be repeated",
    )
    add("--json", action="store_true", help="print JSON")


def _add_keypoints_argument(add: AddArgument) -> None:
    add(
        "--keypoints",
        metavar="FILE_OR_DIR",
        type=Path,
        help="one video's file, a folder of files named like the videos, or the .pkl of VKNet's "
        "release (default: extracted, if the run needs them)",
    )


def add_evaluate_arguments(add: AddArgument) -> None:
    """Declare the arguments of `evaluate` with `add`."""
    _add_inference_arguments(add)
    add(
        "--data",
        metavar="DATA",
        type=parse_location,
        help="prepared data to score on (default: the run's own)",
    )
    add(
        "--split",
        choices=("train", "val", "test"),
        default="test",
        help="the clips to score (default: test)",
    )
    add(
        "--batch-size",
        metavar="N",
        type=parse_positive_integer,
        help="clips at a time; does not change the scores",
    )
    add(
        "--per-clip",
        metavar="FILE",
        type=Path,
        help="write every clip's probabilities to a new JSON Lines file",
    )
    add("--probe", action="store_true", help="also measure how well embeddings tell signers apart")
    add(
        "--embeddings",
        metavar="FILE",
        type=Path,
        help="write each clip's embedding to a new .npz file",
    )
    add(
        "--recordings",
        metavar="REFERENCE",
        type=Path,
        help="score annotate instead, against ELAN files or a manifest with start and end; the "
        "options below apply only to this",
    )
    add_recording_arguments(add)


def add_predict_arguments(add: AddArgument) -> None:
    """Declare the arguments of `predict` with `add`."""
    _add_inference_arguments(add)
    add(
        "videos",
        metavar="VIDEO_OR_DIR",
        nargs="+",
        type=Path,
        help="videos or keypoint files of one sign each, or folders of them",
    )
    _add_output_arguments(add)
    add("--fps", type=float, help="the frame rate of keypoint files that state none (default: 25)")


def add_annotate_arguments(add: AddArgument) -> None:
    """Declare the arguments of `annotate` with `add`."""
    _add_inference_arguments(add)
    add(
        "recordings",
        metavar="RECORDING",
        nargs="+",
        type=Path,
        help="videos, keypoint files for a skeleton run, or directories of them",
    )
    _add_output_arguments(add)
    add("--fps", type=float, help="the frame rate of keypoint files that state none")
    add(
        "--merge",
        metavar="FILE_OR_DIR",
        type=Path,
        help="your ELAN file; --elan then writes a copy of it with the new tiers",
    )
    add(
        "--segments",
        metavar="FILE_OR_DIR",
        type=Path,
        help="an ELAN file whose annotations are labelled, instead of finding the signs",
    )
    add("--tier", metavar="NAME", help="the tier of --segments (default: its only annotated tier)")
    add("--signer", metavar="ID", default="", help="the participant of the new ELAN tiers")


def _add_output_arguments(add: AddArgument) -> None:
    _add_keypoints_argument(add)
    add(
        "--top-k",
        metavar="K",
        type=parse_positive_integer,
        default=5,
        help="labels, and reference clips of an enrolled run, to show (default: 5)",
    )
    add("--csv", metavar="FILE", type=Path, help="also write a new table for a spreadsheet")
    add("--elan", metavar="DIR", type=Path, help="also write a new .eaf file for each video")


def add_enroll_arguments(add: AddArgument) -> None:
    """Declare the arguments of `enroll` with `add`."""
    _add_run_arguments(add)
    add(
        "source",
        metavar="SOURCE",
        type=parse_location,
        help="a directory of videos or keypoint files named by gloss, anything else that prepare "
        "reads, or prepared data",
    )
    add(
        "--out",
        metavar="NEW_RUN",
        type=parse_location,
        required=True,
        help="a new directory for the run",
    )
    add(
        "--split",
        choices=("train", "val", "test", "all"),
        help="the clips to enroll (default: train for prepared data, else all)",
    )
    add_source_arguments(add)


def add_embed_arguments(add: AddArgument) -> None:
    """Declare the arguments of `embed` with `add`."""
    _add_run_arguments(add)
    add(
        "sources",
        metavar="SOURCE",
        nargs="+",
        type=parse_location,
        help="videos, keypoint files, anything that prepare reads, or prepared data",
    )
    add("--out", metavar="FILE.npz", type=Path, required=True, help="a new file")
    add(
        "--split",
        choices=("train", "val", "test", "all"),
        default="all",
        help="the clips to embed (default: all)",
    )
    add_source_arguments(add)


def add_export_arguments(add: AddArgument) -> None:
    """Declare the arguments of `export` with `add`."""
    _add_run_arguments(add)
    add(
        "--out",
        metavar="FILE",
        type=Path,
        required=True,
        help="a new file; a .json and a .safetensors file go beside it",
    )
    add(
        "--preprocessed",
        action="store_true",
        help="export a skeleton run's network alone, without the preprocessing of keypoints",
    )


def add_explain_arguments(add: AddArgument) -> None:
    """Declare the arguments of `explain` with `add`."""
    _add_run_arguments(add)
    add(
        "video",
        metavar="VIDEO",
        type=Path,
        help="a video of one sign, or for a skeleton run, its keypoint file",
    )
    _add_keypoints_argument(add)
    add(
        "--out",
        metavar="FILE",
        type=Path,
        required=True,
        help="a new .webm or .mp4 video, or a .png or .jpg contact sheet",
    )
    add("--head", metavar="NAME", help="the label column to explain (default: the run's first)")
    add("--label", help="the answer to explain (default: the likeliest)")
    add(
        "--compare",
        metavar="RUN",
        action="append",
        default=[],
        help="another run to show beside this one; may be repeated",
    )
    add(
        "--fps",
        type=float,
        default=25,
        help="the frame rate of a keypoint file that states none (default: 25)",
    )
    add("--fast", action="store_true", help="a much quicker and rougher estimate")
