"""Reading and writing ELAN files. pympi is the independent implementation."""

import datetime
import errno
import itertools
import time
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import SubElement

import pytest
from conftest import stand_in_video
from hypothesis import given, settings
from hypothesis import strategies as st
from pympi import Elan

import sldisent
from sldisent.cli.arguments import parse_arguments
from sldisent.corpus.layouts import read_corpus
from sldisent.corpus.options import CorpusOptions
from sldisent.errors import UserError
from sldisent.io.elan import Annotation, read_elan, write_annotations


class DocumentBuilder:
    """Builds an ELAN file element by element, so that it can be invalid."""

    def __init__(self, *videos):
        self.root = ElementTree.Element("ANNOTATION_DOCUMENT")
        SubElement(self.root, "LICENSE").text = "A licence without a URL"
        self.header = SubElement(self.root, "HEADER")
        self.time_order = SubElement(self.root, "TIME_ORDER")
        self.numbers = itertools.count(1)
        for name in videos or ["a.mp4"]:
            SubElement(self.header, "MEDIA_DESCRIPTOR", MEDIA_URL=f"file:///old/{name}")

    def add_slot(self, milliseconds):
        slot = SubElement(self.time_order, "TIME_SLOT", TIME_SLOT_ID=f"ts{next(self.numbers)}")
        if milliseconds is not None:
            slot.set("TIME_VALUE", str(milliseconds))
        return slot.get("TIME_SLOT_ID")

    def add_tier(self, name, annotations, participant="P1", parent=None):
        """Add (start, end, text) or (parent id, text) `annotations`, and return their ids.

        `start` and `end` are slot ids, milliseconds or None.
        """
        tier = SubElement(self.root, "TIER", TIER_ID=name, PARTICIPANT=participant)
        if parent:
            tier.set("PARENT_REF", parent)
        annotation_ids = []
        for *anchors, text in annotations:
            wrapper = SubElement(tier, "ANNOTATION")
            if len(anchors) == 1:
                element = SubElement(wrapper, "REF_ANNOTATION", ANNOTATION_REF=anchors[0])
            else:
                element = SubElement(wrapper, "ALIGNABLE_ANNOTATION")
                for number, anchor in enumerate(anchors, 1):
                    slot_id = anchor if isinstance(anchor, str) else self.add_slot(anchor)
                    element.set(f"TIME_SLOT_REF{number}", slot_id)
            annotation_ids.append(f"a{next(self.numbers)}")
            element.set("ANNOTATION_ID", annotation_ids[-1])
            SubElement(element, "ANNOTATION_VALUE").text = text
        return annotation_ids

    def write_file(self, path):
        ElementTree.ElementTree(self.root).write(path, encoding="utf-8")
        return path


def read_rows(source, columns=("start", "end", "gloss"), **options):
    """Return the `columns` of the usable rows, joined by spaces, and the error messages."""
    _, _, rows = read_corpus(source, CorpusOptions(**options))
    usable = [row for row in rows if not row.error_message]
    return (
        [" ".join(row.cells[column] for column in columns).strip() for row in usable],
        [row.error_message for row in rows if row.error_message],
    )


def test_annotations_become_clips_of_linked_video(tmp_path):
    for signer in ("Ayşe", "Ken"):
        stand_in_video(tmp_path / f"{signer} 1.mp4", frames=50)
        document = Elan.Eaf()
        document.add_linked_file("file:///C:/old/sound.wav")
        document.add_linked_file(f"file:///C:/old/{signer} 1.mp4", None, "video/mp4", 400)
        document.add_tier("RH-ID", part=signer)
        document.add_linguistic_type("detail", "Symbolic_Association", timealignable=False)
        document.add_tier("Place", "detail", parent="RH-ID", part=signer)
        document.add_annotation("RH-ID", 0, 200, "本 & <b>")
        document.add_annotation("RH-ID", 1000, 1400, "ağrı")
        document.add_ref_annotation("Place", "RH-ID", 1100, "chin")
        document.to_file(tmp_path / f"{signer}.eaf")
    with pytest.raises(UserError, match="those with annotations are 'RH-ID', 'Place'"):
        sldisent.survey(tmp_path)
    with pytest.raises(UserError, match="no annotations on a tier 'LH-ID'"):
        sldisent.survey(tmp_path, tiers=["RH-ID", "LH-ID"])
    tiers = ["RH*", "place=Place"]
    store = sldisent.prepare(tmp_path, tmp_path / "out", tiers=tiers, test_signers=["Ken"], size=32)
    assert [(e.signer, e.start, e.end, e.labels) for e in store.split("test")] == [
        ("Ken", 0.4, 0.6, {"gloss": ["本 & <b>"], "place": []}),
        ("Ken", 1.4, 1.8, {"gloss": ["ağrı"], "place": ["chin"]}),
    ]
    assert [len(clip.frames) for clip in store.clips("test")] == [5, 10]


