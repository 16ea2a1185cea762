"""The prepared store: a TFDS ArrayRecord dataset, and an index that is read without it."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from sldisent.data.clips import Clip, prefix_errors
from sldisent.data.entries import SPLITS, Entry
from sldisent.data.store_schema import (
    SkippedRow,
    StoredEntry,
    StoredView,
    StoreIndex,
)
from sldisent.data.views import View
from sldisent.errors import UserError
from sldisent.io.documents import read_document, validate_document, write_document
from sldisent.io.remote import fetch_directory
from sldisent.keypoints.wholebody import KEYPOINT_COUNT

FORMAT_VERSION = 1
INDEX = "store.json"
_CLIPS_PER_SHARD = 2048
_BYTES_PER_WRITE = 8 << 20  # With each write, TFDS also rewrites its metadata files.


@dataclass(frozen=True)
class Store:
    """`entries[split][i]` describes clip `i` of that split.

    `skipped` holds the unreadable rows, and `fingerprint` is a hash of all model inputs and labels.
    `records` maps each row to its stored split and record index, which `reassign_splits` preserves.
    """

    path: Path
    view: View
    entries: dict[str, list[Entry]]
    skipped: list[dict[str, Any]]
    fingerprint: str
    splits_given: bool
    records: dict[int, tuple[str, int]]

    @classmethod
    def open(cls, path: str | PathLike) -> "Store":
        """Read and validate the index of the store at `path`, a directory or a gs:// URL."""
        path = fetch_directory(path)
        content = read_document(
            path / INDEX, "prepared data (see `sldisent prepare`)", FORMAT_VERSION
        )
        index = validate_document(content, StoreIndex, path / INDEX)
        entries = {
            split: [stored.to_entry() for stored in stored_entries]
            for split, stored_entries in index.entries.items()
        }
        return cls(
            path=path,
            view=index.view.to_view(),
            entries=entries,
            skipped=msgspec.to_builtins(index.skipped),
            fingerprint=index.fingerprint,
            splits_given=index.splits_given,
            records={
                entry.row: (split, record_index)
                for split in entries
                for record_index, entry in enumerate(entries[split])
            },
        )

    def list_entries(self) -> list[Entry]:
        """Return the entries of all splits in row order."""
        return sorted(
            (entry for split in self.entries.values() for entry in split),
            key=lambda entry: entry.row,
        )

    @property
    def extractor(self) -> str:
        """The most frequent keypoint extractor that the entries name, or "" if none names one."""
        counts = Counter(entry.extractor for entry in self.list_entries() if entry.extractor)
        return max(counts, key=counts.__getitem__, default="")

    def reassign_splits(self, splits: Mapping[str, str]) -> "Store":
        """Return a store in which each clip whose key is in `splits` is in that split.

        A skipped row gets its signer's split, or "" if that signer is not in exactly one.
        """
        moved = [
            replace(entry, split=splits.get(entry.key, entry.split))
            for entry in self.list_entries()
        ]
        if moved == self.list_entries():
            return self
        entries = {split: [entry for entry in moved if entry.split == split] for split in SPLITS}
        signer_splits = {(entry.signer, entry.split) for entry in moved}
        counts = Counter(signer for signer, _ in signer_splits)
        split_by_signer = {signer: split for signer, split in signer_splits if counts[signer] == 1}
        return replace(
            self,
            entries={split: clips for split, clips in entries.items() if clips},
            skipped=[
                row | {"split": split_by_signer.get(row.get("signer", ""), "")}
                for row in self.skipped
            ],
        )

    def split(self, name: str) -> list[Entry]:
        """Return the entries of the split `name`, or raise a `UserError` if it is absent."""
        if name not in self.entries:
            raise UserError(
                f"{self.path}: has no {name} clips; its splits are {', '.join(self.entries)}"
            )
        return self.entries[name]

    def clips(self, split: str) -> "StoredClips":
        """Return a random-access source of the clips of `split`."""
        return StoredClips(self, self.split(split))

    def map_clips[T](self, split: str, function: Callable[[Clip], T]) -> Callable[[int], T]:
        """Return a map from an index in `split` to `function` of that clip. Errors name it."""
        clips = self.clips(split)
        entries = self.split(split)

        def read_clip(index: int) -> T:
            clip = clips[index]
            with prefix_errors(f"{self.path}, {entries[index].source_file}"):
                return function(clip)

        return read_clip


