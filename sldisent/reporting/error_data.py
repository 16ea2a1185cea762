"""The error analysis that the report shows for each head of one run."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from sldisent.data.entries import Entry
from sldisent.data.labels import UNKNOWN, get_label_names, get_signers
from sldisent.data.store import Store
from sldisent.evaluation.error_analysis import (
    CoverageCurve,
    LabelScores,
    LabelSet,
    Outcome,
    compute_confidence,
    compute_coverage_curve,
    group_confusions,
    score_labels,
)
from sldisent.evaluation.label_errors import assign_signer_groups, build_features, find_label_errors
from sldisent.inference.embeddings import Embeddings
from sldisent.inference.evaluate import Evaluation
from sldisent.inference.prediction import Prediction
from sldisent.reporting.animation import Animation, render_animation
from sldisent.runs.metadata import Run

_MAX_CONFUSION_COUNT = 10
_MAX_CLIPS_PER_CONFUSION = 2
_MAX_SUSPECT_COUNT = 100  # For the training clips, and again for the held-out clips.
# The number of animated rows in a table is this total divided by the number of heads of all runs.
_TOTAL_ANIMATED_ROW_COUNT = 40
_MIN_ANIMATED_ROW_COUNT = 3
_MAX_ANIMATED_ROW_COUNT = 10


class DisplayedClip(NamedTuple):
    """A clip on the page. `animation` is None if it is only named."""

    entry: Entry
    animation: Animation | None


class Comparison(NamedTuple):
    """`clips` have `labels` in the manifest, and the run suggests `alternative_labels`.

    `example` and `alternative_example` are the most similar clips with each of the two.
    """

    labels: LabelSet
    alternative_labels: LabelSet
    clips: list[DisplayedClip]
    example: DisplayedClip | None
    alternative_example: DisplayedClip | None


class Confusion(NamedTuple):
    """`clip_count` of `total_count` clips with the labels of `comparison` got its alternative."""

    clip_count: int
    total_count: int
    comparison: Comparison


class Suspect(NamedTuple):
    """A clip that may be mislabelled, with the `margin` of `find_label_errors`."""

    margin: float
    comparison: Comparison


class HeadErrors(NamedTuple):
    """The analysis of one head. `coverage_curve` is None if no scored clip has a label."""

    label_scores: dict[str, LabelScores]
    training_counts: Counter[str]
    coverage_curve: CoverageCurve | None
    confusions: list[Confusion]
    training_suspects: list[Suspect]
    held_out_suspects: list[Suspect]


@dataclass(frozen=True)
class _LabelledClips:
    """Clips with their labels for one head. `classes` has an index into `label_sets` for each."""

    entries: list[Entry]
    features: Float[np.ndarray, "clips features"]
    groups: np.ndarray
    classes: np.ndarray
    label_sets: list[LabelSet]
    animate_clip: Callable[[int], Animation | None]

    def build_comparison(
        self,
        indices: Sequence[int],
        alternative_labels: LabelSet,
        is_candidate: Bool[np.ndarray, " clips"],
        is_animated: bool,
    ) -> Comparison:
        """Compare the clips `indices` with the nearest other clips for which `is_candidate`."""

        def display_clip(index: int) -> DisplayedClip:
            animation = self.animate_clip(index) if is_animated else None
            return DisplayedClip(self.entries[index], animation)

        def find_example(labels: LabelSet) -> DisplayedClip | None:
            if labels not in self.label_sets:
                return None
            has_labels = self.classes == self.label_sets.index(labels)
            candidates = np.setdiff1d(np.flatnonzero(has_labels & is_candidate), indices)
            if not len(candidates):
                return None
            similarities = self.features[candidates] @ self.features[indices[0]]
            return display_clip(int(candidates[similarities.argmax()]))

        labels = self.label_sets[self.classes[indices[0]]]
        return Comparison(
            labels,
            alternative_labels,
            list(map(display_clip, indices)),
            find_example(labels),
            find_example(alternative_labels),
        )


def analyse_errors(
    run: Run,
    store: Store,
    splits: Sequence[str],
    evaluation: Evaluation,
    embeddings: Embeddings,
    *,
    show_frames: bool,
    run_count: int,
) -> dict[str, HeadErrors]:
    """Return the analysis of each scored head of `run`.

    Args:
        run: The run that produced `evaluation` and `embeddings`.
        store: The clips.
        splits: The splits to search for wrong labels. The last is that of `evaluation`.
        evaluation: The predictions.
        embeddings: Those of every clip of `splits`, in order.
        show_frames: Whether to animate video frames instead of skeletons.
        run_count: The number of runs on the page, which share a limit on animations.
    """
    entries = [entry for split in splits for entry in store.split(split)]
    source = replace(store, entries={"all": entries}).clips("all")
    animate_clip = functools.cache(lambda index: render_animation(source[index], show_frames))
    features = build_features([embeddings.spatial, embeddings.temporal])
    groups = assign_signer_groups(get_signers(entries))
    heads = evaluation.scores["heads"]  # Without those that have no column in `store`.
    row_count = _TOTAL_ANIMATED_ROW_COUNT // (run_count * len(heads))
    row_count = min(max(row_count, _MIN_ANIMATED_ROW_COUNT), _MAX_ANIMATED_ROW_COUNT)
    analyses = {}
    for head in heads:
        labels = [
            tuple(sorted(names))
            for split in splits
            for names in get_label_names(store, split, head, run.config)
        ]
        label_sets = sorted(set(labels) - {()})
        class_indices = {label_set: index for index, label_set in enumerate(label_sets)}
        classes = np.array([class_indices.get(label_set, UNKNOWN) for label_set in labels])
        clips = _LabelledClips(entries, features, groups, classes, label_sets, animate_clip)
        first_index = len(entries) - len(evaluation.clips)
        outcomes = [
            _build_outcome(index, labels[index], predictions[head])
            for index, predictions in enumerate(evaluation.predictions, first_index)
            if labels[index]
        ]
        analyses[head] = _analyse_head(clips, outcomes, row_count)
    return analyses


def _build_outcome(clip_index: int, true: LabelSet, prediction: Prediction) -> Outcome:
    confidence = compute_confidence(prediction.probabilities, prediction.multi_label)
    return Outcome(clip_index, true, tuple(sorted(prediction.answer())), confidence)


def _analyse_head(
    clips: _LabelledClips, outcomes: list[Outcome], animated_row_count: int
) -> HeadErrors:
    is_training = np.array([entry.split == "train" for entry in clips.entries])
    total_counts = Counter(outcome.true for outcome in outcomes)
    confusions = []
    for rank, group in enumerate(group_confusions(outcomes)[:_MAX_CONFUSION_COUNT]):
        indices = [outcome.clip_index for outcome in group[:_MAX_CLIPS_PER_CONFUSION]]
        comparison = clips.build_comparison(
            indices, group[0].predicted, is_training, rank < animated_row_count
        )
        confusions.append(Confusion(len(group), total_counts[group[0].true], comparison))

    # Training lowers the margins of the clips that it fits, so they are ranked separately.
    training_suspects: list[Suspect] = []
    held_out_suspects: list[Suspect] = []
    for error in find_label_errors(clips.features, clips.classes, clips.groups):
        suspects = training_suspects if is_training[error.clip_index] else held_out_suspects
        if len(suspects) < _MAX_SUSPECT_COUNT:
            comparison = clips.build_comparison(
                [error.clip_index],
                clips.label_sets[error.suggested_class],
                clips.groups != clips.groups[error.clip_index],
                len(suspects) < animated_row_count,
            )
            suspects.append(Suspect(error.margin, comparison))

    training_classes = clips.classes[is_training & (clips.classes != UNKNOWN)]
    return HeadErrors(
        label_scores=score_labels(outcomes),
        training_counts=Counter(
            label for index in training_classes for label in clips.label_sets[index]
        ),
        coverage_curve=compute_coverage_curve(outcomes) if outcomes else None,
        confusions=confusions,
        training_suspects=training_suspects,
        held_out_suspects=held_out_suspects,
    )
