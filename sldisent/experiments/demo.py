"""`demo`: the full pipeline on a corpus of synthetic signers."""

import itertools
import logging
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from sldisent.corpus.prepare import prepare
from sldisent.corpus.synthetic.corpus import format_signer_name, synthetic_corpus
from sldisent.errors import UserError
from sldisent.inference.evaluate import Evaluation, evaluate
from sldisent.inference.prediction import Prediction
from sldisent.inference.recognizer import load
from sldisent.io.documents import create_file_atomically
from sldisent.io.urls import check_local_path
from sldisent.reporting.page import report
from sldisent.runs.runtime import configure_process
from sldisent.training.loop import train

logger = logging.getLogger(__name__)

_MARKER_FILENAME = "SYNTHETIC.txt"
# The takes of each sign by each signer. Few signers train, so that a model can rely on their looks.
_TAKE_COUNTS = {"train": (4, 4, 4), "val": (1, 1, 1), "test": (2, 2, 2, 2, 2, 2)}
_STORED_SIZE = 48


@dataclass(frozen=True)
class Demo:
    """The scores on unseen synthetic signers, and the prediction for one of their videos.

    `baseline` is the evaluation of the same model without the disentanglement terms.
    """

    evaluation: Evaluation
    video: Path
    true_gloss: str
    prediction: dict[str, Prediction]
    report: Path
    baseline: Evaluation


def demo(workdir: str | PathLike = "sldisent-demo") -> Demo:
    """Create a corpus, its store, two runs and a report in `workdir`, reusing existing ones."""
    configure_process()
    check_local_path(workdir)
    directory = Path(workdir)
    corpus = directory / "corpus"
    data = directory / "data"
    run = directory / "run"
    baseline = directory / "baseline"
    report_path = directory / "report.html"
    if not (directory / _MARKER_FILENAME).exists() and any(
        path.exists() for path in (corpus, data, run, baseline, report_path)
    ):
        raise UserError(
            f"{directory}: has a corpus, data or run that the demo did not create; choose "
            "another --workdir"
        )
    directory.mkdir(parents=True, exist_ok=True)
    with create_file_atomically(directory / _MARKER_FILENAME) as temporary_path:
        temporary_path.write_text(
            "Made by `sldisent demo`. The signers and signs are drawn, not real.\n"
        )

    manifest = corpus / "manifest.csv"
    if not manifest.exists():
        take_counts = list(itertools.chain(*_TAKE_COUNTS.values()))
        synthetic_corpus(
            corpus, signers=len(take_counts), takes=lambda number, _: take_counts[number - 1]
        )
    _prepare_store(manifest, data)
    for config, run_directory in (("demo:baseline", baseline), ("demo", run)):
        logger.info(
            "$ sldisent train --config %s --data %s --workdir %s", config, data, run_directory
        )
        train(config, data, run_directory)
    logger.info("$ sldisent evaluate %s", run)
    evaluation = evaluate(run, data)
    clip = evaluation.clips[0]
    video = corpus / clip.video
    keypoints = corpus / clip.keypoints
    logger.info("$ sldisent predict %s %s --keypoints %s", run, video, keypoints)
    prediction = load(run).predict(video, keypoints)
    logger.info("$ sldisent report %s %s --out %s", baseline, run, report_path)
    if not report_path.exists():
        report([baseline, run], report_path)
    gloss = clip.labels["gloss"][0]
    return Demo(evaluation, video, gloss, prediction, report_path, evaluate(baseline, data))


def _prepare_store(manifest: Path, data: Path) -> None:
    """Prepare `manifest` in `data`, unless that exists, with the splits of `_TAKE_COUNTS`."""
    names = map(format_signer_name, itertools.count(1))
    signers = {split: [next(names) for _ in counts] for split, counts in _TAKE_COUNTS.items()}
    logger.info(
        "$ sldisent prepare %s --out %s --view full --size %d --val-signers %s --test-signers %s",
        *(manifest, data, _STORED_SIZE, ",".join(signers["val"]), ",".join(signers["test"])),
    )
    if not data.exists():
        prepare(
            manifest,
            data,
            view="full",
            size=_STORED_SIZE,
            val_signers=signers["val"],
            test_signers=signers["test"],
        )
