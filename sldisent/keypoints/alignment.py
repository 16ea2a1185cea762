"""Validation of keypoint coordinates against the video: pixels must change where hands move."""

import cv2
import numpy as np
from jaxtyping import Bool, Float

from sldisent.errors import UserError
from sldisent.io.video import Frame, Video
from sldisent.keypoints.body import Body, compute_median, mask_missing_points
from sldisent.keypoints.files import Keypoints
from sldisent.keypoints.wholebody import HANDS, MAX_NORMALISED_COORDINATE, MIN_CONFIDENCE, WRISTS

_MIN_INSIDE_FRACTION = 0.25

_HAND_POINTS = np.r_[HANDS[0], HANDS[1]].reshape(2, -1)[:, ::4].ravel()  # Roots and fingertips.
_PAIR_SECONDS = 0.08
_MIN_PAIR_COUNT = 3
_MAX_PAIR_COUNT = 24
_MIN_SAMPLE_COUNT = 16  # Moving points, summed over the pairs.
_MIN_DISPLACEMENT = 0.04  # Within a pair of frames, as a fraction of the keypoints' spread.
_MASK_SIZE = 128
_MIN_PIXEL_CHANGE = 10  # Of 255, which is above compression noise.
_MIN_AREA_FRACTION = 0.3  # Of the 80th percentile of the changed pixel count.

# A hit rate is the fraction of moving hand points that lie on changed pixels.
_MIN_HIT_RATE = 0.8
_MIN_HIT_RATE_GAIN = 0.25
_DECISIVE_GAIN = 0.55
_HIT_RATE_NOISE = 1.6  # Over the pair count: a search of scales can fit a few pairs by chance.
_HIT_RATE_TOLERANCE = 0.03
_COPY_SCALES = 1.05 ** np.arange(-48, 34)  # The size of a copy of the video: 0.1 to 5 times.
_MAX_ASPECT_CHANGE = 2.0
_SCALE_TOLERANCE = 0.15  # Of the logarithm.
_MIN_GAIN_OVER_SIMILAR = 0.08


class KeypointAligner:
    """Matches one clip's keypoints to the pixels of `video.iterate_frames()`.

    `candidates` holds the keypoints as given and, if the video's pixels are not square, converted
    from stored pixels. Pass the frames `frame_indices` to `add_frame`, then call
    `select_candidate`.
    """

    def __init__(self, keypoints: Keypoints, video: Video) -> None:
        self._size = np.array(video.frame_shape[::-1])
        self.candidates = [keypoints]
        self._pairs = np.empty((0, 2), int)
        if not video.is_keypoint_source:
            ratios = dict.fromkeys([1.0, video.pixel_aspect_ratio])
            self.candidates = _filter_by_bounds(
                [keypoints * np.array([ratio, 1, 1], np.float32) for ratio in ratios], self._size
            )
            self._pairs, self._is_moving = _select_frame_pairs(self.candidates[0], video.fps)
        self.frame_indices: list[int] = np.unique(self._pairs).tolist()
        self._thumbnails: dict[int, np.ndarray] = {}

    def add_frame(self, index: int, frame: Frame) -> None:
        """Keep a thumbnail of `frame` if `index` is in `frame_indices`."""
        if index in self.frame_indices:
            self._thumbnails[index] = cv2.resize(frame, (_MASK_SIZE, _MASK_SIZE))

    def select_candidate(self, *, allow_uniform_scale: bool = False) -> int:
        """Return the index of the candidate that matches the frames.

        Args:
            allow_uniform_scale: Accept keypoints from a copy of the video with the same aspect
                ratio, for a model that is invariant to scale.

        Raises:
            UserError: The keypoints match a resized copy of the video clearly better.
        """
        all_indices = np.arange(len(self.candidates))
        if not len(self._pairs):
            return self._select_central_candidate(all_indices)
        masks = np.stack([self._compute_change_mask(*pair) for pair in self._pairs])
        # In a pair with few changed pixels, the frame is repeated or the keypoints only jitter.
        areas = masks.sum(axis=(1, 2))
        is_informative = areas > _MIN_AREA_FRACTION * np.percentile(areas, 80)
        if is_informative.sum() < _MIN_PAIR_COUNT:
            return self._select_central_candidate(all_indices)
        masks = masks[is_informative]
        pair_indices, point_indices = np.nonzero(self._is_moving[is_informative])
        frame_indices = self._pairs[is_informative][pair_indices].T
        points = np.stack([xy[frame_indices, point_indices, :2] for xy in self.candidates])
        points = points / self._size
        hit_rates = _compute_hit_rates(points, masks, pair_indices)
        index = self._select_central_candidate(
            all_indices[hit_rates >= hit_rates.max() - _HIT_RATE_TOLERANCE]
        )
        _check_scale(points[index], masks, pair_indices, self._size, allow_uniform_scale)
        return index

    def _compute_change_mask(self, first: int, second: int) -> Bool[np.ndarray, "size size"]:
        change = cv2.absdiff(self._thumbnails[first], self._thumbnails[second])
        # The dilation tolerates keypoint noise, and covers the untextured inside of a hand.
        red, green, blue = cv2.split(cv2.dilate(change, np.ones((3, 3), np.uint8)))
        return np.maximum(np.maximum(red, green), blue) >= _MIN_PIXEL_CHANGE

    def _select_central_candidate(self, indices: np.ndarray) -> int:
        """Break a tie between the candidates `indices` by the distance from the frame's centre."""
        if len(indices) == 1:
            return int(indices[0])
        centres = [
            compute_median(Body.from_keypoints(self.candidates[index]).neck[:, 0])
            for index in indices
        ]
        return int(indices[np.abs(np.array(centres) - self._size[0] / 2).argmin()])