def test_reference_chain_inherits_times_and_participant(tmp_path):
    builder = DocumentBuilder()
    builder.add_tier("utterance", [(0, 6000, "u")])
    sign_ids = builder.add_tier("sign", [(0, 2000, ""), (3000, 4000, "")], "", "utterance")
    lemma_ids = builder.add_tier("lemma", [(parent, "") for parent in sign_ids], "", "sign")
    gloss_ids = builder.add_tier("gloss", zip(lemma_ids, ["A", "B"], strict=True), "", "lemma")
    builder.add_tier("handshape", [(gloss_ids[1], "5"), (gloss_ids[1], "S")], "", "gloss")
    columns = ("signer", "start", "end", "gloss", "handshape")
    actual = read_rows(builder.write_file(tmp_path / "a.eaf"), columns)
    assert actual == (["P1 0.0 2.0 A", "P1 3.0 4.0 B 5|S"], [])


def test_multi_gloss_symbolic_subdivision_is_rejected(tmp_path):
    builder = DocumentBuilder()
    first, second = builder.add_tier("utterance", [(0, 6000, "u"), (7000, 8000, "v")])
    builder.add_tier("gloss", [(first, "A"), (first, "B"), (second, "C")], parent="utterance")
    clips, errors = read_rows(builder.write_file(tmp_path / "a.eaf"))
    assert clips == ["7.0 8.0 C"]
    assert len(errors) == 2
    assert "a.eaf: 'A' on the tier 'gloss' is part of a Symbolic_Subdivision" in errors[0]


def test_unaligned_slots_are_interpolated_parent_first(tmp_path):
    builder = DocumentBuilder()
    start, first, second, middle, end = map(builder.add_slot, (0, None, None, None, 6000))
    glosses = [(start, first, "A"), (first, second, "B"), (second, middle, "C"), (middle, end, "D")]
    builder.add_tier("gloss", glosses, parent="phrase")
    builder.add_tier("phrase", [(start, middle, "p"), (middle, end, "q")], parent="utterance")
    builder.add_tier("utterance", [(start, end, "u")])
    expected = ["0.0 1.0 A", "1.0 2.0 B", "2.0 3.0 C", "3.0 6.0 D"]
    assert read_rows(builder.write_file(tmp_path / "a.eaf")) == (expected, [])


def test_frame_time_units_are_converted(tmp_path):
    builder = DocumentBuilder()
    builder.header.set("TIME_UNITS", "PAL-frames")
    builder.add_tier("gloss", [(25, 50, "A")])
    assert read_rows(builder.write_file(tmp_path / "a.eaf")) == (["1.0 2.0 A"], [])


@pytest.mark.parametrize(
    ("anchors", "expected_cause"),
    [
        ((3000, None), "is not aligned in time"),
        ((3000, 3000), "not after its start"),
        ((4000, 3000), "not after its start"),
        ((-5, 3000), "missing or invalid"),
        ((3000, float("inf")), "missing or invalid"),
        ((3000, "ts999"), "missing or invalid"),
        (("a999",), "occurs 0 times"),
        (("a1",), "has a cycle"),
    ],
)
def test_invalid_annotation_becomes_error_row(tmp_path, anchors, expected_cause):
    builder = DocumentBuilder()
    builder.add_tier("gloss", [(*anchors, "BAD"), (0, 1000, "A")])
    builder.add_tier("notes", [(*anchors, "unselected")], parent="notes")
    clips, (error,) = read_rows(builder.write_file(tmp_path / "a.eaf"))
    assert clips == ["0.0 1.0 A"]
    assert "a.eaf: 'BAD' on the tier 'gloss'" in error
    assert expected_cause in error


