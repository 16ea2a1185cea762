"""The interpreter and the environment variables of an extractor's worker process."""

import importlib.util
import logging
import os
import platform
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import filelock

from sldisent.errors import UserError
from sldisent.io.files import get_cache_directory

logger = logging.getLogger(__name__)

# MediaPipe has no wheels for later Python versions. uv finds an interpreter or downloads one.
_MEDIAPIPE_PYTHON = sys.executable if sys.version_info < (3, 13) else ">=3.11,<3.13"
# Its declared dependencies, without JAX and with headless OpenCV.
_MEDIAPIPE_REQUIREMENTS = (
    "absl-py",
    "attrs",
    "flatbuffers",
    "matplotlib",
    "numpy<2",
    "opencv-python-headless<4.12",
    "protobuf>=4.25.3,<5",
)
# These configure the caller's interpreter and packages, and do not apply to another environment.
_CALLER_VARIABLES = re.compile("PYTHON.*|UV_.*|VIRTUAL_ENV|PROTOCOL_BUFFERS_.*|MATPLOTLIBRC")
# These say where uv downloads from and caches to. The others, such as Colab's UV_CONSTRAINT,
# UV_PRERELEASE and UV_SYSTEM_PYTHON, would change what is installed, or where.
_UV_DOWNLOAD_VARIABLES = re.compile(
    "UV_(.*INDEX.*|.*MIRROR|.*CACHE.*|.*TIMEOUT|HTTP_.*|CONCURRENT_.*|FIND_LINKS|OFFLINE|NATIVE_TLS"
    "|SYSTEM_CERTS|INSECURE_HOST|KEYRING_PROVIDER|CREDENTIALS_DIR|CONFIG_FILE|NO_CONFIG|LINK_MODE"
    "|PYTHON_INSTALL_DIR|PYTHON_DOWNLOADS.*)"
)
_ALTERNATIVES = "Use --extractor rtmlib, or give keypoint files with --keypoints"


class WorkerCommand(NamedTuple):
    """The `args` and `env` of `subprocess.Popen`."""

    arguments: list[str | Path]
    environment: dict[str, str]


def get_worker_command(extractor: str) -> WorkerCommand:
    """Return the command of `extractor`'s worker, installing MediaPipe on first use.

    rtmlib runs in this interpreter. MediaPipe's pins conflict with JAX's, so it has its own.
    """
    python: str | Path = sys.executable
    if extractor == "rtmlib":
        if not importlib.util.find_spec("rtmlib"):
            raise UserError("rtmlib is not installed; install sldisent's extra, [rtmlib]")
        environment = dict(os.environ)
    else:
        python = _install_mediapipe()
        environment = _get_isolated_environment()
    # Jupyter sets a backend that only its own kernel can import.
    environment["MPLBACKEND"] = "agg"
    script = Path(__file__).with_name("worker.py")
    return WorkerCommand([python, "-P", script, extractor], environment)


def get_mediapipe_version() -> str:
    """Return the last release for this platform whose wheel holds the weights.

    Later releases download their weights and send usage data.
    """
    is_linux_arm64 = sys.platform == "linux" and platform.machine() in ("aarch64", "arm64")
    return "0.10.18" if is_linux_arm64 else "0.10.21"


def _get_isolated_environment() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if not _CALLER_VARIABLES.fullmatch(name)
        or (value and _UV_DOWNLOAD_VARIABLES.fullmatch(name))
    }


def _install_mediapipe() -> Path:
    """Create MediaPipe's virtual environment unless it exists, and return its interpreter."""
    version = get_mediapipe_version()
    directory = get_cache_directory().absolute() / f"mediapipe-{version}"
    python = directory / "bin/python"
    ready_marker = directory / "ready"
    directory.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{directory}.lock"):
        if not (ready_marker.exists() and python.exists()):
            logger.info("Installing MediaPipe %s in %s, once", version, directory)
            _run_uv("venv", "--clear", "--no-project", "--python", _MEDIAPIPE_PYTHON, directory)
            install = ("pip", "install", "--compile-bytecode", "--python", python)
            _run_uv(*install, "--no-deps", f"mediapipe=={version}")
            _run_uv(*install, *_MEDIAPIPE_REQUIREMENTS)
            ready_marker.touch()
    return python


def _run_uv(*arguments: str | Path) -> None:
    from uv import find_uv_bin

    process = subprocess.run(
        [find_uv_bin(), "--quiet", *arguments],
        cwd=get_cache_directory(),  # uv would apply the constraints of a project in the caller's.
        env=_get_isolated_environment(),
        capture_output=True,
        text=True,
    )
    if not process.returncode:
        return
    message = " ".join(process.stderr.split())
    if "matching platform tag" in message:
        raise UserError(
            f"MediaPipe {get_mediapipe_version()} has no wheel for this platform "
            f"({platform.platform()}). It needs macOS, or Linux with glibc on x86-64 or arm64. "
            f"{_ALTERNATIVES}"
        )
    raise UserError(
        f"MediaPipe could not be installed; uv reported: {message[:400]}. {_ALTERNATIVES}"
    )
