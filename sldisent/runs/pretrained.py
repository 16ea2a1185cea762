"""The runs that ship inside the package, which are named instead of located."""

import logging
from os import PathLike
from pathlib import Path

from sldisent.io.remote import fetch_directory

logger = logging.getLogger(__name__)

PRETRAINED_DIRECTORY = Path(__file__).parents[1] / "pretrained"
PRETRAINED_NAMES = ("asl2000",)


def resolve_run_path(run: str | PathLike) -> Path:
    """Return the local directory of `run`: a path, a gs:// URL, or a name in `PRETRAINED_NAMES`.

    A `Path` is never a name, since `Path("./asl2000")` equals `Path("asl2000")`.
    """
    if run not in PRETRAINED_NAMES:
        return fetch_directory(run)
    if Path(run, "run.json").is_file():
        logger.warning("%s is the shipped run; the directory of that name is ./%s", run, run)
    return PRETRAINED_DIRECTORY / run
