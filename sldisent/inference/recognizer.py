"""`load` and `Recognizer`: a trained run, applied to videos and keypoint files."""

import functools
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sldisent.data.clips import check_clip_duration, read_timed_keypoints
from sldisent.data.store import Store
from sldisent.errors import UserError
from sldisent.evaluation.rejection import compute_rejection_score
from sldisent.inference.classifier import Classifier, InferenceOutputs, Probabilities
from sldisent.inference.inputs import find_recordings, open_recording
from sldisent.inference.motion import has_pixel_motion
from sldisent.inference.prediction import Prediction
from sldisent.inference.status import NO_MATCH, NO_MOTION, NO_PERSON, Status, find_no_sign_reason
from sldisent.io.parallel import get_cpu_count, map_with_prefetch
from sldisent.io.video import DEFAULT_FPS, Video, VideoFile, find_videos
from sldisent.keypoints.extractor import EXTRACTORS, Extractor, catch_user_error
from sldisent.keypoints.files import Keypoints, convert_keypoints, open_keypoints
from sldisent.keypoints.lookup import create_keypoint_finder
from sldisent.keypoints.recording import (
    KeypointRecording,
    check_fps,
)
from sldisent.modalities.base import Examples
from sldisent.modalities.body_parts import (
    check_body_parts,
    find_optional_parts,
    select_sign_keypoints,
)
from sldisent.runs.metadata import ENROLLED_HEAD, Run
from sldisent.runs.pretrained import resolve_run_path
from sldisent.runs.runtime import enable_compilation_cache
from sldisent.runs.weights import load_weights
from sldisent.segmentation.segmenter import count_signs

logger = logging.getLogger(__name__)

_MIN_MULTIPLE_SIGN_SECONDS = 3.0  # Counting the signs of shorter clips is not worth its time.
_MAX_SIGN_SECONDS = 10.0


class ClipInputs(NamedTuple):
    """A preprocessed clip, and the `status` and `reason` that its keypoints or pixels decide.

    `examples` is indexed by `Recognizer.parts`, then by window. It is empty if nobody is shown.
    """

    examples: list[list[Examples]]
    status: Status = "accepted"
    reason: str = ""


