"""The extractor's process: it reads frames from stdin and writes keypoints to stdout.

A request is three int32 (height, width, and 1 at the start of a clip) and the RGB bytes. A response
is one int32, the number of people, and (people, 133, 3) float32. This file runs as a script, maybe
in MediaPipe's environment, so it cannot import the package.
"""

import os
import runpy
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

_WHOLEBODY = runpy.run_path(str(Path(__file__).with_name("wholebody.py")))
_MAX_TRACKERS = 4
_FACE_DETECTION_INTERVAL = 4  # In frames.
_MIN_FACE_DISTANCE = 1.5  # Horizontal, in face widths.
_DUPLICATE_DISTANCE = 0.3  # Between noses, in shoulder widths.


class MediaPipe:
    """Holistic tracks one person, so each face gets a tracker when it is first detected."""

    def __init__(self) -> None:
        from mediapipe import solutions

        self._holistic = solutions.holistic
        self._face_detector = solutions.face_detection.FaceDetection(0.6, model_selection=1)
        self._active_trackers: list[Any] = []
        self._idle_trackers: list[Any] = []
        self._frame_index = 0

    def __call__(self, frame: np.ndarray, is_first: bool) -> list[np.ndarray]:
        if is_first:
            for tracker in self._active_trackers + self._idle_trackers:
                tracker.close()
            self._active_trackers = []
            self._idle_trackers = []
            self._frame_index = 0
        trackers = self._active_trackers
        self._active_trackers = []
        people: list[np.ndarray] = []
        for tracker in trackers:
            self._run_tracker(tracker, frame, people)
        if self._frame_index % _FACE_DETECTION_INTERVAL == 0:
            for masked_frame in self._create_masked_frames(frame, people):
                self._run_tracker(self._acquire_tracker(), masked_frame, people)
        if not trackers and not people:
            self._run_tracker(self._acquire_tracker(), frame, people)
        self._frame_index += 1
        return people

    def _acquire_tracker(self) -> Any:
        if self._idle_trackers:
            return self._idle_trackers.pop()
        return self._holistic.Holistic(model_complexity=1, smooth_landmarks=False)

    def _run_tracker(self, tracker: Any, frame: np.ndarray, people: list[np.ndarray]) -> None:
        """Append the person that `tracker` finds to `people`; without a new one, make it idle."""
        result = tracker.process(frame)
        if result.pose_landmarks:
            person = self._convert_result(result) * (frame.shape[1], frame.shape[0], 1)
            shoulders = person[list(_WHOLEBODY["SHOULDERS"]), :2]
            limit = _DUPLICATE_DISTANCE * np.linalg.norm(shoulders[0] - shoulders[1])
            if all(np.linalg.norm(other[0, :2] - person[0, :2]) > limit for other in people):
                people.append(person)
                self._active_trackers.append(tracker)
                return
            tracker.reset()
        self._idle_trackers.append(tracker)

    def _create_masked_frames(
        self, frame: np.ndarray, people: list[np.ndarray]
    ) -> list[np.ndarray]:
        """Return a copy of `frame` for each face not in `people`, black outside its columns."""
        faces = self._face_detector.process(frame).detections or []
        boxes = [face.location_data.relative_bounding_box for face in faces]
        centres = [person[0, 0] / frame.shape[1] for person in people]
        for box in sorted(boxes, key=lambda box: -box.width):
            centre = box.xmin + box.width / 2
            if all(abs(centre - other) > _MIN_FACE_DISTANCE * box.width for other in centres):
                centres.append(centre)
        if len(centres) < 2:
            return []
        columns = np.linspace(0, 1, frame.shape[1])
        nearest = np.abs(columns[:, None] - centres).argmin(axis=1)
        indices = range(len(people), min(len(centres), _MAX_TRACKERS))
        return [np.where((nearest == index)[:, None], frame, 0) for index in indices]

    def _convert_result(self, result: Any) -> np.ndarray:
        points = np.zeros((_WHOLEBODY["KEYPOINT_COUNT"], 3))
        for index, name in enumerate(_WHOLEBODY["MEDIAPIPE_BODY"]):
            landmark = result.pose_landmarks.landmark[self._holistic.PoseLandmark[name]]
            points[index] = landmark.x, landmark.y, landmark.visibility
        for target, part, indices in (
            (_WHOLEBODY["LIPS"], result.face_landmarks, _WHOLEBODY["MEDIAPIPE_LIPS"]),
            (_WHOLEBODY["HANDS"][0], result.left_hand_landmarks, range(21)),
            (_WHOLEBODY["HANDS"][1], result.right_hand_landmarks, range(21)),
        ):
            if part:
                points[target] = [(part.landmark[i].x, part.landmark[i].y, 1) for i in indices]
        return points


class RtmLib:
    """A person detector, then RTMW on each person."""

    def __init__(self) -> None:
        import rtmlib

        self._model = rtmlib.Wholebody(mode="balanced", to_openpose=False)

    def __call__(self, frame: np.ndarray, is_first: bool) -> list[np.ndarray]:
        coordinates, confidences = self._model(np.ascontiguousarray(frame[..., ::-1]))
        return list(np.dstack([coordinates, confidences]))


def main() -> None:
    """Answer requests until standard input closes."""
    requests = sys.stdin.buffer
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # The libraries print, which must not reach the responses.
    extractors: dict[str, Callable] = {"mediapipe": MediaPipe, "rtmlib": RtmLib}
    detect_people = extractors[sys.argv[1]]()
    while request := requests.read(12):
        height, width, is_first = struct.unpack("3i", request)
        frame = np.frombuffer(requests.read(height * width * 3), np.uint8)
        people = detect_people(frame.reshape(height, width, 3), bool(is_first))
        responses.write(struct.pack("i", len(people)) + np.array(people, np.float32).tobytes())
        responses.flush()


if __name__ == "__main__":
    main()
