"""A run's metrics, as JSON Lines and as TensorBoard events."""

import json
import os
import time
from collections.abc import Mapping
from contextlib import ExitStack
from io import BytesIO
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from sldisent.io.documents import append_record, format_json
from sldisent.io.storage_errors import StorageError, wrap_write_errors
from sldisent.runs.history import METRICS_FILENAME


class MetricsWriter:
    """Appends metrics after `step`, and discards those that an interrupted process wrote after it.

    Writes are synchronous, so an I/O error reaches the caller.
    """

    def __init__(self, run_directory: Path, step: int) -> None:
        metrics_path = run_directory / METRICS_FILENAME
        # TensorBoard reads event files in name order.
        events_path = run_directory / "tensorboard" / f"events.out.tfevents.{time.time():.6f}"
        retained_size = _get_size_through_step(metrics_path, step)
        with wrap_write_errors(run_directory), ExitStack() as stack:
            self._metrics_file = stack.enter_context(metrics_path.open("ab", buffering=0))
            self._metrics_file.truncate(retained_size)
            events_path.parent.mkdir(exist_ok=True)
            self._events_file = stack.enter_context(events_path.open("ab", buffering=0))
            self._write_event(file_version="brain.Event:2")
            # TensorBoard discards the earlier events from this step on.
            self._write_event(step=step + 1, session_log=SessionLog(status=SessionLog.START))
            self._open_files = stack.pop_all()

    def write(self, step: int, split: str, metrics: Mapping[str, float], **metadata: str) -> None:
        """Record the `metrics` of `split` after `step` updates."""
        row = {"step": step, "split": split, **metadata, **metrics}
        append_record(self._metrics_file, format_json(row).encode() + b"\n")
        values = [
            Summary.Value(tag=f"{split}/{name}", simple_value=value)
            for name, value in metrics.items()
            if isinstance(value, float)
        ]
        self._write_event(step=step, summary=Summary(value=values))

    def _write_event(self, **fields: Any) -> None:
        buffer = BytesIO()
        RecordWriter(buffer).write(Event(wall_time=time.time(), **fields).SerializeToString())
        append_record(self._events_file, buffer.getvalue())

    def sync(self) -> None:
        """Flush both files to disk, so that a checkpoint is never ahead of its metrics."""
        for file in (self._metrics_file, self._events_file):
            with wrap_write_errors(file.name):
                os.fsync(file.fileno())

    def close(self) -> None:
        """Close both files."""
        self._open_files.close()


def _get_size_through_step(path: Path, step: int) -> int:
    """Return the byte count of the lines up to `step`, which were flushed before its checkpoint.

    Raises:
        StorageError: One of those lines is damaged, so truncation could lose metrics.
    """
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    rows = [_parse_row(line) for line in lines]
    last_step = 0
    for index, row in enumerate(rows):
        if row is not None and row["step"] <= step:
            last_step = row["step"]
            continue
        if row is None:
            # A kill can truncate the last line, and a power failure can leave null bytes.
            is_partial = not lines[index].endswith(b"\n") or b"\0" in lines[index]
            is_after_step = is_partial and last_step == step
        else:
            is_after_step = row["step"] == step + 1
        if not is_after_step or any(later and later["step"] <= step for later in rows[index:]):
            raise StorageError(
                f"{path}, line {index + 1}: is damaged. Restore the file from a backup, or move it "
                "out of the run directory to continue without the earlier metrics"
            )
        return sum(map(len, lines[:index]))
    return sum(map(len, lines))


def _parse_row(line: bytes) -> dict[str, Any] | None:
    """Return the row in `line`, or None if `line` is unterminated or invalid."""
    try:
        row = json.loads(line.decode())
    except ValueError:
        return None
    match row:
        case {"step": int(), "split": "train", "loss": float()} | {"step": int(), "split": "val"}:
            metrics = [value for key, value in row.items() if key not in ("split", "protocol")]
            if line.endswith(b"\n") and all(
                isinstance(value, int | float | None) for value in metrics
            ):
                return row
    return None
