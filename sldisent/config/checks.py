"""Validation of config values, individually and in combination."""

import math

from ml_collections import ConfigDict

from sldisent.config.settings import (
    TERMS,
    flatten_config,
    needs_pairs,
    parse_head_items,
    parse_head_weights,
)
from sldisent.errors import UserError

_CHOICES = {
    "model.streams": ("four", "two", "rgb", "keypoints"),
    "data.split": ("store", "auto", "sign", "clip", "none"),
    "model.normalise": ("imagenet", "clip"),
    "model.readout": ("last", "mean"),
    "loss.adversary_on": ("encoder", "lstm"),
    "optimizer.name": ("adam", "adamw", "muon"),
    "optimizer.schedule": ("constant", "cyclical", "cosine", "cosine_by_epoch"),
    "train.precision": ("auto", "float32", "bfloat16"),
}
# Any other number may be anything from 0 up.
_RANGES = {
    "seed": (0, 2**31 - 1),
    "model.lstm_size": (1, 16384),
    "model.dropout": (0, 0.99),
    "data.frames": (1, 1024),
    "data.size": (16, 1024),
    "data.spotlight": (0, 1),
    "data.fps": (0, 1000),
    "model.width": (0.01, 4),
    "model.members": (1, 64),
    "model.centres": (1, 64),
    "model.cosine_scale": (1, 100),
    "augment.hide": (0, 1),
    "augment.crop": (0, 0.9),
    "loss.terms_from": (0, 0.99),
    "loss.margin": (0, 1),
    "optimizer.beta2": (0, 0.99999),
    "augment.time": (0, 0.45),
    "augment.mirror": (0, 1),
    "augment.shift": (0, 1),
    "augment.zoom": (0, 1),
    "augment.colour": (0, 1),
    "loss.label_smoothing": (0, 1),
    "loss.ot_epsilon": (1e-4, math.inf),
    "optimizer.warmup": (0, 0.99),
    "optimizer.cycle_steps": (2, math.inf),
    "train.epochs": (1, math.inf),
    "train.batch_size": (1, 65536),
    "train.accumulate": (1, math.inf),
    "train.cache_fraction": (0, 1),
    "train.checkpoint_every": (1, math.inf),
}


def check_ranges(config: ConfigDict) -> None:
    """Raise a `UserError` for a value that is outside the range or the choices of its key."""
    for key, value in flatten_config(config).items():
        if key in _CHOICES and value not in _CHOICES[key]:
            raise UserError(
                f"config.{key} must be one of {', '.join(_CHOICES[key])}, not {value!r}"
            )
        low, high = _RANGES.get(key, (0, math.inf))
        if isinstance(value, int | float) and not (low <= value <= high and math.isfinite(value)):
            bounds = f"{low} or more" if high == math.inf else f"from {low} to {high}"
            raise UserError(f"config.{key} must be {bounds}, not {value}")


def check_config(config: ConfigDict) -> None:
    """Raise a `UserError` for settings that are invalid for any data."""
    check_ranges(config)
    if not config.model.heads or len(set(config.model.heads)) < len(config.model.heads):
        raise UserError("config.model.heads must name one or more label columns, each once")
    if config.model.freeze and any(config.loss[term] for term in TERMS):
        raise UserError(
            f"config.model.freeze leaves nothing for the terms {', '.join(TERMS)} to train; set "
            "them to 0"
        )
    # Both raise a UserError for a malformed item.
    parse_head_weights(config)
    parse_head_items(config, "data.leave_out")
    batch_multiple = config.train.accumulate * (2 if needs_pairs(config) else 1)
    if config.train.batch_size % batch_multiple:
        raise UserError(
            f"config.train.batch_size must be a multiple of {batch_multiple}: it is split into "
            "train.accumulate parts, which hold whole pairs when loss.ot or loss.mse is on"
        )
