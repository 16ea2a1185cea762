"""Loading of a validated config from a name or file, with overrides."""

import runpy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from sldisent.config.checks import check_config
from sldisent.config.settings import build_config, flatten_config
from sldisent.errors import UserError

SHIPPED = Path(__file__).parents[1] / "configs"


def load_config(
    source: str | PathLike | ConfigDict, overrides: Mapping[str, Any] | None = None
) -> ConfigDict:
    """Return a validated config.

    Args:
        source: A ConfigDict, or a shipped name or Python file with an optional ":variant".
        overrides: Values, or their command-line text, by dotted key.
    """
    base_config = source if isinstance(source, ConfigDict) else _run_config_file(str(source))
    config = build_config({**flatten_config(base_config), **(overrides or {})})
    check_config(config)
    return config


def read_config_file(source: str) -> tuple[dict[str, Any], str, str]:
    """Execute the config file `source`, and return its globals, its name and the variant."""
    name = source
    variant = ""
    if ":" in source and not Path(source).is_file():
        name, variant = source.rsplit(":", 1)
    shipped = {path.stem: path for path in sorted(SHIPPED.glob("[!_]*.py"))}
    path = shipped.get(name, Path(name))
    if path.suffix != ".py" or not path.is_file():
        raise UserError(
            f"{name}: is neither a Python file nor a shipped config ({', '.join(shipped)})"
        )
    return execute_python_file(path), name, variant


def execute_python_file(path: Path) -> dict[str, Any]:
    """Execute the user's file `path` and return its globals. Any exception becomes a UserError."""
    with _wrap_config_errors(str(path)):
        return runpy.run_path(str(path))


@contextmanager
def _wrap_config_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    except Exception as error:
        raise UserError(f"{name}: failed with {type(error).__name__}: {error}") from error


def _run_config_file(source: str) -> ConfigDict:
    names, name, variant = read_config_file(source)
    with _wrap_config_errors(name):
        config = names["get_config"](*filter(None, [variant]))
    if not isinstance(config, ConfigDict):
        raise UserError(
            f"{name}: get_config() must return a ConfigDict, not {type(config).__name__}"
        )
    return config
