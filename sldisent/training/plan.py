"""Resolution and validation of a run's metadata from a config and a store, before training."""

import functools
import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from sldisent.config.loading import load_config
from sldisent.config.settings import default_config, needs_adversary, needs_pairs, parse_head_items
from sldisent.data.entries import Entry
from sldisent.data.labels import (
    Labels,
    build_vocabulary,
    find_frequent_labels,
    find_multi_label_heads,
    get_label_names,
    get_sign_keys,
    get_signers,
    is_known,
    restrict_to_vocabulary,
)
from sldisent.data.splits import find_linked_entries, redraw_splits
from sldisent.data.store import Store
from sldisent.errors import UserError, format_truncated_list
from sldisent.inference.evaluate import encode_split_labels
from sldisent.io.urls import get_absolute_location
from sldisent.modalities.body_parts import find_optional_parts
from sldisent.models.backbones import build_backbone, list_backbone_keys
from sldisent.models.backbones.base import Backbone
from sldisent.models.backbones.plugins import trust_plugin
from sldisent.runs.leakage import SEEN_SPLITS, collect_segments, find_overlapping_entries
from sldisent.runs.metadata import METADATA_FILENAME, ParentRun, Run
from sldisent.training.pairs import compute_pair_classes
from sldisent.training.side_dependence import Side, find_leading_side, find_side_dependent_labels
from sldisent.training.signers import select_run_signers
from sldisent.training.transfer import find_parent_run

logger = logging.getLogger(__name__)

_MIN_VALIDATION_INTERVAL = 100
_FINETUNE_MAX_CLIPS_PER_CLASS = 5
_FINETUNE_MAX_CLIPS = 3000  # A larger corpus is comparable to the pre-training corpus.
_NO_MIRRORING = {"data.mirror_left_handed": False, "augment.mirror": 0.0}


def plan_run(
    source: str | PathLike | ConfigDict,
    overrides: Mapping[str, Any],
    store: Store,
    run_directory: Path,
) -> tuple[Run, Store]:
    """Return the run for the config `source` with `overrides`, and `store` with the run's splits.

    Vocabularies come only from the train split, from which unlabelled clips are removed.
    """
    existing = Run.open(run_directory) if (run_directory / METADATA_FILENAME).is_file() else None
    trust_plugin(load_config(source, overrides).model.backbone)
    parent_run = find_parent_run(source, overrides, store, existing)
    config = load_config(source, {**(parent_run.settings if parent_run else {}), **overrides})
    backbone = build_backbone(config, store.view, run_directory)
    backbone.modality.check_store(store)
    _warn_about_ignored_settings(config, backbone, overrides)
    splits = existing.splits if existing else _draw_run_splits(config, store, parent_run)
    store = store.reassign_splits(splits)
    _check_excluded_labels(config, store)
    if not config.model.multi_label and "model.multi_label" not in overrides:
        config.model.multi_label = (
            existing.config.model.multi_label if existing else find_multi_label_heads(store, config)
        )
    mirror_keys = [
        key
        for key in _NO_MIRRORING
        if config[key] and key not in overrides and key in backbone.get_all_keys()
    ]
    if existing:
        side_dependent_labels = existing.side_dependent_labels
    else:
        side_dependent_labels = _find_side_dependent_labels(config, store) if mirror_keys else {}
    if side_dependent_labels and mirror_keys:
        config.update_from_flattened_dict({key: _NO_MIRRORING[key] for key in mirror_keys})
        logger.info(
            "Disabling %s, since these labels depend on the side of the body: %s",
            " and ".join(mirror_keys),
            format_truncated_list(
                label for labels in side_dependent_labels.values() for label in labels
            ),
        )

    frequent = {}
    for head in config.model.heads:
        min_examples = config.data.min_examples
        frequent[head] = find_frequent_labels(
            get_label_names(store, "train", head, config), min_examples
        )
        if len(frequent[head]) < 2:
            raise UserError(
                f"{store.path}: the training clips have fewer than two different {head!r} labels"
                + (
                    f" that occur {min_examples} times (config.data.min_examples)"
                    if min_examples > 1
                    else ""
                )
            )
    run = Run(
        path=run_directory,
        config=config,
        view=store.view,
        vocabularies={head: sorted(names) for head, names in frequent.items()},
        majority={head: names[0] for head, names in frequent.items()},
        data_path=get_absolute_location(store.path),
        data_fingerprint=store.fingerprint,
        splits=splits,
        parent_run=parent_run,
        extractor=store.extractor,
        side_dependent_labels=side_dependent_labels,
    )
    labels_by_head = encode_training_labels(run, store)
    is_labelled = np.any([is_known(labels) for labels in labels_by_head.values()], axis=0)
    entries = [entry for entry, keep in zip(store.split("train"), is_labelled, strict=True) if keep]
    if not is_labelled.all():
        logger.info(
            "Leaving out %d training clips that have no label to learn", (~is_labelled).sum()
        )
    store = replace(store, entries=store.entries | {"train": entries})
    _check_signers(run, store)
    _suggest_finetuning(run, entries)
    return replace(
        run,
        steps=config.train.steps
        or max(
            config.train.least_steps,
            math.ceil(config.train.epochs * len(entries) / config.train.batch_size),
        ),
        signers={
            split: sorted(set(get_signers(store.entries.get(split, []))))
            for split in ("train", "val")
        },
        majority_rates={
            head: float(np.bincount(labels[is_known(labels)]).max() / is_known(labels).sum())
            for head, labels in labels_by_head.items()
            if head not in config.model.multi_label
        },
        optional_body_parts=sorted(find_optional_parts(store, run.modality)),
        signs=build_vocabulary(get_sign_keys(entries)),
        clips=sorted({entry.key for entry in entries}),
        segments={split: collect_segments(store.entries.get(split, [])) for split in SEEN_SPLITS},
    ), store


