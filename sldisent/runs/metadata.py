"""Run metadata (run.json): everything that prediction needs besides the weights."""

import filecmp
import functools
import gzip
import json
import zlib
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from ml_collections import ConfigDict

from sldisent.config.checks import check_ranges
from sldisent.config.settings import build_config, flatten_config
from sldisent.data.entries import Segment
from sldisent.data.store_schema import StoredView
from sldisent.data.views import View
from sldisent.errors import UserError, format_truncated_list
from sldisent.io.documents import (
    has_unrelated_files,
    read_document,
    validate_document,
    write_document,
)
from sldisent.io.remote import upload_changes
from sldisent.io.storage_errors import StorageError
from sldisent.modalities.base import Modality
from sldisent.models.backbones import build_backbone
from sldisent.models.backbones.base import Backbone
from sldisent.models.backbones.plugins import copy_plugin, parse_plugin_reference
from sldisent.models.network import Network, build_network
from sldisent.runs.schema import (
    PROVENANCE_KEYS,
    StoredParentRun,
    StoredReference,
    StoredRun,
    StoredSegments,
)

FORMAT_VERSION = 1
METADATA_FILENAME = "run.json"
PROVENANCE_FILENAME = "provenance.json.gz"
ENROLLED_HEAD = "gloss"
_PACKAGES = (
    "sldisent",
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "ott-jax",
    "orbax-checkpoint",
    "grain",
    "numpy",
)
# They do not affect the weights.
_MUTABLE_KEYS = ("train.checkpoint_every", "train.calibrate", "train.cache_fraction")
# The values of keys that a run.json lacks, where the default has changed since.
_RELEASED_DEFAULTS = {"model.multi_label": ("movement",), "train.calibrate": False}


class Reference(NamedTuple):
    """An enrolled example of `gloss`: a file, or its seconds from `start` to `end`.

    `video` is relative to the enrolled source, and `key` is the clip's `Entry.key`.
    """

    gloss: str
    video: str
    start: float | None
    end: float | None
    signer: str
    key: str


@dataclass(frozen=True)
class ParentRun:
    """The settings and the training history that a run inherits from its parent runs."""

    settings: dict[str, Any]
    signers: dict[str, list[str]]
    signs: list[str]
    clips: list[str]
    segments: dict[str, list[Segment]] = field(default_factory=dict)


