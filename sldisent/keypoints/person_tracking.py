"""Person tracking, and selection of the signer among the people in a clip."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from sldisent.errors import UserError
from sldisent.keypoints.wholebody import HANDS, KEYPOINT_COUNT, MIN_CONFIDENCE, SHOULDERS, WRISTS

# The people of each frame, in any order. An unused slot is all zeros.
type Detections = Float[np.ndarray, "frames people 133 3"]
type FrameDetections = Float[np.ndarray, "people 133 3"]

MAX_PEOPLE = 8
_HEAD_AND_SHOULDERS = slice(0, SHOULDERS[1] + 1)
# Both wrists, and the tips of the thumb, index finger and little finger of both hands.
_ACTIVITY_POINTS = [*WRISTS, *(hand.start + tip for hand in HANDS for tip in (4, 8, 20))]
_MIN_TRACK_FRAMES = 5
_MEDIAN_WINDOW = 5
# Distances and activities are in units of `Track.size`, which is about one shoulder width.
_DUPLICATE_DISTANCE = 0.3
_MIN_RELATIVE_SIZE = 0.4  # Of the largest person; discounts the distant background.
_RAISED_DEPTH = 0.7  # Below the centre of the head and shoulders.
_RESTING_DEPTH = 1.5
_RESTING_WEIGHT = 0.25
_HOLD_ACTIVITY = 0.1  # Of a raised hand that does not move.
_SIGNING_ACTIVITY = 0.25  # A person above this is a candidate, whatever the others do.
_MIN_ACTIVITY_RATIO = 2.0  # Between the most active person and anybody who is not a candidate.
_MIN_VOTE_RATIO = 2  # Between a signer's clips of one person and those that contradict them.
_CROP_HINT = "Crop the video to the signer, or give keypoints of the signer alone"


class Track(NamedTuple):
    """One person in one clip, with the median `centre` and `size` of the head and shoulders."""

    slots: Int[np.ndarray, " frames"]  # Indices on the `people` axis; -1 where absent.
    centre: Float[np.ndarray, " 2"]
    size: float
    activity: float = 0.0

    def gather_keypoints(self, detections: Detections) -> Float[np.ndarray, "frames 133 3"]:
        """Return this person's keypoints in `detections`, with zeros where absent."""
        keypoints = np.zeros((len(detections), KEYPOINT_COUNT, 3), np.float32)
        frame_indices = np.flatnonzero(self.slots >= 0)
        keypoints[frame_indices] = detections[frame_indices, self.slots[frame_indices]]
        return keypoints


def stack_detections(frames: Sequence[FrameDetections]) -> Detections:
    """Pad `frames` to one array, keeping the `MAX_PEOPLE` most confident people of each."""
    slot_count = min(MAX_PEOPLE, max([1, *map(len, frames)]))
    detections = np.zeros((len(frames), slot_count, KEYPOINT_COUNT, 3), np.float32)
    for index, people in enumerate(frames):
        order = np.argsort(-people[..., 2].sum(axis=1), kind="stable")[:slot_count]
        detections[index, : len(order)] = people[order]
    return detections


def select_signer(detections: Detections, name: str) -> Float[np.ndarray, "frames 133 3"]:
    """Return the keypoints of the one person who signs, or raise a UserError about `name`."""
    if detections.shape[1] == 1:
        return detections[:, 0]
    (track,) = assign_signers([track_people(detections)], [""])
    if isinstance(track, UserError):
        raise UserError(f"{name}: {track}")
    return track.gather_keypoints(detections)


def track_people(detections: Detections) -> list[Track]:
    """Link `detections` into at least one track. Tracks are sorted by descending activity."""
    centres, sizes = _measure_people(detections)
    all_slots = _link_detections(centres, sizes)
    lengths = [int((slots >= 0).sum()) for slots in all_slots]
    min_length = min(_MIN_TRACK_FRAMES, max(lengths, default=0) / 2)
    all_slots = [s for s, length in zip(all_slots, lengths, strict=True) if length >= min_length]
    if not all_slots:  # No head and shoulders to track.
        return [Track(detections[..., 2].sum(axis=-1).argmax(axis=1), np.full(2, np.nan), np.nan)]
    if (np.array(all_slots) >= 0).sum(axis=0).max() == 1:  # One person, across a cut or a zoom.
        all_slots = [np.max(all_slots, axis=0)]
        if detections.shape[1] == 1:  # Includes the frames that show no head or shoulders.
            all_slots = [np.zeros(len(detections), np.int16)]
    indices = [(np.flatnonzero(slots >= 0), slots[slots >= 0]) for slots in all_slots]
    median_sizes = [float(np.nanmedian(sizes[index])) for index in indices]
    tracks = []
    for slots, index, size in zip(all_slots, indices, median_sizes, strict=True):
        points = detections[index][:, _ACTIVITY_POINTS]
        centre = np.nanmedian(centres[index], axis=0)
        unit = max(size, _MIN_RELATIVE_SIZE * max(median_sizes))
        offsets = (points[..., :2] - centres[index][:, None]) / unit
        is_valid = (points[..., 2] >= MIN_CONFIDENCE) & np.isfinite(offsets).all(axis=-1)
        activities = [
            _compute_activity(offsets[is_valid[:, point], point], min_length)
            for point in range(len(_ACTIVITY_POINTS))
        ]
        tracks.append(Track(slots, centre, size, max(activities)))
    return sorted(tracks, key=lambda track: -track.activity)