class StoredClips:
    """A grain data source of `Clip`s. Each record is checked against its entry in the index."""

    def __init__(self, store: Store, entries: list[Entry]) -> None:
        self._store = store
        self._entries = entries
        with self._wrap_read_errors("its TFDS metadata"):
            builder = _import_tfds().builder_from_directory(store.path)
            self._sources = {split: builder.as_data_source(split) for split in builder.info.splits}
            record_counts = {split: len(source) for split, source in self._sources.items()}
        entry_counts = dict(Counter(split for split, _ in store.records.values()))
        if record_counts != entry_counts:
            raise self._build_error(
                f"{INDEX} lists {entry_counts} clips, but dataset_info.json lists {record_counts}"
            )

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> Clip:
        entry = self._entries[index]
        split, record_index = self._store.records[entry.row]
        location = f"record {record_index} of sldisent-{split}.array_record-*"
        with self._wrap_read_errors(location):
            record = self._sources[split][record_index]
            actual = (
                record["video"].decode(errors="surrogateescape"),
                record["signer"].decode(),
                json.loads(record["labels"]),
            )
            frames = np.split(np.frombuffer(record["jpegs"], np.uint8), record["jpeg_ends"][:-1])
            clip = Clip(
                [frame.tobytes() for frame in frames],
                record["times"],
                record["keypoints"],
                record["boxes"],
                int(record["height"]),
                int(record["width"]),
            )
        expected = (entry.video, entry.signer, entry.labels)
        if actual != expected:
            raise self._build_error(f"{INDEX} has {expected} where {location} has {actual}")
        if not len(clip.frames) == len(clip.times) == len(clip.keypoints) == len(clip.boxes):
            raise self._build_error(f"features.json does not describe {location}")
        return clip

    @contextmanager
    def _wrap_read_errors(self, location: str) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # TFDS raises many exception types for corrupt files.
            cause = str(error).partition("\n")[0]
            raise self._build_error(f"cannot read {location}: {cause}") from error

    def _build_error(self, cause: str) -> UserError:
        return UserError(f"{self._store.path}: is damaged, so prepare it again ({cause})")


def write_store(
    directory: Path,
    view: View,
    clips: Iterable[tuple[Entry, Clip]],
    skipped: Sequence[dict[str, Any]],
    splits_given: bool,
) -> None:
    """Stream `clips` into `directory`. `skipped` is read last, so `clips` may append to it."""
    writer = _create_writer(directory)
    digest = hashlib.sha256()
    entries: dict[str, list[Entry]] = {}
    for group in _group_by_size(clips):
        records = defaultdict(list)
        for entry, clip in group:
            if entry.split not in entries:
                writer.initialize_splits([entry.split])
            entries.setdefault(entry.split, []).append(entry)
            records[entry.split].append(record := _build_record(entry, clip))
            digest.update(repr((entry.split, entry.signer, record["labels"])).encode())
            for name in ("jpegs", "times", "keypoints"):
                digest.update(record[name].tobytes())
        writer.add_examples(records)
    writer.close_all()
    index = StoreIndex(
        view=StoredView.from_view(view),
        fingerprint=digest.hexdigest(),
        skipped=[SkippedRow(**row) for row in skipped],
        splits_given=splits_given,
        entries={
            split: [StoredEntry.from_entry(entry) for entry in entries[split]]
            for split in SPLITS
            if split in entries
        },
    )
    write_document(directory / INDEX, msgspec.to_builtins(index), FORMAT_VERSION)


def _group_by_size(clips: Iterable[tuple[Entry, Clip]]) -> Iterator[list[tuple[Entry, Clip]]]:
    group = []
    size = 0
    for entry, clip in clips:
        group.append((entry, clip))
        size += sum(map(len, clip.frames)) + clip.keypoints.nbytes
        if size > _BYTES_PER_WRITE:
            yield group
            group = []
            size = 0
    yield group


def _build_record(entry: Entry, clip: Clip) -> dict[str, Any]:
    return {
        "video": entry.video.encode(errors="surrogateescape"),  # The name may not be UTF-8.
        "signer": entry.signer,
        "labels": json.dumps(entry.labels, ensure_ascii=False, sort_keys=True),
        "jpegs": np.frombuffer(b"".join(clip.frames), np.uint8),
        "jpeg_ends": np.cumsum([len(frame) for frame in clip.frames]),
        "times": clip.times,
        "keypoints": clip.keypoints,
        "boxes": clip.boxes,
        "height": clip.height,
        "width": clip.width,
    }


def _create_writer(directory: Path) -> Any:
    tfds = _import_tfds()
    features = tfds.features
    info = tfds.core.DatasetInfo(
        builder=tfds.core.DatasetIdentity(
            name="sldisent",
            version=tfds.core.Version(f"{FORMAT_VERSION}.0.0"),
            data_dir=str(directory),
            module_name=__name__,
        ),
        features=features.FeaturesDict(
            {
                "video": features.Text(),
                "signer": features.Text(),
                "labels": features.Text(),
                "jpegs": features.Tensor(shape=(None,), dtype=np.uint8, encoding="bytes"),
                "jpeg_ends": features.Tensor(shape=(None,), dtype=np.int64, encoding="bytes"),
                "times": features.Tensor(shape=(None,), dtype=np.float32, encoding="bytes"),
                "keypoints": features.Tensor(
                    shape=(None, KEYPOINT_COUNT, 3), dtype=np.float32, encoding="zlib"
                ),
                "boxes": features.Tensor(shape=(None, 4, 3), dtype=np.float32, encoding="bytes"),
                "height": np.int64,
                "width": np.int64,
            }
        ),
    )
    # Unlike a DatasetBuilder, this writer keeps the order and holds no records.
    return tfds.core.SequentialWriter(info, _CLIPS_PER_SHARD, file_format="array_record")


def _import_tfds() -> Any:
    """Import TFDS lazily, since prediction does not need it."""
    import tensorflow_datasets as tfds

    return tfds
