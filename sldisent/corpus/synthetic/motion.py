"""Signs as keypoints over time.

Lengths are in shoulder widths from the middle of the shoulders, with y down. The figure is
right-handed and faces the camera, so its signing hand is on the side of negative x.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sldisent.keypoints.wholebody import ELBOWS, FACE, HANDS, KEYPOINT_COUNT, SHOULDERS, WRISTS

LOCATIONS = {
    "forehead": (-0.2, -0.85),
    "chin": (-0.1, -0.3),
    "chest": (0.0, 0.4),
    "side": (-0.8, 0.0),
}
# The path is (a sin t + b cos t), with a and b as the columns.
MOVEMENTS = {
    "sideways": ((1, 0), (0, 0)),
    "vertical": ((0, 0), (1, 0)),
    "circle": ((1, 0), (0, 1)),
    "still": ((0, 0), (0, 0)),
}
# Which fingers are stretched, from the thumb on.
HANDSHAPES = {
    "open": (1, 1, 1, 1, 1),
    "fist": (0, 0, 0, 0, 0),
    "point": (0, 1, 0, 0, 0),
    "horns": (1, 0, 0, 0, 1),
}

HEAD = np.array([0.0, -0.6])
_FACE_POINTS = HEAD + np.array([(0, 0.03), (0.11, -0.07), (-0.11, -0.07), (0.28, 0), (-0.28, 0)])
_REST = np.array([-0.55, 1.45])
_FINGER_ANGLES = np.radians([65, 25, 0, -25, -55])
_AMPLITUDE = 0.25


class Sign(NamedTuple):
    """A sign is its three components."""

    location: str
    movement: str
    handshape: str

    @property
    def gloss(self) -> str:
        """The components, joined by hyphens."""
        return "-".join(self)


def generate_sign_poses(
    sign: Sign, frames: int, rng: np.random.Generator
) -> Float[np.ndarray, "frames 133 2"]:
    """Return `frames` poses of `sign`: lift, two cycles, and return. Unused points are NaN."""
    time = np.linspace(0, 1, frames)
    raised = np.interp(time, (rng.uniform(0, 0.1), 0.22, 0.78, rng.uniform(0.9, 1)), (0, 1, 1, 0))[
        :, None
    ]
    phase = 2 * np.pi * (time * rng.uniform(2.7, 3.3) + rng.random())
    path = np.stack([np.sin(phase), np.cos(phase)], axis=1) @ np.transpose(MOVEMENTS[sign.movement])
    target = (
        LOCATIONS[sign.location]
        + rng.normal(0, 0.04, 2)
        + _AMPLITUDE * rng.uniform(0.8, 1.2) * path
    )

    def compute_arm(raised: np.ndarray) -> tuple[np.ndarray, ...]:
        palm = _REST + raised * (target - _REST)
        turn = np.pi * (1 - raised) + rng.normal(0, 0.15)
        hand = palm[:, None] + _compute_hand(raised * np.array(HANDSHAPES[sign.handshape]), turn)
        shoulder = np.array([-0.5, 0.0])
        elbow = (shoulder + hand[:, 0]) / 2 + raised * (-0.25, 0.55) + (-0.1, 0)
        return np.broadcast_to(shoulder, elbow.shape), elbow, hand[:, 0], hand

    points = np.full((frames, KEYPOINT_COUNT, 2), np.nan)
    points[:, FACE] = _FACE_POINTS
    for side, (limb, flip) in enumerate(
        [(compute_arm(0 * raised), (-1, 1)), (compute_arm(raised), (1, 1))]
    ):
        parts: list[int | slice] = [SHOULDERS[side], ELBOWS[side], WRISTS[side], HANDS[side]]
        for part, positions in zip(parts, limb, strict=True):
            points[:, part] = positions * flip
    return points


def mirror_points(points: Float[np.ndarray, "frames 133 2"]) -> Float[np.ndarray, "frames 133 2"]:
    """Return `points` mirrored horizontally, with left and right indices swapped."""
    order = np.arange(KEYPOINT_COUNT)
    for left, right in ((1, 2), (3, 4), SHOULDERS, ELBOWS, WRISTS, HANDS):
        order[left], order[right] = order[right].copy(), order[left].copy()
    return points[:, order] * (-1, 1)


def _compute_hand(
    stretch: Float[np.ndarray, "frames 5"], turn: Float[np.ndarray, "frames 1"]
) -> Float[np.ndarray, "frames 21 2"]:
    """Return the wrist and finger joints relative to the palm. Fingers point up at `turn` 0."""
    angles = _FINGER_ANGLES + turn
    directions = np.stack([np.sin(angles), -np.cos(angles)], axis=-1)
    radius = 0.08 + (0.03 + 0.2 * stretch[..., None]) * np.linspace(0, 1, 4)
    fingers = (directions[:, :, None] * radius[..., None]).reshape(-1, 20, 2)
    return np.concatenate([-0.11 * directions[:, 2:3], fingers], axis=1)