def _measure_people(
    detections: Detections,
) -> tuple[Float[np.ndarray, "frames people 2"], Float[np.ndarray, "frames people"]]:
    """Return the centre and longer side of each head-and-shoulders box; NaN without a box."""
    upper_body = np.asarray(detections[:, :, _HEAD_AND_SHOULDERS], np.float32)
    coordinates = np.where(upper_body[..., 2:] > 0, upper_body[..., :2], np.nan)
    minimum = np.fmin.reduce(coordinates, axis=2)
    maximum = np.fmax.reduce(coordinates, axis=2)
    sizes = (maximum - minimum).max(axis=-1)
    return (minimum + maximum) / 2, np.where(sizes > 0, sizes, np.nan)


def _link_detections(
    centres: Float[np.ndarray, "frames people 2"], sizes: Float[np.ndarray, "frames people"]
) -> list[Int[np.ndarray, " frames"]]:
    """Return each track's slots. Detections are matched greedily to the nearest track."""
    all_slots: list[np.ndarray] = []
    last_centres = np.empty((0, 2))
    for index, (frame_centres, frame_sizes) in enumerate(zip(centres, sizes, strict=True)):
        slots: list[int] = []
        for slot in np.flatnonzero(np.isfinite(frame_sizes)).tolist():
            distances = np.linalg.norm(frame_centres[slots] - frame_centres[slot], axis=1)
            if (distances > _DUPLICATE_DISTANCE * frame_sizes[slot]).all():
                slots.append(slot)
        distances = np.linalg.norm(frame_centres[:, None] - last_centres, axis=-1)
        for slot in sorted(slots, key=lambda slot: distances[slot].min(initial=np.inf)):
            if distances[slot].min(initial=np.inf) <= frame_sizes[slot]:
                track_index = int(distances[slot].argmin())
                distances[:, track_index] = np.inf
                last_centres[track_index] = frame_centres[slot]
            else:
                track_index = len(all_slots)
                all_slots.append(np.full(len(centres), -1, np.int16))
                last_centres = np.vstack([last_centres, frame_centres[slot]])
            all_slots[track_index][index] = slot
    return all_slots


def _compute_activity(offsets: Float[np.ndarray, "frames 2"], min_length: float) -> float:
    """Return the range of motion of one point, weighted by its height and by its smoothness."""
    if len(offsets) < min_length:
        return _HOLD_ACTIVITY * _RESTING_WEIGHT
    margin = _MEDIAN_WINDOW // 2
    padded = np.pad(offsets, ((margin, margin), (0, 0)), mode="reflect")
    windows = np.lib.stride_tricks.sliding_window_view(padded, _MEDIAN_WINDOW, axis=0)
    filtered = np.median(windows, axis=-1)
    motion_range = np.linalg.norm(np.ptp(filtered, axis=0))
    # The filter removes most of the variance of jitter, and little of that of a movement.
    smoothness = min(1, filtered.var(axis=0).sum() / max(offsets.var(axis=0).sum(), 1e-12))
    weight = np.interp(filtered[:, 1].min(), (_RAISED_DEPTH, _RESTING_DEPTH), (1, _RESTING_WEIGHT))
    return float((motion_range * smoothness + _HOLD_ACTIVITY) * weight)


