"""The variable tree of a network: collections, then parameter groups, then layers."""

import re
from collections.abc import Callable
from typing import Any

from flax import traverse_util

type Variables = dict[str, Any]  # Linen's collections: "params", and "batch_stats" with BatchNorm.


def is_auxiliary_group(name: str) -> bool:
    """Return whether the parameter group `name` is used only in training."""
    return name in ("adversary", "ridge_adversary", "pose_head")


def is_backbone_group(name: str) -> bool:
    """Return whether the parameter group `name` is neither a head nor auxiliary."""
    return not (re.fullmatch(r"head\d+(_.*)?", name) or is_auxiliary_group(name))


def filter_variables(variables: Variables, predicate: Callable[[str], bool]) -> Variables:
    """Return the parameter groups of `variables` whose names satisfy `predicate`."""
    flat = traverse_util.flatten_dict(variables)
    return traverse_util.unflatten_dict({key: flat[key] for key in flat if predicate(key[1])})


def merge_variables(*parts: Variables) -> Variables:
    """Return one tree with the variables of all `parts`."""
    flat = {key: value for part in parts for key, value in traverse_util.flatten_dict(part).items()}
    return traverse_util.unflatten_dict(flat)
