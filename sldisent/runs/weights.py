"""A run's weights for inference, from a checkpoint or from the single file of a compact run.

Enrolled and packaged runs are compact: they cannot resume training, so they have no checkpoints.
"""

import zlib
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from flax import traverse_util

from sldisent.io.documents import create_directory_atomically
from sldisent.io.storage_errors import StorageError
from sldisent.models.variables import Variables
from sldisent.runs.metadata import Run

WEIGHTS_FILENAME = "weights.safetensors"


class Weights(NamedTuple):
    """The `variables` at the training `step`, and the temperatures that calibrate their heads.

    A clip whose `compute_rejection_score` is below `rejection_threshold` has an unknown gloss.
    """

    variables: Variables
    step: int
    temperatures: dict[str, float]
    rejection_threshold: float | None = None


def load_weights(run: Run, checkpoint: str = "best") -> Weights:
    """Return the float32 weights of `run` at `checkpoint`. A compact run has only one set."""
    if not run.is_compact:
        from sldisent.runs.checkpoints import Checkpoints  # Orbax is slow to import.

        checkpoints = Checkpoints(run.path)
        variables, step = checkpoints.load_variables(checkpoint)
        progress = checkpoints.read_progress(step)
        return Weights(variables, step, progress.temperatures, progress.rejection_threshold)
    path = run.path / WEIGHTS_FILENAME
    content = path.read_bytes() if path.is_file() else b""
    if zlib.crc32(content) != run.weights_checksum:
        raise StorageError(f"{path}: is missing or damaged; restore it from a backup")
    arrays = {
        key: array.astype(np.float32) if array.dtype == np.float16 else array
        for key, array in safetensors.numpy.load(content).items()
    }
    variables = traverse_util.unflatten_dict(arrays, sep="/")
    return Weights(variables, run.steps, run.temperatures, run.rejection_threshold)


def write_compact_run(run: Run, weights: Weights) -> Run:
    """Create the directory of `run` atomically with `weights`, and return the run as stored."""
    arrays = traverse_util.flatten_dict(weights.variables, sep="/")
    content = safetensors.numpy.save({key: np.ascontiguousarray(arrays[key]) for key in arrays})
    run = replace(
        run,
        steps=weights.step,
        temperatures=weights.temperatures,
        rejection_threshold=weights.rejection_threshold,
        weights_checksum=zlib.crc32(content),
    )
    with create_directory_atomically(run.path) as temporary_directory:
        replace(run, path=temporary_directory).write()
        (temporary_directory / WEIGHTS_FILENAME).write_bytes(content)
    return run
