"""Digests that identify a recording or a clip independently of its file's name and container."""

import hashlib
from pathlib import Path

import av
import numpy as np
from jaxtyping import Real

from sldisent.data.clips import Clip
from sldisent.io.workers import raise_if_cancelled

_DIGEST_LENGTH = 16
# Containers differ in how they delimit pictures and in which headers they repeat. These FFmpeg
# bitstream filters keep only the coded pictures, in one framing.
_BITSTREAM_FILTERS = {
    "h264": "h264_mp4toannexb,filter_units=pass_types=1-5",
    "hevc": "hevc_mp4toannexb,filter_units=pass_types=0-31",
    "mpeg4": "remove_extra=freq=all",
}
_MAX_SAMPLED_FRAMES = 64
_SKETCH_SIZE = 3
_MIN_CHANGED_COORDINATES = 20


def compute_stream_digests(path: Path) -> list[str]:
    """Hash the coded pictures of the video at `path`, without decoding them.

    Returns one digest, which a remux preserves, or none if the bitstream cannot be parsed.
    """
    digest = hashlib.sha256()
    byte_count = 0
    try:
        with av.open(path.absolute(), "r") as container:
            stream = container.streams.video[0]
            description = _BITSTREAM_FILTERS.get(stream.codec_context.name, "null")
            bitstream_filter = av.BitStreamFilterContext(description, stream)
            for packet in container.demux(stream):
                raise_if_cancelled()
                for filtered in bitstream_filter.filter(packet if packet.size else None):
                    digest.update(filtered)
                    byte_count += filtered.size
    except av.FFmpegError:  # The decoder tolerates more than the filters do.
        return []
    return [digest.hexdigest()[:_DIGEST_LENGTH]] if byte_count else []


def compute_keypoint_digests(keypoints: Real[np.ndarray, "frames 133 3"]) -> list[str]:
    """Hash a bounded sample of `keypoints`, which may be a long memory-mapped array.

    Returns one digest, or none if the sampled frames have no motion.
    """
    stride = len(keypoints) // _MAX_SAMPLED_FRAMES + 1
    hashes = _hash_frame_pairs(keypoints[::stride])
    return [_hash_bytes("".join(hashes).encode())] if hashes else []


def compute_content_digests(clip: Clip) -> list[str]:
    """Return a hash of the rendered frames of `clip`, if any, and a MinHash of its keypoints.

    A trimmed copy that keeps a fraction f of the frames shares a digest with probability
    1 - (1 - f) ** `_SKETCH_SIZE`.
    """
    sketch = sorted(set(_hash_frame_pairs(clip.keypoints)))[:_SKETCH_SIZE]
    return [_hash_bytes(b"".join(clip.frames)), *sketch] if clip.has_frames else sketch


def _hash_frame_pairs(keypoints: Real[np.ndarray, "frames 133 3"]) -> list[str]:
    """Hash each pair of consecutive frames that differ. A motionless pose identifies no clip."""
    coordinates = np.nan_to_num(np.asarray(keypoints[..., :2], np.float32))
    changed_counts = (coordinates[1:] != coordinates[:-1]).sum(axis=(1, 2))
    return [
        _hash_bytes(coordinates[index : index + 2].tobytes())
        for index in np.flatnonzero(changed_counts >= _MIN_CHANGED_COORDINATES)
    ]


def _hash_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_DIGEST_LENGTH]
