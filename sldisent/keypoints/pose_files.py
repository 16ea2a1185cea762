"""OpenPose JSON and pose-format files, converted to COCO-WholeBody order."""

import itertools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sldisent.errors import UserError, format_truncated_list
from sldisent.keypoints import wholebody
from sldisent.keypoints.holistic import is_normalised
from sldisent.keypoints.person_tracking import Detections, FrameDetections, stack_detections

OPENPOSE_FRAME = re.compile(r"(?P<video>.*?)_?(?P<number>\d{12})_keypoints\.json", re.DOTALL)
_OPENPOSE_HANDS = ("hand_left_keypoints_2d", "hand_right_keypoints_2d")
_MEDIAPIPE_HANDS = ("LEFT_HAND_LANDMARKS", "RIGHT_HAND_LANDMARKS")
_COCO_BODY_NAMES = [
    *(name.lower() for name in wholebody.MEDIAPIPE_BODY),
    *(f"{side}_{name}" for side in ("left", "right") for name in ("big_toe", "small_toe", "heel")),
]
_PLACEHOLDER_EXTENT = (1000, 1000)  # pose-format's importers write this by default.

type Points = Float[np.ndarray, "*leading points 3"]


class PoseFile(NamedTuple):
    """The content of a .pose file. `extractor` is "" if the components do not identify it."""

    detections: Detections
    extractor: str
    fps: float
    extent: tuple[int, ...] | None  # The (height, width) that the coordinates refer to.


def read_openpose(frame_path: Path) -> Detections:
    """Read all the frames of the video that `frame_path` is one frame of."""
    match = OPENPOSE_FRAME.fullmatch(frame_path.name)
    if not match:
        raise UserError("is not named like NAME_000000000000_keypoints.json")
    prefix = frame_path.name[: match.start("number")]
    paths = (frame_path.with_name(f"{prefix}{n:012}_keypoints.json") for n in itertools.count())
    frames = [_read_openpose_frame(path) for path in itertools.takewhile(Path.is_file, paths)]
    if len(frames) <= int(match["number"]):
        raise UserError(f"the file of frame {len(frames)} is missing from its directory")
    return stack_detections(frames)


def _read_openpose_frame(path: Path) -> FrameDetections:
    try:
        people = [
            _convert_openpose(
                {
                    part: np.array(values, np.float32).reshape(-1, 3)
                    for part, values in person.items()
                    if part.endswith("_2d") and values
                }
            )
            for person in json.loads(path.read_bytes())["people"]
        ]
    except (ValueError, KeyError, TypeError, IndexError, AttributeError, RecursionError):
        raise UserError(f"{path.name} is not OpenPose's JSON with a BODY_25 or COCO body") from None
    return np.array(people).reshape(-1, wholebody.KEYPOINT_COUNT, 3)


def _allocate_points(body: Points) -> Points:
    return np.zeros((*body.shape[:-2], wholebody.KEYPOINT_COUNT, 3), np.float32)


def _convert_openpose(parts: Mapping[str, Points]) -> Points:
    body = parts["pose_keypoints_2d"]
    order = wholebody.OPENPOSE_BODIES[body.shape[-2]]
    points = _allocate_points(body)
    points[..., : len(order), :] = body[..., order, :]
    targets = (wholebody.FACE_OUTLINE, *wholebody.HANDS)
    for name, target in zip(("face_keypoints_2d", *_OPENPOSE_HANDS), targets, strict=True):
        if name in parts:  # The face ends with two pupils, which COCO-WholeBody omits.
            points[..., target, :] = parts[name][..., : target.stop - target.start, :]
    return points


def read_pose(path: Path, extent: tuple[int, ...] | None) -> PoseFile:
    """Read a .pose file, scaled from the size in its header to `extent` (height, width), if any."""
    from pose_format import Pose

    content = path.read_bytes()
    try:
        pose = Pose.read(content)
        values = np.concatenate(
            [np.ma.getdata(pose.body.data)[..., :2], pose.body.confidence[..., None]], axis=-1
        )
        names = {part.name: part.points for part in pose.header.components}
        ends = np.cumsum([len(points) for points in names.values()])
        parts = dict(zip(names, np.split(values, ends[:-1], axis=2), strict=True))
        if "pose_keypoints_2d" in parts:
            extractor = "openpose"
            people = _convert_openpose(parts)
        elif "POSE_LANDMARKS" in parts:
            extractor = "mediapipe"
            people = _convert_mediapipe(parts, names)
        else:
            extractor = ""
            people = _convert_coco_wholebody(parts, names)
    except Exception as error:  # A corrupt file can raise anything.
        raise UserError(f"cannot be read as a .pose file ({error})") from None
    detections = stack_detections(list(np.where(people[..., 2:] > 0, people, 0)))
    header_extent = (pose.header.dimensions.height, pose.header.dimensions.width)
    # The header of an OpenPose file does not hold the size of the video.
    has_size = min(header_extent) > 1 and (
        extractor == "mediapipe" or (not extractor and header_extent != _PLACEHOLDER_EXTENT)
    )
    source_extent = header_extent if has_size else None
    extent = extent or source_extent
    if is_normalised(detections):
        source_extent = (1, 1)
    if extent and source_extent:
        detections[..., :2] *= extent[1] / source_extent[1], extent[0] / source_extent[0]
    return PoseFile(detections, extractor, float(pose.body.fps), extent)


def _convert_mediapipe(parts: Mapping[str, Points], names: Mapping[str, list[str]]) -> Points:
    """Map points by name, since a file may hold a subset. The mesh fills in a missing head."""
    points = _allocate_points(parts["POSE_LANDMARKS"])
    for part, start, point_names in (
        ("FACE_LANDMARKS", 0, wholebody.MEDIAPIPE_FACE),
        ("FACE_LANDMARKS", wholebody.LIPS.start, wholebody.MEDIAPIPE_LIPS),
        ("POSE_LANDMARKS", 0, wholebody.MEDIAPIPE_BODY),
    ):
        for index, name in enumerate(map(str, point_names), start):
            if name in names.get(part, []):
                points[:, :, index] = parts[part][:, :, names[part].index(name)]
    for part, hand in zip(_MEDIAPIPE_HANDS, wholebody.HANDS, strict=True):
        if part in parts:
            points[:, :, hand] = parts[part]
    return points


def _convert_coco_wholebody(parts: Mapping[str, Points], names: Mapping[str, list[str]]) -> Points:
    """Map MMPose's components, and AlphaPose's, whose names end in _133 or _136."""
    if [len(points) for points in names.values()] == [wholebody.KEYPOINT_COUNT]:
        return next(iter(parts.values()))
    components = {re.sub("_13[36]$", "", name.upper()): name for name in parts}
    body_names = [name.lower() for name in names.get(components.get("BODY", ""), [])]
    if "left_shoulder" not in body_names:
        raise UserError(
            f"its components are {format_truncated_list(parts)}; expected those of MediaPipe "
            "Holistic, OpenPose, COCO-WholeBody or AlphaPose"
        )
    body = parts[components["BODY"]]
    points = _allocate_points(body)
    for index, name in enumerate(_COCO_BODY_NAMES):
        if name in body_names:
            points[:, :, index] = body[:, :, body_names.index(name)]
    targets = (wholebody.FACE_OUTLINE, *wholebody.HANDS)
    for component, target in zip(("FACE", "LEFT_HAND", "RIGHT_HAND"), targets, strict=True):
        if component in components:
            points[:, :, target] = parts[components[component]]
    return points
