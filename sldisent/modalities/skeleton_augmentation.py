"""Resampling and augmentation of one skeleton, on the device."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from ml_collections import ConfigDict

from sldisent.modalities.augmentation import draw_values

SKELETON_STEPS = 48
SKELETON_MARGIN = 0.25  # A fraction of the sign's length, included before and after it.
# In int32, since JAX caches a constant's conversion and `export` traces it with 64-bit types too.
_MIRROR_ORDER = np.r_[0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 32:53, 11:32].astype(np.int32)
_PALM_JOINTS = np.array([0, 5, 9, 13, 17])
_MAX_GAP_FRACTION = 0.7  # Of the clip.


class Gesture(NamedTuple):
    """Hands are (left, right). `presence` is 1 if detected, 0.5 if interpolated and 0 if absent."""

    body: Float[Array, "time 11 2"]
    palms: Float[Array, "time 2 1 2"]
    shapes: Float[Array, "time 2 21 2"]  # Relative to the palms.
    presence: Float[Array, "time 2 1"]


class _Transform(NamedTuple):
    """The random values of an affine transform, each from -1 to 1."""

    angle: Float[Array, "*batch"]
    distortion: Float[Array, "*batch 4"]  # Stretch in x and y, shear and tilt.
    shift: Float[Array, "*batch 2"]


class _RandomValues(NamedTuple):
    """The random values for one skeleton, each from -1 to 1. Zeros change nothing."""

    time_warp: Float[Array, " 2"]
    time_bounds: Float[Array, " 2"]
    camera: _Transform
    mirror: Float[Array, ""]
    hands: _Transform  # One for each hand.
    gaps: Float[Array, "2 3"]  # For each hand: the centre, the length, and whether there is one.


def mirror_skeleton(points: Any) -> Any:
    """Reflect the `points` of a `Skeleton` horizontally, and swap left and right."""
    return points[..., _MIRROR_ORDER, :] * np.array([-1, 1, 1], np.float32)


def sample_gesture(
    points: Float[Array, "steps 53 3"],
    frame_count: int,
    strength: ConfigDict,
    key: PRNGKeyArray | None,
) -> Gesture:
    """Resample `points` to `frame_count` frames, augmented by `strength` (`config.augment`).

    Without `key`, the frames are evenly spaced and not augmented.
    """
    values = _draw_random_values(key)
    points = _resample_points(points, frame_count, strength.time, values)
    if key is not None:
        points = jnp.where(values.mirror > 1 - 2 * strength.mirror, mirror_skeleton(points), points)

    coordinates = _warp_points(points[..., :2], strength.rotation, strength.zoom, values.camera)
    coordinates += strength.shift * values.camera.shift
    hands = coordinates[:, 11:].reshape(frame_count, 2, 21, 2)
    palms = hands[:, :, _PALM_JOINTS].mean(axis=2, keepdims=True)
    gesture = Gesture(coordinates[:, :11], palms, hands - palms, points[:, 11::21, 2:])
    return gesture if key is None else _augment_hands(gesture, strength, values)


def _draw_random_values(key: PRNGKeyArray | None) -> _RandomValues:
    values = jnp.zeros(48) if key is None else draw_values(key, 48)[0]
    time_warp, time_bounds, camera, mirror, hands = jnp.split(values, [2, 4, 12, 14])
    hands = hands.reshape(2, -1)

    def create_transform(row: Array) -> _Transform:
        return _Transform(angle=row[..., 0], distortion=row[..., 1:5], shift=row[..., 5:7])

    return _RandomValues(
        time_warp=time_warp,
        time_bounds=time_bounds,
        camera=create_transform(camera),
        mirror=mirror[0],
        hands=create_transform(hands),
        gaps=hands[:, 7:10],
    )


def _resample_points(
    points: Float[Array, "steps 53 3"], frame_count: int, strength: float, values: _RandomValues
) -> Float[Array, "time 53 3"]:
    times = (np.arange(frame_count) + 0.5) / frame_count
    slow_wave, fast_wave = values.time_warp
    warp = slow_wave * np.sin(np.pi * times) + 0.4 * fast_wave * np.sin(2 * np.pi * times)
    start = strength * values.time_bounds[0]
    end = 1 + strength * values.time_bounds[1]
    sample_times = start + (end - start) * (times + strength * warp)
    fractions = ((sample_times + SKELETON_MARGIN) / (1 + 2 * SKELETON_MARGIN)).clip(0, 1)
    positions = fractions * (SKELETON_STEPS - 1)
    weights = jnp.maximum(0, 1 - jnp.abs(positions[:, None] - np.arange(SKELETON_STEPS)))
    return jnp.tensordot(weights, jnp.asarray(points, jnp.float32), 1)


def _augment_hands(gesture: Gesture, strength: ConfigDict, values: _RandomValues) -> Gesture:
    """Transform each hand independently, and simulate intervals in which it is not detected."""
    body, palms, shapes, presence = gesture
    shapes = jax.vmap(_warp_points, (1, None, None, 0), 1)(
        shapes, strength.rotation * 2 / 3, strength.zoom / 2, values.hands
    )
    palms += strength.shift * values.hands.shift[:, None]

    centre, length, uniform = (values.gaps.T + 1) / 2
    radius = length * (_MAX_GAP_FRACTION / 2)
    times = np.arange(len(body))[:, None] / len(body)
    is_missing = ((jnp.abs(times - centre) < radius) & (uniform < strength.hide))[..., None]
    edge_index = (len(body) * (centre + jnp.where(centre < 0.5, radius, -radius))).astype(int)
    shapes = jnp.where(is_missing[..., None], shapes[edge_index, np.arange(2)], shapes)
    presence = jnp.where(is_missing, jnp.minimum(presence, 0.5), presence)
    is_ever_detected = uniform >= strength.hide / 3
    return Gesture(body, palms, shapes, jnp.where(is_ever_detected[:, None], presence, 0))


def _warp_points(
    coordinates: Float[Array, "*points 2"], degrees: float, zoom: float, transform: _Transform
) -> Float[Array, "*points 2"]:
    """Rotate, stretch and shear `coordinates`, to simulate another camera angle."""
    angle = jnp.radians(degrees) * transform.angle
    x_stretch, y_stretch, shear, tilt = zoom * transform.distortion
    rotation = jnp.array([[jnp.cos(angle), -jnp.sin(angle)], [jnp.sin(angle), jnp.cos(angle)]])
    matrix = rotation @ jnp.array([[jnp.exp(x_stretch), shear], [tilt / 2, jnp.exp(y_stretch)]])
    return coordinates[..., :1] * matrix[0] + coordinates[..., 1:] * matrix[1]
