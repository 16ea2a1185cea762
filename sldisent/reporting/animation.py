"""A clip as a sprite sheet, which the report animates with CSS."""

import base64
from typing import NamedTuple

import cv2
import numpy as np

from sldisent.data.clips import Clip
from sldisent.keypoints.body import Body
from sldisent.keypoints.drawing import draw_skeletons
from sldisent.keypoints.wholebody import MIN_CONFIDENCE
from sldisent.modalities.base import correct_clip_laterality

FRAME_COUNT = 16
_VIDEO_FRAME_SIZE = 128
_SKELETON_SIZE = 192
_QUALITY = 60
_QUALITY_FLAGS = {"jpeg": cv2.IMWRITE_JPEG_QUALITY, "webp": cv2.IMWRITE_WEBP_QUALITY}
_MIN_DURATION_SECONDS = 1.0


class Animation(NamedTuple):
    """`url` is a data URL of `FRAME_COUNT` square frames in a row; `duration` is in seconds."""

    url: str
    duration: float


def render_animation(clip: Clip, show_frames: bool) -> Animation | None:
    """Return the sign in `clip` as skeletons, or as video frames if `show_frames` and it has any.

    The result is None if it would consist of skeletons and `clip` has no keypoints.
    """
    keypoints = correct_clip_laterality(clip).keypoints
    first_index, last_index = Body.from_keypoints(keypoints).find_signing_frames()
    indices = np.linspace(first_index, last_index, FRAME_COUNT).round().astype(int)
    if show_frames and clip.has_frames:
        size = (_VIDEO_FRAME_SIZE, _VIDEO_FRAME_SIZE)
        images = [
            cv2.resize(clip.picture(index), size, interpolation=cv2.INTER_AREA) for index in indices
        ]
        image_format = "jpeg"
    elif (keypoints[indices, :, 2] >= MIN_CONFIDENCE).any():
        images = list(draw_skeletons(keypoints[indices], _SKELETON_SIZE))
        image_format = "webp"
    else:
        return None
    sheet = np.hstack(images)[..., ::-1]
    _, content = cv2.imencode(f".{image_format}", sheet, [_QUALITY_FLAGS[image_format], _QUALITY])
    return Animation(
        f"data:image/{image_format};base64,{base64.b64encode(content.tobytes()).decode()}",
        max(_MIN_DURATION_SECONDS, float(clip.times[last_index] - clip.times[first_index])),
    )
