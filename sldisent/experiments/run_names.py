"""Directory names for the runs of a sweep, which stay valid when config defaults change."""

import hashlib
import itertools
import json
import re
from pathlib import Path

from sldisent.config.loading import load_config
from sldisent.config.settings import default_config, flatten_config
from sldisent.experiments.design import Overrides
from sldisent.models.backbones.plugins import compute_plugin_digest, parse_plugin_reference

# `plan_run` derives these from the data unless they are overridden, even with an equal value.
_DATA_DEPENDENT_KEYS = ("model.multi_label", "augment.mirror", "data.mirror_left_handed")
_HASH_LENGTH = 12
# A name with this length is from a release whose defaults were _V1_DEFAULTS.
_V1_HASH_LENGTH = 10
# Part of the sweep format: a run's hash covers its differences from these. Never edit them.
_V1_DEFAULTS: Overrides = {
    "augment.colour": 0.0,
    "augment.crop": 0.0,
    "augment.hide": 0.0,
    "augment.mirror": 0.0,
    "augment.rotation": 0.0,
    "augment.shift": 0.0,
    "augment.time": 0.0,
    "augment.window": False,
    "augment.zoom": 0.0,
    "data.fps": 25.0,
    "data.frames": 16,
    "data.leave_out": (),
    "data.min_examples": 1,
    "data.mirror_left_handed": False,
    "data.size": 128,
    "data.split": "store",
    "data.split_seed": 0,
    "data.spotlight": 0.0,
    "data.test_signers": (),
    "data.trim_rest": False,
    "data.val_signers": (),
    "loss.adversary_on": "encoder",
    "loss.gamma_negative": 4.0,
    "loss.gamma_positive": 1.0,
    "loss.head_weights": (),
    "loss.kl": 0.0,
    "loss.label_smoothing": 0.0,
    "loss.margin": 0.05,
    "loss.mse": 0.0,
    "loss.ot": 0.0,
    "loss.ot_epsilon": 0.1,
    "loss.reversal": 0.0,
    "loss.terms_from": 0.0,
    "model.backbone": "shallow",
    "model.dropout": 0.0,
    "model.ensemble": False,
    "model.freeze": False,
    "model.heads": ("gloss",),
    "model.lstm_size": 1024,
    "model.members": 1,
    "model.multi_label": ("movement",),
    "model.normalise": "imagenet",
    "model.readout": "last",
    "model.streams": "four",
    "model.weights": "",
    "model.width": 1.0,
    "optimizer.beta2": 0.999,
    "optimizer.clip_norm": 0.0,
    "optimizer.cycle_steps": 4000,
    "optimizer.learning_rate": 5e-05,
    "optimizer.min_learning_rate": 0.0,
    "optimizer.name": "adam",
    "optimizer.schedule": "constant",
    "optimizer.warmup": 0.0,
    "optimizer.weight_decay": 0.0,
    "seed": 0,
    "train.accumulate": 1,
    "train.batch_size": 16,
    "train.calibrate": False,
    "train.checkpoint_every": 200,
    "train.epochs": 100,
    "train.least_steps": 0,
    "train.precision": "auto",
    "train.rematerialise": False,
    "train.steps": 0,
    "train.validate_every": 0,
}


def resolve_run_directory(
    config: str, overrides: Overrides, runs_directory: Path
) -> tuple[Path, Overrides]:
    """Return the run directory for `config` with `overrides`, and the overrides to train it with.

    An existing version 1 run is reused if it differs only in defaults that have changed since and
    that `overrides` does not set. The returned overrides then restore those defaults.
    """
    settings = flatten_config(load_config(config, overrides))
    if plugin := parse_plugin_reference(settings["model.backbone"]):
        # The scores of an earlier version of the file must not be reused.
        settings["model.backbone:digest"] = compute_plugin_digest(plugin.path)
    defaults = flatten_config(default_config())
    label = re.sub(r"[^\w+]", "-", Path(config).name)[:60]

    def get_path(restored_defaults: Overrides, hash_length: int) -> Path:
        # A key that was added after version 1 counts only if it is not at its default.
        changes = (settings | restored_defaults).items() - (defaults | _V1_DEFAULTS).items()
        if hash_length == _HASH_LENGTH:
            changes |= {
                (f"{key}:overridden", True) for key in _DATA_DEPENDENT_KEYS if key in overrides
            }
        digest = hashlib.sha256(json.dumps(sorted(changes)).encode()).hexdigest()
        return runs_directory / f"{label}-seed{settings['seed']}-{digest[:hash_length]}"

    path = get_path({}, _HASH_LENGTH)
    if path.exists():
        return path, overrides
    changed_defaults = [
        (key, v1_default)
        for key, v1_default in _V1_DEFAULTS.items()
        if key not in overrides and settings[key] == defaults[key] != v1_default
    ]
    # Try each subset, because the config file itself may set some of these keys.
    for count in range(len(changed_defaults) + 1):
        for restored_defaults in map(dict, itertools.combinations(changed_defaults, count)):
            if (v1_path := get_path(restored_defaults, _V1_HASH_LENGTH)).exists():
                return v1_path, overrides | restored_defaults
    return path, overrides
