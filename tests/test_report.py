import base64
import csv
import hashlib
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
from conftest import SKELETON

import sldisent
from sldisent.cli.main import main
from sldisent.data.clips import Clip
from sldisent.reporting.animation import FRAME_COUNT, render_animation
from sldisent.runs.history import read_history

LABELS = ["ağrı İŞ", "ありがとう می\u200cخواهم", "<script>document.title='$x^$'</script>"]

# It runs after the page has loaded, and appends its observations to the document as JSON.
BROWSER_SCRIPT = """
const table = document.querySelector(".sortable");
function clickHeader(index) {
  table.querySelectorAll("button")[index].click();
  return Array.from(table.tBodies[0].rows, (row) => row.cells[index].textContent);
}
const sorted = { labels: clickHeader(0), reversed: clickHeader(0) };
["10", "", "9"].forEach((value, index) => {
  const cell = table.tBodies[0].rows[index].cells[3];
  cell.dataset.value = cell.textContent = value;
});
sorted.numbers = [clickHeader(3), clickHeader(3)];
const image = document.querySelector(".animation");
const [animation] = image.getAnimations();
const positions = [0, 0.1, 0.99].map((fraction) => {
  animation.currentTime = fraction * animation.effect.getTiming().duration;
  return parseFloat(getComputedStyle(image).objectPosition);
});
const output = document.body.appendChild(document.createElement("output"));
output.textContent = JSON.stringify({ ...sorted, positions, state: animation.playState });
"""


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = []
        self.urls = []
        self.text = ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]
        self.urls = [url for url in self.urls if not url.startswith("#")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def report_directory(manifest, tmp_path_factory):
    """Train on randomly assigned glosses, so that there are confusions, and write the report."""
    directory = tmp_path_factory.mktemp("report")
    labels = np.random.default_rng(0).permuted([LABELS] * 10, axis=1).flat
    with (
        manifest.open() as source,
        (directory / "manifest.csv").open("w", encoding="utf-8") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(["video", "keypoints", "signer", "gloss", "movement"])
        for row, label in zip(csv.DictReader(source), labels, strict=True):
            paths = (manifest.parent / row[column] for column in ("video", "keypoints"))
            writer.writerow([*paths, f"_<b>{row['signer'][-2:]}", label, row["movement"]])
    sldisent.prepare(directory, directory / "data", size=96)
    sldisent.train("skeleton", directory / "data", directory / "run", SKELETON)
    arguments = ["report", directory / "run", "--out", directory / "report.html"]
    assert main([*map(str, arguments), "--figures", str(directory / "paper")]) == 0
    return directory


def test_page_is_self_contained_and_escapes_labels(report_directory):
    page = ParsedPage((report_directory / "report.html").read_text(encoding="utf-8"))
    top1 = sldisent.evaluate(report_directory / "run").scores["heads"]["gloss"]["top1"]
    svgs = [base64.b64decode(url.partition(",")[2]) for url in page.urls if "svg" in url[:20]]
    svg_text = "".join(text for svg in svgs for text in ElementTree.fromstring(svg).itertext())

    assert page.tags.count("script") == 1
    assert all(label in page.text for label in LABELS)
    assert f"{top1:.1%}" in page.text
    # Skeletons are WebP images, and video frames would be JPEG images.
    assert {url.partition(";")[0] for url in page.urls} == {"data:image/svg+xml", "data:image/webp"}
    assert all(label[:16] in svg_text for label in [*LABELS, "_<b>"])
    assert len(list(report_directory.glob("paper/*.pdf"))) == len(svgs) == 7
    with pytest.raises(sldisent.UserError, match="already exists"):
        sldisent.report(report_directory / "run", report_directory / "report.html")


def test_page_names_confused_clips_by_file_and_manifest_row(report_directory):
    html = (report_directory / "report.html").read_text(encoding="utf-8")
    with (report_directory / "manifest.csv").open(encoding="utf-8") as file:
        videos = {number: row["video"] for number, row in enumerate(csv.DictReader(file), 2)}
    evaluation = sldisent.evaluate(report_directory / "run")
    expected_rows = {
        clip.row
        for clip, heads in zip(evaluation.clips, evaluation.predictions, strict=True)
        if heads["gloss"].answer() != clip.labels["gloss"]
    }
    gloss_confusions = re.search('(?s)class="comparisons confusions".*?</table>', html)[0]

    captions = re.findall(r"<bdi>([^<]*)</bdi><br>row (\d+), (\w+)", gloss_confusions)

    assert {int(row) for _, row, split in captions if split == "test"} == expected_rows != set()
    for video, row, _ in captions:
        assert (report_directory / video).samefile(videos[int(row)])


def test_animation_uses_video_frames_only_on_request(store):
    clip = store.clips("test")[0]
    clip_without_frames = Clip.from_keypoints(clip.times, clip.keypoints, (0, 0))
    clip_without_keypoints = replace(clip, keypoints=np.zeros_like(clip.keypoints))

    expected = render_animation(clip, show_frames=False)

    assert expected.url.startswith("data:image/webp")
    assert render_animation(clip_without_frames, show_frames=False) == expected
    assert render_animation(clip_without_frames, show_frames=True) == expected
    assert render_animation(clip_without_keypoints, show_frames=False) is None
    assert render_animation(clip_without_keypoints, True).url.startswith("data:image/jpeg")


@pytest.mark.parametrize("frame_count", [1, 2, 40])
def test_animation_shows_hand_positions_in_temporal_order(frame_count):
    keypoints = np.zeros((frame_count, 133, 3), np.float32)
    keypoints[:, [5, 6]] = [(140, 90, 1), (60, 90, 1)]
    keypoints[:, 112:, :2] = np.random.default_rng(0).uniform(50, 70, (21, 2))
    keypoints[:, 112:, 0] += np.linspace(0, 60, frame_count)[:, None]
    keypoints[:, 112:, 2] = 1
    clip = Clip.from_keypoints(np.arange(frame_count) / 13, keypoints, (0, 0))

    animation = render_animation(clip, show_frames=False)

    content = np.frombuffer(base64.b64decode(animation.url.partition(",")[2]), np.uint8)
    sheet = cv2.imdecode(content, cv2.IMREAD_COLOR_RGB).astype(int)
    assert sheet.shape[1] == FRAME_COUNT * sheet.shape[0]
    is_orange = sheet[..., 0] - sheet[..., 2] > 80
    columns = [np.nonzero(frame)[1].mean() for frame in np.hsplit(is_orange, FRAME_COUNT)]
    assert (np.diff(columns) > -1).all()
    assert (columns[-1] - columns[0] > 50) == (frame_count > 1)
    assert animation.duration == pytest.approx(3 if frame_count == 40 else 1)


@pytest.mark.parametrize(
    "corrupt_line",
    [b'{"step": 2, "spl', b"\0\0\0", b"\xff\xfe\xfd", b"[2]", b'{"step": "2"}', b"{}", b""],
)
def test_read_history_skips_and_logs_corrupt_line(corrupt_line, tmp_path, caplog):
    first_line = b'{"step": 1, "split": "train", "loss/head/gloss": 0.5}'
    last_line = b'{"step": 3, "split": "train", "loss/head/gloss": null}'
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(b"\n".join([first_line, corrupt_line, last_line, b'{"step": 4']))

    assert read_history(path) == [
        {"step": 1, "split": "train", "loss/head/gloss": 0.5},
        {"step": 3, "split": "train"},
    ]
    assert str(path) in caplog.text


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_chromium_sorts_and_animates_without_executing_other_scripts(report_directory, tmp_path):
    digest = base64.b64encode(hashlib.sha256(BROWSER_SCRIPT.encode()).digest()).decode()
    html = (report_directory / "report.html").read_text(encoding="utf-8")
    html = html.replace("script-src ", f"script-src 'sha256-{digest}' ")
    html += f"{LABELS[2]}<script>{BROWSER_SCRIPT}</script>"
    (tmp_path / "report.html").write_text(html, encoding="utf-8")
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update", "--dump-dom"),
        f"--user-data-dir={tmp_path}",
    ]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = ["chromium", *flags, (tmp_path / "report.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert "<title>sldisent report: run</title>" in dom
    assert all(label in ParsedPage(dom).text for label in LABELS)
    actual = json.loads(ParsedPage(re.search("<output>.*</output>", dom)[0]).text)
    assert actual["labels"] == actual["reversed"][::-1] == [LABELS[2], LABELS[0], LABELS[1]]
    assert actual["numbers"] == [["9", "10", ""], ["10", "9", ""]]
    assert actual["positions"] == pytest.approx([0, 100 / (FRAME_COUNT - 1), 100], abs=1e-3)
    assert actual["state"] == "running"


def test_embeddings_are_saved_as_plain_arrays(report_directory, capsys):
    run = report_directory / "run"
    path = report_directory / "embeddings.npz"
    assert main(["evaluate", str(run), "--probe", "--embeddings", str(path)]) == 0
    assert "signer probe on temporal embeddings" in capsys.readouterr().out
    arrays = np.load(path)
    clips = sldisent.evaluate(run).clips
    assert arrays["signers"].tolist() == [clip.signer for clip in clips]
    assert arrays["temporal"].shape == (len(clips), 2 * 4 * 32)
