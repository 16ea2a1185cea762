"""The frame modality: a fixed number of RGB frames, evenly spaced over the sign."""

import math
from typing import Any, NamedTuple

import cv2
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, Real, UInt8
from ml_collections import ConfigDict

from sldisent.data.clips import Clip
from sldisent.data.views import CUE_MARGIN, View
from sldisent.errors import UserError
from sldisent.keypoints.body import Body
from sldisent.keypoints.reaches import find_frames_between_reaches
from sldisent.modalities.augmentation import (
    create_colours,
    create_warps,
    draw_values,
    is_selected,
    remap_frames,
    transform_colours,
)
from sldisent.modalities.background_mask import mask_background
from sldisent.modalities.base import TEMPORAL_OVERSAMPLING, Modality
from sldisent.modalities.hand_poses import HandPoses, compute_hand_poses, mirror_hand_poses
from sldisent.ops.padded_arrays import AnyArray, Scalar, get_namespace

type Frames = UInt8[np.ndarray, "time size size 3"]  # RGB.

_VALUE_COUNTS = (2, 1, 24, 5)  # The random values for time, mirroring, warps and colour.
_CUE_KEYS = frozenset({"data.trim_rest", "data.mirror_left_handed", "data.spotlight", "loss.pose"})


class PosedFrames(NamedTuple):
    """A training example. `poses` are those of `frames`, or None without `loss.pose`."""

    frames: Frames
    poses: HandPoses | None