def assign_signers(clips: Sequence[list[Track]], signers: Sequence[str]) -> list[Track | UserError]:
    """Select the signer's track in each clip of one recording.

    People are identified across clips by position. Clips in which one of several people signs
    associate a signer id with a person, which resolves the clips in which several people sign.

    Args:
        clips: The result of `track_people` for each clip.
        signers: The signer id of each clip; "" if unknown.
    """
    people = _assign_person_ids(clips)
    candidates = []
    for tracks, person_ids in zip(clips, people, strict=True):
        threshold = min(_SIGNING_ACTIVITY, tracks[0].activity / _MIN_ACTIVITY_RATIO)
        pairs = zip(person_ids, tracks, strict=True)
        candidates.append([pair for pair in pairs if pair[1].activity >= threshold])
    votes = Counter(
        (signer, active[0][0])
        for signer, tracks, active in zip(signers, clips, candidates, strict=True)
        if signer and len(tracks) > 1 and len(active) == 1
    )
    person_by_signer = {
        signer: person
        for (signer, person), count in votes.items()
        if all(
            count >= _MIN_VOTE_RATIO * votes[pair]
            for pair in _find_conflicts(votes, signer, person)
        )
    }
    assigned_people = set(person_by_signer.values())

    def assign_signer(
        signer: str, person_count: int, active: list[tuple[int, Track]]
    ) -> Track | UserError:
        expected_person = person_by_signer.get(signer)
        if len(active) > 1:
            matches = [
                track
                for person, track in active
                if person == expected_person
                or (signer and expected_person is None and person not in assigned_people)
            ]
            if len(matches) == 1:
                return matches[0]
            positions = " and ".join(f"x={track.centre[0]:.0f}" for _, track in active)
            return UserError(
                f"the signer is ambiguous: of the {person_count} people in the picture, those at "
                f"{positions} are similarly active. {_CROP_HINT}"
            )
        person, track = active[0]
        is_other_signer = expected_person is not None and person in assigned_people
        if not signer or person == expected_person or (person_count == 1 and not is_other_signer):
            return track
        other_signers = sorted(
            {s for s, p in _find_conflicts(votes, signer, person) if p == person}
        )
        conflict = (
            f"that person is signer {other_signers[0]!r}"
            if other_signers
            else f"signer {signer!r} is another person"
        )
        return UserError(
            f"the signer is ambiguous: the person at x={track.centre[0]:.0f} signs this clip of "
            f"signer {signer!r}, but in other clips of the recording {conflict}. Correct the "
            f"signer id or the times. Otherwise: {_CROP_HINT.lower()}"
        )

    return list(map(assign_signer, signers, map(len, clips), candidates))


def select_recording_signer(chunks: Sequence[list[Track]]) -> list[Track | None]:
    """Return the track of a recording's only signer in each of `chunks`; None where absent.

    `chunks` are the results of `track_people` for consecutive parts of the recording.
    """
    people = _assign_person_ids(chunks)
    activities: dict[int, float] = defaultdict(float)
    positions = {}
    for tracks, person_ids in zip(chunks, people, strict=True):
        for track, person in zip(tracks, person_ids, strict=True):
            activities[person] += track.activity if track.activity >= _SIGNING_ACTIVITY else 0
            positions[person] = track.centre[0]
    signer = max(activities, key=activities.__getitem__)
    # A person who never appears beside the signer is the signer in another position.
    others = {person for ids in people if signer in ids for person in ids} - {signer}
    for other in sorted(others):
        if _MIN_ACTIVITY_RATIO * activities[other] > activities[signer]:
            raise UserError(
                f"the signer is ambiguous: the people at x={positions[signer]:.0f} and "
                f"x={positions[other]:.0f} are similarly active. {_CROP_HINT}"
            )
    return [
        next((track for track, person in zip(*pair, strict=True) if person not in others), None)
        for pair in zip(chunks, people, strict=True)
    ]


def _find_conflicts(
    votes: Counter[tuple[str, int]], signer: str, person: int
) -> list[tuple[str, int]]:
    """Return the (signer, person) keys of `votes` that share exactly one of the two."""
    return [pair for pair in votes if (pair[0] == signer) != (pair[1] == person)]


def _assign_person_ids(clips: Sequence[list[Track]]) -> list[list[int]]:
    """Return an id for each track: that of the nearest earlier track within its size, if any."""
    centres = np.empty((0, 2))
    people = []
    for tracks in clips:
        person_ids: list[int] = []
        for track in tracks:
            distances = np.linalg.norm(centres - track.centre, axis=1)
            distances = np.nan_to_num(distances, nan=np.inf)
            distances[person_ids] = np.inf
            if distances.min(initial=np.inf) <= track.size:
                person_ids.append(int(distances.argmin()))
            else:
                person_ids.append(len(centres))
                centres = np.vstack([centres, track.centre])
        people.append(person_ids)
    return people
