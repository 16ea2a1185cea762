"""Predictions as files for other programs: a spreadsheet, and ELAN."""

from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path

from sldisent.errors import UserError
from sldisent.inference.inputs import open_recording
from sldisent.inference.prediction import Prediction, get_status
from sldisent.io.documents import check_new_file
from sldisent.io.elan import Annotation, write_annotations
from sldisent.io.storage_errors import wrap_write_errors
from sldisent.io.tables import write_csv
from sldisent.io.video import DEFAULT_FPS

type Result = tuple[Path, dict[str, Prediction] | UserError]


def save_csv(results: Iterable[Result], path: str | PathLike, top_k: int = 5) -> None:
    """Write `results` of `Recognizer.predict_files` to a new CSV file, one row per label.

    Each head has `top_k` rows. Its `answer` column is empty unless its status is "accepted".
    """

    def generate_rows() -> Iterator[list[object]]:
        yield ["video", "head", "rank", "label", "probability", "error", "status", "answer"]
        for video, heads in results:
            if isinstance(heads, UserError):
                yield [str(video), "", "", "", "", str(heads), "", ""]
                continue
            for head, prediction in heads.items():
                accepted = "|".join(prediction.get_accepted_labels())
                for rank, (label, probability) in enumerate(prediction.top(top_k), 1):
                    cells = [str(video), head, rank, label, round(probability, 6), ""]
                    yield [*cells, get_status(heads), accepted]

    check_new_file(Path(path))
    write_csv(Path(path), generate_rows())


def save_elan(
    video: str | PathLike,
    heads: dict[str, Prediction],
    folder: str | PathLike,
    *,
    fps: float | None = None,
) -> Path:
    """Write a new .eaf file in `folder` with a tier for each of `heads`; never overwrite a file.

    The tier of a rejected head is empty, and the tier "status" has the status of the clip.
    `video` may be a keypoint file, whose frame rate is `fps` unless it states one.
    """
    source = open_recording(video, fps or DEFAULT_FPS)
    output_directory = Path(folder)
    end = max(1, round(1000 * (source.get_timestamps()[-1] + 1 / source.fps)))
    tiers: dict[str, list[Annotation]] = {head: [] for head in heads}
    for head, prediction in heads.items():
        if prediction.status == "accepted":
            tiers[head].append(Annotation(0, end, "|".join(prediction.answer())))
        elif prediction.status == "unknown":
            tiers[f"{head} alternatives"] = [Annotation(0, end, prediction.format_alternatives())]
    status_tier = "status (sldisent)" if "status" in heads else "status"
    tiers[status_tier] = [Annotation(0, end, get_status(heads))]
    with wrap_write_errors(output_directory):
        return write_annotations(output_directory, Path(video), tiers)