class Recognizer:
    """A run with the weights of its checkpoint at `step`. Created by `load`.

    Its predictions are the mean of its own probabilities and those of the `fused` recognizers.
    """

    def __init__(
        self, run: Run, checkpoint: str, windows: int = 1, fused: Sequence["Recognizer"] = ()
    ) -> None:
        variables, self.step, temperatures, self.rejection_threshold = load_weights(run, checkpoint)
        self.run = run
        self.classifier = Classifier(run, windows, temperatures)
        self.variables = self.classifier.replicate_variables(variables)
        self._fused = fused
        runs = [part.run for part in self.parts if part.run.modality.requires_keypoints]
        self._needs_keypoints = bool(runs)
        self._training_extractor = runs[0].extractor if runs else ""  # "" if unrecorded.
        self.extractor = Extractor(
            next((r.extractor for r in runs if r.extractor in EXTRACTORS), "mediapipe")
        )
        self._reported_extractors = {self._training_extractor}
        self.get_optional_parts = functools.cache(lambda: _read_optional_parts(run))

    @property
    def parts(self) -> list["Recognizer"]:
        """This recognizer, followed by the fused ones."""
        return [self, *self._fused]

    def predict(
        self,
        video: str | PathLike | np.ndarray | None = None,
        keypoints: str | PathLike | np.ndarray | None = None,
        *,
        fps: float = DEFAULT_FPS,
    ) -> dict[str, Prediction]:
        """Recognise one sign.

        Args:
            video: A file, or uint8 RGB frames of shape (frames, height, width, 3). A run that
                reads only keypoints takes them here too, or needs no `video`.
            keypoints: A file or an array (frames, 133, 3). They are extracted if needed.
            fps: The frame rate of an array, or of a keypoint file that states none.
        """
        if video is None:
            if keypoints is None:
                raise UserError("predict needs `video` or `keypoints`")
            video = keypoints
            keypoints = None
        return next(self.classify_clips([self._read_clip(video, keypoints, fps)], 1))

    def predict_files(
        self,
        paths: Sequence[str | PathLike],
        keypoints: str | PathLike | None = None,
        *,
        fps: float | None = None,
    ) -> Iterator[tuple[Path, dict[str, Prediction] | UserError]]:
        """Recognise one sign in each file. A failed file yields its error.

        Args:
            paths: Videos, keypoint files, or directories of either.
            keypoints: A directory of files named like the videos, or the file of a single video.
            fps: The frame rate of keypoint files that have no video and state none.
        """
        check_fps(fps)
        paths = [paths] if isinstance(paths, str | PathLike) else paths
        needs_frames = any(part.run.modality.requires_frames for part in self.parts)
        files = find_videos(paths) if needs_frames or keypoints else find_recordings(paths)
        find_keypoints = None
        if keypoints and self._needs_keypoints:
            find_keypoints = create_keypoint_finder(Path(keypoints), files)

        def preprocess_file(path: Path) -> tuple[Path, ClipInputs | UserError]:
            return path, catch_user_error(
                lambda: self._read_clip(
                    path, find_keypoints(path) if find_keypoints else None, fps or DEFAULT_FPS
                )
            )

        # A power of two, so that directories of any size share a few compiled programs.
        batch_size = min(self.classifier.batch_size, 1 << (len(files) - 1).bit_length())
        with map_with_prefetch(
            preprocess_file, files, get_cpu_count(), prefetch_count=batch_size
        ) as results:
            for batch in itertools.batched(results, batch_size):
                readable = [clip for _, clip in batch if not isinstance(clip, UserError)]
                predictions = self.classify_clips(readable, batch_size, len(files))
                for path, clip in batch:
                    yield path, clip if isinstance(clip, UserError) else next(predictions)

    def inputs(
        self,
        video: str | PathLike | np.ndarray,
        keypoints: str | PathLike | np.ndarray | None = None,
        fps: float = DEFAULT_FPS,
    ) -> list[Examples]:
        """Return the network's input for each window of `video`. Arguments are as in `predict`."""
        return self.read_examples(open_recording(video, fps, extracts=keypoints is None), keypoints)

    def read_examples(
        self, source: Video, keypoints: str | PathLike | np.ndarray | None
    ) -> list[Examples]:
        """Return `inputs` for the open recording `source` and its `keypoints`."""
        clip = self._read_recording(source, keypoints)
        if not clip.examples:
            raise UserError(f"{source}: {clip.reason}")
        return clip.examples[0]

    def label_probabilities(self, result: Probabilities) -> dict[str, Prediction]:
        """Attach the vocabularies to one clip's probabilities."""
        multi_label_heads = self.run.config.model.multi_label
        return {
            head: Prediction(self.run.vocabularies[head], values, head in multi_label_heads)
            for head, values in result.items()
        }

    def normalise_embeddings(
        self, embeddings: Float[np.ndarray, "clips size"]
    ) -> Float[np.ndarray, "clips size"]:
        """Return the temporal `embeddings` as the unit vectors that an enrolled run compares."""
        space = self.run.backbone.get_embedding_space(self.variables)
        return np.asarray(space.normalise_embeddings(embeddings))

    def classify_clips(
        self, clips: Sequence[ClipInputs], batch_size: int, total_count: int = 0
    ) -> Iterator[dict[str, Prediction]]:
        """Yield the predictions for each of `clips`, in batches of at most `batch_size`.

        `total_count` is the number of clips in the whole job, which determines the precision.
        """
        results = [
            part.classifier.infer_clips(
                part.variables,
                [clip.examples[index] for clip in clips if clip.examples],
                min(batch_size, part.classifier.batch_size),
                part.classifier.select_precision(total_count),
            )
            for index, part in enumerate(self.parts)
        ]
        for clip in clips:
            if clip.examples:
                heads = self._build_predictions([next(result) for result in results])
            else:
                heads = self._build_uniform_predictions()
            if clip.status != "accepted":
                heads = {
                    head: replace(prediction, status=clip.status, reason=clip.reason)
                    for head, prediction in heads.items()
                }
            yield heads

    def preprocess_clip(self, video: Video, keypoints: Keypoints | None) -> ClipInputs:
        """Return the inputs for `video`. `keypoints` is None if no run reads any.

        The status is "unknown" if there is signing, but a body part that a run reads is missing.
        """
        reason = ""
        readers = [part for part in self.parts if part.run.modality.requires_keypoints]
        if keypoints is not None:
            times = np.arange(len(keypoints)) / video.fps
            selections = [select_sign_keypoints(keypoints, times, x.run.modality) for x in readers]
            reason = find_no_sign_reason(*selections[0], readers[0].get_optional_parts)
        if reason == NO_PERSON:
            read_timed_keypoints(video, keypoints)  # Validates the frame count.
            return ClipInputs([], "no_sign", reason)
        examples = [
            part.run.modality.preprocess_video(video, keypoints, part.classifier.windows)
            for part in self.parts
        ]
        if keypoints is None:
            frames = np.concatenate([self.run.modality.get_frames(x) for x in examples[0]])
            reason = "" if has_pixel_motion(frames) else NO_MOTION
        elif not reason:
            try:
                for part, (sign_keypoints, _) in zip(readers, selections, strict=True):
                    check_body_parts(sign_keypoints, part.run.modality, part.get_optional_parts)
            except UserError as error:
                return ClipInputs(examples, "unknown", str(error))
        return ClipInputs(examples, "no_sign" if reason else "accepted", reason)

    def _build_predictions(self, outputs: Sequence[InferenceOutputs]) -> dict[str, Prediction]:
        """Fuse `outputs`, one for each of `parts`. A gloss is unknown if all thresholds say so."""
        heads = self.label_probabilities(_average_heads([x.probabilities for x in outputs]))
        pairs = list(zip(self.parts, outputs, strict=True))
        for part, output in pairs:
            if output.similarities is not None:
                heads[ENROLLED_HEAD] = replace(
                    heads[ENROLLED_HEAD],
                    references=part.run.references,
                    similarities=output.similarities,
                )
                break  # Similarities of different runs are not comparable.
        rejections = [
            compute_rejection_score(output.probabilities[ENROLLED_HEAD], output.similarities)
            < part.rejection_threshold
            for part, output in pairs
            if part.rejection_threshold
        ]
        if rejections and all(rejections):
            heads[ENROLLED_HEAD] = replace(heads[ENROLLED_HEAD], status="unknown", reason=NO_MATCH)
        return heads

    def _build_uniform_predictions(self) -> dict[str, Prediction]:
        """Return equal probabilities for all labels, which are 0 in a multi-label head."""
        return self.label_probabilities(
            {
                head: np.full(len(labels), 0.0 if is_multi_label else 1 / len(labels))
                for head, (labels, is_multi_label) in _describe_heads(self.run).items()
            }
        )

    def _read_clip(
        self,
        video: str | PathLike | np.ndarray,
        keypoints: str | PathLike | np.ndarray | None,
        fps: float = DEFAULT_FPS,
    ) -> ClipInputs:
        source = open_recording(video, fps, extracts=keypoints is None)
        return self._read_recording(source, keypoints)

    def _read_recording(
        self, source: Video, keypoints: str | PathLike | np.ndarray | None
    ) -> ClipInputs:
        check_clip_duration(source, source.estimated_duration)
        points = self.load_keypoints(source, keypoints) if self._needs_keypoints else None
        clip = self.preprocess_clip(source, points)
        if clip.status == "unknown":
            is_file = isinstance(keypoints, str | PathLike)
            raise UserError(f"{source}{f', {keypoints}' if is_file else ''}: {clip.reason}")
        if clip.status == "accepted":
            _warn_about_multiple_signs(source, points)
        return clip

    def load_keypoints(
        self, video: Video, keypoints: str | PathLike | np.ndarray | None
    ) -> Keypoints:
        """Read `keypoints` from a file or an array, or extract them from `video` if None."""
        if isinstance(video, KeypointRecording):
            if keypoints is not None:
                raise UserError(f"{video}: holds keypoints itself, so it takes no other keypoints")
            self.warn_about_extractor(video.file.extractor)
            return convert_keypoints(video.keypoints, str(video))
        if keypoints is None:
            self.warn_about_extractor(self.extractor.name)
            return self.extractor.extract_all_frames(video)
        if not isinstance(keypoints, str | PathLike):
            return convert_keypoints(np.asarray(keypoints), str(video), video.frame_shape)
        file = open_keypoints(Path(keypoints), video.path if isinstance(video, VideoFile) else None)
        self.warn_about_extractor(file.extractor)
        return convert_keypoints(file.detections, str(keypoints))

    def warn_about_extractor(self, name: str) -> None:
        """Warn once for each extractor `name` that differs from that of the training data."""
        if name and name not in self._reported_extractors:
            self._reported_extractors.add(name)
            logger.warning(
                "These keypoints come from %s, and those that %s was trained on from %s. Another "
                "extractor's keypoints lower the accuracy",
                *(name, self.run.path, self._training_extractor or "an unrecorded extractor"),
            )


