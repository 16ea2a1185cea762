"""Grouping the annotations of one signer in one video into clips."""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sldisent.data.entries import compute_sign_key
from sldisent.io.elan import Annotation, Tier


class Label(NamedTuple):
    """An `annotation` of `tier` that is a label for `head`."""

    head: str
    tier: Tier
    annotation: Annotation


class AnnotatedClip(NamedTuple):
    """An interval in milliseconds of annotation time, and its labels."""

    start: int
    end: int
    labels: list[Label]


def group_labels(labels: Sequence[Label]) -> list[AnnotatedClip]:
    """Return a clip for each sign, in time order.

    Each gloss defines a clip. A label of another head joins the gloss clip that covers most of
    it. The remaining labels form one clip for each distinct interval.
    """
    clips = _merge_hands([label for label in labels if label.head == "gloss"])
    starts = [clip.start for clip in clips]
    running_ends = list(itertools.accumulate((clip.end for clip in clips), max))
    unmatched_labels = []
    for label in labels:
        if label.head == "gloss":
            continue
        annotation = label.annotation
        first_index = bisect.bisect_right(running_ends, annotation.start)
        stop_index = bisect.bisect_left(starts, annotation.end)
        candidates = [
            clip for clip in clips[first_index:stop_index] if _is_covering(clip, annotation)
        ]
        if candidates:
            max(candidates, key=lambda clip: _rank_candidate(clip, label)).labels.append(label)
        else:
            unmatched_labels.append(label)
    labels_by_interval: dict[tuple[int, int], list[Label]] = defaultdict(list)
    for clip in _merge_hands(unmatched_labels):
        labels_by_interval[clip.start, clip.end] += clip.labels
    clips += [AnnotatedClip(*interval, group) for interval, group in labels_by_interval.items()]
    return sorted(clips, key=lambda clip: (clip.start, clip.end))


def _measure_overlap(first: Annotation | AnnotatedClip, second: Annotation) -> int:
    return min(first.end, second.end) - max(first.start, second.start)


def _is_covering(outer: Annotation | AnnotatedClip, inner: Annotation) -> bool:
    """Return whether `outer` overlaps more than half of `inner`."""
    return 2 * _measure_overlap(outer, inner) > inner.end - inner.start


def _rank_candidate(clip: AnnotatedClip, label: Label) -> tuple[bool, int, int]:
    """Prefer a gloss on an ancestor tier, then a longer overlap, then a shorter clip."""
    has_ancestor = any(
        other.head == "gloss" and other.tier.name in label.tier.ancestors for other in clip.labels
    )
    return has_ancestor, _measure_overlap(clip, label.annotation), clip.start - clip.end


def _merge_hands(labels: Sequence[Label]) -> list[AnnotatedClip]:
    """Return clips in time order, with equal labels that overlap on different tiers merged."""
    labels_by_value = defaultdict(list)
    for label in labels:
        labels_by_value[label.head, compute_sign_key(label.annotation.text)].append(label)
    clips = [
        clip
        for equal_labels in labels_by_value.values()
        for component in _split_at_gaps(equal_labels)
        for clip in _merge_component(component)
    ]
    return sorted(clips, key=lambda clip: (clip.start, clip.end))


def _split_at_gaps(labels: Sequence[Label]) -> Iterator[list[Label]]:
    """Yield the groups of transitively overlapping `labels`."""
    component: list[Label] = []
    component_end = 0
    for label in sorted(labels, key=lambda label: label.annotation.start):
        if component and label.annotation.start >= component_end:
            yield component
            component = []
        component.append(label)
        component_end = max(component_end, label.annotation.end)
    yield component


def _merge_component(labels: Sequence[Label]) -> Iterator[AnnotatedClip]:
    """Yield a clip for each annotation on the tier with the most, so repetitions stay separate."""
    ((main_tier, _),) = Counter(label.tier.name for label in labels).most_common(1)
    groups = [[label] for label in labels if label.tier.name == main_tier]
    signs = [group[0].annotation for group in groups]
    starts = [sign.start for sign in signs]
    for label in labels:
        if label.tier.name == main_tier:
            continue
        annotation = label.annotation
        first_index = max(0, bisect.bisect_right(starts, annotation.start) - 1)
        stop_index = max(first_index + 1, bisect.bisect_left(starts, annotation.end))
        indices = range(first_index, stop_index)
        # A hand that is held across several repetitions extends none of them.
        if sum(_is_covering(annotation, signs[index]) for index in indices) <= 1:
            best_index = max(indices, key=lambda index: _measure_overlap(signs[index], annotation))
            groups[best_index].append(label)
    for group in groups:
        start = min(label.annotation.start for label in group)
        end = max(label.annotation.end for label in group)
        yield AnnotatedClip(start, end, group)
