"""Turn a trained run into the compact directory that ships in sldisent/pretrained/.

python tools/package_run.py RUN sldisent/pretrained/asl2000 --calibration-from VALIDATED_RUN
"""

import argparse
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from sldisent.config.settings import build_config, flatten_config
from sldisent.data.entries import Segment
from sldisent.errors import UserError
from sldisent.inference.matching_calibration import fit_matching_calibration
from sldisent.inference.recognizer import load
from sldisent.io.documents import LOCK_FILENAME, check_output_directory
from sldisent.io.tables import read_table
from sldisent.models.variables import filter_variables, is_auxiliary_group
from sldisent.runs.lineage import build_parent_run
from sldisent.runs.weights import Weights, write_compact_run
from sldisent.training.validation import resolve_rejection_threshold

MAX_BYTES = 8_000_000


def package_run(
    run: Path, out: Path, calibration_run: Path | None = None, wlasl_index: Path | None = None
) -> int:
    """Write the best weights of `run` to `out` in float16, and return the size in bytes.

    Args:
        run: A trained run.
        out: A new or empty directory.
        calibration_run: A run of the same recipe with a val split, whose calibration is used.
        wlasl_index: A table with `video_id`, `signer_id` and `signer_group`. The leak checks then
            recognise the run's signers under WLASL's own ids, in any copy of its videos.
    """
    check_output_directory(out)
    recognizer = load(run)
    calibrated = load(calibration_run) if calibration_run else recognizer
    temperatures = dict(calibrated.classifier.temperatures)
    heads = recognizer.run.vocabularies
    if calibration_run and (missing := [head for head in heads if head not in temperatures]):
        raise UserError(f"{calibration_run}: has no temperature for {', '.join(missing)}")
    history = build_parent_run(recognizer.run, {})
    segments = history.segments
    if wlasl_index:
        segments = {
            split: segments[split] + read_named_segments(wlasl_index, history.signers[split])
            for split in segments
        }
    matching = fit_matching_calibration(calibrated)
    packaged = replace(
        recognizer.run,
        path=out,
        config=build_config(flatten_config(recognizer.run.config) | {"model.weights": ""}),
        signers=history.signers,
        signs=history.signs,
        clips=history.clips,
        segments=segments,
        parent_run=None,
        data_path="",
        data_fingerprint="",
        splits={},
        optional_body_parts=sorted(recognizer.get_optional_parts()),
        matching_temperature=matching.temperature,
        matching_threshold=matching.threshold,
    )
    variables = filter_variables(
        jax.device_get(recognizer.variables), lambda group: not is_auxiliary_group(group)
    )
    # Batch statistics stay in float32, since a variance may be outside the range of float16.
    variables["params"] = jax.tree.map(lambda x: x.astype(np.float16), variables["params"])
    threshold = resolve_rejection_threshold(calibrated)
    write_compact_run(packaged, Weights(variables, recognizer.step, temperatures, threshold))
    (out / LOCK_FILENAME).unlink(missing_ok=True)
    byte_count = sum(path.stat().st_size for path in out.iterdir())
    if byte_count > MAX_BYTES:
        shutil.rmtree(out)
        raise UserError(f"{run}: takes {byte_count:,} bytes, above the limit of {MAX_BYTES:,}")
    return byte_count


def read_named_segments(index_path: Path, signers: list[str]) -> list[Segment]:
    """Return a segment, named by video and signer id, for each clip of `signers` in the table."""
    rows = [row.cells for row in read_table(index_path, "video_id")]
    return [
        Segment(f"{cells['video_id']}/{cells['signer_id']}", 0, None)
        for cells in rows
        if cells["signer_group"] in signers
    ]


def main() -> None:
    """Package the run that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", metavar="RUN", type=Path)
    parser.add_argument("out", metavar="OUT", type=Path)
    parser.add_argument("--calibration-from", metavar="RUN", type=Path)
    parser.add_argument("--wlasl-index", metavar="FILE", type=Path)
    options = parser.parse_args()
    try:
        size = package_run(options.run, options.out, options.calibration_from, options.wlasl_index)
    except UserError as error:
        sys.exit(str(error))
    print(f"{options.out}: {size / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
