"""A run's outputs for each clip of a store or of an unprepared corpus."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from sldisent.corpus.options import CorpusOptions
from sldisent.corpus.prepare import iterate_corpus_clips
from sldisent.data.clips import Clip, prefix_errors
from sldisent.data.entries import SPLITS, Entry
from sldisent.data.store import INDEX, Store
from sldisent.data.views import DEFAULT_SIZES, View
from sldisent.errors import UserError
from sldisent.inference.classifier import InferenceOutputs
from sldisent.inference.evaluate import open_evaluation_store
from sldisent.inference.recognizer import Recognizer
from sldisent.io.urls import parse_url
from sldisent.modalities.base import Examples
from sldisent.modalities.body_parts import check_body_parts, select_sign_keypoints

logger = logging.getLogger(__name__)

ALL_SPLITS = "all"
type EntryOutputs = Iterator[tuple[Entry, InferenceOutputs]]


def open_source_store(
    recognizer: Recognizer, source: str | PathLike | None, options: dict[str, Any]
) -> Store | None:
    """Return the store `source`, or None if it is a corpus. None is the store of `recognizer`."""
    if source is not None and not parse_url(source) and not Path(source, INDEX).is_file():
        return None
    defaults = vars(CorpusOptions())
    if names := [name for name, value in options.items() if value and value != defaults.get(name)]:
        raise UserError(
            f"{source or recognizer.run.data_path}: is prepared data, so it takes no reading "
            f"options ({', '.join(names)})"
        )
    return open_evaluation_store(recognizer.run, source)


def select_entries(store: Store, split: str) -> list[Entry]:
    """Return the entries of `split` in `store`, which may be `ALL_SPLITS`."""
    return store.list_entries() if split == ALL_SPLITS else store.split(split)


def infer_entries(recognizer: Recognizer, store: Store, entries: Sequence[Entry]) -> EntryOutputs:
    """Yield each of `entries`, from any splits of `store`, with the outputs of `recognizer`."""
    selection = replace(store, entries={"embed": list(entries)})
    outputs = recognizer.classifier.read_split(recognizer.variables, selection, "embed", show=True)
    return zip(entries, outputs, strict=True)


def infer_corpus(
    recognizer: Recognizer, source: str | PathLike, split: str, **options: Any
) -> EntryOutputs:
    """Yield each entry in `split` of the corpus `source` with the outputs of `recognizer`.

    `split` may be `ALL_SPLITS`. `options` are those of `iterate_corpus_clips`.
    """
    if split not in (*SPLITS, ALL_SPLITS):
        raise UserError(f"the split must be {', '.join(SPLITS)} or {ALL_SPLITS}, not {split!r}")
    modality = recognizer.run.modality
    view = None
    if modality.requires_frames:
        view = recognizer.run.view or View("full", DEFAULT_SIZES["full"])
    if modality.requires_keypoints and not options.get("keypoints"):
        options["extractor"] = options.get("extractor") or recognizer.extractor.name
    entries = []

    def iterate_examples() -> Iterator[list[Examples]]:
        for entry, clip in iterate_corpus_clips(source, view, **options):
            if split in (entry.split, ALL_SPLITS):
                entries.append(entry)
                yield _preprocess_entry(recognizer, entry, clip, f"{source}, {entry.source_file}")

    classifier = recognizer.classifier
    outputs = classifier.infer_clips(
        recognizer.variables, iterate_examples(), classifier.batch_size
    )
    yield from ((entries[index], output) for index, output in enumerate(outputs))
    if not entries:
        raise UserError(f"{source}: has no {split} clips")


def _preprocess_entry(
    recognizer: Recognizer, entry: Entry, clip: Clip, name: str
) -> list[Examples]:
    """A clip that lacks a body part is kept, as it is in a store."""
    modality = recognizer.run.modality
    with prefix_errors(name):
        examples = modality.preprocess_clip(clip)
    if not modality.requires_keypoints:
        return examples
    recognizer.warn_about_extractor(entry.extractor)
    keypoints, _ = select_sign_keypoints(clip.keypoints, clip.times, modality)
    try:
        check_body_parts(keypoints, modality, recognizer.get_optional_parts)
    except UserError as error:
        logger.warning("%s is used, although %s", name, error)
    return examples
