"""`convert`: a checkpoint of VKNet's PyTorch release becomes a run directory."""

import logging
from dataclasses import replace
from os import PathLike
from pathlib import Path

from sldisent.config.loading import load_config
from sldisent.data.entries import compute_sign_key
from sldisent.errors import UserError
from sldisent.io.documents import check_output_directory, create_directory_atomically
from sldisent.io.remote import accept_output_url
from sldisent.models.network import get_variable_shapes
from sldisent.runs.checkpoints import Checkpoints
from sldisent.runs.metadata import Run
from sldisent.weights.release import convert_tensors, count_classes, find_layout, read_tensors
from sldisent.weights.release_data import read_vocabulary

logger = logging.getLogger(__name__)


@accept_output_url("out")
def convert(
    checkpoint: str | PathLike,
    out: str | PathLike,
    *,
    vocabulary: str | PathLike | None = None,
    frames: int = 64,
    size: int = 224,
    fps: float = 25,
) -> Run:
    """Create the run directory `out` atomically from `checkpoint`.

    Args:
        checkpoint: A PyTorch or safetensors file with the release's keys, or the Kinetics S3D's.
        out: A new or empty directory.
        vocabulary: A file with the classes' names. Without it, labels are class numbers.
        frames: The window that the weights were trained on, which a checkpoint does not record.
        size: The training frames' width and height in pixels.
        fps: The training frame rate. 0 takes consecutive frames at any rate, as the release does.
    """
    path = Path(checkpoint)
    out = Path(out)
    check_output_directory(out)
    tensors = read_tensors(path)
    layout = find_layout(tensors, path)
    if vocabulary and not layout.heads:
        raise UserError(
            f"{path}: the {layout.name} only starts a training, so it takes no vocabulary"
        )
    config = load_config(
        "vknet",
        {
            "model.streams": layout.streams,
            "data.frames": frames,
            "data.size": size,
            "data.fps": fps,
        },
    )
    class_count = count_classes(tensors, layout)
    if layout.heads:
        run = Run(
            out,
            config,
            {"gloss": list(map(str, range(class_count)))},
            signers={"train": [""], "val": [""]},
        )
    else:
        config.model.heads = ()
        run = Run(out, config, {})
    variables = convert_tensors(tensors, layout, get_variable_shapes(run.build_network()), path)
    if vocabulary:
        names = read_vocabulary(Path(vocabulary), class_count)
        run = replace(
            run, vocabularies={"gloss": names}, signs=sorted(set(map(compute_sign_key, names)))
        )
    logger.info("%s is a %s", path, layout.name)
    with create_directory_atomically(out) as temporary_directory:
        replace(run, path=temporary_directory).write()
        Checkpoints(temporary_directory).save_fixed(variables)
    return run
