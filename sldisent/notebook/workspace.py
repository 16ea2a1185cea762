"""`Workspace`: commands whose outputs are named after their inputs."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

import sldisent
from sldisent.config.loading import load_config
from sldisent.config.settings import flatten_config
from sldisent.data.store import Store
from sldisent.io.files import list_files, resolve_cell_path
from sldisent.io.urls import check_local_path
from sldisent.io.video import DEFAULT_FPS


class Workspace:
    """A `directory` of results, in which each method reuses or resumes its earlier result.

    Other data or settings give a new path, so all cells of a notebook can be run again at any time.
    Creating a workspace turns on sldisent's messages and progress bars.
    """

    def __init__(self, directory: str | PathLike) -> None:
        check_local_path(directory)
        self.directory = Path(directory)
        self._sources: dict[str, Path] = {}  # The corpus of each store, by fingerprint.
        logger = logging.getLogger("sldisent")
        logger.handlers = [logging.StreamHandler()]
        logger.propagate = False
        logger.setLevel(logging.INFO)

    def create_synthetic_corpus(self, signer_count: int, take_count: int) -> Path:
        """Return the manifest of `signer_count` drawn signers, with `take_count` takes per sign."""
        manifest = self._get_path("synthetic", signer_count, take_count) / "manifest.csv"
        if not manifest.exists():
            sldisent.synthetic_corpus(manifest.parent, signers=signer_count, takes=take_count)
        return manifest

    def prepare(self, source: str | PathLike, **options: Any) -> Store:
        """Return the store of the corpus `source`. `options` are those of `CorpusOptions`."""
        corpus = sldisent.survey(source, **options)  # Its entries have the digests of their files.
        path = self._get_path("data", corpus.entries, corpus.view, options)
        store = Store.open(path) if path.exists() else sldisent.prepare(source, path, **options)
        self._sources[store.fingerprint] = corpus.source
        return store

    def get_test_files(self, store: Store) -> tuple[Path, Path | None]:
        """Return the video and keypoint file of a test clip of `store`, a result of `prepare`.

        If every clip is a segment of a recording, a keypoint file of one replaces the video.
        """
        entry = min(store.list_entries(), key=lambda x: (bool(x.start or x.end), x.split != "test"))
        if entry.start or entry.end:
            clip = store.clips(entry.split)[store.split(entry.split).index(entry)]
            path = self._get_path("clip", store.fingerprint, suffix=".npz")
            np.savez(path, keypoints=clip.resample_frames(DEFAULT_FPS).keypoints, fps=DEFAULT_FPS)
            return path, None
        source = self._sources[store.fingerprint]
        has_both = entry.video and entry.keypoints
        keypoints = resolve_cell_path(source, entry.keypoints) if has_both else None
        return resolve_cell_path(source, entry.source_file), keypoints

    def enroll(self, run: str | Path, store: Store) -> Path:
        """Return a run that `run` enrolls from the train split of `store`."""
        path = self._get_path("enrolled", run, store.fingerprint)
        if not path.exists():
            sldisent.enroll(run, store.path, path)
        return path

    def convert(self, checkpoint: str | PathLike, **options: Any) -> Path:
        """Return the run that `sldisent.convert` makes of `checkpoint` with `options`."""
        path = self._get_path("vknet", _hash_files(checkpoint), options)
        if not path.exists():
            sldisent.convert(checkpoint, path, **options)
        return path

    def train(self, config: str, store: Store, overrides: Mapping[str, Any] | None = None) -> Path:
        """Return the finished run of `config` with `overrides` on `store`."""
        settings = flatten_config(load_config(config, overrides or {}))
        name = Path(config).name.replace(":", "-")
        path = self._get_path(name, store.fingerprint, settings, sorted(overrides or {}))
        sldisent.train(config, store.path, path, overrides)
        return path

    def report(self, runs: Sequence[Path]) -> Path:
        """Return the HTML report of `runs`, which are results of this workspace."""
        path = self._get_path("report", [run.name for run in runs], suffix=".html")
        if not path.exists():
            sldisent.report(runs, path)
        return path

    def explain(
        self, run: str | Path, video: str | PathLike, keypoints: str | PathLike | None, head: str
    ) -> Path:
        """Return a PNG image that explains the label that `head` of `run` gives to `video`."""
        digests = [_hash_files(source) for source in (video, keypoints) if source]
        path = self._get_path("explanation", run, digests, head, suffix=".png")
        if not path.exists():
            sldisent.explain(run, video, keypoints, head=head, out=path)
        return path

    def _get_path(self, name: str, *inputs: object, suffix: str = "") -> Path:
        digest = hashlib.sha256(repr(inputs).encode()).hexdigest()
        return self.directory / f"{name}-{digest[:8]}{suffix}"


def _hash_files(source: str | PathLike) -> list[str]:
    """Return the SHA-256 of the file `source`, or of each file in that directory."""
    digests = []
    for path in filter(Path.is_file, [Path(source), *list_files(Path(source))]):
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digests