class FrameModality(Modality[Frames]):
    """`data.frames` frames of `data.size` pixels in the store's view."""

    config_keys = _CUE_KEYS.union(
        ("data.frames", "data.size", "data.fps", "augment.time", "augment.mirror"),
        ("augment.shift", "augment.zoom", "augment.rotation", "augment.colour"),
    )
    input_names = ("frames",)

    def __init__(self, config: ConfigDict, view: View | None) -> None:
        super().__init__(config, view)
        if config.data.size % 16:
            raise UserError(f"config.data.size must be a multiple of 16, not {config.data.size}")

    @property
    def body_parts(self) -> tuple[str, ...]:
        has_cues = self.view and self.view.needs_keypoints
        return ("face", "shoulders", "hands", "signing hand") if has_cues else ()

    @property
    def inactive_keys(self) -> frozenset[str]:
        return frozenset() if self.requires_keypoints else _CUE_KEYS

    @property
    def has_pose_targets(self) -> bool:
        return self.requires_keypoints and bool(self.config.loss.pose)

    def get_example_spec(self) -> Any:
        data = self.config.data
        return jax.ShapeDtypeStruct((data.frames, data.size, data.size, 3), np.uint8)

    def preprocess_clip(self, clip: Clip, window_count: int = 1) -> list[Frames]:
        fractions = _divide_evenly(self.config.data.frames)
        return [self._read_frames(clip, fractions, training=False).frames]

    def preprocess_training_clip(self, clip: Clip) -> PosedFrames:
        """Return more frames than the network reads, over a longer span and a wider crop."""
        frame_count = self.config.data.frames
        if self.config.augment.time:
            frame_count = math.ceil(TEMPORAL_OVERSAMPLING * frame_count)
        fractions = _divide_evenly(frame_count) * (1 + 2 * self._time_margin) - self._time_margin
        return self._read_frames(clip, fractions, training=True)

    def augment_example(self, example: Any, key: PRNGKeyArray | None) -> Any:
        if key is None:
            return example
        strength = self.config.augment
        time_values, (mirror_value,), warp_values, colour_values = draw_values(key, *_VALUE_COUNTS)
        frames = self._sample_steps(jnp.asarray(example.frames), time_values)
        if self._warps_frames:
            coordinates = self._compute_source_coordinates(
                frames.shape[1],
                self.config.data.size,
                create_warps(strength, warp_values) / self._space_margin,
                is_selected(mirror_value, strength.mirror),
            )
            frames = remap_frames(frames, coordinates)
        if strength.colour:
            frames = transform_colours(frames, create_colours(strength.colour, colour_values))
        return frames

    def sample_pose_targets(self, example: PosedFrames, key: PRNGKeyArray) -> HandPoses:
        """The targets follow the sampling and the mirroring of the frames, but not their warps."""
        time_values, (mirror_value,), *_ = draw_values(key, *_VALUE_COUNTS)
        poses = self._sample_steps(jnp.asarray(example.poses), time_values)
        return mirror_hand_poses(poses, is_selected(mirror_value, self.config.augment.mirror))

    def get_frames(self, example: Frames) -> Frames:
        return example

    def occlude_example(self, example: Frames, mask: Float[Array, "time size size"]) -> Any:
        return occlude_frames(example, mask)

    @property
    def _space_margin(self) -> float:
        """The side of a stored tile, relative to the part that the network reads."""
        return CUE_MARGIN if self.requires_keypoints else 1.0

    @property
    def _time_margin(self) -> float:
        """The fraction of the sign that a training example includes before and after it."""
        is_trimmed = self.requires_keypoints and self.config.data.trim_rest
        return self.config.augment.time if is_trimmed else 0.0

    @property
    def _warps_frames(self) -> bool:
        return any(self.config.augment[key] for key in ("shift", "zoom", "rotation", "mirror"))

    def _sample_steps(self, steps: Array, values: Float[Array, " 2"]) -> Array:
        """Return `data.frames` of a training example's `steps`, over a span that `values` set."""
        if not self.config.augment.time:
            return steps
        start, end = self.config.augment.time * values
        fractions = start + (1 + end - start) * _divide_evenly(self.config.data.frames)
        positions = (fractions + self._time_margin) / (1 + 2 * self._time_margin)
        return steps.take((positions * len(steps)).astype(int), axis=0, mode="clip")

    def _read_frames(
        self, clip: Clip, fractions: Float[np.ndarray, " time"], *, training: bool
    ) -> PosedFrames:
        """Return the frames at `fractions` of the sign. In `training`, a warp needs the margin."""
        assert self.view is not None
        data = self.config.data
        # The full view ignores keypoints, so that its runs predict alike with and without them.
        has_cues = self.requires_keypoints
        if has_cues and data.trim_rest:
            clip = clip.slice_frames(find_frames_between_reaches(clip.keypoints, clip.times))
        clip = clip.resample_frames(data.fps)
        first = 0
        last = len(clip.frames) - 1
        mirror = False
        if has_cues:
            body = Body.from_keypoints(clip.keypoints)
            if data.trim_rest:
                first, last = body.find_signing_frames()
            mirror = data.mirror_left_handed and body.is_left_dominant()

        sample_times = clip.times[first] + fractions * float(clip.times[last] - clip.times[first])
        frame_indices, inverse = np.unique(
            _find_nearest_frames(clip.times, sample_times), return_inverse=True
        )
        frames = [clip.picture(i) for i in frame_indices]
        if has_cues and data.spotlight:
            points = clip.keypoints[frame_indices]
            boxes = clip.boxes[frame_indices]
            frames = list(mask_background(np.stack(frames), points, boxes, data.spotlight))
        side = min(self.view.size, 2 * round(data.size * self._space_margin / 2))
        if side < self.view.size:  # The remapping below does not antialias.
            frames = [cv2.resize(x, (side, side), interpolation=cv2.INTER_AREA) for x in frames]
        keep_margin = training and self._warps_frames
        size, margin = (side, 1.0) if keep_margin else (data.size, self._space_margin)
        if mirror or margin != 1 or size != side:
            warps = np.tile(np.eye(2, 3), (4, 1, 1)) / margin
            coordinates = self._compute_source_coordinates(side, size, warps, mirror)
            frames = [cv2.remap(x, coordinates, None, cv2.INTER_LINEAR) for x in frames]
        poses = None
        if training and self.has_pose_targets:
            indices = frame_indices[inverse]
            poses = compute_hand_poses(clip.keypoints[indices], clip.boxes[indices])
            poses = mirror_hand_poses(poses, mirror)
        return PosedFrames(np.stack([frames[index] for index in inverse]), poses)

    def _compute_source_coordinates(
        self, stored_size: int, size: int, warps: Float[AnyArray, "4 2 3"], mirror: Scalar
    ) -> Float[AnyArray, "size size 2"]:
        """Return each output pixel's x and y in the stored image, clipped to its own tile."""
        xp = get_namespace(warps)
        tiles_per_side = 2 if self.requires_keypoints else 1
        tile_size = size // tiles_per_side
        stored_tile_size = stored_size // tiles_per_side
        axis = (2 * np.arange(tile_size) + 1) / tile_size - 1
        x = xp.where(mirror, -axis, axis)[None, :, None]
        y = axis[:, None, None]

        def compute_tile(row: int, column: int) -> AnyArray:
            warp = warps[row * tiles_per_side + column]
            positions = x * warp[:, 0] + y * warp[:, 1] + warp[:, 2]
            pixels = (positions + 1) * stored_tile_size / 2 - 0.5
            # Mirroring swaps the hands, which are in the second row.
            source_column = xp.where(mirror, 1 - column, column) if row == 1 else column
            corner = stored_tile_size * xp.array([source_column, row])
            return pixels.clip(0, stored_tile_size - 1) + corner

        tiles = range(tiles_per_side)
        rows = [xp.hstack([compute_tile(row, column) for column in tiles]) for row in tiles]
        return xp.vstack(rows).astype(np.float32)


def occlude_frames(
    frames: Real[np.ndarray | Array, "time size size 3"], mask: Float[Array, "time size size"]
) -> Float[Array, "time size size 3"]:
    """Blend the mean colour of `frames` into them, in proportion to `mask`."""
    pixels = jnp.asarray(frames, jnp.float32)
    return pixels + mask[..., None] * (pixels.mean(axis=(0, 1, 2)) - pixels)


def _divide_evenly(count: int) -> Float[np.ndarray, " count"]:
    """Return the midpoints of `count` equal parts of the interval from 0 to 1."""
    return (np.arange(count) + 0.5) / count


def _find_nearest_frames(
    times: Float[np.ndarray, " frames"], sample_times: Float[np.ndarray, " time"]
) -> Int[np.ndarray, " time"]:
    """Return the index in `times` that is nearest to each of `sample_times`."""
    return np.searchsorted((times[:-1] + times[1:]) / 2, sample_times)
