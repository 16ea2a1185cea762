import datetime
import tracemalloc
import zipfile

import openpyxl
import pytest
import xlwt
from hypothesis import given
from hypothesis import strategies as st

from sldisent.corpus.manifest import parse_entries, read_manifest_rows
from sldisent.errors import UserError
from sldisent.io.tables import normalise_text

HEADER = ["Video", "Signer", "Start", "End", "Gloss"]
EXPECTED_CLIPS = [("a.mp4", "007", 1.5, 62.25, ["ağrı"]), ("b.mp4", "12", 0, 83, ["ağrı"])]
ODF_NAMESPACES = " ".join(
    f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
    for name in ("office", "style", "table", "text")
)


def read_clips(path):
    entries = parse_entries(read_manifest_rows(path), path, ())
    return [
        (entry.video, entry.signer, entry.start, entry.end, entry.labels["gloss"])
        for entry in entries
    ]


def write_xlsx(directory, rows, edit_sheet=lambda sheet: None):
    book = openpyxl.Workbook()
    book.active.append(["File", "Notes"])
    sheet = book.create_sheet("clips")
    for row in rows:
        sheet.append(row)
    edit_sheet(sheet)
    book.save(directory / "manifest.xlsx")
    return directory / "manifest.xlsx"


def replace_xml(path, old, new):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content.replace(b" />", b"/>").replace(old, new))


def write_xls(directory, rows, edit_sheet=lambda sheet: None):
    book = xlwt.Workbook()
    sheet = book.add_sheet("clips", cell_overwrite_ok=True)
    hidden_sheet = book.add_sheet("backup")
    hidden_sheet.visibility = 1
    for row_index, row in enumerate(rows):
        for column_index, value in enumerate(row):
            sheet.write(row_index, column_index, value)
            hidden_sheet.write(row_index, column_index, value)
    edit_sheet(sheet)
    book.save(directory / "manifest.xls")
    return directory / "manifest.xls"


def build_ods_cell(text, attributes='office:value-type="string"'):
    return f"<table:table-cell {attributes}><text:p>{text}</text:p></table:table-cell>"


def write_ods(directory, rows):
    """Write `rows` of cell elements below `HEADER`, with the padding that LibreOffice adds."""
    padding = '<table:table-cell table:number-columns-repeated="16000"/>'
    body = "".join(
        f"<table:table-row>{''.join(row)}{padding}</table:table-row>"
        for row in [map(build_ods_cell, HEADER), *rows]
    )
    body += f'<table:table-row table:number-rows-repeated="1048000">{padding}</table:table-row>'
    with zipfile.ZipFile(directory / "manifest.ods", "w") as archive:
        archive.writestr(
            "content.xml",
            f"<office:document-content {ODF_NAMESPACES}><office:automatic-styles>"
            '<style:style style:name="ta2"><style:table-properties table:display="false"/>'
            "</style:style></office:automatic-styles><office:body><office:spreadsheet>"
            f'<table:table table:name="clips">{body}</table:table>'
            f'<table:table table:name="backup" table:style-name="ta2">{body}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )
    return directory / "manifest.ods"


def test_xlsx_reads_formats_times_and_merges(tmp_path):
    rows = [
        ["Spring recordings"],
        HEADER,
        ["a.mp4", 7, 1.5, datetime.timedelta(seconds=62.25), "ağrı"],
        ["b.mp4", 12, datetime.time(0), datetime.time(1, 23)],
    ]

    def edit_sheet(sheet):
        sheet["B3"].number_format = "000"
        sheet["D4"].number_format = "h:mm"
        sheet.merge_cells("E3:E4")
        sheet.parent.copy_worksheet(sheet).sheet_state = "hidden"

    assert read_clips(write_xlsx(tmp_path, rows, edit_sheet)) == EXPECTED_CLIPS


def test_xls_reads_formats_times_and_merges(tmp_path):
    def edit_sheet(sheet):
        sheet.write(1, 1, 7, xlwt.easyxf(num_format_str="000"))
        sheet.write(1, 3, 62.25 / 86400, xlwt.easyxf(num_format_str="mm:ss.000"))
        sheet.write(2, 3, datetime.time(1, 23), xlwt.easyxf(num_format_str="h:mm"))
        sheet.write_merge(1, 2, 4, 4, "ağrı")

    rows = [HEADER, ["a.mp4", None, 1.5], ["b.mp4", 12, 0]]
    assert read_clips(write_xls(tmp_path, rows, edit_sheet)) == EXPECTED_CLIPS


def test_ods_reads_formats_times_and_merges(tmp_path):
    comment = "<office:annotation><text:p>check</text:p></office:annotation><text:p>"
    first_row = [
        build_ods_cell("a.mp4").replace("<text:p>", comment),
        build_ods_cell("007", 'office:value="7"'),
        build_ods_cell("2", 'table:formula="of:=3/2" office:value="1.5"'),
        build_ods_cell("01:02", 'office:time-value="PT00H01M02.25S"'),
        build_ods_cell("a<text:span>ğ</text:span>rı", 'table:number-rows-spanned="2"'),
    ]
    second_row = [
        build_ods_cell("b.mp4"),
        build_ods_cell("12", 'office:value="12"'),
        build_ods_cell("0", 'office:value="0"'),
        build_ods_cell("01:23", 'office:time-value="PT01H23M00S"'),
        "<table:covered-table-cell/>",
    ]
    assert read_clips(write_ods(tmp_path, [first_row, second_row])) == EXPECTED_CLIPS


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ('<table:table-cell table:formula="of:=1/2"/>', "a formula without"),
        (build_ods_cell("Err:502", 'table:formula="of:=X()" office:value="0"'), "Err:502"),
    ],
)
def test_ods_rejects_invalid_formula_result(tmp_path, cell, message):
    row = [build_ods_cell("a", 'table:number-columns-repeated="2"'), cell]
    with pytest.raises(UserError, match=f"row 2: the start is {message}"):
        read_clips(write_ods(tmp_path, [row]))


