"""Annotated segments as a CSV file."""

from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path

from sldisent.annotation.labelling import AnnotatedSegment
from sldisent.io.documents import check_new_file
from sldisent.io.tables import write_csv


def save_segments_csv(
    segments: Iterable[AnnotatedSegment], path: str | PathLike, top_k: int = 5
) -> None:
    """Write `segments` to the new CSV file `path`, with one row for each segment and head.

    A rejected label is omitted. The alternatives are the `top_k` labels.
    """

    def generate_rows() -> Iterator[list[object]]:
        yield ["video", "start", "end", "status", "head", "label", "probability", "alternatives"]
        for segment in segments:
            cells: list[object] = [str(segment.video), segment.start, segment.end, segment.status]
            if segment.status == "no_sign":
                yield [*cells, "", "", "", ""]
                continue
            for head, prediction in segment.heads.items():
                label_cells: list[object] = ["", ""]
                if labels := prediction.get_accepted_labels():
                    label_cells = ["|".join(labels), round(prediction.top(1)[0][1], 6)]
                yield [*cells, head, *label_cells, prediction.format_alternatives(top_k)]

    check_new_file(Path(path))
    write_csv(Path(path), generate_rows())
