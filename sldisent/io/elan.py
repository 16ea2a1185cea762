"""Reading and writing ELAN annotation files (EAF 3.0)."""

import datetime
import heapq
import itertools
import math
import mimetypes
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from sldisent.errors import UserError
from sldisent.io.documents import create_file_atomically

MAX_ELAN_BYTES = 256 << 20
_MILLISECONDS_PER_FRAME = {"PAL-frames": 40, "NTSC-frames": 1001 / 30}
_INVALID_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_LINGUISTIC_TYPE = "default-lt"


class Annotation(NamedTuple):
    """One annotation, with its times in milliseconds.

    Attributes:
        is_subdivision: It shares a parent with others, and `start` and `end` are that parent's.
        error_message: Why `start` and `end` are invalid, or "".
    """

    start: int
    end: int
    text: str
    is_subdivision: bool = False
    error_message: str = ""


class Tier(NamedTuple):
    """A tier. `participant` is inherited if unset; `ancestors` are tier names, nearest first."""

    name: str
    participant: str
    ancestors: list[str]
    annotations: list[Annotation]


class MediaLink(NamedTuple):
    """A linked file. `time_offset` is its TIME_ORIGIN in milliseconds, or NaN if invalid."""

    candidate_paths: tuple[str, ...]
    mime_type: str
    time_offset: float

    @property
    def name(self) -> str:
        """The file name."""
        return Path(self.candidate_paths[0]).name


class ElanDocument(NamedTuple):
    """The content of an ELAN file."""

    tiers: list[Tier]
    media: list[MediaLink]


