"""Transfer from a parent run: inherited settings and backbone weights."""

import logging
from collections.abc import Mapping
from os import PathLike
from typing import Any

from flax import traverse_util
from ml_collections import ConfigDict

from sldisent.config.loading import load_config
from sldisent.data.store import Store
from sldisent.errors import UserError, format_truncated_list
from sldisent.models.backbones import find_backbone_class
from sldisent.models.backbones.base import Backbone
from sldisent.models.timm_weights import IMAGENET
from sldisent.models.variables import Variables, filter_variables, is_backbone_group
from sldisent.runs.lineage import build_parent_run
from sldisent.runs.metadata import ParentRun, Run
from sldisent.runs.pretrained import resolve_run_path
from sldisent.runs.weights import load_weights

logger = logging.getLogger(__name__)

# A child run has new heads.
_HEAD_KEYS = frozenset(
    {"model.dropout", "model.ensemble", "model.centres", "model.cosine_scale", "model.imprint"}
)


def find_parent_run(
    source: str | PathLike | ConfigDict,
    overrides: Mapping[str, Any],
    store: Store,
    existing: Run | None,
) -> ParentRun | None:
    """Return what is inherited from the run in `model.weights`, or recorded in `existing`."""
    config = load_config(source, overrides)
    weights = config.model.weights
    if existing and existing.config.model.weights == weights:
        return existing.parent_run  # Resuming must not depend on the parent run's directory.
    path = resolve_run_path(weights)
    is_run = weights not in ("", IMAGENET) and path.is_dir()
    is_pretrained = not is_run and find_backbone_class(config.model.backbone).has_pretrained_weights
    if (is_pretrained or not weights) and not config.model.freeze:
        return None
    if not is_run:
        raise UserError(
            "config.model.weights must name a run folder, made by train, enroll or convert, and "
            f"{weights!r} is none"
        )

    parent_run = Run.open(path)
    immutable_keys = {"model.backbone", *parent_run.backbone.shape_keys}
    inherited_keys = set(immutable_keys)
    # Weights without heads, such as Kinetics', have no applicable input settings.
    if parent_run.vocabularies or config.model.freeze:
        inherited_keys |= parent_run.backbone.get_all_keys() - _HEAD_KEYS
    keys = sorted(key for key in inherited_keys if key.startswith(("model.", "data.")))
    if config.model.freeze:
        immutable_keys.add("model.streams")
    differing = [key for key in keys if config[key] != parent_run.config[key]]
    if conflicts := [key for key in differing if key in overrides and key in immutable_keys]:
        key = conflicts[0]
        raise UserError(
            f"{weights}: its backbone has {key}={parent_run.config[key]}, which cannot be changed"
        )
    if config.model.freeze and parent_run.view and parent_run.view.name != store.view.name:
        raise UserError(
            f"{weights}: was trained on the {parent_run.view.name} view, so it cannot be frozen on "
            f"the {store.view.name} view"
        )
    if inherited := [
        f"{key}={parent_run.config[key]}" for key in differing if key not in overrides
    ]:
        logger.info("Taken from %s: %s", weights, format_truncated_list(inherited, len(keys)))
    return build_parent_run(parent_run, {key: parent_run.config[key] for key in keys}, store)


def load_backbone_variables(run: str | PathLike) -> Variables:
    """Return the backbone variables at the best checkpoint of `run`, a directory or a name."""
    weights = load_weights(Run.open(resolve_run_path(run)))
    return filter_variables(weights.variables, is_backbone_group)


def replace_backbone_variables(
    backbone: Backbone, variables: Variables, parent_variables: Variables
) -> Variables:
    """Return `variables` with each array of `backbone` replaced from `parent_variables`."""
    flat = traverse_util.flatten_dict(variables)
    parent_flat = traverse_util.flatten_dict(parent_variables)
    uninitialised = set()
    for key, current in flat.items():
        if is_backbone_group(key[1]):
            parent_keys = (
                (*key[:2], name, *key[3:]) for name in backbone.list_parent_modules(key[2])
            )
            matches = [parent_flat[other] for other in parent_keys if other in parent_flat]
            if matches and matches[0].shape == current.shape:
                flat[key] = matches[0]
            else:
                uninitialised.add("/".join(key[2:4]).removesuffix("/kernel"))
    if uninitialised:
        logger.info(
            "These parts of the backbone start at random: %s",
            format_truncated_list(sorted(uninitialised)),
        )
    return traverse_util.unflatten_dict(flat)
