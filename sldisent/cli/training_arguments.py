"""The arguments of the commands that create runs from a config or a checkpoint."""

from pathlib import Path

from sldisent.cli.argument_types import AddArgument, parse_location, parse_positive_integer

COMMON_SETTINGS = """common settings, each as --config.KEY=VALUE (--list-settings shows all):
  seed                     the random seed
  model.heads              the label columns to learn, as in gloss,handshape
  model.weights            a run to start from, or asl2000
  data.test_signers        the signers to hold out, as in anna,ben
  train.epochs             the passes over the training clips
  train.steps              the exact number of steps, in place of train.epochs
  train.batch_size         the clips in each step
  optimizer.learning_rate  the highest learning rate
"""


def add_demo_arguments(add: AddArgument) -> None:
    """Declare the arguments of `demo` with `add`."""
    add(
        "--workdir",
        metavar="DIR",
        type=Path,
        default=Path("sldisent-demo"),
        help="the folder for all that it makes (default: %(default)s)",
    )


def _add_training_arguments(add: AddArgument, *, requires_data: bool = True) -> None:
    add(
        "--config",
        metavar="NAME_OR_FILE",
        required=True,
        help="start with recommended, or without keypoints few_signers. Others are finetune, "
        "skeleton, shallow, resnet18, vknet, components or a Python file, each with an optional "
        ":variant. "
        "--config.KEY=VALUE changes a setting",
    )
    add(
        "--data",
        metavar="DATA",
        type=parse_location,
        required=requires_data,
        help="a folder made by prepare",
    )


def add_train_arguments(add: AddArgument) -> None:
    """Declare the arguments of `train` with `add`."""
    _add_training_arguments(add, requires_data=False)
    add(
        "--workdir",
        metavar="RUN",
        type=parse_location,
        help="the folder for the model, called a run",
    )
    add(
        "--list-settings",
        action="store_true",
        help="only print every setting of the config and its value; needs no --data or --workdir",
    )
    add("--distributed", action="store_true", help="join the other hosts of a Slurm job or TPU pod")
    add("--coordinator", metavar="ADDRESS:PORT", help="or join them at the first host's address")
    add(
        "--hosts",
        metavar="N",
        type=parse_positive_integer,
        help="with --coordinator: how many there are",
    )
    add("--host-id", metavar="I", type=int, help="with --coordinator: this one's number, from 0")


def add_sweep_arguments(add: AddArgument) -> None:
    """Declare the arguments of `sweep` with `add`."""
    _add_training_arguments(add)
    add(
        "--workdir",
        metavar="DIR",
        type=parse_location,
        required=True,
        help="gets the runs and the tables",
    )
    add(
        "--variants",
        metavar="VARIANT",
        nargs="+",
        default=[],
        help="such as baseline, or reversal+kl+loss.kl=0.3 (default: the config's rows)",
    )
    add(
        "--seeds",
        metavar="N",
        nargs="+",
        type=int,
        default=[0, 1, 2],
        help="of each variant (default: 0 1 2)",
    )
    add(
        "--folds",
        metavar="K",
        help="hold out each of K groups of signers in turn; the word signers makes each a group",
    )
    add(
        "--splits",
        nargs="+",
        choices=("val", "test"),
        default=["val", "test"],
        help="to score; with val alone, the test signers play no part (default: both)",
    )
    add(
        "--tune",
        metavar="KEY=RANGE",
        action="append",
        default=[],
        help="optimise on val over LOW:HIGH, LOW:HIGH:log or A,B,C, as in "
        "optimizer.learning_rate=1e-3:1e-2:log; loss.head_weights needs no range; may be repeated",
    )
    add(
        "--trials",
        metavar="N",
        type=parse_positive_integer,
        help="of that optimisation (default: 20)",
    )
    add("--no-probe", dest="probe", action="store_false", help="skip the signer probe")


def add_convert_arguments(add: AddArgument) -> None:
    """Declare the arguments of `convert` with `add`."""
    add("checkpoint", metavar="CHECKPOINT", type=Path, help="a PyTorch or .safetensors file")
    add("--out", metavar="RUN", type=parse_location, required=True, help="a new folder for the run")
    add(
        "--vocabulary",
        metavar="FILE",
        type=Path,
        help="the release's train.pkl, or a list of the glosses (default: class numbers)",
    )
    add(
        "--frames",
        metavar="N",
        type=parse_positive_integer,
        default=64,
        help="the window that the weights were trained on (default: 64)",
    )
    add(
        "--size",
        metavar="PIXELS",
        type=parse_positive_integer,
        default=224,
        help="the side of their frames (default: 224)",
    )
    add(
        "--fps",
        type=float,
        default=25,
        help="their frame rate; 0 takes consecutive frames, as the release does (default: 25)",
    )
