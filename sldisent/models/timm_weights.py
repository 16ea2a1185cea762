"""ImageNet weights for the ResNets, from timm's safetensors files."""

import re
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy
from flax import traverse_util

from sldisent.errors import UserError, format_truncated_list
from sldisent.models.variables import Variables

IMAGENET = "imagenet"  # Never a path: a file or a run of that name is ./imagenet.
TORCH_LEAVES = {
    "kernel": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
}


def find_timm_weights(source: str, imagenet_model: str) -> Path:
    """Return the local file `source`, or download the Hugging Face model that it names.

    The `source` "imagenet" names `imagenet_model`.
    """
    if source.endswith(".safetensors") or (source != IMAGENET and Path(source).is_file()):
        if not Path(source).is_file():
            raise UserError(f"{source}: no such weights file")
        return Path(source)
    import huggingface_hub

    model = imagenet_model if source == IMAGENET else source
    try:
        return Path(huggingface_hub.hf_hub_download(model, "model.safetensors"))
    except Exception as error:  # The hub's client raises its HTTP library's errors as well.
        raise UserError(
            f"{model}: cannot be downloaded from huggingface.co ({type(error).__name__}). Fetch "
            "its model.safetensors elsewhere and pass --config.model.weights=FILE, or start from "
            "random weights with --config.model.weights="
        ) from error


def load_timm_weights(variables: Variables, path: Path) -> Variables:
    """Return `variables` with the encoder's convolutions and BatchNorms read from `path`."""
    try:
        tensors = safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise UserError(f"{path}: is not a safetensors file ({error})") from None

    flat = traverse_util.flatten_dict(variables)
    errors = []
    for key, current in flat.items():
        if key[1] != "encoder" or key[2] == "projection":
            continue
        name = f"{key[2].replace('_', '.')}.{TORCH_LEAVES[key[3]]}"
        tensor = tensors.pop(name, None)
        if tensor is not None and tensor.ndim == 4:
            tensor = tensor.transpose(2, 3, 1, 0)
        if tensor is None or tensor.shape != current.shape:
            errors.append(f"{name} is {'missing' if tensor is None else 'misshapen'}")
        else:
            flat[key] = tensor.astype(np.float32)
    # Every tensor of a ResNet-18 is also in a ResNet-34, so unused tensors are errors.
    ignored_pattern = r"^fc\.|num_batches_tracked$"
    if "layer4_0_conv1" not in variables["params"]["encoder"]:
        ignored_pattern += r"|^layer4\."
    errors += [f"{name} is unexpected" for name in tensors if not re.search(ignored_pattern, name)]
    if errors:
        raise UserError(f"{path}: does not fit this backbone: {format_truncated_list(errors)}")
    return traverse_util.unflatten_dict(flat)
