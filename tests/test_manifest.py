import csv
import datetime
import io
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sldisent
from sldisent.corpus.lexicon import join_labels
from sldisent.corpus.manifest import parse_entries, read_manifest_rows
from sldisent.corpus.times import parse_seconds
from sldisent.errors import UserError
from sldisent.io.files import resolve_cell_path
from sldisent.io.tables import Row, read_table

REFERENCE_TABLE = """video,signer,split,start,gloss
v/001.mp4,007,train,1.5,None
v/2.mp4,Ayşe,val,,teşekkür|ağrı
"""


def read_manifest(path, label_columns=(), encoding=None):
    return parse_entries(read_manifest_rows(path, encoding, label_columns), path, label_columns)


def parse_manifest(directory, content, **options):
    path = directory / "manifest.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [replace(entry, row=0) for entry in read_manifest(path, **options)]


def test_cells_are_read_as_text(tmp_path):
    first, second = parse_manifest(tmp_path, REFERENCE_TABLE)
    assert (first.video, first.signer, first.start, first.labels) == (
        "v/001.mp4",
        "007",
        1.5,
        {"gloss": ["None"]},
    )
    assert (second.split, second.start, second.labels) == (
        "val",
        None,
        {"gloss": ["ağrı", "teşekkür"]},
    )


@pytest.mark.parametrize(
    "content",
    [
        REFERENCE_TABLE.replace(",", ";").replace("1.5", "1,5"),
        REFERENCE_TABLE.replace(",", "\t").encode("utf-16"),
        REFERENCE_TABLE.encode("utf-8-sig"),
        REFERENCE_TABLE.encode("cp1254"),
        REFERENCE_TABLE.replace("\n", "\r\n").replace("/", "\\"),
        REFERENCE_TABLE.replace("\n", "\r"),
        REFERENCE_TABLE.replace("\n", "\n\n,,,,\n"),
        REFERENCE_TABLE.replace("\n", ",,\n"),
        REFERENCE_TABLE.replace(",", " , "),
        'Video,,,,\nSigns "2026, spring\n\n' + REFERENCE_TABLE,
        "File,corpus.xlsx\nVideo,front camera\n" + REFERENCE_TABLE,
        REFERENCE_TABLE.replace("1.5", "\uff11\uff0e\uff15"),
        "sep=,\n" + REFERENCE_TABLE,
        REFERENCE_TABLE.replace("video,signer,split", "VİDEO,Signer,SPLIT").replace(
            "val", "Validation"
        ),
        REFERENCE_TABLE.replace("ü", "u\u0308"),
    ],
)
def test_resaved_table_matches_reference(tmp_path, content):
    assert parse_manifest(tmp_path, content) == parse_manifest(tmp_path, REFERENCE_TABLE)


def test_unassigned_bytes_in_unused_column_are_ignored(tmp_path):
    content = b"video,gloss,notes\na,x,\xe4\xf3\x8d\xe4\xbb\x89\xa5\x9f\x8f \xf4\x90\x86"
    assert parse_manifest(tmp_path, content) == parse_manifest(tmp_path, "video,gloss\na,x")


def test_explicit_encoding_overrides_detection(tmp_path):
    (entry,) = parse_manifest(tmp_path, "video,gloss\na.mp4,本\n".encode("cp932"), encoding="cp932")
    assert entry.labels == {"gloss": ["本"]}


