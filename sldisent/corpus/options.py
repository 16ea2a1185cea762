"""Options for reading a corpus."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike

from sldisent.errors import UserError
from sldisent.keypoints.recording import check_fps


@dataclass(frozen=True, kw_only=True)
class CorpusOptions:
    """The keywords of `prepare` and `survey`.

    Attributes:
        layout: The name of the corpus layout. By default it is detected.
        view: "full" or "cues". By default, cues if keypoints or an extractor are given.
        size: The side of the stored frames in pixels.
        keypoints: A directory of files named like the videos, for clips that name none.
        extractor: "mediapipe" or "rtmlib", for clips without keypoints. The cues view implies the
            first.
        labels: Label columns besides gloss, location, movement and handshape, each as COLUMN or
            as HEAD=COLUMN.
        join: A second table, whose labels each clip takes by its gloss.
        join_on: That table's column of glosses.
        encoding: The tables' text encoding, if detection gets it wrong.
        pattern: The file name pattern of the folders and elan layouts,
            such as "{gloss}_{signer}_{take}".
        tiers: ELAN tiers, each as NAME or HEAD=NAME, where NAME may have wildcards. !NAME
            excludes tiers.
        media: Which of an ELAN file's videos, as a name with wildcards and "{signer}". A list of
            names is paired in order with `tiers`, or with equal-sized groups of them.
        classes: The size of a subset of WLASL or MS-ASL.
        test_signers: The signers of the test split. They override any given splits.
        val_signers: The signers of the val split. Alone, it keeps the given test signers.
        signer_dependent: Allow a signer in several splits. Scores then say so.
        seed: The random seed for the splits that are not given.
        fps: The frame rate of keypoint files that have no video and state no rate.
    """

    layout: str | None = None
    view: str | None = None
    size: int | None = None
    keypoints: str | PathLike | None = None
    extractor: str | None = None
    labels: Sequence[str] = ()
    join: str | PathLike | None = None
    join_on: str = "gloss"
    encoding: str | None = None
    pattern: str | None = None
    tiers: Sequence[str] = ()
    media: str | Sequence[str] | None = None
    classes: int | None = None
    test_signers: Sequence[str] = ()
    val_signers: Sequence[str] = ()
    signer_dependent: bool = False
    seed: int = 0
    fps: float | None = None

    def __post_init__(self) -> None:
        check_fps(self.fps)
        if self.seed < 0:
            raise UserError(f"the seed must be 0 or more, not {self.seed}")
        for name in ("labels", "tiers", "test_signers", "val_signers"):
            if isinstance(getattr(self, name), str):
                raise UserError(f"{name} must be a list, not one text")
