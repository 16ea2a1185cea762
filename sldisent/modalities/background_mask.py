"""Attenuation of everything but the hands in a cues mosaic.

Clothes and background identify the signer and say nothing of the sign. A small corpus cannot teach
an encoder to ignore them, and the keypoints already tell where the hands are.
"""

import cv2
import numpy as np
from jaxtyping import Float, UInt8

from sldisent.data.views import HAND_TILES
from sldisent.keypoints.body import MIN_HAND_POINTS
from sldisent.keypoints.wholebody import HANDS, MIN_CONFIDENCE

_FINGERS = np.column_stack([np.zeros(5, int), np.arange(1, 21).reshape(5, 4)])  # From the wrist.
# In sides of a hand's box.
_FINGER_WIDTH = 0.1
_HAND_RADIUS = 0.22


def mask_background(
    mosaics: UInt8[np.ndarray, "frames side side 3"],
    keypoints: Float[np.ndarray, "frames 133 3"],
    boxes: Float[np.ndarray, "frames 4 3"],
    strength: float,
) -> UInt8[np.ndarray, "frames side side 3"]:
    """Scale all but the hands by 1 - `strength`. The mask of an undetected hand is a disc."""
    side = mosaics.shape[1]
    tile_size = side // 2
    tile_masks = np.zeros((len(mosaics), 4, tile_size, tile_size), np.uint8)
    for hand, tile in zip(HANDS, HAND_TILES, strict=True):
        confidence = keypoints[:, hand, 2]
        detected = confidence.min(axis=1) > 0
        detected &= (confidence >= MIN_CONFIDENCE).sum(axis=1) >= MIN_HAND_POINTS
        # A disc is a thick line from the centre of the hand's box to itself.
        points = np.where(detected[:, None, None], keypoints[:, hand, :2], boxes[:, None, tile, :2])
        widths = boxes[:, tile, 2] * np.where(detected, _FINGER_WIDTH, 2 * _HAND_RADIUS).astype(
            np.float32
        )
        relative_points = (points[:, None] - boxes[:, :, None, :2]) / boxes[:, :, None, 2:]
        visible_indices = np.nonzero(
            np.abs(relative_points).min(axis=2).max(axis=2) < 1
        )  # Excludes NaN boxes.
        lines = (
            ((relative_points[visible_indices].clip(-4, 4) + 0.5) * tile_size)
            .astype(np.int32)
            .take(_FINGERS, axis=1)
        )
        thicknesses = (
            np.rint(tile_size * widths[visible_indices[0]] / boxes[visible_indices][:, 2])
            .clip(1)
            .astype(int)
        )
        for frame, box, fingers, thickness in zip(
            *visible_indices, lines, thicknesses, strict=True
        ):
            cv2.polylines(tile_masks[frame, box], list(fingers), False, [255], thickness)
    mask = tile_masks.reshape(-1, 2, tile_size, tile_size).swapaxes(1, 2).reshape(-1, side)
    stacked = mosaics.reshape(-1, side, 3)
    attenuated = cv2.convertScaleAbs(stacked, alpha=round(255 * (1 - strength)) / 255)
    return cv2.copyTo(stacked, mask, attenuated).reshape(mosaics.shape)