def test_skip_unreadable_counts_invalid_files_and_annotations(tmp_path):
    for signer in ("P1", "P2"):
        stand_in_video(tmp_path / f"{signer}.mp4", frames=10)
        builder = DocumentBuilder(f"{signer}.mp4")
        builder.add_tier("gloss", [(0, 200, "A,\nB"), (200, None, "B")], signer)
        builder.write_file(tmp_path / f"{signer}.eaf")
    for name, tier, participant, video in [
        ("no_tier", "notes", "P2", "P2.mp4"),
        ("no_participant", "gloss", "", "P2.mp4"),
        ("no_video", "gloss", "P2", "sound.wav"),
    ]:
        builder = DocumentBuilder(video)
        builder.add_tier(tier, [(0, 200, "A")], participant)
        builder.write_file(tmp_path / f"{name}.eaf")
    (tmp_path / "truncated.eaf").write_text("<ANNOTATION_DOCUMENT><HEADER")
    with pytest.raises(UserError, match=r"P1\.eaf: 'B' on the tier 'gloss'"):
        sldisent.prepare(tmp_path, tmp_path / "out", size=32)
    errors = list(sldisent.survey(tmp_path).faults.values())
    assert len(errors) == 6
    for expected in (
        "no_tier.eaf: has no tier 'gloss'",
        "names no participant",
        "links to sound.wav",
        "truncated.eaf: cannot be read as an ELAN file",
    ):
        assert sum(expected in error for error in errors) == 1
    store = sldisent.prepare(tmp_path, tmp_path / "out", size=32, skip_unreadable=True)
    assert [entry.labels["gloss"] for entry in store.list_entries()] == [["A, B"]] * 2


@pytest.mark.parametrize(
    ("right", "left"),
    [
        ("RH-IDgloss", "LH-IDgloss"),
        ("GlossR S1", "GlossL S1"),
        ("Sign_r_A", "Sign_l_A"),
        ("Right Hand", "Left Hand"),
        ("Glosa_DH S1", "Glosa_NonDH S1"),
        ("Dominant gloss", "Non-dominant gloss"),
        ("右手", "左手"),
    ],
)
def test_two_handed_sign_is_merged_for_any_hand_selection(tmp_path, right, left):
    builder = DocumentBuilder()
    builder.add_tier(right, [(40, 2000, "BOOK"), (4000, 5000, "NOW")])
    builder.add_tier(left, [(0, 1960, "BOOK"), (2000, 3000, "HAT"), (4000, 5000, "POINT")])
    path = builder.write_file(tmp_path / "a.eaf")
    expected = ["0.0 2.0 BOOK", "2.0 3.0 HAT", "4.0 5.0 NOW", "4.0 5.0 POINT"]
    for tiers in ([], [right], [left], [right, left]):
        assert read_rows(path, tiers=tiers) == (expected, [])
    assert read_rows(path, tiers=[right, f"!{left}"])[0] == ["0.04 2.0 BOOK", "4.0 5.0 NOW"]


def test_other_hand_tier_requires_same_participant(tmp_path):
    builder = DocumentBuilder()
    builder.add_tier("Gloss R", [(0, 1000, "A")])
    builder.add_tier("Gloss L", [(0, 1000, "A")], "P2")
    builder.add_tier("Second", [(0, 1000, "A")])
    path = builder.write_file(tmp_path / "a.eaf")
    assert read_rows(path, ["signer"], tiers=["Gloss R"])[0] == ["P1"]
    assert read_rows(path, ["signer"], tiers=["Gloss*"])[0] == ["P1", "P2"]


