"""The schema of store.json. Stored keys are fixed here, independently of the Python field names."""

from typing import Annotated, Literal

import msgspec

from sldisent.data.entries import Entry
from sldisent.data.views import View

type SplitName = Annotated[str, msgspec.Meta(pattern="^(train|val|test)$")]


class StoredView(msgspec.Struct):
    """A `View`, as store.json and run.json hold it."""

    name: str
    size: int
    jpeg_quality: int

    @classmethod
    def from_view(cls, view: View) -> "StoredView":
        """Serialise `view`."""
        return cls(name=view.name, size=view.size, jpeg_quality=view.jpeg_quality)

    def to_view(self) -> View:
        """Deserialise the view, which validates its name and size."""
        return View(name=self.name, size=self.size, jpeg_quality=self.jpeg_quality)

    def __post_init__(self) -> None:
        self.to_view()  # msgspec reports the ValueError with the JSON path.


class StoredEntry(msgspec.Struct):
    """An `Entry`. Fields with a default are absent from stores of earlier releases."""

    row: int
    video: str
    keypoints: str
    signer: str
    split: SplitName
    start: float | None
    end: float | None
    labels: dict[str, list[str]]
    footage: list[int]
    digest: str
    extractor: str
    source_digests: list[str] = []
    content_digests: list[str] = []
    keypoint_digest: str = ""

    @classmethod
    def from_entry(cls, entry: Entry) -> "StoredEntry":
        """Serialise `entry`."""
        return cls(
            row=entry.row,
            video=entry.video,
            keypoints=entry.keypoints,
            signer=entry.signer,
            split=entry.split,
            start=entry.start,
            end=entry.end,
            labels=entry.labels,
            footage=entry.footage,
            digest=entry.digest,
            extractor=entry.extractor,
            source_digests=entry.source_digests,
            content_digests=entry.content_digests,
            keypoint_digest=entry.keypoint_digest,
        )

    def to_entry(self) -> Entry:
        """Deserialise the entry."""
        return Entry(
            row=self.row,
            video=self.video,
            keypoints=self.keypoints,
            signer=self.signer,
            split=self.split,
            start=self.start,
            end=self.end,
            labels=self.labels,
            footage=self.footage,
            digest=self.digest,
            extractor=self.extractor,
            source_digests=self.source_digests,
            content_digests=self.content_digests,
            keypoint_digest=self.keypoint_digest,
        )


class SkippedRow(msgspec.Struct):
    """A row that `prepare` omitted. `split` is "" if the row belongs to no single split."""

    row: int
    video: str
    split: Literal["train", "val", "test", ""]
    signer: str
    reason: str


class StoreIndex(msgspec.Struct):
    """The content of store.json."""

    view: StoredView
    fingerprint: str
    skipped: list[SkippedRow]
    splits_given: bool
    entries: dict[SplitName, list[StoredEntry]]

    def __post_init__(self) -> None:
        if not self.entries or not all(self.entries.values()):
            raise ValueError("`entries` or one of its splits is empty")
        entries = [entry for split_entries in self.entries.values() for entry in split_entries]
        if len({entry.row for entry in entries}) < len(entries):
            raise ValueError("several entries have the same `row`")
        if len({frozenset(entry.labels) for entry in entries}) > 1:
            raise ValueError("the entries have different `labels` columns")
        for split, split_entries in self.entries.items():
            for entry in split_entries:
                if entry.split != split:
                    raise ValueError(f"row {entry.row} has `split` {entry.split} but is in {split}")
