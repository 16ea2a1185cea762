"""The schema of run.json. Stored keys are fixed here, independently of the Python field names.

Fields with a default are absent from runs of earlier releases.
"""

from typing import Annotated, Any

import msgspec

from sldisent.data.store_schema import SplitName, StoredView

type SeenSplitName = Annotated[str, msgspec.Meta(pattern="^(train|val)$")]
type StoredSigners = Annotated[dict[SeenSplitName, list[str]], msgspec.Meta(min_length=2)]
type ClipKey = Annotated[str, msgspec.Meta(pattern=r"@\d+(\.\d+)?(e[-+]\d+)?$")]
type StoredSegments = dict[SeenSplitName, list[tuple[str, float, float | None]]]
type Temperature = Annotated[float, msgspec.Meta(gt=0, lt=1e6)]
type Threshold = Annotated[float, msgspec.Meta(ge=0, lt=1e6)]

PROVENANCE_KEYS = ("clips", "segments", "origin")


class StoredParentRun(msgspec.Struct):
    """A `ParentRun`."""

    settings: dict[str, Any]
    signers: StoredSigners
    signs: list[str]
    clips: list[ClipKey]
    segments: StoredSegments = {}


class StoredReference(msgspec.Struct):
    """A `Reference`."""

    gloss: str
    video: str
    start: float | None
    end: float | None
    signer: str
    key: ClipKey


class StoredRun(msgspec.Struct):
    """The content of run.json. A compact run has its `PROVENANCE_KEYS` in a compressed file."""

    config: dict[str, Any]
    vocabularies: dict[str, list[str]]
    steps: Annotated[int, msgspec.Meta(ge=0)]
    view: StoredView | None
    majority: dict[str, str]
    signers: StoredSigners
    signs: list[str]
    clips: list[ClipKey]
    data_path: str
    data_fingerprint: str
    splits: dict[str, SplitName]
    origin: StoredParentRun | None
    extractor: str
    versions: dict[str, str]
    segments: StoredSegments = {}
    side_dependent_labels: dict[str, list[str]] = {}
    optional_body_parts: list[str] | None = None
    weights_checksum: int | None = None
    temperatures: dict[str, Temperature] = {}
    matching_temperature: Temperature | None = None
    rejection_threshold: Threshold | None = None
    matching_threshold: Threshold | None = None
    references: list[StoredReference] = []
    majority_rates: dict[str, float] = {}

    def __post_init__(self) -> None:
        heads = self.config.get("model.heads")
        if not isinstance(heads, list | tuple) or sorted(heads) != sorted(self.vocabularies):
            raise ValueError(
                f"`model.heads` is {heads!r}, but `vocabularies` has {list(self.vocabularies)}"
            )
        glosses = {reference.gloss for reference in self.references}
        if glosses and glosses != set(self.vocabularies.get("gloss", [])):
            raise ValueError("`references` and `vocabularies` have different glosses")
        for head, label in self.majority.items():
            if label not in self.vocabularies.get(head, []):
                raise ValueError(f"the `majority` label {label!r} is not in `vocabularies`")