def _warn_about_multiple_signs(video: Video, keypoints: Keypoints | None) -> None:
    """Warn if `keypoints` show several signs, or without them, if `video` is long."""
    duration = video.estimated_duration
    advice = "but predict gives one label for a clip. Use `sldisent annotate` to label each sign"
    if keypoints is None:
        if duration > _MAX_SIGN_SECONDS:
            logger.warning(
                "%s: lasts %.0f s, so it may hold several signs, %s", video, duration, advice
            )
    elif len(keypoints) / video.fps > _MIN_MULTIPLE_SIGN_SECONDS:
        sign_count = count_signs(keypoints, np.arange(len(keypoints)) / video.fps)
        if sign_count > 1:
            logger.warning("%s: seems to hold several signs (%d), %s", video, sign_count, advice)


def _read_optional_parts(run: Run) -> set[str]:
    """Return the body parts that the training data of `run` lacks.

    A released run does not record them, so they come from its store, if that still exists.
    """
    if run.optional_body_parts is not None:
        return set(run.optional_body_parts)
    try:
        store = Store.open(Path(run.data_path))
        if store.fingerprint != run.data_fingerprint:
            return set()
        return find_optional_parts(store.reassign_splits(run.splits), run.modality)
    except UserError:
        return set()


def fuse_probabilities(parts: Sequence[Iterable[Probabilities]]) -> Iterator[Probabilities]:
    """Yield each clip's mean probabilities over `parts`."""
    return map(_average_heads, zip(*parts, strict=True))


