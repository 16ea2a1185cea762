"""The window modality: consecutive frames and keypoints, preprocessed as in VKNet's release."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, Real, UInt8
from ml_collections import ConfigDict

from sldisent.data.clips import Clip, read_timed_keypoints
from sldisent.data.resampling import resample_frame_indices
from sldisent.data.store import Store
from sldisent.data.views import View
from sldisent.errors import UserError
from sldisent.io.video import Video
from sldisent.keypoints.files import Keypoints
from sldisent.modalities.augmentation import (
    create_box,
    create_colours,
    draw_values,
    is_selected,
    remap_frames,
    select_integer,
    transform_colours,
)
from sldisent.modalities.base import TEMPORAL_OVERSAMPLING, Modality, correct_clip_laterality
from sldisent.modalities.frames import occlude_frames

GRID = 256  # Keypoints are in pixels of a square frame of this size.
# COCO-WholeBody indices in VKNet's channel order: hands, mouth, upper body.
VKNET_POINTS = np.r_[91:133, 71:90:2, 0:11]
_FULL_FRAME_BOX = np.array([0, 0, GRID, GRID], np.int32)
_COLOUR_JITTER_PROBABILITY = 0.3
_MAX_CROP_OVERSAMPLING = 2  # Pixels in a training example for each pixel of the input, per axis.


class Window(NamedTuple):
    """Consecutive frames of a clip, with their keypoints."""

    frames: Real[np.ndarray | Array, "time size size 3"]  # RGB from 0 to 255.
    points: Float[np.ndarray | Array, "time 63 3"]  # x and y on the grid; 1, or 0 to hide it.
    crop: Int[np.ndarray, " 4"]  # Top, left, height and width of `frames` on the grid.
    offset: Int[np.ndarray, ""]  # Where the short streams' half of the window starts.


class TrainingWindow(NamedTuple):
    """The frames and points from which training samples a `Window`."""

    frames: UInt8[np.ndarray | Array, "extended_time side side 3"]
    points: Float[np.ndarray | Array, "extended_time 63 3"]
    start_range: Int[np.ndarray | Array, " 2"]  # The first and the last possible start.


class WindowModality(Modality[Window]):
    """A `Window` of `data.frames` full frames of `data.size` pixels."""

    config_keys = frozenset().union(
        ("model.streams", "data.frames", "data.size", "data.fps"),
        ("augment.window", "augment.crop", "augment.colour"),
    )
    input_names = ("frames", "points", "crop", "offset")
    prepare_options = "--view full --extractor mediapipe"
    uses_confidence = False
    window_counts = (1, 3)

    def __init__(self, config: ConfigDict, view: View | None) -> None:
        super().__init__(config, view)
        if config.data.size % 32 or config.data.size < 64 or config.data.frames % 16:
            raise UserError(
                "VKNet needs a config.data.size that is a multiple of 32 from 64 up, and "
                "config.data.frames in multiples of 16"
            )

    @property
    def body_parts(self) -> tuple[str, ...]:
        if self.config.model.streams == "rgb":
            return ()
        return ("nose", "mouth", "shoulders", "arms", "hands", "signing hand")

    def check_store(self, store: Store) -> None:
        super().check_store(store)
        if store.view.name != "full":
            raise UserError(
                f"{store.path}: has the {store.view.name} view, and VKNet needs whole frames; "
                f"prepare the corpus with {self.prepare_options}"
            )

    def get_example_spec(self) -> Window:
        data = self.config.data
        create_spec: Any = jax.ShapeDtypeStruct
        return Window(
            frames=create_spec((data.frames, data.size, data.size, 3), np.float32),
            points=create_spec((data.frames, len(VKNET_POINTS), 3), np.float32),
            crop=create_spec((4,), np.int32),
            offset=create_spec((), np.int32),
        )

    def preprocess_clip(self, clip: Clip, window_count: int = 1) -> list[Window]:
        clip = correct_clip_laterality(clip)
        return build_evaluation_windows(clip, self.config.data, window_count)

    def preprocess_video(
        self, video: Video, keypoints: Keypoints | None, window_count: int = 1
    ) -> list[Window]:
        if self.view:
            return super().preprocess_video(video, keypoints, window_count)
        clip = ExactClip.from_video(video, keypoints, self.config.data, window_count)
        return build_evaluation_windows(clip, self.config.data, window_count)

    def preprocess_training_clip(self, clip: Clip) -> TrainingWindow:
        """Return the central window of `clip`, extended on both sides if `augment.window`."""
        data = self.config.data
        strength = self.config.augment
        clip = correct_clip_laterality(clip)
        frames = resample_frame_indices(clip.times, data.fps)
        excess_count = len(frames) - data.frames
        centre = int(excess_count / 2)
        margin = int(data.frames * (TEMPORAL_OVERSAMPLING - 1) / 2) if strength.window else 0
        first = centre - margin
        # A window may start anywhere within a longer clip, and contains all of a shorter one.
        starts = np.array([min(0, excess_count + 1), max(0, excess_count - 1)])
        indices = frames.take(first + np.arange(data.frames + 2 * margin), mode="clip")
        size = data.size
        if strength.crop and self.view:
            size = min(self.view.size, _MAX_CROP_OVERSAMPLING * size)
        window = _build_window(clip, indices, size, np.uint8)
        start_range = (starts - first).clip(0, 2 * margin).astype(np.int32)
        return TrainingWindow(window.frames, window.points, start_range)

    def augment_example(self, example: Any, key: PRNGKeyArray | None) -> Window:
        if key is None:
            return example
        frame_count = self.config.data.frames
        strength = self.config.augment
        values, box_values, colour_values = draw_values(key, 3, 4, 5)
        start_value, offset_value, jitter_value = values
        low, high = example.start_range
        start = low + select_integer(start_value, high - low + 1)
        frames, points = (
            lax.dynamic_slice_in_dim(x, start, frame_count)
            for x in (example.frames, example.points)
        )
        offset: Any = jnp.int32(frame_count // 4)
        if strength.window:
            offset = select_integer(offset_value, frame_count // 2 + 1)
        box: Any = jnp.asarray(_FULL_FRAME_BOX)
        if strength.crop:
            box = create_box(strength.crop, GRID, box_values)
            frames = _crop_frames(frames, box, self.config.data.size)
        if strength.colour:
            is_jittered = is_selected(jitter_value, _COLOUR_JITTER_PROBABILITY)
            colours = create_colours(strength.colour, colour_values)
            frames = transform_colours(frames, jnp.where(is_jittered, colours, np.eye(3, 4)))
        return Window(frames, points, box, offset)

    def get_frames(self, example: Window) -> UInt8[np.ndarray, "time size size 3"]:
        return np.rint(example.frames).astype(np.uint8)

    def occlude_example(self, example: Window, mask: Float[Array, "time size size"]) -> Window:
        points = jnp.asarray(example.points)
        x, y = jnp.moveaxis(jnp.floor(points[..., :2] * mask.shape[-1] / GRID).astype(int), -1, 0)
        coverage = mask.at[jnp.arange(len(mask))[:, None], y, x].get(
            mode="fill", fill_value=0, wrap_negative_indices=False
        )
        coverage = jnp.where(
            points[..., :2].any(axis=-1), coverage, 0
        )  # A missing point is (0, 0).
        return example._replace(
            frames=occlude_frames(example.frames, mask),
            points=points.at[..., 2].multiply(1 - coverage),
        )


@dataclass(frozen=True)
class ExactClip:
    """Like a `Clip`, but uncompressed, and with only the frames that its windows contain."""

    images: dict[int, Float[np.ndarray, "size size 3"]]
    times: Float[np.ndarray, " frames"]
    keypoints: Keypoints
    height: int
    width: int

    @classmethod
    def from_video(
        cls, video: Video, keypoints: Keypoints | None, data: ConfigDict, window_count: int
    ) -> "ExactClip":
        """Decode only the frames of `video` that are in its `window_count` windows."""
        times, keypoints = read_timed_keypoints(video, keypoints)
        indices = np.unique(compute_window_indices(times, data, window_count)).tolist()
        images = {}
        for index, (_, frame) in zip(indices, video.iterate_frames(indices), strict=True):
            images[index] = _resize_image(frame.astype(np.float32), data.size)
        return cls(images, times, keypoints, frame.shape[0], frame.shape[1])

    def picture(self, index: int) -> Float[np.ndarray, "size size 3"]:
        """Return frame `index` at the model's size."""
        return self.images[index]


