"""The per-frame features that the skeleton backbone computes from one clip's `Gesture`."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sldisent.keypoints.wholebody import ELBOWS, NOSE, WRISTS
from sldisent.modalities.skeleton_augmentation import Gesture

_END_JOINTS = np.array([0, 4, 8, 12, 20])  # The wrist and four fingertips.
_PARENT_JOINTS = np.array([0 if joint % 4 == 1 else joint - 1 for joint in range(1, 21)])
_DISTANCE_JOINTS = np.array([0, 4, 8, 12, 16, 20, 5, 17, 6, 10])
_PAIR_STARTS, _PAIR_ENDS = _DISTANCE_JOINTS[np.array(np.triu_indices(len(_DISTANCE_JOINTS), 1))]
_MAX_DEPTH = 1.6  # In shoulder widths. Lower positions are rest poses, which identify the signer.


def compute_handshape_features(gesture: Gesture) -> Float[Array, "time 2 features"]:
    """Return each hand's joints, velocities, bones and distances, as a right hand of unit size."""
    visibility = jnp.minimum(1, 2 * gesture.presence)
    size = jnp.sqrt(jnp.square(gesture.shapes).sum(axis=-1).mean(axis=-1, keepdims=True))
    # Average with the clip's mean size, so that a fist stays smaller than an open hand.
    mean_size = (size * visibility).sum(axis=0) / (visibility.sum(axis=0) + 1e-3)
    size = (size + mean_size) / 2 + 1e-3
    joints = gesture.shapes / size[..., None] * np.array([[[-1, 1]], [[1, 1]]], np.float32)
    bones = _squash_vectors(joints[:, :, 1:] - joints[:, :, _PARENT_JOINTS], 0.1)
    distances = _compute_norm(joints[:, :, _PAIR_STARTS] - joints[:, :, _PAIR_ENDS]) - 1.3
    parts = (joints, 2 * _compute_velocity(joints), 1.5 * bones, 1.5 * distances, gesture.presence)
    return visibility * jnp.concatenate([x.reshape(len(x), 2, -1) for x in parts], axis=-1)


def compute_position_features(gesture: Gesture) -> Float[Array, "time features"]:
    """Return arm and fingertip positions, offsets to the nose and other hand, and velocities."""
    body = gesture.body
    ends = gesture.palms + gesture.shapes[:, :, _END_JOINTS]
    ends = jnp.where(gesture.presence[..., None] > 0.25, ends, body[:, np.array(WRISTS), None])
    ends = ends.at[..., 1].min(_MAX_DEPTH)
    left = ends[:, 0]
    right = ends[:, 1]
    parts = (
        body[:, np.r_[NOSE, ELBOWS, WRISTS]].clip(-_MAX_DEPTH, _MAX_DEPTH),
        2 * ends,
        3 * _squash_vectors(ends - body[:, NOSE, None, None], 0.4),
        3 * _squash_vectors(left - right, 0.4),
        3 * jnp.exp(-4 * _compute_norm(left[:, None] - right[:, :, None])),
        2 * _squash_vectors(_compute_velocity(ends), 0.1),
    )
    return jnp.concatenate([x.reshape(len(x), -1) for x in parts], axis=-1)


def _compute_velocity(coordinates: Array) -> Array:
    """Return the change of `coordinates` per sixteenth of the sign."""
    return jnp.asarray(jnp.gradient(coordinates, axis=0)) * len(coordinates) / 16


def _compute_norm(vectors: Array) -> Array:
    return jnp.sqrt(jnp.square(vectors).sum(axis=-1) + 1e-8)


def _squash_vectors(vectors: Array, knee: float) -> Array:
    """Saturate the length of `vectors` above `knee`, so that short ones are better resolved."""
    return vectors / (knee + _compute_norm(vectors)[..., None])
