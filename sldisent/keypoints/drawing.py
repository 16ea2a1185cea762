"""Keypoints drawn as a stick figure. It has no facial landmarks, which could identify a signer."""

import itertools

import cv2
import numpy as np
from jaxtyping import Float, UInt8

from sldisent.keypoints.files import Keypoints
from sldisent.keypoints.wholebody import ELBOWS, FACE, HANDS, MIN_CONFIDENCE, SHOULDERS, WRISTS

_BODY_COLOUR = (110, 118, 129)
_HAND_COLOURS = ((0, 114, 178), (213, 94, 0))  # Blue for the signer's left, orange for the right.
_BACKGROUND_COLOUR = (246, 248, 250)
_ARMS = (WRISTS[0], ELBOWS[0], SHOULDERS[0], SHOULDERS[1], ELBOWS[1], WRISTS[1])
# A hand has its wrist at index 0, and then four points for each finger.
_FINGERS = [(0, *range(base, base + 4)) for base in range(1, 21, 4)]
_KNUCKLES = (5, 9, 13, 17)
_HEAD_RADIUS = 0.3  # In shoulder widths.
_MARGIN = 0.06  # As a fraction of the image size.
_FRACTIONAL_BITS = 4  # OpenCV takes subpixel coordinates in fixed point.


def draw_skeletons(keypoints: Keypoints, size: int) -> UInt8[np.ndarray, "frames size size 3"]:
    """Return an RGB image of `size` pixels for each frame, all cropped to one square.

    The square contains the head, arms and hands of every frame. A keypoint with a confidence
    below `MIN_CONFIDENCE` is omitted, with the segments that end in it.
    """
    images = np.full((len(keypoints), size, size, 3), _BACKGROUND_COLOUR, np.uint8)
    coordinates = np.where(keypoints[..., 2:] >= MIN_CONFIDENCE, keypoints[..., :2], np.nan)
    head_radius = _HEAD_RADIUS * _measure_shoulder_width(coordinates)
    noses = coordinates[:, FACE.start, None]
    extent = np.concatenate(
        [
            coordinates[:, _ARMS],
            *(coordinates[:, hand] for hand in HANDS),
            noses - head_radius,
            noses + head_radius,
        ],
        axis=1,
    )
    extent = extent[np.isfinite(extent).all(axis=-1)]
    if not len(extent):
        return images
    centre = (extent.min(axis=0) + extent.max(axis=0)) / 2
    scale = size * (1 - 2 * _MARGIN) / (np.ptp(extent, axis=0).max() or 1)
    for image, points in zip(images, (coordinates - centre) * scale + size / 2, strict=True):
        draw_skeleton(image, points, head_radius * scale)
    return images


def draw_skeleton(
    image: UInt8[np.ndarray, "height width 3"],
    points: Float[np.ndarray, "133 2"],
    head_radius: float,
) -> None:
    """Draw onto `image` in place. `points` and `head_radius` are in its pixels; NaN is missing."""
    thickness = max(1, round(len(image) / 120))
    is_visible = np.isfinite(points).all(axis=-1)
    fixed_points = np.round(np.nan_to_num(points) * 2**_FRACTIONAL_BITS).astype(int).tolist()

    def draw_chain(indices: list[int], colour: tuple[int, int, int]) -> None:
        for start, end in itertools.pairwise(indices):
            if is_visible[start] and is_visible[end]:
                ends = (fixed_points[start], fixed_points[end])
                cv2.line(image, *ends, colour, thickness, cv2.LINE_AA, _FRACTIONAL_BITS)

    if is_visible[FACE.start]:
        nose = fixed_points[FACE.start]
        radius = round(head_radius * 2**_FRACTIONAL_BITS)
        cv2.circle(image, nose, radius, _BODY_COLOUR, thickness, cv2.LINE_AA, _FRACTIONAL_BITS)
    draw_chain(list(_ARMS), _BODY_COLOUR)
    for wrist, hand, colour in zip(WRISTS, HANDS, _HAND_COLOURS, strict=True):
        draw_chain([wrist, hand.start], _BODY_COLOUR)
        for chain in (*_FINGERS, _KNUCKLES):
            draw_chain([hand.start + index for index in chain], colour)


def _measure_shoulder_width(coordinates: Float[np.ndarray, "frames 133 2"]) -> float:
    """Return the median over the frames with both shoulders, or 0 if there is none."""
    widths = np.linalg.norm(coordinates[:, SHOULDERS[0]] - coordinates[:, SHOULDERS[1]], axis=-1)
    widths = widths[np.isfinite(widths)]
    return float(np.median(widths)) if len(widths) else 0.0