def _resize_image(image: np.ndarray, size: int) -> np.ndarray:
    """Resize `image` bilinearly, with half-pixel centres and no antialiasing."""
    return cv2.resize(image, (size, size), interpolation=cv2.INTER_LINEAR)


def compute_window_indices(
    times: Float[np.ndarray, " frames"], data: ConfigDict, window_count: int
) -> Int[np.ndarray, "count time"]:
    """Return the frame indices of the central window, or of the first, central and last."""
    frames = resample_frame_indices(times, data.fps)
    excess_count = len(frames) - data.frames
    starts = np.array(
        [int(excess_count / 2)] if window_count == 1 else [0, int(excess_count / 2), excess_count]
    )
    return frames.take(starts[:, None] + np.arange(data.frames), mode="clip")


def build_evaluation_windows(
    clip: Clip | ExactClip, data: ConfigDict, window_count: int
) -> list[Window]:
    """Return the `window_count` evaluation windows of `clip`: 1 or 3."""
    return [
        _build_window(clip, frames, data.size, np.float32)
        for frames in compute_window_indices(clip.times, data, window_count)
    ]


def _crop_frames(
    frames: UInt8[Array, "time side side 3"], box: Int[Array, " 4"], size: int
) -> UInt8[Array, "time size size 3"]:
    """Resize the part `box` of `frames`, which span the grid, to `size` pixels."""
    side = frames.shape[1]
    fractions = (np.arange(size)[:, None] + 0.5) / size
    y, x = ((box[:2] + box[2:] * fractions) * (side / GRID) - 0.5).clip(0, side - 1).T
    return remap_frames(frames, jnp.dstack(jnp.meshgrid(x, y)))


def _build_window(
    clip: Clip | ExactClip, frames: Int[np.ndarray, " time"], size: int, dtype: type
) -> Window:
    unique_indices, inverse = np.unique(frames, return_inverse=True)
    images = np.stack(
        [_resize_image(clip.picture(index).astype(dtype), size) for index in unique_indices]
    )
    points = clip.keypoints[frames][:, VKNET_POINTS] * np.array(
        [GRID / clip.width, GRID / clip.height, 1], np.float32
    )
    # The release ignores confidence. Its extractor omits no single point, but writes zeros for a
    # frame without a person, so such a frame keeps its heatmaps at the origin.
    is_empty_frame = ~points.any(axis=(1, 2))
    points[..., 2] = (points[..., 2] > 0) | is_empty_frame[:, None]
    return Window(images[inverse], points, _FULL_FRAME_BOX, np.array(len(frames) // 4, np.int32))
