"""Score a checkpoint of VKNet's release on WLASL by the release's own test protocol.

    python tools/check_release.py best.ckpt DIRECTORY

DIRECTORY holds the release's data files: train.pkl, test.pkl, 2000.json, WLASL2000.zip and
keypoints_hrnet_dark_coco_wholebody.pkl. The release reports 61.26% top-1 for its WLASL-2000
checkpoint. WLASL's official split shares signers, so this figure is signer-dependent.
"""

import argparse
import logging
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np

import sldisent
from sldisent.io.progress import create_progress_bar
from sldisent.io.video import VideoFile
from sldisent.keypoints.files import read_keypoints
from sldisent.weights.release_data import read_split

KEYPOINTS = "keypoints_hrnet_dark_coco_wholebody.pkl"
UNUSED_LAST_FRAMES = 2


def compute_top1_accuracy(run: Path, data_directory: Path) -> tuple[float, int]:
    """Return the three-window accuracy of `run` on `data_directory`, and the clip count."""
    recognizer = sldisent.load(run, windows=3)
    is_correct = []
    clips = read_split(data_directory / "test.pkl", len(recognizer.run.vocabularies["gloss"]))
    with (
        zipfile.ZipFile(data_directory / "WLASL2000.zip") as archive,
        tempfile.TemporaryDirectory() as temporary_directory,
        create_progress_bar("test", len(clips), "clip") as bar,
    ):
        for clip in clips:
            video = Path(archive.extract(f"WLASL2000/{clip['name']}.mp4", temporary_directory))
            length = clip["seq_len"] - UNUSED_LAST_FRAMES
            frames = np.stack([frame for _, frame in VideoFile(video).iterate_frames()])[:length]
            keypoints = read_keypoints(data_directory / KEYPOINTS, video)[: len(frames)]
            is_correct.append(
                recognizer.predict(frames, keypoints)["gloss"].top(1)[0][0] == clip["label"]
            )
            video.unlink()
            bar.update()
    return float(np.mean(is_correct)), len(is_correct)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("data_directory", type=Path)
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("sldisent").setLevel(logging.INFO)
    with tempfile.TemporaryDirectory() as run:
        try:
            sldisent.convert(
                arguments.checkpoint, run, vocabulary=arguments.data_directory / "train.pkl"
            )
            accuracy, clips = compute_top1_accuracy(Path(run), arguments.data_directory)
        except (sldisent.UserError, OSError) as error:
            sys.exit(str(error))
    print(f"top-1 {accuracy:.2%} of {clips} clips; the release reports 61.26% on WLASL-2000")


if __name__ == "__main__":
    main()
