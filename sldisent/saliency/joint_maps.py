"""Joint importance as pixel maps, over frames that show the keypoints."""

import cv2
import numpy as np
from jaxtyping import Float, Int, UInt8

from sldisent.io.video import Video
from sldisent.keypoints.body import compute_shoulder_width, mask_missing_points
from sldisent.keypoints.drawing import draw_skeleton
from sldisent.keypoints.files import Keypoints
from sldisent.keypoints.wholebody import ELBOWS, HANDS, SHOULDERS, WRISTS
from sldisent.modalities.skeleton import SKELETON_POINTS

_SIZE = 360
_BACKGROUND_LEVEL = 235
_MARGIN = 0.12  # Around the keypoints on a plain background, as a fraction of the image size.
_HEAD_RADIUS = 0.3  # In shoulder widths.
_LINE_WIDTH = 7  # In pixels.
_BLUR_SIGMA = 1.5
_FINGER_JOINTS = [hand.start + index for hand in HANDS for index in range(1, 21) if index % 4 != 1]
# A joint is drawn as the segment to its parent, or as a dot if it has none.
_PARENTS = dict(zip(ELBOWS + WRISTS, SHOULDERS + ELBOWS, strict=True))
_PARENTS |= {joint: joint - 1 for joint in _FINGER_JOINTS}


def render_joint_maps(
    keypoints: Keypoints,
    importance: Float[np.ndarray, "frames 133"],
    indices: Int[np.ndarray, " time"],
    video: Video | None,
) -> tuple[UInt8[np.ndarray, "time height width 3"], Float[np.ndarray, "time height width"]]:
    """Return the frames `indices` with `keypoints` drawn, and a map of the positive `importance`.

    The background is `video`, in whose pixels `keypoints` are, or plain if `video` is None.
    """
    points = mask_missing_points(keypoints[indices])
    if video is None:
        joints = points[:, SKELETON_POINTS].reshape(-1, 2)
        joints = joints[np.isfinite(joints[:, 0])]
        lower = joints.min(axis=0) if len(joints) else np.zeros(2)
        extent = joints.max(axis=0) - lower if len(joints) else np.zeros(2)
        scale = _SIZE * (1 - 2 * _MARGIN) / (extent.max() or 1)
        points = (points - lower - extent / 2) * scale + _SIZE / 2
        frames = np.full((len(indices), _SIZE, _SIZE, 3), _BACKGROUND_LEVEL, np.uint8)
    else:
        height, width = video.frame_shape
        scale = _SIZE / height
        points = points * scale
        size = (max(1, round(width * scale)), _SIZE)
        frames = np.stack(
            [
                cv2.resize(frame, size, interpolation=cv2.INTER_AREA)
                for _, frame in video.iterate_frames(indices.tolist())
            ]
        )
    points = points.clip(-100 * _SIZE, 100 * _SIZE)  # OpenCV needs 32-bit coordinates.
    head_radius = _HEAD_RADIUS * scale * np.nan_to_num(compute_shoulder_width(keypoints))
    maps = np.zeros(frames.shape[:3], np.float32)
    for index, values in enumerate(importance[indices]):
        draw_skeleton(frames[index], points[index], head_radius)
        _draw_joints(maps[index], points[index], values)
    return frames, maps


def _draw_joints(
    image: Float[np.ndarray, "height width"],
    points: Float[np.ndarray, "133 2"],
    values: Float[np.ndarray, " 133"],
) -> None:
    """Draw the positive `values` onto `image` in place, the largest on top."""
    for joint in np.argsort(values).tolist():
        ends = points[[joint, _PARENTS.get(joint, joint)]]
        if values[joint] > 0 and np.isfinite(ends[0]).all():
            start, end = np.where(np.isnan(ends), ends[0], ends).round().astype(int).tolist()
            cv2.line(image, start, end, float(values[joint]), _LINE_WIDTH)
    image[:] = cv2.GaussianBlur(image, (0, 0), _BLUR_SIGMA)
