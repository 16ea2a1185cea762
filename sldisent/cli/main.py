"""The commands: each calls one public function and prints its result."""

import atexit
import gc
import io
import logging
import os
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import sldisent
from sldisent.cli import text
from sldisent.cli.arguments import parse_arguments
from sldisent.cli.corpus_arguments import RECORDING_OPTIONS, SOURCE_OPTIONS
from sldisent.errors import UserError
from sldisent.io.documents import check_new_file, create_file_atomically, format_json
from sldisent.io.storage_errors import wrap_write_errors
from sldisent.io.urls import check_local_path, restore_urls

if TYPE_CHECKING:
    from sldisent.data.entries import Entry

# The gc threshold in allocations. At the default, gc takes a fifth of import and tracing time.
GC_THRESHOLD = 100_000
_RESUMABLE_COMMANDS = ("demo", "keypoints", "train", "sweep", "annotate")
_INFERENCE_COMMANDS = ("evaluate", "predict", "annotate", "enroll", "embed", "explain", "report")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` and return its exit status."""
    arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)  # Collecting JAX's objects at exit would take half a second.
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may not cover a label.
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.setFormatter(_PlainFormatter())
    logger = logging.getLogger("sldisent")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    # When one read or write fails, Orbax abandons the others, and each would print a traceback.
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)
    sys.unraisablehook = _report_unraisable_exception
    options = vars(arguments)
    if arguments.command in _INFERENCE_COMMANDS:
        from sldisent.runs.runtime import configure_process  # It imports JAX.

        configure_process()
    try:
        _check_local_paths(options)
        # For files that a library writes directly, such as the figures of a report.
        with wrap_write_errors(options.get("out") or options.get("workdir") or "output"):
            return _COMMANDS[arguments.command](arguments) or 0
    except BrokenPipeError:
        return 1
    except (UserError, OSError) as error:
        _print_error(error)
        return 1
    except KeyboardInterrupt:
        hint = (
            " Run the same command to resume." if arguments.command in _RESUMABLE_COMMANDS else ""
        )
        print(f"Interrupted.{hint}", file=sys.stderr)
        return 130


def _check_local_paths(options: dict[str, Any]) -> None:
    """Reject a URL in the `options` of type `Path`. Those that accept one parse it to a string."""
    for value in options.values():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, Path):
                check_local_path(item)


def _report_unraisable_exception(unraisable: Any) -> None:
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return _format_line(record.getMessage())


def _format_line(line: object) -> str:
    return text.escape_control_characters(restore_urls(str(line)))


def _print_error(error: Exception) -> None:
    print(f"sldisent: error: {_format_line(error)}", file=sys.stderr)


def _print_lines(*lines: str) -> None:
    _print_output("\n".join(map(_format_line, lines)))


def _print_output(output: str) -> None:
    with wrap_write_errors("standard output"):
        try:
            print(output, flush=True)
        except OSError:
            # Python flushes the buffer again at exit, which would print a second error.
            with Path(os.devnull).open("wb") as null_file:
                os.dup2(null_file.fileno(), sys.stdout.fileno())
            raise


def _serialise_clip(clip: "Entry") -> dict[str, Any]:
    """Return the keys that identify `clip` in a line of --per-clip."""
    return {
        "row": clip.row,
        "video": clip.video,
        "keypoints": clip.keypoints,
        "signer": clip.signer,
        "split": clip.split,
        "start": clip.start,
        "end": clip.end,
        "labels": clip.labels,
        "footage": clip.footage,
        "digest": clip.digest,
        "extractor": clip.extractor,
    }


def _serialise_heads(heads: "dict[str, sldisent.Prediction]", top_k: int | None) -> dict[str, Any]:
    return {
        name: [
            {"label": label, "probability": probability}
            for label, probability in prediction.top(top_k)
        ]
        for name, prediction in heads.items()
    }


def _serialise_match(match: "sldisent.Match") -> dict[str, Any]:
    return {
        "label": match.reference.gloss,
        "video": match.reference.video,
        "start": match.reference.start,
        "end": match.reference.end,
        "signer": match.reference.signer,
        "similarity": match.similarity,
    }


def _run_demo(arguments: Namespace) -> None:
    result = sldisent.demo(arguments.workdir)
    _print_output(f"Synthetic signers\n{text.describe_scores(result.evaluation.scores)}\n")
    _print_output(text.describe_prediction(result.video, result.prediction, top_k=3))
    _print_output(f"  true gloss: {result.true_gloss}\n")
    baseline, disentangled = (
        evaluation.scores["heads"]["gloss"]["top1"]
        for evaluation in (result.baseline, result.evaluation)
    )
    _print_lines(
        f"Top-1 on unseen synthetic signers: {baseline:.1%} without disentanglement, "
        f"{disentangled:.1%} with it",
        f"{result.report}: compares the two models; open it in a browser",
    )


def _get_options(arguments: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in names}


def _run_keypoints(arguments: Namespace) -> int:
    results = sldisent.extract_keypoints(
        arguments.videos, arguments.out, extractor=arguments.extractor
    )
    errors = [result for result in results.values() if isinstance(result, UserError)]
    for error in errors:
        _print_error(error)
    _print_lines(f"{arguments.out}: has the keypoints of {len(results) - len(errors)} videos")
    return int(bool(errors))


def _run_prepare(arguments: Namespace) -> None:
    options = _get_options(arguments, *(field.name for field in fields(sldisent.CorpusOptions)))
    if arguments.dry_run:
        corpus = sldisent.survey(arguments.source, **options)
        _print_lines(
            *corpus.summary(), *(f"row {row}: {cause}" for row, cause in corpus.faults.items())
        )
        return
    options |= _get_options(arguments, "skip_unreadable", "reuse")
    _print_output(text.describe_store(sldisent.prepare(arguments.source, arguments.out, **options)))


def _run_train(arguments: Namespace) -> None:
    if arguments.list_settings:
        from sldisent.config.loading import load_config
        from sldisent.config.settings import flatten_config

        settings = flatten_config(load_config(arguments.config, arguments.overrides))
        _print_lines(*text.describe_settings(settings))
        return
    host_options = _get_options(arguments, "coordinator", "hosts", "host_id")
    if arguments.distributed or any(value is not None for value in host_options.values()):
        sldisent.join_hosts(**host_options)
    progress = sldisent.train(
        arguments.config, arguments.data, arguments.workdir, arguments.overrides
    )
    _print_lines(
        f"{arguments.workdir}: finished at step {progress.step}; the best checkpoint is that "
        f"of step {progress.best_step}"
    )


def _run_sweep(arguments: Namespace) -> None:
    options = _get_options(arguments, "variants", "seeds", "folds", "splits", "trials", "probe")
    search_space = dict(request.partition("=")[::2] for request in arguments.tune)
    table = sldisent.sweep(
        arguments.config,
        arguments.data,
        arguments.workdir,
        arguments.overrides,
        tune=search_space,
        **options,
    )
    _print_lines(*table.markdown().splitlines())


def _run_report(arguments: Namespace) -> None:
    options = _get_options(arguments, "data", "split", "figures", "frames")
    _print_lines(
        f"{sldisent.report(arguments.sources, arguments.out, **options)}: open it in a browser"
    )


def _run_evaluate_recordings(arguments: Namespace) -> None:
    options = _get_options(arguments, *RECORDING_OPTIONS)
    scores = sldisent.evaluate_recordings(_load_run(arguments), arguments.recordings, **options)
    _print_output(format_json(scores) if arguments.json else text.describe_recording_scores(scores))


def _load_run(arguments: Namespace) -> "sldisent.Recognizer":
    return sldisent.load(arguments.run, **_get_options(arguments, "checkpoint", "windows", "fuse"))


def _run_evaluate(arguments: Namespace) -> None:
    if arguments.recordings:
        _run_evaluate_recordings(arguments)
        return
    for path in filter(None, (arguments.per_clip, arguments.embeddings)):
        check_new_file(path)
    run = arguments.run
    data = arguments.data
    options = _get_options(arguments, "split", "checkpoint", "batch_size", "windows", "fuse")
    evaluation = sldisent.evaluate(run, data, **options)
    scores = evaluation.scores
    if arguments.probe:
        scores |= {"probe": sldisent.probe(run, data, checkpoint=arguments.checkpoint)}
    with ExitStack() as stack:  # Creates both files or neither, so that the command can be retried.
        if arguments.per_clip:
            temporary_path = stack.enter_context(create_file_atomically(arguments.per_clip))
            with temporary_path.open("w", encoding="utf-8") as file:
                for clip, heads in zip(evaluation.clips, evaluation.predictions, strict=True):
                    row = _serialise_clip(clip) | {"heads": _serialise_heads(heads, None)}
                    print(format_json(row), file=file)
        if arguments.embeddings:
            options = _get_options(arguments, "split", "checkpoint")
            sldisent.embed(run, data, **options).save(arguments.embeddings)
    _print_output(format_json(scores) if arguments.json else text.describe_scores(scores))


def _run_predict(arguments: Namespace) -> int:
    recognizer = _load_run(arguments)
    failed_videos = []

    def print_results() -> Iterator[Any]:
        results = recognizer.predict_files(arguments.videos, arguments.keypoints, fps=arguments.fps)
        for video, result in results:
            if isinstance(result, UserError):
                failed_videos.append(video)
                _print_failure(video, result, arguments)
            else:
                _print_prediction(video, result, arguments)
                if arguments.elan:
                    sldisent.save_elan(video, result, arguments.elan, fps=arguments.fps)
            yield video, result

    if arguments.csv:
        sldisent.save_csv(print_results(), arguments.csv, arguments.top_k)
    else:
        deque(print_results(), maxlen=0)
    return int(bool(failed_videos))


def _run_annotate(arguments: Namespace) -> int:
    failed_recordings = []

    def report_failure(recording: Path, error: UserError) -> None:
        failed_recordings.append(recording)
        _print_failure(recording, error, arguments)

    options = _get_options(
        arguments, "keypoints", "fps", "segments", "tier", "elan", "merge", "signer", "top_k"
    )
    segments = sldisent.annotate(
        _load_run(arguments), arguments.recordings, on_error=report_failure, **options
    )

    def print_segments() -> Iterator["sldisent.AnnotatedSegment"]:
        for segment in segments:
            interval = {"start": segment.start, "end": segment.end}
            _print_prediction(segment.video, segment.heads, arguments, interval)
            yield segment

    if arguments.csv:
        sldisent.save_segments_csv(print_segments(), arguments.csv, arguments.top_k)
    else:
        deque(print_segments(), maxlen=0)
    return int(bool(failed_recordings))


def _print_failure(video: Path, error: UserError, arguments: Namespace) -> None:
    _print_error(error)
    if arguments.json:
        _print_output(format_json({"video": str(video), "error": str(error)}))


def _print_prediction(
    video: Path,
    heads: "dict[str, sldisent.Prediction]",
    arguments: Namespace,
    interval: dict[str, float] | None = None,
) -> None:
    """Print `heads` for `video`, or for its `interval`: "start" and "end" in seconds."""
    if not arguments.json:
        title = (
            f"{video}, {interval['start']:.2f} s to {interval['end']:.2f} s" if interval else video
        )
        _print_output(text.describe_prediction(title, heads, arguments.top_k))
        return
    row: dict[str, Any] = {
        "video": str(video),
        **(interval or {}),
        "status": sldisent.get_status(heads),
        "heads": _serialise_heads(heads, arguments.top_k),
    }
    for prediction in heads.values():
        if matches := prediction.find_nearest(arguments.top_k):
            row["references"] = list(map(_serialise_match, matches))
    _print_output(format_json(row))


def _run_enroll(arguments: Namespace) -> None:
    options = _get_options(arguments, "split", "checkpoint", *SOURCE_OPTIONS)
    run = sldisent.enroll(arguments.run, arguments.source, arguments.out, **options)
    _print_lines(
        f"{run.path}: recognises {len(run.vocabularies['gloss'])} signs from "
        f"{len(run.references)} reference clips"
    )


def _run_embed(arguments: Namespace) -> None:
    check_new_file(arguments.out)
    options = _get_options(arguments, "split", "checkpoint", *SOURCE_OPTIONS)
    embeddings = sldisent.embed(arguments.run, arguments.sources, **options)
    embeddings.save(arguments.out)
    _print_lines(f"{arguments.out}: has the embeddings of {len(embeddings.videos)} clips")


def _run_convert(arguments: Namespace) -> None:
    options = _get_options(arguments, "vocabulary", "frames", "size", "fps")
    run = sldisent.convert(arguments.checkpoint, arguments.out, **options)
    capability = (
        f"predicts {len(run.vocabularies['gloss'])} glosses, and " if run.vocabularies else ""
    )
    _print_lines(f"{run.path}: {capability}starts a training as --config.model.weights={run.path}")


def _run_explain(arguments: Namespace) -> None:
    options = _get_options(
        arguments, "keypoints", "out", "head", "label", "compare", "fast", "checkpoint", "fps"
    )
    for explanation in sldisent.explain(arguments.run, arguments.video, **options):
        _print_lines(
            f"{arguments.out}: shows why {explanation.run} gives {explanation.probability:.1%} "
            f"to the {explanation.head} {explanation.label}"
        )
        if (scores := explanation.scores) and (random_scores := explanation.random_scores):
            _print_lines(
                f"  deletion {scores.deletion:.2f} (random map {random_scores.deletion:.2f}; "
                "lower is better)",
                f"  insertion {scores.insertion:.2f} (random map {random_scores.insertion:.2f}; "
                "higher is better)",
            )


def _run_export(arguments: Namespace) -> None:
    options = _get_options(arguments, "checkpoint", "preprocessed")
    _print_lines(*map(str, sldisent.export(arguments.run, arguments.out, **options)))


_COMMANDS = {
    "demo": _run_demo,
    "keypoints": _run_keypoints,
    "prepare": _run_prepare,
    "train": _run_train,
    "sweep": _run_sweep,
    "report": _run_report,
    "evaluate": _run_evaluate,
    "predict": _run_predict,
    "annotate": _run_annotate,
    "enroll": _run_enroll,
    "embed": _run_embed,
    "convert": _run_convert,
    "explain": _run_explain,
    "export": _run_export,
}