@dataclass(frozen=True)
class Run:
    """The metadata of a run. A converted run has no `steps`, data or `view`.

    `signers` lists the train and val signers, with "" for unknown ones, and `segments` their clips.
    `signs` and `clips` are the keys of the training glosses and clips. `majority` is each head's
    most frequent training label, and `majority_rates` its share of the labelled clips.
    `splits` maps a clip key to its split, if the run reassigned it.
    `side_dependent_labels` lists, by head, the labels for which mirroring was disabled.
    `optional_body_parts` are often missing in the training clips; None if that is not recorded.

    A compact run has a `weights_checksum`, and the `temperatures` and `rejection_threshold` of its
    `Weights`. An enrolled run is a compact run with `references`. `matching_temperature` and
    `matching_threshold` calibrate runs enrolled from this one.
    """

    path: Path
    config: ConfigDict
    vocabularies: dict[str, list[str]]
    steps: int = 0
    view: View | None = None
    majority: dict[str, str] = field(default_factory=dict)
    signers: dict[str, list[str]] = field(default_factory=lambda: {"train": [], "val": []})
    signs: list[str] = field(default_factory=list)
    clips: list[str] = field(default_factory=list)
    data_path: str = ""
    data_fingerprint: str = ""
    splits: dict[str, str] = field(default_factory=dict)
    parent_run: ParentRun | None = None
    extractor: str = ""
    segments: dict[str, list[Segment]] = field(default_factory=dict)
    side_dependent_labels: dict[str, list[str]] = field(default_factory=dict)
    optional_body_parts: list[str] | None = None
    weights_checksum: int | None = None
    temperatures: dict[str, float] = field(default_factory=dict)
    matching_temperature: float | None = None
    rejection_threshold: float | None = None
    matching_threshold: float | None = None
    references: list[Reference] = field(default_factory=list)
    majority_rates: dict[str, float] = field(default_factory=dict)

    @classmethod
    def open(cls, path: Path) -> "Run":
        """Read and validate run.json in the directory `path`."""
        content = read_document(path / METADATA_FILENAME, "a run folder", FORMAT_VERSION)
        if content.get("weights_checksum") is not None:
            content |= _read_provenance(path / PROVENANCE_FILENAME)
        return _deserialise_run(
            validate_document(content, StoredRun, path / METADATA_FILENAME), path
        )

    @property
    def is_compact(self) -> bool:
        """Whether the weights are in one file instead of checkpoints."""
        return self.weights_checksum is not None

    @functools.cached_property
    def backbone(self) -> Backbone:
        """The backbone, built for `view`."""
        return build_backbone(self.config, self.view, self.path)

    @property
    def modality(self) -> Modality:
        """The preprocessing of `backbone`."""
        return self.backbone.modality

    def get_seen_signers(self) -> dict[str, list[str]]:
        """Return `signers` together with those of the parent runs."""
        return {
            split: sorted({*names, *(self.parent_run.signers[split] if self.parent_run else [])})
            for split, names in self.signers.items()
        }

    def get_seen_signs(self) -> list[str]:
        """Return `signs` together with those of the parent runs."""
        return sorted({*self.signs, *(self.parent_run.signs if self.parent_run else [])})

    def build_network(self) -> Network:
        """Build the network of this run."""
        signer_count = len(set(self.signers["train"]) - {""})
        enrolled_head = ENROLLED_HEAD if self.references else None
        return build_network(
            self.config, self.vocabularies, signer_count, self.backbone, enrolled_head
        )

    def check_directory(self) -> None:
        """Raise a `UserError` if `path` contains other files, or a run with other settings."""
        if not (self.path / METADATA_FILENAME).exists():
            if has_unrelated_files(self.path, METADATA_FILENAME):
                raise UserError(
                    f"{self.path}: exists and is not a run folder; choose a new or empty one"
                )
            return
        existing = Run.open(self.path)
        if existing.is_compact:
            raise UserError(
                f"{self.path}: holds an enrolled or packaged run, which cannot resume training; "
                "choose a new directory"
            )
        old = flatten_config(existing.config)
        new = flatten_config(self.config)
        changes = [
            f"{key} is {old[key]!r}, not {new[key]!r}"
            for key in old
            if old[key] != new[key] and key not in _MUTABLE_KEYS
        ]
        if changes:
            raise UserError(
                f"{self.path}: holds a run with another config "
                f"({format_truncated_list(changes, separator='; ')}); choose a new folder"
            )
        plugin = parse_plugin_reference(self.config.model.backbone, self.path)
        original_path = Path(self.config.model.backbone.rpartition(":")[0])
        if plugin and original_path.is_file() and not filecmp.cmp(original_path, plugin.path):
            raise UserError(
                f"{self.path}: holds a run with another version of {original_path}; choose a new "
                "directory"
            )
        if existing.data_fingerprint != self.data_fingerprint:
            raise UserError(
                f"{self.path}: holds a run on other data ({existing.data_path}); choose "
                "a new folder"
            )

    def write(self) -> None:
        """Write run.json, unless it exists from an earlier attempt at the same run."""
        self.check_directory()
        is_new = not (self.path / METADATA_FILENAME).exists()
        if is_new:
            content = msgspec.to_builtins(_serialise_run(self))
            if self.is_compact:
                provenance = json.dumps({key: content.pop(key) for key in PROVENANCE_KEYS})
                compressed = gzip.compress(provenance.encode(), compresslevel=6, mtime=0)
                (self.path / PROVENANCE_FILENAME).write_bytes(compressed)
            write_document(self.path / METADATA_FILENAME, content, FORMAT_VERSION)
        copy_plugin(self.config.model.backbone, self.path)
        if is_new:  # An unwritable bucket is reported before the first step.
            upload_changes(self.path)