@given(
    labels=st.lists(st.text("abç本,;\"'<=", min_size=1, max_size=8), min_size=1, max_size=5),
    separator=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
)
def test_csv_labels_round_trip(tmp_path_factory, labels, separator, quoting):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows(
        [("video", "gloss"), *(("a.mp4", label) for label in labels)]
    )
    entries = parse_manifest(tmp_path_factory.mktemp("table"), text.getvalue())
    assert [entry.labels["gloss"] for entry in entries] == [[label] for label in labels]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header row"),
        ("name,gloss\na,b", "no header row with a 'video' column"),
        ("video,gloss\na,b".encode("utf-16-le"), "NUL characters"),
        ("video,gloss,start_frame\na,b,1", "'start_frame' but none named 'start'"),
        ("video,gloss,FrameStart\na,b,1", "'framestart' but none named 'start'"),
        ("video,gloss,start (min)\na,b,1", "but none named 'start'"),
        ("video,gloss,from,to\na,b,1,2", "'from' but none named 'start'"),
        ("video,gloss,offset,duration\na,b,1,2", "'offset' but none named 'end'"),
        ("video,gloss,start,offset\na,b,1,2", "'offset' but none named 'end'"),
        ("video,gloss,start,length\na,b,1,2", "'length' but none named 'end'"),
        ("video,gloss,end,duration\na,b,2,1", "'duration' but none named 'start'"),
        ("video,gloss,onset,begin\na,b,1,2", "'onset', 'begin' but none named 'start'"),
        ("video,gloss,start (ms),end\na,b,1,2", "'end' names no unit"),
        ("video,gloss,start_ms\na,b,1.500", "decimals or thousands"),
        ("video,gloss,von,bis\na,b,1,2\na,c,3,4", "differ in the column 'von'"),
        ("video,gloss,start,end\na,b,1,2\na,c,,", "row 3: has no start time"),
        ("video,gloss,onset\na,b,1\na,c,5", "row 2: has no end time"),
        ("video,gloss,start\na,b,00:00:01:12", "row 2: the start is '00:00:01:12'"),
        ("video,gloss,start\na,b,0:75", "row 2: the start is '0:75'"),
        ("video,gloss,subject\na,b,1", "'subject' but none named 'signer'"),
        ("video,gloss,signer_id,participant\na,b,1,2", "but none named 'signer'"),
        ("video,gloss,usage\na,b,train", "'usage' but none named 'split'"),
        ("video,gloss,keypoints\na,b,#REF!", "row 2: the keypoints is #REF!"),
        ("video,movement\na,up|#N/A", "row 2: the movement is up.#N/A"),
        ('video,gloss\na,"=VLOOKUP(A2,B:C,2)"', "row 2: the gloss is a formula"),
        ("video,gloss\n", "no clips"),
        ("video,word\na,b", "no label column"),
        ("video,gloss,Gloss\na,b,c", "appears twice"),
        ("video,gloss\na,b\na,b,c", "row 3: has more cells"),
        ('video,gloss\na,"b\nc,d', "unbalanced quotes"),
        ("video,gloss\n\n,b", "row 3: the video cell is empty"),
        ("video,gloss\na,#N/A", "row 2: the gloss is #N/A, a spreadsheet's error"),
        ('video\tgloss\na\t"well\nb\tinch"', "stray quote"),
        ("video,gloss,split\na,b,eval", "row 2: the split is 'eval'"),
        ("video,gloss,start\na,b,soon", "row 2: the start is 'soon'"),
        ("video,gloss,start\na,b,nan", "row 2: the start is 'nan'"),
        ("video;gloss;end\na;b;1,234", "decimals or thousands"),
        ("video,gloss,start,end\na,b,2,1", "not after the start"),
    ],
)
def test_invalid_table_error_names_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=rf"manifest\.csv.*{message}"):
        parse_manifest(tmp_path, content)


@given(st.binary(max_size=60), st.sampled_from(["csv", "xlsx", "xls", "ods"]))
def test_arbitrary_bytes_yield_entries_or_user_error(tmp_path_factory, random_bytes, suffix):
    path = tmp_path_factory.mktemp("random_bytes") / f"manifest.{suffix}"
    path.write_bytes(b"video,gloss\n" + random_bytes)
    try:
        actual = [entry.video for entry in read_manifest(path)]
    except UserError as error:
        actual = [path.name in str(error)]
    assert actual
    assert all(actual)


def test_windows_absolute_path_resolves_by_suffix(tmp_path):
    (tmp_path / "v").mkdir()
    (tmp_path / "v/1.mp4").touch()
    (entry,) = parse_manifest(tmp_path, "video,gloss\nC:\\Users\\x\\v\\1.mp4,a")
    assert resolve_cell_path(tmp_path / "manifest.csv", entry.video) == tmp_path / "v/1.mp4"


def test_label_columns_option_selects_heads(tmp_path):
    (entry,) = parse_manifest(
        tmp_path, "video,Sign Type,gender\na,one,b", label_columns=["sign type"]
    )
    assert entry.labels == {"sign type": ["one"]}
    with pytest.raises(UserError, match="no column 'type'"):
        sldisent.prepare(tmp_path, tmp_path / "data", labels=["Sign type", "type"])


DETECTED_AS_CP1252 = pytest.mark.xfail(reason="The same bytes are Icelandic letters in cp1252")