def test_unrecognised_hand_tier_must_be_selected_or_excluded(tmp_path):
    builder = DocumentBuilder()
    builder.add_tier("Hand 1", [(0, 1000, "BOOK")])
    builder.add_tier("Hand 2", [(40, 1000, "BOOK"), (2000, 3000, "HAT")])
    builder.add_tier("Mouthing", [(0, 1000, "book"), (2000, 3000, "hat")])
    path = builder.write_file(tmp_path / "a.eaf")
    with pytest.raises(UserError, match=r"a\.eaf: the unselected tier 'Hand 2' .* such as 'HAT'"):
        read_rows(path, tiers=["Hand 1"])
    assert read_rows(path, ["gloss"], tiers=["Hand 1", "Hand 2"])[0] == ["BOOK", "HAT"]
    assert read_rows(path, ["gloss"], tiers=["Hand 1", "!Hand 2"])[0] == ["BOOK"]


def write_shared_video_corpus(directory, session_count):
    for session in range(session_count):
        stand_in_video(directory / f"{session}.mp4", frames=10)
        builder = DocumentBuilder(f"{session}.mp4")
        builder.add_tier("gloss A", [(0, 200, "CAT")], f"A{session}")
        builder.add_tier("gloss B", [(200, 400, "CAT")], f"B{session}")
        builder.write_file(directory / f"{session}.eaf")


@pytest.mark.parametrize("session_count", [2, 3])
def test_drawn_splits_group_participants_of_shared_video(tmp_path, session_count):
    write_shared_video_corpus(tmp_path, session_count)
    for seed in range(3):
        entries = sldisent.survey(tmp_path, tiers=["gloss*"], seed=seed).entries
        assert len({(entry.video, entry.split) for entry in entries}) == session_count
        assert len({entry.split for entry in entries}) == session_count


@pytest.mark.parametrize(("session_count", "test_signers"), [(1, []), (3, ["A0"])])
def test_shared_video_in_two_splits_requires_cues_view(tmp_path, session_count, test_signers):
    write_shared_video_corpus(tmp_path, session_count)
    options = {"tiers": ["gloss*"], "test_signers": test_signers}
    with pytest.raises(UserError, match=r"'A0' .* and 'B0' .* share the video 0\.mp4"):
        sldisent.survey(tmp_path, **options)
    assert not sldisent.survey(tmp_path, view="cues", **options).faults
    assert not sldisent.survey(tmp_path, signer_dependent=True, **options).faults


@pytest.mark.parametrize(
    ("left", "expected"),
    [
        ([(0, 2000, "GO")], ["0.0 1.0 GO", "1.0 2.0 GO"]),
        ([(40, 1040, "GO"), (1040, 2000, "GO")], ["0.0 1.04 GO", "1.0 2.0 GO"]),
    ],
)
def test_repetitions_stay_separate_clips(tmp_path, left, expected):
    builder = DocumentBuilder()
    builder.add_tier("RH", [(0, 1000, "GO"), (1000, 2000, "GO")])
    builder.add_tier("LH", left)
    assert read_rows(builder.write_file(tmp_path / "a.eaf")) == (expected, [])


def test_component_label_joins_gloss_of_parent_tier(tmp_path):
    builder = DocumentBuilder()
    builder.add_tier("RH", [(0, 1000, "A"), (2000, 3000, "C")])
    (left_id,) = builder.add_tier("LH", [(0, 1000, "B")])
    builder.add_tier("shape", [(left_id, "5")], parent="LH")
    builder.add_tier("place", [(2040, 3020, "chin")])
    path = builder.write_file(tmp_path / "a.eaf")
    tiers = ["RH", "handshape=shape", "location=place"]
    clips, _ = read_rows(path, ["gloss", "handshape", "location"], tiers=tiers)
    assert clips == ["A", "B 5", "C  chin"]


def write_dialogue(path, *videos):
    builder = DocumentBuilder(*videos)
    for role, participant in (("A", "P1"), ("B", "P10")):
        builder.add_tier(f"Sign_r_{role}", [(0, 200, "CAT")], participant)
        builder.add_tier(f"Sign_l_{role}", [(0, 200, "CAT")], participant)
    return builder.write_file(path)


