"""Orbax checkpoints: the latest, and the best on validation.

Each checkpoint is created and deleted by an atomic rename, and records the best step so far. A kill
therefore never leaves a partial checkpoint, so an unreadable one is damaged and is never deleted.
"""

import json
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import jax
import numpy as np
from jax.experimental import multihost_utils
from orbax.checkpoint import v1 as ocp
from orbax.checkpoint.utils import TMP_DIR_SUFFIX

from sldisent.errors import UserError
from sldisent.io.documents import add_checksum, get_temporary_path, sync_tree, validate_content
from sldisent.io.remote import upload_changes
from sldisent.io.storage_errors import StorageError, wrap_write_errors
from sldisent.models.variables import Variables, merge_variables
from sldisent.runs.metadata import Run
from sldisent.runs.schema import Temperature, Threshold

_FIXED = "fixed"
_METADATA_FILENAME = "_CHECKPOINT_METADATA"
_MAX_PATH_BYTES = 4096


class _MetadataSchema(TypedDict):
    """Orbax's `custom_metadata`. Checkpoints from earlier releases have no checksums."""

    part_checksums: NotRequired[dict[str, int]]


class _StepMetadataSchema(_MetadataSchema):
    step: int
    best_step: int
    best_score: float | None
    temperatures: dict[str, Temperature]
    rejection_threshold: NotRequired[Threshold | None]


@dataclass(frozen=True)
class Progress:
    """The latest and best steps of a run. Before the first validation, the latest is the best.

    `temperatures` and `rejection_threshold` calibrate the checkpoint at `step`. They are from the
    last validation up to that step.
    """

    step: int = 0
    best_step: int = 0
    best_score: float | None = None
    temperatures: dict[str, float] = field(default_factory=dict)
    rejection_threshold: float | None = None

    def advance_to(self, step: int, score: float | None) -> "Progress":
        """Return the progress at `step`; `score` is None without validation. Later wins ties."""
        if self.best_score is None or (score is not None and score >= self.best_score):
            return Progress(step, step, score)
        return Progress(step, self.best_step, self.best_score)


