"""The checkpoints of VKNet's PyTorch release (NLA-SLR): their layouts, and our names for theirs."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from flax import traverse_util

from sldisent.errors import UserError, format_truncated_list
from sldisent.io.torch_files import read_torch_file
from sldisent.models.backbones.vknet import get_classifier_streams
from sldisent.models.timm_weights import TORCH_LEAVES
from sldisent.models.variables import Variables

logger = logging.getLogger(__name__)

type Tensors = Mapping[str, np.ndarray]
_TRAINING_ONLY_KEYS = (
    r"num_batches_tracked$|\.word_(emb_mapper|fused_gloss_output_layer)\.|^fc\.0\."
)


@dataclass(frozen=True)
class CheckpointLayout:
    """`parts` and `heads` give the start of the release's keys for each of our parameter groups."""

    name: str
    streams: str
    parts: dict[str, str]
    heads: dict[str, str]

    def get_torch_key(self, path: tuple[str, ...]) -> str:
        """Return the release's key for the Flax variable at `path`."""
        _, group, *inner, leaf = path
        if group != "encoder":
            middle = f"{self.heads[group.removeprefix('head0_')]}.gloss_output_layer"
        elif len(inner) == 1:
            lateral, stage = inner[0].rsplit("_", 1)
            middle = f"{self.parts[lateral]}.{stage}.conv"
        else:
            stream, layer, name = inner
            name = re.sub(r"(?<=\d)_", ".", name)
            middle = f"{self.parts[stream]}.{layer.removeprefix('layer')}.{name}"
        return f"{middle}.{TORCH_LEAVES[leaf]}"


def _get_two_stream_prefixes(prefix: str, length: str) -> dict[str, str]:
    rgb = f"rgb_{length}"
    points = f"kp_{length}"
    return {
        rgb: f"{prefix}.rgb_stream.backbone.base",
        points: f"{prefix}.pose_stream.backbone.base",
        f"{points}_to_{rgb}": f"{prefix}.rgb_stream_lateral",
        f"{rgb}_to_{points}": f"{prefix}.pose_stream_lateral",
    }


_BACKBONE, _HEAD = "recognition_network.visual_backbone", "recognition_network.visual_head"
_FOUR_STREAM = f"{_BACKBONE}_fourstream"
LAYOUTS = (
    CheckpointLayout(
        "four-stream VKNet",
        "four",
        _get_two_stream_prefixes(f"{_FOUR_STREAM}.ts_high", "h")
        | _get_two_stream_prefixes(f"{_FOUR_STREAM}.ts_low", "l")
        | {
            "rgb_l_to_rgb_h": f"{_FOUR_STREAM}.rgb_low2high",
            "rgb_h_to_rgb_l": f"{_FOUR_STREAM}.rgb_high2low",
            "kp_l_to_kp_h": f"{_FOUR_STREAM}.pose_low2high",
            "kp_h_to_kp_l": f"{_FOUR_STREAM}.pose_high2low",
        },
        {name: f"{_HEAD}_{name}" for name in get_classifier_streams("four")},
    ),
    CheckpointLayout(
        "two-stream VKNet",
        "two",
        _get_two_stream_prefixes(f"{_BACKBONE}_twostream", "h"),
        {"rgb_h": _HEAD, "kp_h": f"{_HEAD}_keypoint", "fuse": f"{_HEAD}_fuse"},
    ),
    CheckpointLayout(
        "video stream", "rgb", {"rgb_h": f"{_BACKBONE}.backbone.base"}, {"rgb_h": _HEAD}
    ),
    CheckpointLayout(
        "keypoint stream",
        "keypoints",
        {"kp_h": f"{_BACKBONE}_keypoint.backbone.base"},
        {"kp_h": f"{_HEAD}_keypoint"},
    ),
    CheckpointLayout("Kinetics S3D", "rgb", {"rgb_h": "base"}, {}),
)


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    """Load the state dict in `path`, a safetensors or PyTorch file, without executing code."""
    if not path.is_file():
        raise UserError(f"{path}: no such checkpoint")
    if path.suffix.lower() != ".safetensors":
        tensors = read_torch_file(path)
    else:
        try:
            tensors = safetensors.numpy.load_file(path)
        except (safetensors.SafetensorError, TypeError) as error:
            raise UserError(f"{path}: cannot be read as safetensors ({error})") from None
    return {key.removeprefix("module."): tensor for key, tensor in tensors.items()}


def find_layout(tensors: Tensors, path: Path) -> CheckpointLayout:
    """Return the layout that matches the most keys of `tensors`."""

    def count_matches(layout: CheckpointLayout) -> int:
        prefixes = tuple(f"{prefix}." for prefix in layout.parts.values())
        return sum(key.startswith(prefixes) for key in tensors)

    layout = max(LAYOUTS, key=count_matches)
    if not count_matches(layout):
        raise UserError(
            f"{path}: is no checkpoint of VKNet's release or of the Kinetics S3D; "
            + (
                f"its keys are {format_truncated_list(tensors, 3)}"
                if tensors
                else "it has no model_state"
            )
        )
    return layout


def count_classes(tensors: Tensors, layout: CheckpointLayout) -> int:
    """Return the most common head size in `tensors`, so that errors name the outlier."""
    prefixes = tuple(f"{head}.gloss_output_layer." for head in layout.heads.values())
    sizes = [
        len(tensor) for key, tensor in tensors.items() if key.startswith(prefixes) and tensor.ndim
    ]
    return max(sizes, key=sizes.count, default=1)


def convert_tensors(
    tensors: Tensors, layout: CheckpointLayout, shapes: Any, path: Path
) -> Variables:
    """Convert `tensors` to Flax variables of the given `shapes`."""
    unused = dict(tensors)
    variables = {}
    errors = []
    for variable_path, expected in traverse_util.flatten_dict(shapes).items():
        key = layout.get_torch_key(variable_path)
        tensor = unused.pop(key, None)
        # A transposed convolution is stored as the convolution that it is the adjoint of.
        stored_shape = (*expected.shape[:-3:-1], *expected.shape[:-2])
        if tensor is None:
            errors.append(f"{key} is missing")
        elif tensor.shape != stored_shape:
            errors.append(f"{key} has the shape {tensor.shape}, not {stored_shape}")
        elif not np.isfinite(tensor).all():
            errors.append(f"{key} is not finite")
        else:
            axes = (*range(2, tensor.ndim), 1, 0) if tensor.ndim > 1 else (0,)
            variables[variable_path] = np.ascontiguousarray(tensor.transpose(axes), np.float32)
    if errors:
        raise UserError(
            f"{path}: is not a whole {layout.name}: {format_truncated_list(errors, 10, '; ')}"
        )
    if extra := [key for key in unused if not re.search(_TRAINING_ONLY_KEYS, key)]:
        logger.warning(
            "%s has %d extra keys, which are not used: %s",
            path,
            len(extra),
            format_truncated_list(extra, 10),
        )
    return traverse_util.unflatten_dict(variables)
