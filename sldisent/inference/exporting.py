"""`export`: a run as files that need JAX alone."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from flax import traverse_util
from jaxtyping import Array, Float
from ml_collections import ConfigDict
from safetensors.numpy import save

from sldisent.config.settings import flatten_config
from sldisent.data.resampling import compute_clip_times
from sldisent.data.store_schema import StoredView
from sldisent.errors import UserError
from sldisent.evaluation.calibration import apply_temperature
from sldisent.inference.classifier import build_inference_function
from sldisent.inference.recognizer import load
from sldisent.io.documents import check_new_file, create_file_atomically, sync_tree, write_document
from sldisent.keypoints.laterality import correct_laterality
from sldisent.keypoints.wholebody import KEYPOINT_COUNT
from sldisent.modalities.skeleton import SkeletonModality, compute_skeleton

PREPROCESSED_FORMAT_VERSION = 1  # The program takes a batch of examples.
KEYPOINT_FORMAT_VERSION = 2  # The program takes the keypoints and times of one clip.
PLATFORMS = ("cpu", "cuda", "tpu")
_PADDING_FRAME_COUNT = 2  # It keeps every axis non-empty, also that of frame differences.


def export(
    run: str | PathLike,
    out: str | PathLike,
    *,
    checkpoint: str = "best",
    preprocessed: bool = False,
) -> list[Path]:
    """Write the program of `run` to `out`, with .json metadata and .safetensors weights.

    The program holds the weights too, and returns each head's probabilities. That of a skeleton run
    takes the keypoints and frame times of one clip. With `preprocessed`, and for other runs, it
    takes a batch of the examples that `Recognizer.inputs` returns.
    """
    paths = [Path(out), Path(out).with_suffix(".json"), Path(out).with_suffix(".safetensors")]
    if len(set(paths)) < len(paths):
        raise UserError(f"{out}: .json and .safetensors are reserved; use a suffix such as .jax")
    recognizer = load(run, checkpoint)
    for path in paths:
        check_new_file(path)
    run_metadata = recognizer.run
    variables = jax.device_get(recognizer.variables)
    config = run_metadata.config
    temperatures = recognizer.classifier.temperatures
    arrays, structure = jax.tree.flatten(run_metadata.modality.get_example_spec())

    def predict_clip(*arrays: jax.Array) -> dict[str, Any]:
        inputs = jax.tree.unflatten(structure, [array[None] for array in arrays])
        heads = build_inference_function(run_metadata)(variables, inputs).probabilities
        return {
            head: apply_temperature(
                values[0], temperatures.get(head, 1), head in config.model.multi_label
            )
            for head, values in heads.items()
        }

    if isinstance(run_metadata.modality, SkeletonModality) and not preprocessed:
        version = KEYPOINT_FORMAT_VERSION
        input_names: Sequence[str] = ("keypoints", "times")
        program = _export_keypoint_program(predict_clip, config.data)
    else:
        version = PREPROCESSED_FORMAT_VERSION
        input_names = run_metadata.modality.input_names
        # Mapped over clips, so that the network itself sees only fixed shapes.
        (batch,) = jax.export.symbolic_shape("batch")
        program = jax.export.export(jax.jit(jax.vmap(predict_clip)), platforms=PLATFORMS)(
            *(jax.ShapeDtypeStruct((batch, *array.shape), array.dtype) for array in arrays)
        )
    weights = traverse_util.flatten_dict(jax.tree.map(np.ascontiguousarray, variables), sep="/")
    view = run_metadata.view
    metadata = {
        "inputs": [
            {
                "name": name,
                "shape": [size if isinstance(size, int) else str(size) for size in array.shape],
                "dtype": array.dtype.name,
            }
            for name, array in zip(input_names, program.in_avals, strict=True)
        ],
        "vocabularies": run_metadata.vocabularies,
        "multi_label": [head for head in config.model.heads if head in config.model.multi_label],
        "temperatures": temperatures,
        # An enrolled run's threshold applies to similarities, which the program does not return.
        "rejection_threshold": None if run_metadata.references else recognizer.rejection_threshold,
        "view": view and msgspec.to_builtins(StoredView.from_view(view)),
        "extractor": run_metadata.extractor,
        "settings": {
            key: value
            for key, value in flatten_config(config).items()
            if key.startswith(("model.", "data.")) and not key.endswith(("signers", "weights"))
        },
        "jax": jax.__version__,
    }
    with ExitStack() as stack:  # No file is renamed until all three are on disk.
        for path, content in ((paths[0], program.serialize()), (paths[2], save(weights))):
            temporary_path = stack.enter_context(create_file_atomically(path))
            temporary_path.write_bytes(content)
            sync_tree(temporary_path)
        write_document(paths[1], metadata, version)
    return paths


def _export_keypoint_program(
    predict_clip: Callable[[Array], dict[str, Array]], data: ConfigDict
) -> jax.export.Exported:
    """Export `predict_clip` after the skeleton preprocessing with the settings `data`."""
    (frames,) = jax.export.symbolic_shape("frames")
    specs = (
        jax.ShapeDtypeStruct((frames, KEYPOINT_COUNT, 3), np.float32),
        jax.ShapeDtypeStruct((frames,), np.float32),
    )
    # The preprocessing rounds times in float64, as NumPy does. The network stays in float32.
    with jax.enable_x64(True):
        preprocess = jax.jit(functools.partial(_preprocess_keypoints, data=data))
        preprocessing = jax.export.export(preprocess, platforms=PLATFORMS)(*specs)

    def predict_keypoints(keypoints: Array, times: Array) -> dict[str, Array]:
        points, is_valid = preprocessing.call(keypoints, times)
        return jax.tree.map(lambda x: jnp.where(is_valid, x, np.nan), predict_clip(points))

    return jax.export.export(jax.jit(predict_keypoints), platforms=PLATFORMS)(*specs)


def _preprocess_keypoints(
    keypoints: Float[Array, "frames 133 3"], times: Float[Array, " frames"], data: ConfigDict
) -> tuple[Any, Array]:
    """Return the skeleton's points, and whether the clip is valid. NaN `times` mark padding."""
    times = compute_clip_times(jnp.pad(times, (0, _PADDING_FRAME_COUNT), constant_values=np.nan))
    keypoints = jnp.pad(keypoints, ((0, _PADDING_FRAME_COUNT), (0, 0), (0, 0)))
    is_frame = jnp.isfinite(times)
    is_finite = jnp.isfinite(keypoints).all(axis=-1) & is_frame[:, None]
    keypoints = correct_laterality(jnp.where(is_finite[..., None], keypoints, 0))
    skeleton, source = compute_skeleton(keypoints, times, data)
    is_ascending = ((jnp.diff(times) > 0) | ~is_frame[1:]).all()
    is_complete = source.frame_indices[-1] < 0  # Otherwise resampling exceeded the padded length.
    return skeleton.points, source.has_person & is_ascending & is_complete