def _check_scale(
    points: Float[np.ndarray, "2 samples 2"],
    masks: Bool[np.ndarray, "pairs size size"],
    pair_indices: np.ndarray,
    size: Float[np.ndarray, " 2"],
    allow_uniform_scale: bool,
) -> None:
    """Raise `UserError` if `points` match a resized copy clearly better than a video of `size`."""
    (hit_rate,) = _compute_hit_rates(points[None], masks, pair_indices)
    if len(pair_indices) < _MIN_SAMPLE_COUNT or not _is_clearly_higher(1.0, hit_rate, len(masks)):
        return
    scales, copy_rates = _search_copy_scales(points, masks, pair_indices)
    best_rate = copy_rates.max()
    # A slightly different scale can win by moving points from inside a hand to its edge.
    is_similar = (np.abs(np.log(scales)) < _SCALE_TOLERANCE).all(axis=1)
    if best_rate < copy_rates[is_similar].max() + _MIN_GAIN_OVER_SIMILAR:
        return
    baseline = copy_rates[scales[:, 0] == scales[:, 1]].max() if allow_uniform_scale else hit_rate
    if _is_clearly_higher(best_rate, baseline, len(masks)):
        copy_width, copy_height = size * scales[copy_rates.argmax()]
        raise UserError(
            f"its keypoints are not in pixels of this {size[0]}x{size[1]} video: {hit_rate:.0%} of "
            f"the moving hand points lie on moving pixels, against {best_rate:.0%} for a copy of "
            f"roughly {copy_width:.0f}x{copy_height:.0f}. Scale the coordinates, or extract them "
            "from this video"
        )


def _is_clearly_higher(hit_rate: float, baseline: float, pair_count: int) -> bool:
    """Return whether `hit_rate` exceeds `baseline` by more than a search finds by chance."""
    gain = hit_rate - baseline
    min_gain = _MIN_HIT_RATE_GAIN + _HIT_RATE_NOISE / pair_count
    return bool(gain >= min_gain and (hit_rate >= _MIN_HIT_RATE or gain >= _DECISIVE_GAIN))


