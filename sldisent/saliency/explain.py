"""`explain`: one video's importance maps, from one run or several."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from sldisent.data.clips import read_timed_keypoints
from sldisent.errors import UserError, format_truncated_list
from sldisent.inference.inputs import open_recording
from sldisent.inference.recognizer import Recognizer, load
from sldisent.io.documents import check_new_file
from sldisent.io.video import DEFAULT_FPS, Video
from sldisent.keypoints.files import Keypoints
from sldisent.keypoints.lookup import create_keypoint_finder
from sldisent.keypoints.recording import KeypointRecording
from sldisent.modalities.base import Examples
from sldisent.modalities.skeleton import compute_skeleton
from sldisent.saliency.joint_maps import render_joint_maps
from sldisent.saliency.joints import (
    CELL_SHAPE,
    compute_cell_importance,
    expand_cells,
    find_sign_frames,
    map_cells_to_clip,
)
from sldisent.saliency.occlusion import Occluder
from sldisent.saliency.rendering import (
    SHEET_FORMATS,
    VIDEO_FORMATS,
    Explanation,
    write_explanations,
)
from sldisent.saliency.scores import compute_scores
from sldisent.saliency.tubes import sample_random_map

_MAX_DRAWN_FRAMES = 64
_RANDOM_CELL_MAP_COUNT = 8


def explain(
    run: str | PathLike,
    video: str | PathLike | np.ndarray,
    keypoints: str | PathLike | np.ndarray | None = None,
    *,
    out: str | PathLike | None = None,
    head: str | None = None,
    label: str | None = None,
    compare: Sequence[str | PathLike] = (),
    fast: bool = False,
    checkpoint: str = "best",
    fps: float = DEFAULT_FPS,
) -> list[Explanation]:
    """Find what in a video supports a label. Returns one explanation for each run.

    Args:
        run: A run directory.
        video: A file or an array, as for `Recognizer.predict`. For skeleton runs, it may hold
            keypoints, which are then drawn on a plain background.
        keypoints: As for `Recognizer.predict`, or a directory of files named like the videos.
        out: A new .webm or .mp4 file for a video, or a .png or .jpg file for a contact sheet.
        head: By default, the run's first.
        label: By default, the one that each run finds likeliest.
        compare: More runs, shown beside the first.
        fast: Estimate from one gradient, or for a skeleton run from fewer predictions.
        checkpoint: "best" or "latest".
        fps: The frame rate of an array, or of a keypoint file that states none.
    """
    if out is not None:
        _check_new_file(Path(out))
    if isinstance(video, str | PathLike) and isinstance(keypoints, str | PathLike):
        keypoints = create_keypoint_finder(Path(keypoints), [Path(video)])(Path(video))
    recognizers = [load(path, checkpoint) for path in (run, *compare)]
    head = head or recognizers[0].run.config.model.heads[0]
    for recognizer in recognizers:  # Before any of the slow work.
        _check_target(recognizer, head, label)
    source = open_recording(video, fps, extracts=keypoints is None)
    readers = [x for x in recognizers if x.run.modality.requires_keypoints]
    points = readers[0].load_keypoints(source, keypoints) if readers else None
    if keypoints is None and not isinstance(source, KeypointRecording):
        keypoints = points  # All runs share one extraction.
    clips = [recognizer.read_examples(source, keypoints) for recognizer in recognizers]

    # Scoring pixels takes 64 more predictions, so it is done only beside a skeleton run's scores.
    score_pixels = not fast and not all(x.run.modality.requires_frames for x in recognizers)
    explanations = []
    for recognizer, (inputs,) in zip(recognizers, clips, strict=True):
        explainer = _Explainer(recognizer, head, label, inputs)
        if recognizer.run.modality.requires_frames:
            explanations.append(explainer.explain_pixels(source, fast=fast, score=score_pixels))
        else:
            explanations.append(explainer.explain_joints(source, points, fast=fast))
    if out is not None:
        write_explanations(Path(out), explanations)
    return explanations


class _Explainer:
    """Explains `label` of `head`, or the likeliest label if None, for the example `inputs`."""

    def __init__(
        self, recognizer: Recognizer, head: str, label: str | None, inputs: Examples
    ) -> None:
        self._run = recognizer.run
        self._classifier = recognizer.classifier
        self._occluder = Occluder(recognizer, head)
        self._head = head
        self._inputs = inputs
        self._target = None if label is None else self._run.vocabularies[head].index(label)

    def explain_pixels(self, video: Video, *, fast: bool, score: bool) -> Explanation:
        result = self._occluder.compute_importance(self._inputs, self._target, fast=fast)
        height, width = video.frame_shape
        view = self._run.view
        explanation = self._create_explanation(
            result.target,
            result.probabilities,
            frames=self._run.modality.get_frames(self._inputs),
            importance=result.importance,
            aspect=1 if view and view.name == "cues" else width / height,
        )
        if not score:
            return explanation
        predict = functools.partial(self._predict_masked, result.target)
        random_map = sample_random_map(result.importance.shape, np.random.default_rng(0))
        return replace(
            explanation,
            scores=compute_scores(predict, [result.importance]),
            random_scores=compute_scores(predict, [random_map]),
        )

    def explain_joints(
        self, video: Video, keypoints: Keypoints | None, *, fast: bool
    ) -> Explanation:
        background = None if isinstance(video, KeypointRecording) else video
        try:
            times, points = read_timed_keypoints(video, keypoints)
        except UserError:  # The keypoints are from a resized copy, so they would miss the signer.
            times, points = read_timed_keypoints(video, keypoints, allow_uniform_scale=True)
            background = None
        _, source = compute_skeleton(points, times, self._run.config.data)
        (probabilities,) = self._occluder.compute_masked_probabilities(
            self._inputs, expand_cells(np.zeros((1, *CELL_SHAPE)))
        )
        target = int(probabilities.argmax()) if self._target is None else self._target
        cells = compute_cell_importance(self._occluder, self._inputs, target, fast=fast)
        joint_importance = map_cells_to_clip(cells, source, len(points))
        sign = find_sign_frames(source)
        indices = np.array(sign[:: math.ceil(len(sign) / _MAX_DRAWN_FRAMES)])
        frames, importance = render_joint_maps(points, joint_importance, indices, background)

        def predict(masks: np.ndarray) -> np.ndarray:
            return self._predict_masked(target, expand_cells(masks))

        random_maps = np.random.default_rng(1).random((_RANDOM_CELL_MAP_COUNT, *CELL_SHAPE))
        return self._create_explanation(
            target,
            probabilities,
            frames=frames,
            importance=importance,
            aspect=frames.shape[2] / frames.shape[1],
            joint_importance=joint_importance,
            scores=compute_scores(predict, [cells]),
            random_scores=compute_scores(predict, list(random_maps)),
        )

    def _predict_masked(self, target: int, masks: np.ndarray) -> np.ndarray:
        probabilities = self._occluder.compute_masked_probabilities(self._inputs, masks)
        return self._classifier.calibrate_probabilities(self._head, probabilities)[:, target]

    def _create_explanation(
        self, target: int, probabilities: np.ndarray, **fields: Any
    ) -> Explanation:
        calibrated = self._classifier.calibrate_probabilities(self._head, probabilities)
        label = self._run.vocabularies[self._head][target]
        name = self._run.path.resolve().name
        return Explanation(name, self._head, label, float(calibrated[target]), **fields)


def _check_new_file(path: Path) -> None:
    if path.suffix.lower() not in (formats := VIDEO_FORMATS + SHEET_FORMATS):
        raise UserError(f"{path}: must end in one of {', '.join(formats)}")
    check_new_file(path)


def _check_target(recognizer: Recognizer, head: str, label: str | None) -> None:
    run = recognizer.run
    if head not in run.vocabularies:
        raise UserError(f"{run.path}: has no head {head!r}; it has {', '.join(run.vocabularies)}")
    if label is not None and label not in run.vocabularies[head]:
        raise UserError(
            f"{run.path}: has no {head} {label!r}; it has "
            f"{format_truncated_list(run.vocabularies[head], 10)}"
        )