def encode_training_labels(run: Run, store: Store) -> dict[str, Labels]:
    """Return each head's labels for the train split of `store`, within its vocabulary."""
    return {
        head: restrict_to_vocabulary(labels, len(run.vocabularies[head]))
        for head, labels in encode_split_labels(run, store, "train").items()
    }


def compute_validation_interval(config: ConfigDict, store: Store) -> int:
    """Return `config.train.validate_every`, or if that is 0 the steps of an epoch of `store`."""
    epoch = math.ceil(len(store.split("train")) / config.train.batch_size)
    return config.train.validate_every or max(epoch, _MIN_VALIDATION_INTERVAL)


def _suggest_finetuning(run: Run, entries: list[Entry]) -> None:
    """Name the `finetune` config if `run` starts from scratch on few `entries` for each class."""
    class_count = max(map(len, run.vocabularies.values()))
    max_clip_count = min(_FINETUNE_MAX_CLIPS_PER_CLASS * class_count, _FINETUNE_MAX_CLIPS)
    has_keypoints = all(entry.has_keypoints for entry in entries)
    if has_keypoints and not run.parent_run and len(entries) <= max_clip_count:
        logger.info(
            "With %.1f training clips for each class, --config finetune is an alternative that "
            "trains quickly. It starts from asl2000, which is for non-commercial use",
            len(entries) / class_count,
        )


def _warn_about_ignored_settings(
    config: ConfigDict, backbone: Backbone, overrides: Mapping[str, Any]
) -> None:
    """Warn about each setting in `overrides`, or with a changed value, that has no effect."""
    defaults = default_config()
    unread_keys = list_backbone_keys() - backbone.get_all_keys()
    ignored_keys = {key for key in unread_keys if key in overrides or config[key] != defaults[key]}
    ignored_keys.update(backbone.modality.inactive_keys.intersection(overrides))
    if ignored_keys:
        logger.warning(
            "The %s backbone ignores these settings on this data: %s",
            config.model.backbone,
            ", ".join(f"{key}={config[key]}" for key in sorted(ignored_keys)),
        )