@pytest.mark.parametrize(
    ("encoding", "expected"),
    [
        pytest.param("cp1254", ["şeker", "içmek"], marks=DETECTED_AS_CP1252),
        pytest.param("cp1254", ["AĞRI", "ÇOCUK", "SAĞLIK"], marks=DETECTED_AS_CP1252),
        ("cp1254", ["teşekkür", "ağrı", "İstanbul’da"]),
        ("cp1250", ["DZIĘKUJĘ", "PROSZĘ"]),
        ("cp1250", ["děkuji", "přítel", "škola"]),
        ("cp1251", ["КНИГА", "ШКОЛА"]),
        ("cp1252", ["Tür", "groß", "Mädchen"]),
        ("cp932", ["ありがとう", "おはよう", "学校", "先生", "病院", "手話"]),
        ("cp932", ["ありがとう①", "おはよう", "先生", "手話"]),
        ("cp949", ["감사", "학교", "엄마", "친구", "선생님", "병원"]),
        ("gbk", ["谢谢", "学校", "妈妈", "朋友", "老师", "医院"]),
        ("cp950", ["謝謝", "學校", "媽媽", "朋友", "老師", "醫院"]),
        ("cp874", ["ขอบคุณ", "หนังสือ", "โรงเรียน", "เพื่อน"]),
        ("utf-8", ["café"]),
    ],
)
def test_encoding_of_short_table_is_detected(tmp_path, encoding, expected):
    lines = [f"videos/{index}.mp4,P{index},{gloss}\r\n" for index, gloss in enumerate(expected)]
    entries = parse_manifest(tmp_path, "".join(["video,signer,gloss\r\n", *lines]).encode(encoding))
    assert [entry.labels["gloss"][0] for entry in entries] == expected


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("file;participant;set;onset;offset", "61.5;62.25"),
        ("FileName;Signer ID;subset;Start Time;End Time", "01:01.500;1:02,25"),
        ("video_path;subject_id;partition;start (ms);end [ms]", "61500;62250"),
        ("Video file;informant;split;onset;duration", "00:01:01.500;0.75"),
        ("clip;signer;split;begin_s;duration_ms", "61.5;750"),
        ("video;signer;split;start;end;onset;offset", "61.5;62.25;1;2"),
        (
            "video;signer;split;Begin Time - hh:mm:ss.ms;Begin Time - msec;End Time - ss.msec;"
            "Duration - ss.msec",
            "00:01:01.500;61500;62.25;0.75",
        ),
    ],
)
def test_column_aliases_map_to_standard_fields(tmp_path, header, cells):
    (entry,) = parse_manifest(tmp_path, f"gloss;{header}\nbook;a.mp4;P1;test;{cells}")
    actual = (entry.video, entry.signer, entry.split, entry.start, entry.end)
    assert actual == ("a.mp4", "P1", "test", 61.5, 62.25)


@given(st.integers(0, 24 * 3600 * 1000 - 1))
def test_clock_time_matches_datetime(milliseconds):
    time = datetime.datetime.min + datetime.timedelta(milliseconds=milliseconds)
    assert parse_seconds(time.strftime("%H:%M:%S.%f"), "start") == milliseconds / 1000


def test_metadata_columns_are_ignored(tmp_path):
    content = (
        "id,video,gloss,duration,fps,gender,pose,timestamp\n"
        "1,a,x,2.5,25,f,seated,2026-03-01 10:00\n"
        "2,a,y,2.5,25,f,,2026-03-01 10:05\n"
    )
    assert parse_manifest(tmp_path, content) == parse_manifest(tmp_path, "video,gloss\na,x\na,y")


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        ("from", "YouTube"),
        ("from", "https://example.org/watch?v=12"),
        ("onset handshape", "B"),
        ("finished", "yes"),
        ("offset", ""),
        ("subject", ""),
        ("timestamp", "1767225600"),
        ("status", "valid"),
    ],
)
def test_column_without_values_of_similar_field_is_ignored(tmp_path, column, cell):
    actual = parse_manifest(tmp_path, f"video,gloss,{column}\na,x,{cell}")
    assert actual == parse_manifest(tmp_path, "video,gloss\na,x")


@pytest.mark.parametrize("column", ["keypoints", "Pose File", "path"])
def test_keypoints_only_manifest_has_empty_video(tmp_path, column):
    entries = parse_manifest(tmp_path, f"{column},fps,gloss\na.npz,30,book\nb.npz,25,video")
    assert [(entry.video, entry.keypoints) for entry in entries] == [("", "a.npz"), ("", "b.npz")]


def test_row_with_error_message_keeps_valid_cells(tmp_path):
    cells = {"video": "a.mp4", "signer": "P1", "start": "2", "end": "1", "gloss": "book"}
    (entry,) = parse_entries([Row(1, cells, "invalid interval")], tmp_path, ())
    assert (entry.video, entry.signer, entry.labels) == ("a.mp4", "P1", {"gloss": ["book"]})


def join_locations(directory, lexicon):
    path = directory / "lexicon.csv"
    path.write_text(lexicon, encoding="utf-8")
    entries = parse_manifest(directory, "video,gloss\na,book\nb,go")
    entries = join_labels(entries, read_table(path, "gloss"), path, "gloss", ())
    return [entry.labels["location"] for entry in entries]


@pytest.mark.parametrize(
    "cell",
    ["#N/A", "#DIV/0!", "#SPILL!", "#NV", "#YOK", "#¿NOMBRE?", "#Н/Д", "#VALEUR !", "Err:502"],
)
def test_error_value_never_becomes_label(tmp_path, cell):
    assert join_locations(tmp_path, f"gloss,location\nbook,Head\ngo,{cell}") == [["Head"], []]
    with pytest.raises(UserError, match=r"row 2: the gloss is .* error value"):
        parse_manifest(tmp_path, f"video,gloss\na,{cell}")


@pytest.mark.parametrize("label", ["#JOB", "#WHAT?", "#NO!", "#NAME", "#1", "#", "=", "NA"])
def test_label_resembling_error_value_is_retained(tmp_path, label):
    (entry,) = parse_manifest(tmp_path, f"video,gloss\na,{label}")
    assert entry.labels == {"gloss": [label]}


def test_join_rejects_uncalculated_formula(tmp_path):
    with pytest.raises(UserError, match=r"lexicon\.csv, row 3: the location is a formula"):
        join_locations(tmp_path, "gloss,location\nbook,Head\ngo,=B2")
