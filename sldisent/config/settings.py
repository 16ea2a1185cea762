"""Config defaults, type conversion and derived properties."""

import difflib
import math
from collections.abc import Iterable, Mapping
from typing import Any

from ml_collections import ConfigDict, FrozenConfigDict

from sldisent.errors import UserError

_PAPER_TERMS = ("reversal", "kl", "ot", "mse")
TERMS = (*_PAPER_TERMS, "ridge")
ABLATION = ("baseline", *_PAPER_TERMS, "reversal+kl", "reversal+ot", "reversal+mse")


def default_config() -> ConfigDict:
    """Return the paper's baseline. It is locked, so an unknown key raises an error."""
    return ConfigDict(
        {
            "seed": 0,
            "model": {
                "backbone": "shallow",
                "weights": "",
                "freeze": False,
                "heads": ("gloss",),
                "multi_label": (),
                "lstm_size": 1024,
                "normalise": "imagenet",
                "subtract_median": False,
                "batch_norm": False,
                "conv_batch_norm": False,
                "readout": "last",
                "streams": "four",
                "width": 1.0,
                "members": 1,
                "centres": 1,
                "cosine_scale": 16.0,
                "imprint": False,
                "ensemble": False,
                "dropout": 0.0,
            },
            "data": {
                "frames": 16,
                "size": 128,
                "fps": 25.0,
                "trim_rest": False,
                "mirror_left_handed": False,
                "spotlight": 0.0,
                "split": "store",
                "split_seed": 0,
                "test_signers": (),
                "val_signers": (),
                "train_signer_count": 0,
                "min_examples": 1,
                "leave_out": (),
            },
            "augment": {
                "time": 0.0,
                "mirror": 0.0,
                "shift": 0.0,
                "zoom": 0.0,
                "rotation": 0.0,
                "colour": 0.0,
                "crop": 0.0,
                "window": False,
                "hide": 0.0,
            },
            "loss": {
                "label_smoothing": 0.0,
                "head_weights": (),
                "pose": 0.0,
                "gamma_negative": 4.0,
                "gamma_positive": 1.0,
                "margin": 0.05,
                "reversal": 0.0,
                "kl": 0.0,
                "ot": 0.0,
                "mse": 0.0,
                "ridge": 0.0,
                "terms_from": 0.0,
                "ot_epsilon": 0.1,
                "adversary_on": "encoder",
            },
            "optimizer": {
                "name": "adam",
                "learning_rate": 5e-5,
                "encoder_rate_factor": 1.0,
                "min_learning_rate": 0.0,
                "schedule": "constant",
                "warmup": 0.0,
                "cycle_steps": 4000,
                "weight_decay": 0.0,
                "clip_norm": 0.0,
                "beta2": 0.999,
            },
            "train": {
                "epochs": 100,
                "steps": 0,
                "least_steps": 0,
                "batch_size": 16,
                "paired": False,
                "accumulate": 1,
                "rematerialise": False,
                "precision": "auto",
                "cache_fraction": 0.25,
                "checkpoint_every": 200,
                "validate_every": 0,
                "calibrate": True,
            },
        }
    ).lock()


def with_terms(
    config: ConfigDict, variant: str, others: tuple[str, ...] = (), **weights: float
) -> ConfigDict:
    """Enable the loss terms that `variant` joins with "+", at `weights` or 1.

    `variant` may also contain the words in `others`, which are ignored.
    """
    terms = [] if variant == "baseline" else variant.split("+")
    if not set(terms) <= {*TERMS, *others}:
        raise UserError(
            f"the variant {variant!r} is not 'baseline' or some of {', '.join(others + TERMS)} "
            "joined by '+'"
        )
    for term in TERMS:
        config.loss[term] = weights.get(term, 1.0) if term in terms else 0.0
    return config


def flatten_config(config: ConfigDict, prefix: str = "") -> dict[str, Any]:
    """Return the values of `config` by dotted key, with `prefix` prepended to each key."""
    settings: dict[str, Any] = {}
    for key, value in config.items():
        settings |= (
            flatten_config(value, f"{prefix}{key}.")
            if isinstance(value, ConfigDict)
            else {prefix + key: value}
        )
    return settings


def select_settings(config: ConfigDict, keys: Iterable[str]) -> FrozenConfigDict:
    """Return an immutable config with only the dotted `keys` of `config`."""
    groups: dict[str, dict[str, Any]] = {}
    for key in keys:
        group, name = key.split(".")
        groups.setdefault(group, {})[name] = config[key]
    return FrozenConfigDict(groups)


def build_config(settings: Mapping[str, Any]) -> ConfigDict:
    """Return the default config updated with `settings`, which has dotted keys."""
    config = default_config()
    defaults = flatten_config(config)
    for key, value in settings.items():
        if key not in defaults:
            suggestions = difflib.get_close_matches(key, defaults, n=1)
            raise UserError(
                f"the config has no key {key!r}"
                + (f"; did you mean {suggestions[0]!r}?" if suggestions else "")
            )
        config.update_from_flattened_dict({key: _convert_value(key, value, type(defaults[key]))})
    return config


def _convert_value(key: str, value: Any, value_type: type) -> Any:
    try:
        if value_type is tuple:
            names = value.strip("()[]").split(",") if isinstance(value, str) else value
            return tuple(filter(None, (name.strip(" '\"") for name in names)))
        if value_type is bool:
            return {"true": True, "false": False, "1": True, "0": False}[str(value).lower()]
        return value_type(str(value))
    except (ValueError, KeyError, TypeError, AttributeError):
        type_descriptions = {
            int: "a whole number",
            float: "a number",
            bool: "true or false",
            tuple: "a list of names",
        }
        raise UserError(
            f"config.{key} must be {type_descriptions[value_type]}, not {value!r}"
        ) from None


def parse_head_items(config: ConfigDict, key: str) -> list[tuple[str, str]]:
    """Parse the HEAD=VALUE items of `config[key]` into (head, value) pairs."""
    pairs = []
    for item in config[key]:
        head, equals, value = (part.strip() for part in item.partition("="))
        if not equals or head not in config.model.heads:
            raise UserError(
                f"config.{key} takes HEAD=VALUE, with one of the heads "
                f"{', '.join(config.model.heads)}, not {item!r}"
            )
        pairs.append((head, value))
    return pairs


def parse_head_weights(config: ConfigDict) -> dict[str, float]:
    """Return the loss weight of each head of `config`."""
    weights = dict.fromkeys(config.model.heads, 1.0)
    for head, text in parse_head_items(config, "loss.head_weights"):
        weights[head] = _convert_value("loss.head_weights", text, float)
        if not 0 <= weights[head] < math.inf:
            raise UserError(f"config.loss.head_weights must be 0 or more, not {text}")
    return weights


def needs_pairs(config: ConfigDict) -> bool:
    """Return whether a loss term of `config` compares two signers' clips of one sign."""
    return bool(config.loss.ot or config.loss.mse)


def needs_adversary(config: ConfigDict) -> bool:
    """Return whether a loss term of `config` requires the signer head."""
    return bool(config.loss.reversal or config.loss.kl or config.loss.ot)
