"""Views: the square image that is stored for each frame.

`full` is the entire frame. `cues` is a mosaic, with the hands where a viewer sees them:

    upper body | face
    right hand | left hand
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np
import scipy
from jaxtyping import Float

from sldisent.errors import UserError
from sldisent.io.video import Frame
from sldisent.keypoints.body import Body, Track, check_person_detected
from sldisent.keypoints.files import Keypoints

# Each tile's centre and side in the video's pixels. The centre is NaN where the part is missing.
type Boxes = Float[np.ndarray, "4 3"]
HAND_TILES = (3, 2)  # Left, right.

DEFAULT_SIZES = {"full": 256, "cues": 160}
CUE_MARGIN = 1.25  # A stored cue is this much wider than the model's, as a margin for augmentation.
_CUE_SIDES = np.array([2.2, 1.0, 0.9, 0.9])  # In shoulder widths.
_BODY_SMOOTHING_SECONDS = 0.5
_FACE_SMOOTHING_SECONDS = 0.15
_HAND_SMOOTHING_SECONDS = 0.02
_MAX_HAND_GAP_SECONDS = 0.1


@dataclass(frozen=True)
class View:
    """How frames are rendered and compressed. A run keeps it, so prediction does the same."""

    name: str
    size: int
    jpeg_quality: int = 90

    def __post_init__(self) -> None:
        if self.name not in DEFAULT_SIZES:
            raise UserError(f"the view must be full or cues, not {self.name!r}")
        if not 32 <= self.size <= 1024 or self.size % 2:
            raise UserError(
                f"the stored size must be an even number from 32 to 1024, not {self.size}"
            )

    @property
    def needs_keypoints(self) -> bool:
        """Whether frames are cropped by keypoints."""
        return self.name == "cues"

    def render_frame(self, frame: Frame, boxes: Boxes | None) -> Frame:
        """Return the mosaic of `boxes` in `frame`, or all of `frame` if `boxes` is None."""
        if boxes is None:
            return _resize_square(frame, self.size)
        tiles = [_crop_square(frame, x, y, side, self.size // 2) for x, y, side in boxes.tolist()]
        return cv2.vconcat([cv2.hconcat(tiles[:2]), cv2.hconcat(tiles[2:])])


def compute_cue_boxes(
    keypoints: Keypoints, fps: float, height: int, width: int
) -> Float[np.ndarray, "frames 4 3"]:
    """Return each frame's `Boxes`, sized by the shoulder width and smoothed at `fps`."""
    check_person_detected(keypoints)
    body = Body.from_keypoints(keypoints)
    if np.isnan(body.width):  # No shoulders: the upper body tile is the entire frame.
        shoulder_width = max(height, width) / float(_CUE_SIDES[0])
        chest = np.full((len(keypoints), 2), (width / 2, height / 2))
    else:
        shoulder_width = min(body.width, max(height, width))
        chest = _smooth_track(body.neck, _BODY_SMOOTHING_SECONDS * fps, np.inf)
    face = _smooth_track(body.face, _FACE_SMOOTHING_SECONDS * fps, np.inf)
    left, right = (
        _smooth_track(hand, _HAND_SMOOTHING_SECONDS * fps, _MAX_HAND_GAP_SECONDS * fps)
        for hand in body.hands
    )
    centres = np.stack([chest, face, right, left], axis=1)
    sides = np.broadcast_to(_CUE_SIDES * CUE_MARGIN * shoulder_width, centres.shape[:2])
    return np.dstack([centres, sides]).astype(np.float32)


def _smooth_track(track: Track, sigma: float, max_gap: float) -> Track:
    """Interpolate and smooth `track`. Frames more than `max_gap` from a detection stay NaN."""
    missing = np.isnan(track[:, 0])
    if missing.all():
        return track
    frames = np.arange(len(track))
    interpolated = np.stack(
        [np.interp(frames, frames[~missing], axis) for axis in track[~missing].T], axis=1
    )
    smoothed = scipy.ndimage.gaussian_filter1d(interpolated, sigma, axis=0, mode="nearest")
    gaps = scipy.ndimage.distance_transform_edt(missing)
    return np.where(gaps[:, None] > max_gap, np.nan, smoothed)


def _crop_square(frame: Frame, x: float, y: float, side: float, size: int) -> Frame:
    """Crop `side` pixels around (`x`, `y`), padded with black; all black for a NaN centre."""
    if math.isnan(x + y):
        return np.zeros((size, size, 3), np.uint8)
    pixels = max(1, round(side))
    left = round(x - pixels / 2)
    top = round(y - pixels / 2)
    region = frame[max(top, 0) : max(top + pixels, 0), max(left, 0) : max(left + pixels, 0)]
    if not region.size:
        return np.zeros((size, size, 3), np.uint8)
    if region.shape[:2] != (pixels, pixels):
        above = max(-top, 0)
        before = max(-left, 0)
        below = pixels - above - region.shape[0]
        after = pixels - before - region.shape[1]
        flags = cv2.BORDER_CONSTANT | cv2.BORDER_ISOLATED
        region = cv2.copyMakeBorder(region, above, below, before, after, flags)
    return _resize_square(region, size)


def _resize_square(frame: Frame, size: int) -> Frame:
    is_downscaling = min(frame.shape[:2]) > size
    return cv2.resize(
        frame, (size, size), interpolation=cv2.INTER_AREA if is_downscaling else cv2.INTER_LINEAR
    )