def test_xls_rejects_invalid_formula_result(tmp_path):
    with pytest.raises(UserError, match="row 2: the start is a formula without"):
        read_clips(write_xls(tmp_path, [HEADER, ["a", "P1", xlwt.Formula("1/2")]]))
    rows = [HEADER, ["a"]]
    path = write_xls(tmp_path, rows, lambda sheet: sheet.row(1).set_cell_error(4, "#N/A!"))
    with pytest.raises(UserError, match="row 2: the gloss is #N/A"):
        read_clips(path)


@pytest.mark.parametrize("cached_value", [b"<v/>", b"", b"<v>0</v>"])
def test_xlsx_rejects_uncalculated_formula(tmp_path, cached_value):
    path = write_xlsx(tmp_path, [HEADER, ["a", "P1", "=2/25", None, "book"]])
    replace_xml(path, b"<v></v>", b"<v/>")
    replace_xml(path, b"<v/>", cached_value)
    with pytest.raises(UserError, match=r"manifest\.xlsx, row 2: the start is a formula without"):
        read_clips(path)


def test_xlsx_reads_cached_results_and_ignores_unused_formula(tmp_path):
    path = write_xlsx(tmp_path, [[*HEADER, "notes"], ["a", "P1", "=1-1", "=T(1)", "book", "=A2"]])
    replace_xml(path, b"<v></v>", b"<v/>")
    replace_xml(path, b' fullCalcOnLoad="1"', b"")
    replace_xml(path, b"<f>1-1</f><v/>", b"<f>1-1</f><v>0</v>")
    replace_xml(path, b"><f>T(1)", b' t="str"><f>T(1)')
    assert read_clips(path) == [("a", "P1", 0, None, ["book"])]


def test_full_column_merge_has_bounded_memory(tmp_path):
    path = write_xlsx(tmp_path, [["video", "gloss"], ["a", "book"], ["b"]])
    merges = b'<mergeCells><mergeCell ref="B2:Z1048576"/></mergeCells>'
    replace_xml(path, b"</sheetData>", b"</sheetData>" + merges)
    tracemalloc.start()
    try:
        actual = [clip[-1] for clip in read_clips(path)]
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert actual == [["book"], ["book"]]
    assert peak_bytes < 20 << 20


@pytest.mark.parametrize(
    ("edit_sheet", "message"),
    [
        (lambda sheet: sheet.parent.copy_worksheet(sheet), "each have a 'video' column"),
        (lambda sheet: sheet.cell(1_000_000, 9000, "x"), "spans more than"),
    ],
)
def test_invalid_workbook_error_names_cause(tmp_path, edit_sheet, message):
    with pytest.raises(UserError, match=message):
        read_clips(write_xlsx(tmp_path, [["video", "gloss"], ["a", "book"]], edit_sheet))


@given(
    st.lists(st.text("07aş本,;' ", min_size=1).map(normalise_text).filter(bool), min_size=1),
    st.sampled_from([write_xlsx, write_xls]),
)
def test_workbook_labels_round_trip(tmp_path_factory, labels, write_workbook):
    rows = [["video", "gloss"], *(["a.mp4", label] for label in labels)]
    clips = read_clips(write_workbook(tmp_path_factory.mktemp("workbook"), rows))
    assert [clip[-1] for clip in clips] == [[label] for label in labels]