def _parse_root(path: Path) -> Element:
    try:
        if path.stat().st_size > MAX_ELAN_BYTES:
            raise ValueError(f"an ELAN file may be at most {MAX_ELAN_BYTES >> 20} MiB")
        root = ElementTree.parse(path).getroot()
        if root.tag != "ANNOTATION_DOCUMENT":
            raise ValueError(f"the root element is {root.tag}; expected ANNOTATION_DOCUMENT")
    except (OSError, ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{path}: cannot be read as an ELAN file ({error})") from None
    return root


def _get_unit_milliseconds(root: Element) -> float:
    header = root.find("HEADER[@TIME_UNITS]")
    return _MILLISECONDS_PER_FRAME.get("" if header is None else header.attrib["TIME_UNITS"], 1)


def read_elan(path: Path) -> ElanDocument:
    """Parse `path`. An invalid annotation gets an `error_message`, and does not raise."""
    root = _parse_root(path)
    tier_elements = root.findall("TIER")
    tiers_by_name = {element.get("TIER_ID", ""): element for element in tier_elements}
    lineages = [_trace_lineage(element, tiers_by_name) for element in tier_elements]
    resolver = _TimeResolver(root)
    for lineage in sorted(lineages, key=len):  # A tier shares time slots with its parent.
        resolver.interpolate_time_slots(lineage[0])
    tiers = []
    for lineage in lineages:
        name, *ancestors = (element.get("TIER_ID", "") for element in lineage)
        participants = (element.get("PARTICIPANT", "").strip() for element in lineage)
        annotations = [*map(resolver.parse_annotation, lineage[0].iterfind("ANNOTATION/*"))]
        tiers.append(Tier(name, next(filter(None, participants), ""), ancestors, annotations))
    links = map(_parse_media_link, root.iterfind("HEADER/MEDIA_DESCRIPTOR"))
    return ElanDocument(tiers, [link for link in dict.fromkeys(links) if link.candidate_paths])


def _trace_lineage(tier: Element, tiers_by_name: Mapping[str, Element]) -> list[Element]:
    """Return `tier`, its parent and so on, up to a missing parent or a cycle."""
    lineage = {tier: None}  # An ordered set.
    while (parent_name := tier.get("PARENT_REF")) and parent_name in tiers_by_name:
        tier = tiers_by_name[parent_name]
        if tier in lineage:
            break
        lineage[tier] = None
    return list(lineage)


def _parse_number(text: str) -> float:
    """Return `text` as a finite number, or NaN."""
    try:
        number = float(text)
    except ValueError:
        return math.nan
    return number if abs(number) < 2**63 else math.nan


class _TimeResolver:
    """Resolves the times of annotations through time slots and parent references."""

    def __init__(self, root: Element) -> None:
        unit = _get_unit_milliseconds(root)
        # Milliseconds by slot id: None if unaligned, NaN if invalid.
        self.times: dict[str, float | None] = {}
        for slot in root.iterfind("TIME_ORDER/TIME_SLOT"):
            slot_id = slot.get("TIME_SLOT_ID", "")
            value = slot.get("TIME_VALUE")
            time = _parse_number(value) * unit if value else None
            if self.times.setdefault(slot_id, time) != time:
                self.times[slot_id] = math.nan
        self.tier_count = len(root.findall("TIER"))
        self.elements_by_id: dict[str, list[Element]] = defaultdict(list)
        self.subdivisions: set[Element] = set()
        for tier in root.iterfind("TIER"):
            elements = tier.findall("ANNOTATION/*")
            child_counts = Counter(element.get("ANNOTATION_REF") for element in elements)
            for element in elements:
                self.elements_by_id[element.get("ANNOTATION_ID", "")].append(element)
                if child_counts[element.get("ANNOTATION_REF", "")] > 1:
                    self.subdivisions.add(element)

    def interpolate_time_slots(self, tier: Element) -> None:
        """Space unaligned slots evenly between aligned ones along each chain, as ELAN does."""
        next_slots = {
            element.get("TIME_SLOT_REF1", ""): element.get("TIME_SLOT_REF2", "")
            for element in tier.iterfind("ANNOTATION/ALIGNABLE_ANNOTATION")
        }
        for first_slot in list(next_slots):
            start = self.times.get(first_slot)
            if start is None or first_slot not in next_slots:
                continue
            unaligned_slots = []
            slot = next_slots.pop(first_slot)
            while slot in next_slots and self.times.get(slot, math.nan) is None:
                unaligned_slots.append(slot)
                slot = next_slots.pop(slot)
            if (end := self.times.get(slot)) is not None:
                step = (end - start) / (len(unaligned_slots) + 1)
                for index, slot in enumerate(unaligned_slots, 1):
                    self.times[slot] = start + index * step

    def parse_annotation(self, element: Element) -> Annotation:
        """Return the annotation of an ALIGNABLE_ANNOTATION or REF_ANNOTATION `element`."""
        text = element.findtext("ANNOTATION_VALUE", "")
        try:
            chain = self._follow_references(element)
            start = self._get_time(chain[-1].get("TIME_SLOT_REF1", ""))
            end = self._get_time(chain[-1].get("TIME_SLOT_REF2", ""))
            if end <= start:
                raise ValueError(f"ends at {end} ms, which is not after its start at {start} ms")
        except ValueError as error:
            return Annotation(0, 0, text, error_message=str(error))
        return Annotation(start, end, text, not self.subdivisions.isdisjoint(chain))

    def _follow_references(self, element: Element) -> list[Element]:
        """Return `element` and its ancestors, up to the first alignable annotation."""
        chain = [element]
        while chain[-1].tag == "REF_ANNOTATION":
            if len(chain) > self.tier_count:
                raise ValueError("has a cycle in its chain of parent annotations")
            parent_id = chain[-1].get("ANNOTATION_REF", "")
            parents = self.elements_by_id[parent_id]
            if len(parents) != 1:
                raise ValueError(
                    f"refers to the annotation id {parent_id!r}, which occurs {len(parents)} times"
                )
            chain.append(parents[0])
        return chain

    def _get_time(self, slot_id: str) -> int:
        time = self.times.get(slot_id, math.nan)
        if time is None:
            raise ValueError(f"is not aligned in time: the time slot {slot_id!r} has no value")
        if not time >= 0:
            raise ValueError(f"refers to the time slot {slot_id!r}, which is missing or invalid")
        return round(time)


def _parse_media_link(element: Element) -> MediaLink:
    urls = filter(None, (element.get("RELATIVE_MEDIA_URL"), element.get("MEDIA_URL")))
    paths = [re.sub(r"^file:(//)?(/(?=[A-Za-z]:))?", "", url).replace("\\", "/") for url in urls]
    # ELAN writes paths verbatim, and other programs percent-encode them.
    paths += [unquote(path, errors="surrogateescape") for path in paths]
    time_offset = _parse_number(element.get("TIME_ORIGIN") or "0")
    return MediaLink(tuple(paths), element.get("MIME_TYPE", ""), time_offset)


def write_annotations(
    output_directory: Path,
    video: Path,
    tiers: Mapping[str, Iterable[Annotation]],
    *,
    participant: str = "",
    link_video: bool = True,
    original: Path | None = None,
) -> Path:
    """Write a new ELAN file, atomically, and return its path.

    Args:
        output_directory: The file's directory. A number is appended to a name that exists.
        video: Its stem names the file.
        tiers: The annotations of each new tier.
        participant: The participant of the new tiers.
        link_video: Whether to link `video`, in addition to any media of `original`.
        original: An ELAN file whose content is copied. It has no tier with a name in `tiers`.
    """
    root = _parse_root(original) if original else _create_root()
    for index, tag in enumerate(("HEADER", "TIME_ORDER"), len(root.findall("LICENSE"))):
        if root.find(tag) is None:
            root.insert(index, Element(tag))
    if original:
        _rebase_relative_urls(root, original.parent, output_directory)
    if link_video:
        header = root.findall("HEADER")[0]
        descriptor = _build_media_descriptor(video, output_directory)
        header.insert(len(header.findall("MEDIA_DESCRIPTOR")), descriptor)
    _insert_tiers(root, tiers, participant)
    ElementTree.indent(root)
    content = _INVALID_XML_CHARACTERS.sub("\ufffd", ElementTree.tostring(root, encoding="unicode"))

    output_directory.mkdir(parents=True, exist_ok=True)
    path = _create_unique_file(output_directory, video.stem)
    try:
        with create_file_atomically(path) as temporary_path:
            declaration = '<?xml version="1.0" encoding="UTF-8"?>'
            temporary_path.write_text(f"{declaration}\n{content}\n", encoding="utf-8")
    except BaseException:
        path.unlink()
        raise
    return path


def _create_root() -> Element:
    root = Element(
        "ANNOTATION_DOCUMENT",
        {
            "AUTHOR": "sldisent",
            "DATE": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "FORMAT": "3.0",
            "VERSION": "3.0",
            "xmlns:xsi": "http://www.w3.org/2001/XMLSchema-instance",
            "xsi:noNamespaceSchemaLocation": "http://www.mpi.nl/tools/elan/EAFv3.0.xsd",
        },
    )
    SubElement(root, "HEADER", TIME_UNITS="milliseconds")
    return root


def _build_media_descriptor(video: Path, output_directory: Path) -> Element:
    descriptor = Element(
        "MEDIA_DESCRIPTOR",
        MEDIA_URL=video.absolute().as_uri(),
        MIME_TYPE=mimetypes.guess_type(video.name)[0] or "video/*",
    )
    if url := _get_relative_url(video, output_directory):
        descriptor.set("RELATIVE_MEDIA_URL", url)
    return descriptor


def _get_relative_url(target: Path, directory: Path) -> str:
    """Return the URL of `target` relative to `directory`, or "" if it is on another drive."""
    if target.absolute().drive != directory.absolute().drive:
        return ""
    path = Path(os.path.relpath(target, directory)).as_posix()
    # ELAN reads the URL verbatim, so only the characters that xsd:anyURI forbids are encoded.
    url = re.sub(r"[%#\[\]]", lambda match: quote(match[0]), path)
    return url if url.startswith("../") else f"./{url}"


def _rebase_relative_urls(root: Element, old_directory: Path, new_directory: Path) -> None:
    prefix = _get_relative_url(old_directory, new_directory)
    for element in root.iterfind("HEADER/*"):
        for attribute in ("RELATIVE_MEDIA_URL", "RELATIVE_LINK_URL"):
            if prefix and (url := element.get(attribute)):
                url = posixpath.normpath(posixpath.join(prefix, url.removeprefix("file:")))
                element.set(attribute, url if url.startswith(("../", "/")) else f"./{url}")


def _generate_ids(root: Element, attribute: str, prefix: str) -> Iterator[str]:
    """Yield `prefix` with numbers above those of any `attribute` under `root`."""
    ids = (element.attrib[attribute] for element in root.iterfind(f".//*[@{attribute}]"))
    matches = (re.fullmatch(rf"{prefix}([0-9]{{1,18}})", value) for value in ids)
    last_number = max((int(match[1]) for match in matches if match), default=0)
    return (f"{prefix}{number}" for number in itertools.count(last_number + 1))


def _insert_tiers(
    root: Element, tiers: Mapping[str, Iterable[Annotation]], participant: str
) -> None:
    """Insert an independent TIER for each of `tiers` after those of `root`, and their type."""
    type_name = _LINGUISTIC_TYPE
    if root.find("LINGUISTIC_TYPE") is not None:  # An existing type may have a vocabulary.
        type_name = next(_generate_ids(root, "LINGUISTIC_TYPE_ID", "sldisent"))
    annotation_ids = _generate_ids(root, "ANNOTATION_ID", "a")
    attributes = {"LINGUISTIC_TYPE_REF": type_name, "ANNOTATOR": "sldisent"}
    if participant:
        attributes["PARTICIPANT"] = participant
    elements = []
    boundaries = []
    for name, annotations in tiers.items():
        tier = Element("TIER", {"TIER_ID": name, **attributes})
        elements.append(tier)
        for annotation in sorted(annotations):
            element = SubElement(SubElement(tier, "ANNOTATION"), "ALIGNABLE_ANNOTATION")
            element.set("ANNOTATION_ID", next(annotation_ids))
            SubElement(element, "ANNOTATION_VALUE").text = annotation.text
            boundaries.append((annotation.start, element, "TIME_SLOT_REF1"))
            boundaries.append((annotation.end, element, "TIME_SLOT_REF2"))
    _insert_time_slots(root, boundaries)
    elements.append(Element("LINGUISTIC_TYPE", LINGUISTIC_TYPE_ID=type_name, TIME_ALIGNABLE="true"))
    index = max(i for i, child in enumerate(root, 1) if child.tag in ("TIME_ORDER", "TIER"))
    root[index:index] = elements
    for counter in root.iterfind("HEADER/PROPERTY[@NAME='lastUsedAnnotationId']"):
        counter.text = next(annotation_ids).removeprefix("a")


def _insert_time_slots(root: Element, boundaries: list[tuple[int, Element, str]]) -> None:
    """Give each (milliseconds, annotation, attribute) of `boundaries` a new time slot."""
    slot_ids = _generate_ids(root, "TIME_SLOT_ID", "ts")
    unit = _get_unit_milliseconds(root)
    slots = []
    for time, element, attribute in sorted(boundaries, key=lambda boundary: boundary[0]):
        slot_id = next(slot_ids)
        slots.append(Element("TIME_SLOT", TIME_SLOT_ID=slot_id, TIME_VALUE=str(round(time / unit))))
        element.set(attribute, slot_id)
    # ELAN expects slots in time order. An unaligned slot stays directly after its predecessor.
    time_order = root.findall("TIME_ORDER")[0]
    time_order[:] = list(
        heapq.merge(time_order, slots, key=lambda slot: _parse_number(slot.get("TIME_VALUE", "0")))
    )


def _create_unique_file(directory: Path, stem: str) -> Path:
    """Exclusively create an empty .eaf file, so that concurrent writers get different paths."""
    path = directory / f"{stem}.eaf"
    numbers = itertools.count(2)
    while True:
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            path = directory / f"{stem}-{next(numbers)}.eaf"
        else:
            return path
