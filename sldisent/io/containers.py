"""Container properties that OpenCV does not report. No function here decodes a frame."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import av
import numpy as np
from av.container import InputContainer

from sldisent.errors import UserError
from sldisent.io.workers import raise_if_cancelled

# Each pattern captures the bytes of one size field in the header of a container format.
_FLV_FILE_SIZE = re.compile(rb"(?s)\x08filesize\x00(.{8})")
_ASF_FILE_SIZE = re.compile(rb"(?s)\xa1\xdc\xab\x8c\x47\xa9\xcf\x11.{32}(.{8})")
_MXF_FOOTER_OFFSET = re.compile(rb"(?s)\x06\x0e\x2b\x34.{12}\x83.{27}(.{8})")
_MATROSKA_SEGMENT_SIZE = re.compile(rb"(?s)\x1a\x45\xdf\xa3.{,96}?\x18\x53\x80\x67(.{8})")
_BLOCK_SIZE = 4096
_MAX_UNDECODED_PACKETS = 2  # A packet can hold a hidden frame or the second field of a frame.


@contextlib.contextmanager
def _open_container(path: Path) -> Iterator[InputContainer]:
    try:
        with av.open(path.absolute(), "r") as container:
            yield container
    except av.FFmpegError as error:
        raise UserError(f"{path}: cannot be read as a video ({error.strerror})") from None


def _iterate_packets(container: InputContainer) -> Iterator[av.Packet]:
    """Yield the presented packets of all streams, up to the end or the first demuxing error."""
    with contextlib.suppress(av.FFmpegError):
        for packet in container.demux():
            raise_if_cancelled()
            if packet.size and not packet.is_discard:
                yield packet


def _get_video_start(container: InputContainer) -> float:
    stream = container.streams.video[0]
    return float((stream.start_time or 0) * stream.time_base)


def _get_packet_time(packet: av.Packet) -> float:
    timestamp = packet.dts if packet.pts is None else packet.pts
    return float((timestamp or 0) * packet.time_base)


def _get_packet_end(packet: av.Packet) -> float:
    return _get_packet_time(packet) + float((packet.duration or 0) * packet.time_base)


def _iterate_video_packets(container: InputContainer) -> Iterator[av.Packet]:
    video_index = container.streams.video[0].index
    return (packet for packet in _iterate_packets(container) if packet.stream_index == video_index)


def read_start_offset(path: Path) -> float:
    """Return the seconds from the start of the earliest stream to that of the video stream."""
    with _open_container(path) as container:
        offset = _get_video_start(container) - (container.start_time or 0) / av.time_base
        return max(0.0, round(offset, 6))  # `container.start_time` is in whole microseconds.


def measure_duration(path: Path, max_seconds: float) -> float:
    """Return the duration of the video packets in seconds, stopping past `max_seconds`."""
    with _open_container(path) as container:
        start = next(map(_get_packet_time, _iterate_video_packets(container)), 0.0)
        with contextlib.suppress(av.FFmpegError):  # If the seek fails, every packet is read.
            container.seek(round((start + max_seconds) * av.time_base))
        duration = 0.0
        for packet in _iterate_video_packets(container):
            duration = max(duration, _get_packet_end(packet) - start)
            if duration > max_seconds:
                break
        return duration


def is_truncated(path: Path, decoded_seconds: float, frame_interval: float) -> bool:
    """Return whether frames were lost from a video whose stated duration was not reached.

    The header alone is no evidence: its duration can be that of the audio, include frames that
    an edit list hides, or be wrong.

    Args:
        path: The video file.
        decoded_seconds: The end of the last decoded frame, from the start of the video stream.
        frame_interval: The nominal duration of one frame, in seconds.
    """
    with _open_container(path) as container:
        video = container.streams.video[0]
        decoded_end = _get_video_start(container) + decoded_seconds
        streams_end = decoded_end
        undecoded_count = 0
        ends_inside_packet = False
        for packet in _iterate_packets(container):
            streams_end = max(streams_end, _get_packet_end(packet))
            ends_inside_packet = packet.is_corrupt
            if packet.stream_index == video.index and _get_packet_time(packet) >= decoded_end:
                undecoded_count += 1
        if undecoded_count > _MAX_UNDECODED_PACKETS:
            return True
        if container.duration_estimation_method != "stream":  # The file states no duration.
            return _is_missing_bytes(path)
        # Without a frame count, the stated duration is that of the longest stream.
        stated_end = (container.duration or 0) / av.time_base
        if not video.frames and streams_end >= stated_end - frame_interval / 2:
            return False
    return ends_inside_packet or _is_missing_bytes(path)


def _is_missing_bytes(path: Path) -> bool:
    """Return whether the last declared block is absent, or zero-filled by a partial download."""
    with path.open("rb") as file:
        file_size = path.stat().st_size
        declared_size = _read_declared_size(file, file_size)
        if declared_size > file_size:
            return True
        if declared_size < _BLOCK_SIZE:
            return False
        file.seek(declared_size - _BLOCK_SIZE)
        return not any(file.read(_BLOCK_SIZE))


def _read_declared_size(file: BinaryIO, file_size: int) -> int:
    """Return the minimum size in bytes that the container declares, or 0 if it declares none.

    FFmpeg does not expose this size, and reports a shorter file as an ordinary end of file.
    """
    header = file.read(_BLOCK_SIZE)
    if header.startswith(b"RIFF"):  # AVI.
        size = int.from_bytes(header[4:8], "little")
        return size if size < 2**32 - 1 else 0
    if header.startswith(b"FLV") and (match := _FLV_FILE_SIZE.search(header)):
        return int(np.nan_to_num(np.frombuffer(match[1], ">f8")[0]))
    if match := _ASF_FILE_SIZE.search(header):
        return int.from_bytes(match[1], "little")
    if match := _MXF_FOOTER_OFFSET.match(header):
        return int.from_bytes(match[1])
    if match := _MATROSKA_SEGMENT_SIZE.match(header):
        # An EBML integer: the position of the first set bit is its width in bytes.
        width = 9 - match[1][0].bit_length()
        unknown_size = (1 << 7 * width) - 1
        size = int.from_bytes(match[1][:width]) & unknown_size
        return match.start(1) + width + size if size < unknown_size else 0
    box_end = 0
    while header[4:8] == b"ftyp" and box_end + 8 <= file_size:  # MP4 and QuickTime.
        file.seek(box_end)
        box = file.read(16)
        box_size = int.from_bytes(box[8:] if box[:4] == b"\0\0\0\1" else box[:4])
        box_end += box_size
        if box_size < 8 or box_end > file_size:
            # Phones append proprietary data, so only a media data box counts.
            return box_end if box[4:8] == b"mdat" else 0
    return 0
