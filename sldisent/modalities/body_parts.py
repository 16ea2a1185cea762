"""Validation that a clip's keypoints contain the body parts that a run reads."""

from collections import Counter
from collections.abc import Callable, Set

import numpy as np
from jaxtyping import Float

from sldisent.data.store import Store
from sldisent.errors import UserError
from sldisent.keypoints.body import (
    MAX_SIGNING_DEPTH,
    Body,
    check_person_detected,
    find_detected_hands,
)
from sldisent.keypoints.files import Keypoints
from sldisent.keypoints.laterality import correct_laterality
from sldisent.keypoints.reaches import find_frames_between_reaches
from sldisent.keypoints.wholebody import ELBOWS, FACE, LIPS, MIN_CONFIDENCE, SHOULDERS, WRISTS
from sldisent.modalities.base import Modality

_MIN_RAISED_FRACTION = 0.95  # Of the other hand's raised frames.
_MIN_OPTIONAL_FRACTION = 0.1  # Of the training clips.
_MAX_SAMPLED_CLIPS = 64


def check_body_parts(
    keypoints: Keypoints, modality: Modality, get_optional_parts: Callable[[], Set[str]]
) -> None:
    """Raise `UserError` if a part that `modality` reads is missing in every frame.

    `keypoints` are from `select_sign_keypoints`. `get_optional_parts` returns the parts that the
    run was trained without. It is called only if a part is missing.
    """
    required = modality.body_parts
    if not required:
        return
    check_person_detected(keypoints)
    missing = _find_missing_parts(keypoints).intersection(required)
    if missing:
        missing -= get_optional_parts()
    if "hands" in missing:
        missing.discard("signing hand")
    if missing:
        names = ", ".join(part for part in required if part in missing)
        raise UserError(
            f"no frame has keypoints for body parts that the run reads: {names}. Supply keypoints "
            "that include them, or use a run that was trained without them"
        )


def find_optional_parts(store: Store, modality: Modality) -> set[str]:
    """Return the parts that are often missing in a sample of the training clips in `store`."""
    if not modality.body_parts:
        return set()
    clips = store.clips("train")
    indices = range(0, len(clips), len(clips) // _MAX_SAMPLED_CLIPS + 1)
    counts: Counter[str] = Counter()
    for index in indices:
        clip = clips[index]
        keypoints, _ = select_sign_keypoints(clip.keypoints, clip.times, modality)
        counts.update(_find_missing_parts(keypoints))
    return {part for part, count in counts.items() if count > _MIN_OPTIONAL_FRACTION * len(indices)}


def select_sign_keypoints(
    keypoints: Keypoints, times: Float[np.ndarray, " frames"], modality: Modality
) -> tuple[Keypoints, Float[np.ndarray, " frames"]]:
    """Return `keypoints` and `times` without reaches, corrected and as `modality` reads them."""
    keypoints = correct_laterality(keypoints)
    frames = find_frames_between_reaches(keypoints, times)
    keypoints = keypoints[frames]
    if not modality.uses_confidence:
        keypoints = np.concatenate([keypoints[..., :2], keypoints[..., 2:] > 0], axis=-1)
    return keypoints, times[frames]


def _find_missing_parts(keypoints: Keypoints) -> set[str]:
    confidences = keypoints[..., 2]
    is_detected = find_detected_hands(keypoints).any(axis=1)
    is_present = {
        "nose": (confidences[:, 0] > 0).any(),
        "face": (confidences[:, FACE] >= MIN_CONFIDENCE).any(),
        "mouth": (confidences[:, LIPS] > 0).any(),
        "shoulders": (confidences[:, SHOULDERS] >= MIN_CONFIDENCE).all(axis=1).any(),
        "arms": (confidences[:, ELBOWS + WRISTS] > 0).any(),
        "hands": is_detected.any(),
        "signing hand": is_detected.any() and is_detected[_find_signing_sides(keypoints)].all(),
    }
    return {part for part, present in is_present.items() if not present}


def _find_signing_sides(keypoints: Keypoints) -> list[int]:
    """Return the dominant side, and the other one if it is raised for as long. 0 is left."""
    body = Body.from_keypoints(keypoints)
    raised_counts = (body.compute_hand_depths() < MAX_SIGNING_DEPTH).sum(axis=1)
    if not raised_counts.any():
        return []
    dominant = 0 if body.is_left_dominant() else 1
    is_signing = raised_counts >= _MIN_RAISED_FRACTION * raised_counts.max()
    is_signing[dominant] |= raised_counts[dominant] > 0
    return np.flatnonzero(is_signing).tolist()