def _filter_by_bounds(
    candidates: list[Keypoints], size: Float[np.ndarray, " 2"]
) -> list[Keypoints]:
    """Return the `candidates` that fit a frame of `size` (width, height), or raise `UserError`."""
    points = [candidate[candidate[..., 2] >= MIN_CONFIDENCE][:, :2] for candidate in candidates]
    if not len(points[0]):
        return candidates[:1]
    if np.median(np.abs(points[0])) < MAX_NORMALISED_COORDINATE:
        raise UserError("the keypoints lie between 0 and 1; they must be in the video's pixels")
    fractions = np.array([((xy >= 0) & (xy <= size)).all(axis=-1).mean() for xy in points])
    if fractions.max() < _MIN_INSIDE_FRACTION:
        raise UserError(
            f"the keypoints lie outside the {size[0]}x{size[1]} picture: {fractions.max():.0%} of "
            f"those with confidence >= {MIN_CONFIDENCE} are inside; expected at least "
            f"{_MIN_INSIDE_FRACTION:.0%}. Coordinates must be in pixels of this video"
        )
    return [candidates[index] for index in np.flatnonzero(fractions >= _MIN_INSIDE_FRACTION)]


def _select_frame_pairs(keypoints: Keypoints, fps: float) -> tuple[np.ndarray, np.ndarray]:
    """Select pairs of nearby frames between which a hand moves.

    Returns:
        The frame indices, of shape (pairs, 2), and the moving points, of shape (pairs, 133).
    """
    points = mask_missing_points(keypoints)
    stride = max(1, round(_PAIR_SECONDS * fps))
    confident = points[np.isfinite(points[..., 0])]
    spread = np.linalg.norm(confident.std(axis=0)) if len(confident) else np.inf
    displacements = np.linalg.norm(points[stride:] - points[:-stride], axis=-1)
    # Extractors extrapolate the wrists of hands outside the frame, so they are only a fallback.
    selected = _HAND_POINTS if np.isfinite(displacements[:, _HAND_POINTS]).any() else list(WRISTS)
    is_moving = np.zeros(displacements.shape, bool)
    is_moving[:, selected] = displacements[:, selected] > _MIN_DISPLACEMENT * spread
    starts = np.flatnonzero(is_moving.any(axis=1))
    starts = starts[:: len(starts) // (_MAX_PAIR_COUNT + 1) + 1]
    return np.column_stack([starts, starts + stride]), is_moving[starts]


def _compute_hit_rates(
    points: Float[np.ndarray, "hypotheses 2 samples 2"],
    masks: Bool[np.ndarray, "pairs size size"],
    pair_indices: np.ndarray,
) -> Float[np.ndarray, " hypotheses"]:
    """Return the fraction of `points`, which span 0 to 1, that lie on their pair's mask."""
    cells = np.floor(points * _MASK_SIZE).clip(-1, _MASK_SIZE).astype(np.int32) + 1
    padded = np.pad(masks, ((0, 0), (1, 1), (1, 1)))
    return padded[pair_indices, cells[..., 1], cells[..., 0]].mean(axis=(1, 2))


def _search_copy_scales(
    points: Float[np.ndarray, "2 samples 2"],
    masks: Bool[np.ndarray, "pairs size size"],
    pair_indices: np.ndarray,
) -> tuple[Float[np.ndarray, "copies 2"], Float[np.ndarray, " copies"]]:
    """Return the x and y scales of copies of the video, and the hit rate of `points` for each.

    A copy with another aspect ratio may be stretched, padded or cropped around its centre.
    """
    scales = np.stack(np.meshgrid(_COPY_SCALES, _COPY_SCALES), axis=-1).reshape(-1, 2)
    scales = scales[scales.max(axis=1) <= _MAX_ASPECT_CHANGE * scales.min(axis=1)]
    scales = scales.astype(np.float32)
    centred = points.astype(np.float32) - scales[:, None, None] / 2
    zooms = (scales, scales.min(axis=1, keepdims=True), scales.max(axis=1, keepdims=True))
    rates = [
        _compute_hit_rates(centred / zoom[:, None, None] + 0.5, masks, pair_indices)
        for zoom in zooms
    ]
    return scales, np.max(rates, axis=0)