def _average_heads(results: Sequence[Probabilities]) -> Probabilities:
    return {head: np.mean([result[head] for result in results], axis=0) for head in results[0]}


def _describe_heads(run: Run) -> dict[str, tuple[list[str], bool]]:
    multi_label_heads = run.config.model.multi_label
    return {head: (labels, head in multi_label_heads) for head, labels in run.vocabularies.items()}


def load(
    run: str | PathLike,
    checkpoint: str = "best",
    *,
    windows: int = 1,
    fuse: Sequence[str | PathLike] = (),
) -> Recognizer:
    """Load `run`, a directory or "asl2000", at `checkpoint`: "best" on validation, or "latest".

    VKNet reads a clip's central window. With `windows=3` it also reads the first and the last.
    `fuse` names more runs with the same labels, whose probabilities are averaged with this one's.
    """
    if checkpoint not in ("best", "latest"):
        raise UserError(f"the checkpoint must be best or latest, not {checkpoint!r}")
    enable_compilation_cache()
    first, *others = (Run.open(resolve_run_path(path)) for path in (run, *fuse))
    if not first.vocabularies:
        raise UserError(f"{run}: has no heads; train from it with --config.model.weights={run}")
    for other in others:
        if _describe_heads(other) != _describe_heads(first):
            raise UserError(
                f"{other.path}: has other heads or labels than {run}, so they cannot fuse"
            )
    return Recognizer(
        first, checkpoint, windows, [Recognizer(other, checkpoint) for other in others]
    )
