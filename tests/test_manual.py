"""The manual's commands and programs, at a small size."""

import pkgutil
import re
import runpy
import shlex
import shutil
from pathlib import Path

import cv2
import pytest
from conftest import SKELETON, TINY, release_weights
from safetensors.numpy import save_file

import sldisent
from sldisent.cli.arguments import parse_arguments
from sldisent.cli.main import main
from sldisent.config.loading import load_config
from sldisent.config.settings import default_config, flatten_config
from sldisent.corpus.synthetic.corpus import SIGNS
from sldisent.io.video import VideoFile
from sldisent.keypoints.extractor import Extractor
from sldisent.keypoints.files import read_keypoints

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def read_code_blocks(page, languages):
    return re.findall(
        rf"^```({languages})\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S
    )


def parse_commands(block):
    lines = [shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines()]
    return [arguments[1:] for arguments in lines if arguments[:1] == ["sldisent"]]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_documented_commands_parse_and_links_resolve(page):
    for _, block in read_code_blocks(page, "sh|text"):
        assert all(
            parse_arguments(arguments).command == arguments[0]
            for arguments in parse_commands(block)
        )
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in headings]


@pytest.mark.parametrize("page", ["docs/methods.md", "docs/formats.md", "CONTRIBUTING.md"])
def test_documented_python_names_exist(page):
    packages = "|".join(path.parent.name for path in ROOT.glob("sldisent/*/__init__.py"))
    names = set(re.findall(rf"`((?:{packages})\.[\w.]+)`", (ROOT / page).read_text("utf-8")))
    names -= flatten_config(default_config()).keys()

    assert names
    for name in names:
        assert pkgutil.resolve_name(f"sldisent.{name}")


@pytest.fixture
def run_pages(manifest, tmp_path, monkeypatch):
    """Create a user's files, and return a function that runs pages with config overrides."""
    monkeypatch.chdir(tmp_path)
    corpus = shutil.copytree(manifest.parent, tmp_path / "corpus")
    keypoints_by_digest = {}
    table = [line.split(",") for line in manifest.read_text().splitlines()]
    (corpus / "manifest.csv").write_text("\n".join(",".join([r[0], *r[2:]]) for r in table))
    for video, keypoints, signer, gloss, *_ in table[1:]:
        keypoints_by_digest[VideoFile(corpus / video).compute_digest()] = read_keypoints(
            corpus / keypoints
        )
        Path("folders", gloss).mkdir(parents=True, exist_ok=True)
        shutil.copy(corpus / video, f"folders/{gloss}/{gloss}_{signer}_1.mp4")
    shutil.copytree(f"folders/{gloss}", "new-videos")
    shutil.copy(corpus / video, "clip.mp4")
    shutil.copy(corpus / keypoints, "clip.npz")
    shutil.rmtree(corpus / "keypoints")
    # MediaPipe detects no person in synthetic video, so the mock returns the true keypoints.
    monkeypatch.setattr(
        Extractor,
        "extract_all_frames",
        lambda _, video: keypoints_by_digest[video.compute_digest()],
    )
    train = sldisent.train
    executed_commands = []

    def run_documented_pages(names, overrides):
        monkeypatch.setattr(
            sldisent, "train", lambda *arguments: train(*arguments[:3], arguments[3] | overrides)
        )
        settings = [f"--config.{key}={value}" for key, value in overrides.items()]
        pages = {page.stem: page for page in PAGES}
        namespace = {}  # A block may continue the previous one.
        for language, block in (
            code_block
            for name in names
            for code_block in read_code_blocks(pages[name], "sh|python")
        ):
            if language == "python":
                Path("example.py").write_text(block, encoding="utf-8")
                namespace = runpy.run_path("example.py", namespace)
                assert "get_config" not in namespace or load_config(namespace["get_config"]())
            for arguments in parse_commands(block) if language == "sh" else ():
                if arguments not in executed_commands:
                    options = settings if arguments[0] == "sweep" else []
                    assert main(arguments + options) == 0, arguments
                executed_commands.append(arguments)
        return {arguments[0] for arguments in executed_commands}

    return run_documented_pages


def test_manual_runs_from_videos_to_export(run_pages):
    overrides = SKELETON | {
        "train.epochs": 40,
        "train.least_steps": 500,
        "train.validate_every": 250,
    }
    pages = ("README", "corpus", "keypoints", "runs", "comparing", "export", "python")
    assert len(run_pages(pages, overrides)) == 8
    assert len(list(Path().glob("elan/*.eaf"))) == 10


def test_configuration_and_explaining_pages_run(run_pages, skeleton_run):
    sldisent.prepare("corpus/manifest.csv", "data", view="cues", size=48)
    shutil.copytree(skeleton_run, "run")
    run_pages(("configuration", "explaining"), TINY | {"train.steps": 2})
    assert cv2.imread("sheet.png").std() > 10
    assert len(VideoFile(Path("clip.webm")).get_timestamps()) == TINY["data.frames"]


@pytest.mark.slow
def test_vknet_and_components_pages_run(run_pages):
    save_file(release_weights("keypoint"), "best.safetensors")
    sldisent.convert("best.safetensors", "vknet-wlasl2000", frames=16, size=64)
    lexicon = [f"{sign.gloss},{','.join(sign)}" for sign in SIGNS]
    header = "LemmaID,MajorLocation.2.0,Movement.2.0,Handshape.2.0"
    Path("signdata.csv").write_text("\n".join([header, *lexicon]))
    short = {"train.steps": 2, "train.batch_size": 3, "data.min_examples": 1}
    run_pages(("components",), short | {"data.split": "store"})
    narrow = {"model.streams": "keypoints", "model.width": 0.125, "data.size": 64}
    run_pages(("vknet",), short | narrow | {"data.frames": 16, "train.accumulate": 1})
    assert all(sldisent.load(run).step == 2 for run in ("components", "vknet-run", "small-vknet"))
