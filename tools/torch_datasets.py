"""PyTorch datasets for the benchmark: one decodes and augments videos, and one reads a store."""

import functools
from pathlib import Path

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from sldisent.data.store import Store, StoredClips
from sldisent.data.views import CUE_MARGIN, compute_cue_boxes
from sldisent.io.parallel import get_cpu_count
from sldisent.io.video import VideoFile
from sldisent.keypoints.body import Body
from sldisent.keypoints.files import read_keypoints
from sldisent.keypoints.wholebody import HANDS
from sldisent.runs.metadata import Run

_FINGERS = np.column_stack([np.zeros(5, int), np.arange(1, 21).reshape(5, 4)])
_FINGER_WIDTH = 0.1  # In sides of a hand's box.
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])
_GREYSCALE_PROBABILITY = 0.2


def create_loader(dataset: Dataset, batch_size: int, **options: object) -> DataLoader:
    """Return a loader of `dataset` with a persistent worker process for each core."""
    return DataLoader(
        dataset,
        batch_size,
        num_workers=get_cpu_count(),
        persistent_workers=True,
        pin_memory=torch.cuda.is_available(),
        multiprocessing_context="fork",  # Other methods import PyTorch again in each worker.
        **options,
    )


class StoreDataset(Dataset):
    """The frames of each clip in `split` of a store, from sldisent's own preprocessing."""

    def __init__(self, run_path: Path, store_path: Path, split: str) -> None:
        self._modality = Run.open(run_path).modality
        self._store = Store.open(store_path)
        self._split = split

    @functools.cached_property
    def _clips(self) -> StoredClips:
        """The reader has threads, so each worker opens its own after the fork."""
        return self._store.clips(self._split)

    def __len__(self) -> int:
        return len(self._store.split(self._split))

    def __getitem__(self, index: int) -> np.ndarray:
        (example,) = self._modality.preprocess_clip(self._clips[index])
        return self._modality.get_frames(example)


