"""`Prediction`: one head's ranked labels for one clip, and their status."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sldisent.evaluation.multilabel import THRESHOLD
from sldisent.evaluation.rejection import compute_rejection_score
from sldisent.inference.status import Status
from sldisent.runs.metadata import Reference


class Match(NamedTuple):
    """A reference clip of an enrolled run, and its cosine `similarity` to the recognised clip."""

    reference: Reference
    similarity: float


@dataclass(frozen=True)
class Prediction:
    """One head's output. `labels` and `probabilities` are in vocabulary order.

    The gloss of an enrolled run also has its `references`, and the clip's `similarities` to them.
    `status` is "no_sign" if the clip shows no sign, "unknown" if it supports none of `labels`, and
    otherwise "accepted". `reason` explains a rejection. The ranking does not depend on `status`.
    """

    labels: list[str]
    probabilities: Float[np.ndarray, " classes"]
    multi_label: bool = False
    references: Sequence[Reference] = field(default=(), repr=False)
    similarities: Float[np.ndarray, " references"] = field(
        default_factory=lambda: np.empty(0), repr=False
    )
    status: Status = "accepted"
    reason: str = ""

    def answer(self) -> list[str]:
        """Return the most probable label, or all with probability > 0.5 if `multi_label`."""
        if self.multi_label:
            return [label for label, probability in self.top(None) if probability > THRESHOLD]
        return [self.top(1)[0][0]]

    def get_accepted_labels(self) -> list[str]:
        """Return `answer()` if `status` is "accepted", and otherwise no label."""
        return self.answer() if self.status == "accepted" else []

    def compute_score(self) -> float:
        """Return the score that a run's `rejection_threshold` applies to, for a gloss head."""
        return compute_rejection_score(self.probabilities, self.similarities)

    def format_alternatives(self, k: int = 5) -> str:
        """Return the `k` most probable labels and their probabilities, as one line of text."""
        return "; ".join(f"{label} ({value:.2f})" for label, value in self.top(k))

    def top(self, k: int | None = 5) -> list[tuple[str, float]]:
        """Return the `k` most probable (label, probability) pairs in order; all if `k` is None."""
        return [
            (self.labels[i], float(self.probabilities[i]))
            for i in np.argsort(-self.probabilities, kind="stable")[:k]
        ]

    def find_nearest(self, k: int | None = 5) -> list[Match]:
        """Return the `k` most similar reference clips in order; all if `k` is None."""
        return [
            Match(self.references[index], float(self.similarities[index]))
            for index in np.argsort(-self.similarities, kind="stable")[:k]
        ]


def get_status(heads: Mapping[str, Prediction]) -> Status:
    """Return the status of the clip whose predictions are `heads`: "accepted" only if all are."""
    return next((x.status for x in heads.values() if x.status != "accepted"), "accepted")
