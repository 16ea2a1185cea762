"""The targets of `loss.pose`: the hands' keypoints in a cues mosaic, independent of the signer."""

import numpy as np
from jaxtyping import Float

from sldisent.data.views import HAND_TILES
from sldisent.keypoints.body import mask_missing_points
from sldisent.keypoints.wholebody import HANDS
from sldisent.ops.padded_arrays import AnyArray, Scalar, get_namespace

# For each hand, the x and y of its 21 points and of its position. NaN is a missing value.
type HandPoses = Float[AnyArray, "frames 2 22 2"]
POSE_SIZE = 2 * 22 * 2

_UNIT = 0.1  # In sides of a tile. It is about the standard deviation of a coordinate.


def compute_hand_poses(
    keypoints: Float[np.ndarray, "frames 133 3"], boxes: Float[np.ndarray, "frames 4 3"]
) -> HandPoses:
    """Return each hand's points in its own tile, and its position in the upper body's tile."""
    poses = []
    for hand, tile in zip(HANDS, HAND_TILES, strict=True):
        points = mask_missing_points(keypoints[:, hand])
        shape = (points - boxes[:, None, tile, :2]) / boxes[:, None, tile, 2:]
        position = (boxes[:, tile, :2] - boxes[:, 0, :2]) / boxes[:, 0, 2:]
        poses.append(np.hstack([shape, position[:, None]]))
    return (np.stack(poses, axis=1) / _UNIT).astype(np.float32)


def mirror_hand_poses(poses: HandPoses, mirror: Scalar) -> HandPoses:
    """Return the `poses` of the mirrored mosaic if `mirror` is true."""
    return get_namespace(poses).where(mirror, poses[:, ::-1] * np.float32([-1, 1]), poses)