def _find_side_dependent_labels(config: ConfigDict, store: Store) -> dict[str, list[str]]:
    """Return, by head, the labels that mirroring would merge, judged from the training clips."""
    entries = store.split("train")
    if not any(entry.has_keypoints for entry in entries):
        return {}
    clips = store.clips("train")

    @functools.cache
    def get_side(index: int) -> Side | None:
        return find_leading_side(clips[index].keypoints)

    labels_by_head = {
        head: find_side_dependent_labels(
            get_label_names(store, "train", head, config), get_signers(entries), get_side
        )
        for head in config.model.heads
    }
    return {head: labels for head, labels in labels_by_head.items() if labels}


def _draw_run_splits(
    config: ConfigDict, store: Store, parent_run: ParentRun | None
) -> dict[str, str]:
    """Return the split by `Entry.key` of each clip whose split in `store` does not apply.

    A clip that shares footage with a training clip of `parent_run` moves to train, unless that
    would empty the test split.
    """
    entries = store.list_entries()
    rule = config.data.split
    if rule == "none":
        return {entry.key: "train" for entry in entries if entry.split != "train"}
    splits = {}
    overlapping = find_overlapping_entries(
        entries, parent_run.segments["train"] if parent_run else []
    )
    trained_on = {entry.key for entry in find_linked_entries(entries, overlapping)}
    can_split_by_sign = any(get_sign_keys(entries)) and "gloss" not in config.model.heads
    if rule == "auto":
        keeps_store_splits = store.splits_given or any(entry.key in trained_on for entry in entries)
        rule = "sign" if can_split_by_sign and not keeps_store_splits else "store"
    if rule == "sign" and not can_split_by_sign:
        raise UserError(f"{store.path}: a split by sign needs glosses, and heads other than gloss")
    if config.data.test_signers or config.data.val_signers or config.data.train_signer_count:
        entries = select_run_signers(config, store)
        splits = {entry.key: entry.split for entry in entries}
    elif rule != "store":
        logger.info("Splitting the clips by %s (config.data.split)", rule)
        entries = redraw_splits(entries, by_sign=rule == "sign", seed=config.data.split_seed)
        splits = {entry.key: entry.split for entry in entries}
    test_keys = {entry.key for entry in entries if entry.split == "test"}
    if test_keys and test_keys <= trained_on:
        logger.warning(
            "%s was trained on every test clip, so test scores will be signer-dependent",
            config.model.weights,
        )
        trained_on -= test_keys
    moved_keys = [
        entry.key for entry in entries if entry.split != "train" and entry.key in trained_on
    ]
    if moved_keys:
        logger.warning(
            "Moving %d clips to train, since %s was trained on them",
            len(moved_keys),
            config.model.weights,
        )
    return splits | dict.fromkeys(moved_keys, "train")


def _check_excluded_labels(config: ConfigDict, store: Store) -> None:
    for head, label in parse_head_items(config, "data.leave_out"):
        labels = {name for entry in store.list_entries() for name in entry.labels.get(head, [])}
        if labels and label not in labels:
            raise UserError(
                f"config.data.leave_out: no clip has the {head} {label!r}; there are "
                f"{format_truncated_list(sorted(labels), 10)}"
            )


def _check_signers(run: Run, store: Store) -> None:
    signers = get_signers(store.split("train"))
    has_adversary = needs_adversary(run.config) or run.config.loss.ridge
    if has_adversary and len(build_vocabulary(signers)) < 2:
        raise UserError(
            f"{store.path}: loss.reversal, loss.kl, loss.ot and loss.ridge need two or more "
            "training signers; use the config's variant baseline"
        )
    if needs_pairs(run.config):
        classes = compute_pair_classes(encode_training_labels(run, store))
        class_signer_pairs = {pair for pair in zip(classes, signers, strict=True) if pair[1]}
        if len(class_signer_pairs) == len({label for label, _ in class_signer_pairs}):
            raise UserError(
                f"{store.path}: loss.ot and loss.mse need a sign by two training signers, and "
                "there is none"
            )
