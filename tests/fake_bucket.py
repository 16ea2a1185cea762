"""An offline replacement for gcsfs. As a script, it runs the command line with it.

Like a bucket, it has a flat namespace, no append, and objects that appear when they are closed.
"""

import importlib.util
import io
import os
import sys
import uuid
from pathlib import Path
from urllib.parse import quote, unquote

import fsspec
import pytest

ROOT_VARIABLE = "FAKE_BUCKET_ROOT"


def get_object_path(key):
    return Path(os.environ[ROOT_VARIABLE], quote(key, safe=""))


def list_keys():
    names = os.listdir(os.environ[ROOT_VARIABLE])  # noqa: PTH208
    return sorted(unquote(name) for name in names if not name.startswith("."))


def mutate_object(key, content):
    """Write `content` to `key` atomically, or delete `key` if `content` is None."""
    path = get_object_path(key)
    if content is None:
        path.unlink()
        return
    temporary_path = path.with_name(f".{uuid.uuid4()}")
    temporary_path.write_bytes(content)
    temporary_path.replace(path)


def read_tree(directory):
    paths = [path for path in directory.rglob("[!.]*") if path.is_file()]
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def copy_to_bucket(directory, url):
    for name, content in read_tree(directory).items():
        mutate_object(f"{url.removeprefix('gs://')}/{name}", content)


class ObjectWriter(io.BytesIO):
    def __init__(self, key):
        super().__init__()
        self.key = key

    def close(self):
        if not self.closed:
            content = self.getvalue()
            super().close()
            mutate_object(self.key, content)


class FakeBucketFileSystem(fsspec.AbstractFileSystem):
    protocol = ("gs", "gcs")

    def ls(self, path, detail=True, **_):
        prefix = f"{self._strip_protocol(path)}/"
        suffixes = [key.removeprefix(prefix) for key in list_keys() if key.startswith(prefix)]
        names = sorted({prefix + suffix.partition("/")[0] for suffix in suffixes})
        return [self.info(name) for name in names] if detail else names

    def info(self, path, **_):
        key = self._strip_protocol(path)
        if get_object_path(key).exists():
            stat = get_object_path(key).stat()
            return {"name": key, "type": "file", "size": stat.st_size, "mtime": stat.st_mtime}
        if self.ls(key, detail=False):
            return {"name": key, "type": "directory", "size": 0}
        raise FileNotFoundError(key)

    def _open(self, path, mode="rb", **_):
        assert mode in ("rb", "wb")
        return ObjectWriter(path) if mode == "wb" else get_object_path(path).open("rb")

    def cp_file(self, path1, path2, **_):
        mutate_object(self._strip_protocol(path2), self.cat_file(path1))

    def _rm(self, path):
        if self.isfile(path):
            mutate_object(self._strip_protocol(path), None)

    def cat_file(self, path, **_):
        return get_object_path(self._strip_protocol(path)).read_bytes()


def register_file_system():
    for protocol in FakeBucketFileSystem.protocol:
        fsspec.register_implementation(protocol, FakeBucketFileSystem, clobber=True)


def create_bucket(directory, monkeypatch):
    if importlib.util.find_spec("tensorflow"):
        pytest.skip("etils would use TensorFlow's client instead of the fake bucket")
    register_file_system()
    directory.mkdir()
    monkeypatch.setenv(ROOT_VARIABLE, str(directory))


if __name__ == "__main__":
    from sldisent.cli.main import main

    os.environ["EPATH_USE_TF"] = "0"
    register_file_system()
    sys.exit(main())
