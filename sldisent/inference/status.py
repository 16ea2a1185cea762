"""The status of a prediction, and the detection of clips that show no sign."""

from collections.abc import Callable, Set
from typing import Literal

import numpy as np
from jaxtyping import Float

from sldisent.inference.motion import has_hand_motion
from sldisent.keypoints.body import find_detected_hands
from sldisent.keypoints.files import Keypoints
from sldisent.keypoints.wholebody import MIN_CONFIDENCE

type Status = Literal["accepted", "unknown", "no_sign"]

NO_PERSON = "the keypoints show nobody; an extractor needs a visible head and shoulders"
NO_HANDS = "no frame has keypoints for a hand"
NO_MOTION = "there is no signing motion"
NO_MATCH = "there is signing, but no gloss is supported"


def find_no_sign_reason(
    keypoints: Keypoints,
    times: Float[np.ndarray, " frames"],
    get_optional_parts: Callable[[], Set[str]],
) -> str:
    """Return why `keypoints` show no sign, or "".

    `keypoints` and `times` are from `select_sign_keypoints`. `get_optional_parts` is as in
    `check_body_parts`.
    """
    if not (keypoints[..., 2] >= MIN_CONFIDENCE).any():
        return NO_PERSON
    if not find_detected_hands(keypoints).any() and "hands" not in get_optional_parts():
        return NO_HANDS
    return "" if has_hand_motion(keypoints, times) else NO_MOTION
