"""The command-line parser: the subcommands and their examples."""

import argparse
from collections.abc import Sequence
from typing import Any

import sldisent
from sldisent.cli.corpus_arguments import (
    RECORDING_OPTIONS,
    add_keypoints_arguments,
    add_prepare_arguments,
)
from sldisent.cli.inference_arguments import (
    add_annotate_arguments,
    add_embed_arguments,
    add_enroll_arguments,
    add_evaluate_arguments,
    add_explain_arguments,
    add_export_arguments,
    add_predict_arguments,
    add_report_arguments,
)
from sldisent.cli.training_arguments import (
    COMMON_SETTINGS,
    add_convert_arguments,
    add_demo_arguments,
    add_sweep_arguments,
    add_train_arguments,
)

_OVERRIDE_PREFIX = "--config."
_TRAIN_USAGE = "%(prog)s --config NAME_OR_FILE --data DATA --workdir RUN [--config.KEY=VALUE ...]"


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Parse `argv`, collecting `--config.KEY=VALUE` and `--config.KEY VALUE` in `overrides`."""
    parser = _build_parser()
    remaining_tokens = []
    overrides = {}
    tokens = iter(argv)
    for token in tokens:
        if not token.startswith(_OVERRIDE_PREFIX):
            remaining_tokens.append(token)
            continue
        key, equals, value = token.removeprefix(_OVERRIDE_PREFIX).partition("=")
        overrides[key] = value if equals else next(tokens, None)
        if overrides[key] is None:
            parser.error(f"{token} needs a value")
    arguments = parser.parse_args(remaining_tokens, argparse.Namespace(overrides=overrides))
    if overrides and arguments.command not in ("train", "sweep"):
        parser.error(f"{_OVERRIDE_PREFIX}KEY is for train and sweep, not {arguments.command}")
    if arguments.command == "prepare" and not (arguments.out or arguments.dry_run):
        parser.error("prepare needs --out DATA, or --dry-run")
    if arguments.command == "train" and not arguments.list_settings:
        missing = [f"--{name}" for name in ("data", "workdir") if not getattr(arguments, name)]
        if missing:
            parser.error(f"the following arguments are required: {', '.join(missing)}")
    if arguments.command == "evaluate":
        _check_evaluate_options(parser, vars(arguments))
    return arguments


def _check_evaluate_options(parser: argparse.ArgumentParser, options: dict[str, Any]) -> None:
    if options["recordings"]:
        if any(options[name] for name in ("data", "batch_size", "per_clip", "probe", "embeddings")):
            parser.error(
                "--recordings excludes --data, --batch-size, --per-clip, --probe and --embeddings"
            )
    elif any(options[name] for name in RECORDING_OPTIONS):
        parser.error("--keypoints, --pattern, --tier, --media and --fps need --recordings")


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sldisent", description=sldisent.__doc__, epilog="Start with: sldisent demo"
    )
    parser.add_argument("--version", action="version", version=f"sldisent {sldisent.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (summary, examples, add_arguments) in _COMMANDS.items():
        example_lines = [f"sldisent {name} {example}" for example in examples.splitlines()]
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog="\n  ".join(["example:", *example_lines]),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        add_arguments(command.add_argument)
    commands.choices["train"].usage = _TRAIN_USAGE
    commands.choices["train"].epilog = f"{COMMON_SETTINGS}\n{commands.choices['train'].epilog}"
    return parser


_COMMANDS = {
    "demo": (
        "draw synthetic signers, then prepare, train, evaluate, predict and report",
        "--workdir demo",
        add_demo_arguments,
    ),
    "keypoints": (
        "extract the signer's keypoints from each video, on this machine",
        "videos/ --out keypoints/",
        add_keypoints_arguments,
    ),
    "prepare": (
        "read a corpus once, into a data folder for training",
        "corpus/manifest.csv --out data --view cues\n"
        'folders/ --out data --view cues --pattern "{gloss}_{signer}_{take}"\n'
        'recordings/ --out data --view cues --tier "RH-ID*"',
        add_prepare_arguments,
    ),
    "train": (
        "train a model, or resume an unfinished run",
        "--config recommended --data data --workdir run --config.seed=1\n"
        "--config recommended --list-settings",
        add_train_arguments,
    ),
    "evaluate": (
        "score a run on a split, overall and signer by signer",
        "run --split val\nrun --recordings references/",
        add_evaluate_arguments,
    ),
    "predict": (
        "recognise the sign in each video or keypoint file",
        "asl2000 clip.mp4\nrun videos/ --csv signs.csv --elan elan/",
        add_predict_arguments,
    ),
    "annotate": (
        "find and label every sign in whole recordings",
        "asl2000 session.mp4 --elan drafts/\n"
        "run session.mp4 --segments session.eaf --tier Signs --elan drafts/",
        add_annotate_arguments,
    ),
    "enroll": (
        "make a run for your own signs from one or more examples of each, without training",
        "asl2000 dictionary/ --out my-signs\nmy-signs corpus/manifest.csv --out more-signs",
        add_enroll_arguments,
    ),
    "embed": (
        "write each clip's embedding to a file, for your own analysis",
        "asl2000 videos/ --out embeddings.npz",
        add_embed_arguments,
    ),
    "report": (
        "write a web page of scores, confusions and figures for runs or sweeps",
        "run other-run --out report.html",
        add_report_arguments,
    ),
    "sweep": (
        "train variants over seeds and folds of signers, and tabulate them",
        "--config skeleton --data data --workdir sweep --variants baseline reversal+kl --folds 5",
        add_sweep_arguments,
    ),
    "convert": (
        "turn a checkpoint of VKNet's PyTorch release into a run",
        "best.ckpt --out vknet-wlasl2000 --vocabulary train.pkl",
        add_convert_arguments,
    ),
    "explain": (
        "show what in a video a prediction rests on",
        "run clip.mp4 --out clip.webm",
        add_explain_arguments,
    ),
    "export": (
        "save a run as a program that needs JAX alone",
        "run --out model.jax",
        add_export_arguments,
    ),
}