@pytest.mark.parametrize(
    "options",
    [
        "--tier Sign_r_A --media *1a* --tier Sign_r_B --media *1b*",
        "--tier Sign_r_A --tier Sign_l_A --media *1a* --tier Sign_r_B --tier Sign_l_B --media *1b*",
    ],
)
def test_media_options_pair_with_tier_options(tmp_path, options):
    path = write_dialogue(tmp_path / "talk.eaf", "1b.mp4", "1a.mp4", "1c.mp4")
    arguments = parse_arguments(["prepare", str(path), "--dry-run", *options.split()])
    _, _, rows = read_corpus(path, CorpusOptions(tiers=arguments.tiers, media=arguments.media))
    actual = [(row.cells["signer"], Path(row.cells["video"]).name) for row in rows]
    assert actual == [("P1", "1a.mp4"), ("P10", "1b.mp4")]
    with pytest.raises(UserError, match="got 2 --media options for 1 --tier options"):
        read_rows(path, tiers=["Sign*"], media=arguments.media)
    with pytest.raises(UserError, match="'P1' and 'P10' would both be cut from 1a"):
        read_rows(path, tiers=["Sign*"], media="*1a*")


@pytest.mark.parametrize("media", [None, "*{signer}*"])
def test_video_is_selected_by_signer_name(tmp_path, media):
    videos = ("P1_P10.mp4", "talk_P1.mp4", "talk_P10.mp4")
    for name in videos:
        (tmp_path / name).touch()
    path = write_dialogue(tmp_path / "talk.eaf", *videos)
    actual = read_rows(path, ["signer", "video"], tiers=["Sign*"], media=media)
    assert actual == (["P1 talk_P1.mp4", "P10 talk_P10.mp4"], [])


LABEL_TEXTS = st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1, max_size=5)


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(LABEL_TEXTS, st.lists(LABEL_TEXTS, max_size=4), min_size=1, max_size=3))
def test_written_tiers_round_trip(tmp_path_factory, texts_by_tier):
    directory = tmp_path_factory.mktemp("elan")
    expected = {
        name: [Annotation(500 * index, 500 * index + 400, text) for index, text in enumerate(texts)]
        for name, texts in texts_by_tier.items()
    }
    path = write_annotations(directory, directory / "a.mp4", expected)
    assert {tier.name: tier.annotations for tier in read_elan(path).tiers} == expected
    oracle = Elan.Eaf(path, suppress_version_warning=True)
    for name, annotations in expected.items():
        assert oracle.get_annotation_data_for_tier(name) == [item[:3] for item in annotations]


@pytest.mark.skipif(not hasattr(time, "tzset"), reason="the time zone cannot be changed")
def test_written_date_is_valid_in_half_hour_time_zone(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "IST-5:30")
        time.tzset()
        path = write_annotations(
            tmp_path, tmp_path / "a.mp4", {"gloss": [Annotation(0, 1000, "A")]}
        )
    time.tzset()
    actual = datetime.datetime.fromisoformat(ElementTree.parse(path).getroot().get("DATE"))
    assert abs(actual.timestamp() - time.time()) < 60


def test_written_link_resolves_after_directory_moves(tmp_path):
    video = tmp_path / "old/videos/50% #1 [a].mp4"
    video.parent.mkdir(parents=True)
    video.touch()
    write_annotations(tmp_path / "old/elan", video, {"gloss": [Annotation(0, 1000, "A")]})
    moved = (tmp_path / "old").rename(tmp_path / "new")
    assert read_rows(moved, ["video"], signer_dependent=True)[0] == [f"videos/{video.name}"]


def test_failed_write_leaves_directory_unchanged(tmp_path, monkeypatch):
    def write_partially(path, text, **_):
        path.write_bytes(text[:10].encode())
        raise OSError(errno.ENOSPC, "No space left on device")

    existing = tmp_path / "a.eaf"
    existing.write_text("annotations")
    monkeypatch.setattr(Path, "write_text", write_partially)
    with pytest.raises(UserError, match=r"a-2\.eaf: .*the disk is full"):
        write_annotations(tmp_path, tmp_path / "a.mp4", {"gloss": [Annotation(0, 1000, "A")]})
    assert list(tmp_path.iterdir()) == [existing]
    assert existing.read_text() == "annotations"