class VideoClip:
    """A video and the geometry of its cues, which is computed once from `keypoint_path`."""

    def __init__(self, video_path: Path, keypoint_path: Path) -> None:
        video = VideoFile(video_path)
        keypoints = read_keypoints(keypoint_path)
        body = Body.from_keypoints(keypoints)
        self.path = video_path
        self.boxes = compute_cue_boxes(keypoints, video.fps, *video.frame_shape)
        self.signing_frames = body.find_signing_frames()
        self.is_left_dominant = bool(body.is_left_dominant())
        self.fingers = np.concatenate([keypoints[:, hand][:, _FINGERS] for hand in HANDS], axis=1)

    def decode_frames(self, indices: list[int]) -> dict[int, np.ndarray]:
        """Return the BGR frames at the ascending `indices`. Other frames are not converted."""
        capture = cv2.VideoCapture(str(self.path), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
        frames = {}
        for index in range(indices[-1] + 1):
            capture.grab()
            if index in indices:
                frames[index] = capture.retrieve()[1]
        return frames

    def mask_background(self, frame: np.ndarray, index: int, strength: float) -> np.ndarray:
        """Scale all pixels of `frame`, which is at `index`, by 1 - `strength`, except the hands."""
        fingers = [x[:, :2].astype(np.int32) for x in self.fingers[index] if x[:, 2].all()]
        thickness = max(1, round(_FINGER_WIDTH * float(self.boxes[index, -1, 2])))
        mask = cv2.polylines(np.zeros(frame.shape[:2], np.uint8), fingers, False, [255], thickness)
        return cv2.copyTo(frame, mask, cv2.convertScaleAbs(frame, alpha=1 - strength))


class VideoDataset(Dataset):
    """Decodes each of `clips` on every access, into the cues mosaic that the flat `config` defines.

    With `training`, it applies the config's time, affine and colour augmentation.
    """

    def __init__(
        self, clips: list[tuple[Path, Path, str]], glosses: list[str], config: dict, training: bool
    ) -> None:
        self._clips = [VideoClip(video, keypoints) for video, keypoints, _ in clips]
        self.labels = [glosses.index(x) if x in glosses else -1 for _, _, x in clips]
        self._config = config
        self._strength = {
            name: config[f"augment.{name}"] if training else 0.0
            for name in ("time", "rotation", "zoom", "shift", "colour")
        }

    def __len__(self) -> int:
        return len(self._clips)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        clip = self._clips[index]
        rng = np.random.default_rng(torch.randint(1 << 31, ()).item())
        indices = self._sample_frame_indices(clip, rng)
        warps = [self._sample_warp(clip.is_left_dominant, rng) for _ in range(4)]
        mosaics = {
            frame_index: self._render_mosaic(clip, frame_index, frame, warps)
            for frame_index, frame in clip.decode_frames(indices).items()
        }
        pixels = cv2.transform(np.vstack([mosaics[x] for x in indices]), self._sample_colours(rng))
        return pixels.reshape(len(indices), -1, *pixels.shape[1:]), self.labels[index]

    def _sample_frame_indices(self, clip: VideoClip, rng: np.random.Generator) -> list[int]:
        frame_count = self._config["data.frames"]
        start, end = self._strength["time"] * rng.uniform(-1, 1, 2)
        fractions = start + (1 + end - start) * (np.arange(frame_count) + 0.5) / frame_count
        first, last = clip.signing_frames
        indices = np.rint(first + fractions * (last - first)).clip(0, len(clip.boxes) - 1)
        return indices.astype(int).tolist()

    def _sample_warp(self, mirror: bool, rng: np.random.Generator) -> np.ndarray:
        """Return an affine map from a tile's pixels to offsets from the centre, in box sides."""
        tile_size = self._config["data.size"] // 2
        angle = np.radians(self._strength["rotation"] * rng.uniform(-1, 1))
        rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        zoom = np.exp(self._strength["zoom"] * (rng.uniform(-1, 1) + rng.uniform(-0.3, 0.3, 2)))
        linear = rotation * zoom * (-1 if mirror else 1, 1) / tile_size
        shift = self._strength["shift"] * rng.uniform(-1, 1, 2)
        centre = np.full(2, (tile_size - 1) / 2)
        return np.column_stack([linear, shift - linear @ centre]) / CUE_MARGIN

    def _render_mosaic(
        self, clip: VideoClip, index: int, frame: np.ndarray, warps: list[np.ndarray]
    ) -> np.ndarray:
        tile_size = self._config["data.size"] // 2
        frame = clip.mask_background(frame, index, self._config["data.spotlight"])
        boxes = clip.boxes[index, [0, 1, 3, 2] if clip.is_left_dominant else [0, 1, 2, 3]]
        tiles = []
        for box, warp in zip(boxes, warps, strict=True):
            if np.isnan(box).any():
                tiles.append(np.zeros((tile_size, tile_size, 3), np.uint8))
                continue
            matrix = warp * box[2]
            matrix[:, 2] += box[:2]
            flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
            tiles.append(cv2.warpAffine(frame, matrix, (tile_size, tile_size), flags=flags))
        return cv2.vconcat([cv2.hconcat(tiles[:2]), cv2.hconcat(tiles[2:])])

    def _sample_colours(self, rng: np.random.Generator) -> np.ndarray:
        """Return a matrix from (b, g, r, 1) to (r, g, b), with the colour jitter."""
        strength = self._strength["colour"]
        hue, _ = cv2.Rodrigues(np.full(3, rng.uniform(-np.pi, np.pi) * strength / 2 / 3**0.5))
        saturation, contrast, brightness = np.exp(strength * rng.uniform(-1, (1, 0.5, 0.5)))
        if strength and rng.random() < _GREYSCALE_PROBABILITY:
            saturation = 0.0
        mixing = (saturation * np.eye(3) + (1 - saturation) * _LUMA_WEIGHTS) @ hue
        offset = np.full(3, 128 * (1 - contrast))
        return brightness * np.column_stack([contrast * mixing[:, ::-1], offset])