class Checkpoints:
    """The checkpoints of one run. Only the `save` methods and `prune` write.

    With several hosts, all must make each call, and only the first writes.
    """

    def __init__(self, run_directory: Path) -> None:
        self._directory = run_directory.absolute() / "checkpoints"

    def list_steps(self) -> list[int]:
        """Return the steps that have a checkpoint directory, in ascending order."""
        paths = self._directory.iterdir() if self._directory.exists() else ()
        return sorted(int(path.name) for path in paths if path.name.isdecimal())

    def read_progress(self, step: int = 0) -> Progress:
        """Return the progress at `step`, by default the latest; `Progress()` if there is none."""
        step = step or max(self.list_steps(), default=0)
        if not step:
            return Progress()
        metadata = self._read_metadata(str(step))
        return Progress(
            step=metadata["step"],
            best_step=metadata["best_step"],
            best_score=metadata["best_score"],
            temperatures=metadata["temperatures"],
            rejection_threshold=metadata.get("rejection_threshold"),
        )

    def load(self, step: int, **templates: Any) -> dict[str, Any]:
        """Return the parts named in `templates` as NumPy arrays, whichever devices saved them."""
        abstract_parts = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), templates)
        return {
            part_name: self._load_part(str(step), part_name, abstract_part)
            for part_name, abstract_part in abstract_parts.items()
        }

    def load_variables(self, checkpoint: str) -> tuple[Variables, int]:
        """Return all variables at `checkpoint`, "best" or "latest", and its step."""
        run = Run.open(self._directory.parent)
        progress = self.read_progress()
        if run.steps and not progress.step:
            raise UserError(f"{run.path}: has no checkpoint yet")
        step = progress.best_step if checkpoint == "best" else progress.step
        names = [_FIXED] if run.config.model.freeze or not step else []
        if step:
            names.append(str(step))
        return merge_variables(*(self._load_part(name, "variables") for name in names)), step

    def verify(self, progress: Progress) -> None:
        """Raise `StorageError` unless the latest and best variables of `progress` are readable."""
        for step in sorted({progress.step, progress.best_step} - {0}):
            self._load_part(str(step), "variables")

    def has_fixed(self) -> bool:
        """Return whether the run has variables that training does not update."""
        return (self._directory / _FIXED).is_dir()

    def load_fixed_variables(self) -> Variables:
        """Return a frozen backbone's variables, or all variables of a converted run."""
        return self._load_part(_FIXED, "variables")

    def save_fixed(self, variables: Variables) -> None:
        """Atomically save the `variables` that `fixed` returns."""
        self._save_parts(_FIXED, {"variables": variables}, {})

    def save(self, progress: Progress, **parts: Any) -> None:
        """Save the pytrees in `parts`, then prune the checkpoints that this one supersedes."""
        metadata = {
            "step": progress.step,
            "best_step": progress.best_step,
            "best_score": progress.best_score,
            "temperatures": progress.temperatures,
            "rejection_threshold": progress.rejection_threshold,
        }
        self._save_parts(str(progress.step), parts, metadata)
        self.prune(progress)
        upload_changes(self._directory)

    def prune(self, progress: Progress) -> None:
        """Delete temporary directories, and checkpoints before `progress.step` except the best.

        `progress` must have been saved or verified. A checkpoint with damaged metadata is kept.
        """
        if jax.process_index() != 0:
            return
        self._delete_temporary_directories()
        for step in self.list_steps():
            if step < progress.step and step != progress.best_step:
                with suppress(StorageError):
                    self._read_metadata(str(step))
                    path = self._directory / str(step)
                    path.rename(get_temporary_path(path))
        self._delete_temporary_directories()

    def _delete_temporary_directories(self) -> None:
        for pattern in (get_temporary_path(Path("*")).name, f"*{TMP_DIR_SUFFIX}*"):
            for path in self._directory.glob(pattern):
                shutil.rmtree(path, ignore_errors=True)

    def _save_parts(self, name: str, parts: dict[str, Any], metadata: dict[str, Any]) -> None:
        path = self._directory / name
        temporary_path = get_temporary_path(path)
        checksums = {part_name: _compute_checksum(part) for part_name, part in parts.items()}
        metadata = add_checksum(metadata | {"part_checksums": checksums})
        try:
            with wrap_write_errors(path):
                ocp.save_checkpointables(
                    _broadcast_path(temporary_path), parts, custom_metadata=metadata
                )
                if jax.process_index() == 0:
                    sync_tree(temporary_path)  # Orbax does not flush its metadata files.
                    temporary_path.rename(path)
        except (OSError, ValueError) as error:  # TensorStore raises ValueError for I/O errors.
            self._delete_temporary_directories()
            if isinstance(error, StorageError):
                raise
            raise StorageError(
                f"{path}: cannot be saved; earlier checkpoints are kept ({str(error)[:200]})"
            ) from error

    def _read_metadata(self, name: str) -> dict[str, Any]:
        """Parse the file directly, because Orbax returns empty metadata for a damaged one."""
        path = self._directory / name / _METADATA_FILENAME
        with self._wrap_read_errors(name, path):
            content = json.loads(path.read_bytes())["custom_metadata"]
            if name == _FIXED:
                return validate_content(content or {}, _MetadataSchema, path)
            metadata = validate_content(content, _StepMetadataSchema, path)
            if not 0 < metadata["best_step"] <= metadata["step"] == int(name):
                raise ValueError(f"expected 0 < best_step <= step == {name}")
            return metadata

    def _load_part(self, name: str, part_name: str, abstract_part: Any = None) -> Any:
        expected_checksum = self._read_metadata(name).get("part_checksums", {}).get(part_name)
        path = self._directory / name
        with self._wrap_read_errors(name, path / part_name):
            part = ocp.load_checkpointables(path, {part_name: abstract_part})[part_name]
            if expected_checksum not in (None, _compute_checksum(part)):
                raise ValueError("the arrays do not match their checksum")
            return part

    @contextmanager
    def _wrap_read_errors(self, name: str, path: Path) -> Iterator[None]:
        """Raise `StorageError` for `path`, which is inside the checkpoint `name`."""
        directory = self._directory / name
        if not directory.exists():
            alternative = "" if name == _FIXED else ", or use --checkpoint latest"
            raise StorageError(f"{directory}: is missing; restore it from a backup{alternative}")
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise many exception types.
            cause = str(error).removeprefix(f"{path}: ").strip()[:200]
            raise StorageError(
                f"{path}: this checkpoint cannot be read ({cause}). Restore it from a backup, or "
                f"move {directory} out of the run directory to continue without it"
            ) from error


def _broadcast_path(path: Path) -> Path:
    """Return the first host's `path`, since hosts may have working copies at different paths.

    Orbax requires the same path on all hosts, although only the first writes NumPy arrays to it.
    """
    if jax.process_count() == 1:
        return path
    encoded = np.frombuffer(os.fsencode(path).ljust(_MAX_PATH_BYTES, b"\0"), np.uint8)
    received = np.asarray(multihost_utils.broadcast_one_to_all(encoded), np.uint8)
    return Path(os.fsdecode(received.tobytes().rstrip(b"\0")))


def _compute_checksum(tree: Any) -> int:
    """Return the CRC-32 of the key paths and arrays in `tree`. TensorStore verifies neither."""
    checksum = 0
    for key_path, leaf in jax.tree.leaves_with_path(tree):
        checksum = zlib.crc32(jax.tree_util.keystr(key_path, simple=True).encode(), checksum)
        checksum = zlib.crc32(np.asarray(leaf).tobytes(), checksum)
    return checksum
