"""Backbones from outside the package: an entry point, or a user's file named as FILE.py:CLASS.

A run keeps a copy of the file. Since runs are shared, a file is executed only if a config on this
account has named a file with the same content, or if the user opts in with `TRUST_VARIABLE`.
"""

import functools
import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import EntryPoint
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from sldisent.config.loading import execute_python_file
from sldisent.config.settings import default_config, flatten_config
from sldisent.errors import UserError
from sldisent.io.documents import create_file_atomically
from sldisent.io.files import get_cache_directory
from sldisent.models.backbones.base import Backbone

PLUGIN_FILENAME = "backbone.py"
TRUST_VARIABLE = "SLDISENT_TRUST_CODE"

_trusted_digests: set[str] = set()  # For this process, even if the cache is read-only.


class PluginReference(NamedTuple):
    """A class in a Python file."""

    path: Path
    class_name: str

    def __str__(self) -> str:
        return f"{self.path.resolve()}:{self.class_name}"


@dataclass(frozen=True)
class DeclaredSettings:
    """A backbone's `config`, in which reading an undeclared key raises a `UserError`."""

    _config: ConfigDict
    _backbone_name: str
    _prefix: str = ""

    def __getitem__(self, name: str) -> Any:
        key = self._prefix + name
        if isinstance(default_config().get(key), ConfigDict):
            return DeclaredSettings(self._config, self._backbone_name, f"{key}.")
        declared = flatten_config(self._config)
        if key not in declared:
            is_setting = key in flatten_config(default_config())
            hint = f"add {key!r} to its config_keys" if is_setting else "there is no such key"
            raise UserError(f"{self._backbone_name}: cannot read config.{key}; {hint}")
        return declared[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # `copy` and Flax look up special attributes with `hasattr`.
            raise AttributeError(name)
        return self[name]


def check_plugin_class(backbone_class: Any, name: str) -> type[Backbone]:
    """Return `backbone_class`, or raise a `UserError` for `name` unless it is a valid backbone."""
    if not (isinstance(backbone_class, type) and issubclass(backbone_class, Backbone)):
        raise UserError(f"{name}: is not a subclass of sldisent.Backbone")
    if undefined := sorted(backbone_class.__abstractmethods__):
        raise UserError(f"{name}: must define {' and '.join(undefined)}")
    valid_keys = {key for key in flatten_config(default_config()) if "." in key}
    for attribute in ("config_keys", "shape_keys"):
        keys = getattr(backbone_class, attribute)
        if not valid_keys.issuperset(keys):
            invalid = keys if isinstance(keys, str) else sorted(set(keys) - valid_keys)
            raise UserError(
                f"{name}: {attribute} must be a set of existing config keys, such as "
                f"{{'model.width'}}, not {invalid!r}"
            )
    return backbone_class


def load_entry_point(entry_point: EntryPoint) -> Any:
    """Import the object of `entry_point`. Any exception becomes a `UserError`."""
    try:
        return entry_point.load()
    except Exception as error:
        raise UserError(
            f"the backbone {entry_point.name!r} cannot be imported from {entry_point.value}: "
            f"{type(error).__name__}: {error}"
        ) from error


def parse_plugin_reference(name: str, run_directory: Path | None = None) -> PluginReference | None:
    """Parse `name` if it is FILE.py:CLASS. The path is the copy in `run_directory`, if any."""
    filename, _, class_name = name.rpartition(":")
    if not filename.endswith(".py"):
        return None
    if run_directory and (run_directory / PLUGIN_FILENAME).is_file():
        return PluginReference(run_directory / PLUGIN_FILENAME, class_name)
    if not Path(filename).is_file():
        raise UserError(f"{filename}: no such file, which config.model.backbone names")
    return PluginReference(Path(filename), class_name)


def trust_plugin(name: str) -> None:
    """Allow the execution of the file that the backbone `name` refers to, and of its copies."""
    if reference := parse_plugin_reference(name):
        marker_path = _get_marker_path(reference.path)
        _trusted_digests.add(marker_path.name)
        with suppress(OSError):
            marker_path.parent.mkdir(parents=True, exist_ok=True)
            marker_path.touch()


def copy_plugin(name: str, run_directory: Path) -> None:
    """Copy the file that the backbone `name` refers to, if any, into `run_directory`."""
    if reference := parse_plugin_reference(name, run_directory):
        with create_file_atomically(run_directory / PLUGIN_FILENAME) as temporary_path:
            temporary_path.write_bytes(reference.path.read_bytes())


def load_plugin_class(reference: PluginReference) -> Any:
    """Execute the file of `reference` if it is trusted, and return its class."""
    marker_path = _get_marker_path(reference.path)
    is_trusted = marker_path.name in _trusted_digests or marker_path.exists()
    if not is_trusted and os.environ.get(TRUST_VARIABLE) != "1":
        raise UserError(
            f"{reference.path}: this run's backbone is Python code that you have not trained with. "
            f"Read the file, and if you trust it, set {TRUST_VARIABLE}=1"
        )
    namespace = _execute_once(reference.path, marker_path.name)
    if reference.class_name not in namespace:
        raise UserError(f"{reference.path}: defines no class {reference.class_name!r}")
    return namespace[reference.class_name]


def compute_plugin_digest(path: Path) -> str:
    """Return the SHA-256 of the file `path`."""
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _get_marker_path(path: Path) -> Path:
    return get_cache_directory() / "trusted" / compute_plugin_digest(path)


@functools.cache
def _execute_once(path: Path, digest: str) -> dict[str, Any]:
    """`digest` is part of the cache key, so that an edited file is executed again."""
    return execute_python_file(path)
