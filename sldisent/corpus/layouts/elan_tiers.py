"""Selecting the tiers of ELAN files that hold labels."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from sldisent.corpus.manifest import LABEL_COLUMNS
from sldisent.corpus.options import CorpusOptions
from sldisent.data.entries import compute_signer_key
from sldisent.errors import UserError, format_truncated_list
from sldisent.io.elan import ElanDocument, Tier
from sldisent.io.tables import normalise_column_name

_MIN_SHARED_GLOSS_FRACTION = 0.25  # Any two tiers may share a few values, such as "?".
_WORD_BOUNDARY = re.compile(
    r"[\W_]+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|(?<=\D)(?=\d)|(?<=\d)(?=\D)"
)
# Matches a hand in a case-folded tier name whose words are separated by spaces.
_HAND_NAME = re.compile(
    r"\b((right|left|strong|weak|(non ?)?dom(inant)?)( ?hand)?|(r|l|(n|non ?)?d)h?|[rl]hand"
    r"|rechts|links|(rechter?|linker?)( ?hand)?|droite|gauche|derecha|izquierda|direita|esquerda"
    r"|destra|sinistra|sağ|sol|höger|vänster|oikea|vasen)\b|[右左]"
)


class TierRequest(NamedTuple):
    """Read the labels of `head` from the tier `name`, and the video matching `media_pattern`."""

    head: str
    name: str
    media_pattern: str


def resolve_tier_requests(
    source: Path, documents: Sequence[ElanDocument], options: CorpusOptions
) -> list[TierRequest]:
    """Expand `options.tiers` against the tier names of all `documents`."""
    tiers = [tier for document in documents for tier in document.tiers]
    used_names = list(dict.fromkeys(tier.name for tier in tiers if tier.annotations))
    hint = (
        f"those with annotations are {format_truncated_list(map(repr, used_names), 20) or 'none'}"
    )
    patterns = [pattern for pattern in options.tiers if not pattern.startswith("!")]
    media = options.media or "*"
    if isinstance(media, str):
        media = [media]
    if len(media) > 1 and (not patterns or len(patterns) % len(media)):
        raise UserError(
            f"{source}: got {len(media)} --media options for {len(patterns)} --tier options; "
            "expected one --media in all, or the same number of --tier options for each"
        )
    requests = []
    for index, pattern in enumerate(patterns):
        head, _, name_pattern = pattern.rpartition("=")
        names = [name for name in used_names if _matches_pattern(name, name_pattern)]
        if not names:
            raise UserError(f"{source}: has no annotations on a tier {name_pattern!r}; {hint}")
        media_pattern = media[index * len(media) // len(patterns)]
        requests += [
            TierRequest(normalise_column_name(head or "gloss"), n, media_pattern) for n in names
        ]
    if not patterns:
        for name in dict.fromkeys(tier.name for tier in tiers):
            if normalise_column_name(name) in LABEL_COLUMNS:
                requests.append(TierRequest(normalise_column_name(name), name, media[0]))
    if not requests:
        if len(set(map(_mask_hand_name, used_names))) != 1:
            raise UserError(f"{source}: choose a tier with --tier; {hint}")
        requests = [TierRequest("gloss", name, media[0]) for name in used_names]
    return list(dict.fromkeys(requests))


def select_tiers(
    document: ElanDocument, requests: Sequence[TierRequest], options: CorpusOptions
) -> list[tuple[Tier, TierRequest]]:
    """Return the requested tiers of `document`, and the other hand's tier for each gloss tier."""
    participants = {tier.name: compute_signer_key(tier.participant) for tier in document.tiers}
    selected = []
    for tier in document.tiers:
        if _is_excluded(tier, options):
            continue
        tier_requests = [request for request in requests if request.name == tier.name]
        # "L" and "R" can also be seats, so the participants must be the same.
        other_hand_requests = (
            request
            for request in requests
            if request.head == "gloss"
            and _mask_hand_name(request.name) == _mask_hand_name(tier.name)
            and participants.get(request.name) in (None, participants[tier.name])
        )
        selected += [(tier, request) for request in tier_requests or other_hand_requests]
    return selected


def check_unselected_tiers(
    documents: Mapping[Path, ElanDocument], requests: Sequence[TierRequest], options: CorpusOptions
) -> None:
    """Raise UserError if `requests` omit a tier of `documents` that may be the other hand's.

    Such a tier has the participant and the depth of a selected gloss tier, uses the vocabulary of
    the selected tiers, and has a sign that is not on them. Letter case is significant, because
    mouthing and translation tiers hold the same words in lower case.
    """
    vocabulary = set()
    texts_by_tier: dict[str, list[str]] = defaultdict(list)
    missing_signs: dict[str, tuple[Path, str]] = {}
    for path, document in documents.items():
        selected = select_tiers(document, requests, options)
        selected_names = {tier.name for tier, _ in selected}
        gloss_tiers = [tier for tier, request in selected if request.head == "gloss"]
        signs = defaultdict(list)
        for tier in gloss_tiers:
            for sign in tier.annotations:
                signs[tier.participant, sign.text].append(sign)
                vocabulary.add(sign.text)
        tier_keys = {(tier.participant, len(tier.ancestors)) for tier in gloss_tiers}
        for tier in document.tiers:
            is_candidate = (tier.participant, len(tier.ancestors)) in tier_keys
            if not is_candidate or tier.name in selected_names or _is_excluded(tier, options):
                continue
            for annotation in tier.annotations:
                if not annotation.text or annotation.error_message:
                    continue
                texts_by_tier[tier.name].append(annotation.text)
                if tier.name not in missing_signs and not any(
                    sign.start < annotation.end and annotation.start < sign.end
                    for sign in signs[tier.participant, annotation.text]
                ):
                    missing_signs[tier.name] = (path, annotation.text)
    for name, (path, text) in missing_signs.items():
        texts = texts_by_tier[name]
        if sum(map(vocabulary.__contains__, texts)) >= _MIN_SHARED_GLOSS_FRACTION * len(texts):
            raise UserError(
                f"{path}: the unselected tier {name!r} uses the glosses of the selected tiers, and "
                f"has signs that they lack, such as {text!r}. If it is the other hand's, add "
                f"--tier {name!r}; otherwise exclude it with --tier {'!' + name!r}"
            )


def _is_excluded(tier: Tier, options: CorpusOptions) -> bool:
    exclusions = (pattern[1:] for pattern in options.tiers if pattern.startswith("!"))
    return any(_matches_pattern(tier.name, pattern) for pattern in exclusions)


def _matches_pattern(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def _mask_hand_name(tier_name: str) -> str:
    """Return a key that the two hands' tiers share, such as "RH-IDgloss" and "LH-IDgloss"."""
    words = " ".join(filter(None, _WORD_BOUNDARY.split(tier_name))).casefold()
    masked, hand_count = _HAND_NAME.subn("<hand>", words)
    return masked if hand_count else tier_name