def _read_provenance(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(gzip.decompress(path.read_bytes())))
    except (OSError, EOFError, ValueError, TypeError, zlib.error):
        raise StorageError(f"{path}: is missing or damaged; restore it from a backup") from None


def _serialise_run(run: Run) -> StoredRun:
    parent_run = None
    if run.parent_run:
        parent_run = StoredParentRun(
            settings=run.parent_run.settings,
            signers=run.parent_run.signers,
            signs=run.parent_run.signs,
            clips=run.parent_run.clips,
            segments=_serialise_segments(run.parent_run.segments),
        )
    return StoredRun(
        config=flatten_config(run.config),
        vocabularies=run.vocabularies,
        steps=run.steps,
        view=StoredView.from_view(run.view) if run.view else None,
        majority=run.majority,
        majority_rates=run.majority_rates,
        signers=run.signers,
        signs=run.signs,
        clips=run.clips,
        data_path=run.data_path,
        data_fingerprint=run.data_fingerprint,
        splits=run.splits,
        origin=parent_run,
        extractor=run.extractor,
        versions={name: metadata.version(name) for name in _PACKAGES},
        segments=_serialise_segments(run.segments),
        side_dependent_labels=run.side_dependent_labels,
        optional_body_parts=run.optional_body_parts,
        weights_checksum=run.weights_checksum,
        temperatures=run.temperatures,
        matching_temperature=run.matching_temperature,
        rejection_threshold=run.rejection_threshold,
        matching_threshold=run.matching_threshold,
        references=[
            StoredReference(item.gloss, item.video, item.start, item.end, item.signer, item.key)
            for item in run.references
        ],
    )


def _deserialise_run(stored: StoredRun, path: Path) -> Run:
    try:
        config = build_config(_RELEASED_DEFAULTS | stored.config)
        check_ranges(config)
    except UserError as error:
        raise UserError(f"{path / METADATA_FILENAME}: is damaged ({error})") from None
    parent_run = None
    if stored.origin:
        parent_run = ParentRun(
            settings=stored.origin.settings,
            signers=stored.origin.signers,
            signs=stored.origin.signs,
            clips=stored.origin.clips,
            segments=_deserialise_segments(stored.origin.segments),
        )
    return Run(
        path=path,
        config=config,
        vocabularies=stored.vocabularies,
        steps=stored.steps,
        view=stored.view.to_view() if stored.view else None,
        majority=stored.majority,
        majority_rates=stored.majority_rates,
        signers=stored.signers,
        signs=stored.signs,
        clips=stored.clips,
        data_path=stored.data_path,
        data_fingerprint=stored.data_fingerprint,
        splits=stored.splits,
        parent_run=parent_run,
        extractor=stored.extractor,
        segments=_deserialise_segments(stored.segments),
        side_dependent_labels=stored.side_dependent_labels,
        optional_body_parts=stored.optional_body_parts,
        weights_checksum=stored.weights_checksum,
        temperatures=stored.temperatures,
        matching_temperature=stored.matching_temperature,
        rejection_threshold=stored.rejection_threshold,
        matching_threshold=stored.matching_threshold,
        references=[
            Reference(item.gloss, item.video, item.start, item.end, item.signer, item.key)
            for item in stored.references
        ],
    )


def _serialise_segments(segments: dict[str, list[Segment]]) -> StoredSegments:
    return {
        split: [(segment.digest, segment.start, segment.end) for segment in split_segments]
        for split, split_segments in segments.items()
    }


def _deserialise_segments(stored: StoredSegments) -> dict[str, list[Segment]]:
    return {split: [Segment(*fields) for fields in stored[split]] for split in stored}
