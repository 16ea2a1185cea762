"""A synthetic corpus on disk: videos, keypoints and a manifest, like any other."""

import csv
from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path

import numpy as np

from sldisent.corpus.synthetic.drawing import FPS, Signer
from sldisent.corpus.synthetic.motion import Sign
from sldisent.errors import UserError
from sldisent.io.documents import create_file_atomically
from sldisent.io.progress import create_progress_bar
from sldisent.io.video import write_video

# Each component's value occurs twice, so no single component identifies a sign.
SIGNS = (
    Sign("forehead", "sideways", "open"),
    Sign("forehead", "still", "point"),
    Sign("chin", "vertical", "open"),
    Sign("chin", "circle", "fist"),
    Sign("chest", "circle", "horns"),
    Sign("chest", "sideways", "point"),
    Sign("side", "vertical", "fist"),
    Sign("side", "still", "horns"),
)
_LEFT_HANDED_INTERVAL = 4


def format_signer_name(number: int) -> str:
    """Return the id in the manifest of the signer with the one-based `number`."""
    return f"synthetic{number:02}"


def synthetic_corpus(
    folder: str | PathLike,
    *,
    signers: int,
    takes: int | Callable[[int, int], int],
    signs: Sequence[Sign] = SIGNS,
    seed: int = 0,
) -> Path:
    """Generate a corpus in the directory `folder`, and return its manifest, which is written last.

    `takes` may be a function of the one-based signer number and the sign's index in `signs`.
    """
    directory = Path(folder)
    get_take_count = takes if callable(takes) else lambda *_: takes
    plan = {
        number: [
            (sign, n) for i, sign in enumerate(signs) for n in range(get_take_count(number, i))
        ]
        for number in range(1, signers + 1)
    }
    if (directory / "manifest.csv").exists():
        raise UserError(f"{directory}: already has a manifest.csv; choose another folder")
    for name in ("videos", "keypoints"):
        (directory / name).mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    rows = [["video", "keypoints", "signer", "gloss", *Sign._fields]]
    with create_progress_bar("draw", sum(map(len, plan.values())), "clip") as bar:
        for number, recordings in plan.items():
            name = format_signer_name(number)
            signer = Signer.sample_random(rng, left_handed=number % _LEFT_HANDED_INTERVAL == 0)
            for sign, take in recordings:
                stem = f"{name}_{sign.gloss}_{take + 1}"
                video = f"videos/{stem}.mp4"
                keypoint_file = f"keypoints/{stem}.npz"
                frames, keypoints = signer.render_clip(sign, rng)
                write_video(directory / video, frames, FPS)
                np.savez_compressed(directory / keypoint_file, keypoints=keypoints)
                rows.append([video, keypoint_file, name, sign.gloss, *sign])
                bar.update()
    manifest = directory / "manifest.csv"
    with (
        create_file_atomically(manifest) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8") as file,
    ):
        csv.writer(file).writerows(rows)
    return manifest
