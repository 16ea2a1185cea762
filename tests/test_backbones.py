"""Backbones from a user's file or an entry point, and the config keys that a backbone reads."""

import ast
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import sldisent
from sldisent.config.loading import load_config
from sldisent.experiments.run_names import resolve_run_directory
from sldisent.models.backbones import BACKBONES, build_backbone
from sldisent.models.backbones.plugins import trust_plugin
from sldisent.models.network import build_network, get_variable_shapes
from sldisent.models.pixels import subtract_median_frame
from sldisent.training.plan import plan_run

ROOT = Path(__file__).parents[1]
(EXAMPLE_SOURCE,) = (
    block
    for block in re.findall(
        r"^```python\n(.*?)^```", (ROOT / "docs/python.md").read_text("utf-8"), re.M | re.S
    )
    if "sldisent.Backbone" in block
)
SMALL = {"data.frames": 2, "data.size": 32, "train.batch_size": 1, "train.steps": 2}


@pytest.fixture(scope="module")
def plugin_run(store, tmp_path_factory):
    """A run of the manual's example, whose config file has been deleted."""
    directory = tmp_path_factory.mktemp("plugin")
    config_path = directory / "my_backbone.py"
    config_path.write_text(EXAMPLE_SOURCE)
    sldisent.train(config_path, store.path, directory / "run", SMALL)
    config_path.unlink()
    return directory / "run"


def compute_plugin_shapes(directory, source):
    config_path = directory / "my_backbone.py"
    config_path.write_text(source)
    config = load_config(config_path)
    trust_plugin(config.model.backbone)
    return get_variable_shapes(build_network(config, {"gloss": ["a", "b"]}, signer_count=0))


def test_plugin_run_predicts_explains_and_exports(plugin_run, manifest, store, tmp_path):
    entry = store.split("test")[0]
    clip = (manifest.parent / entry.video, manifest.parent / entry.keypoints)
    recognizer = sldisent.load(plugin_run)
    expected = recognizer.predict(*clip)["gloss"]

    (explanation,) = sldisent.explain(plugin_run, *clip, fast=True)
    program_path, *_ = sldisent.export(plugin_run, tmp_path / "model.jax")
    program = jax.export.deserialize(bytearray(program_path.read_bytes()))
    (actual,) = program.call(np.stack(recognizer.inputs(*clip)))["gloss"]

    assert explanation.label == expected.answer()[0]
    assert explanation.importance.any()
    np.testing.assert_allclose(actual, expected.probabilities, atol=1e-5)


def test_untrusted_plugin_runs_only_after_opt_in(plugin_run, tmp_path, monkeypatch):
    run_directory = shutil.copytree(plugin_run, tmp_path / "run")
    marker_path = tmp_path / "executed"
    with (run_directory / "backbone.py").open("a") as file:
        file.write(f"open({str(marker_path)!r}, 'w').close()\n")
    monkeypatch.delenv("SLDISENT_TRUST_CODE", raising=False)

    with pytest.raises(sldisent.UserError, match=r"backbone\.py.*SLDISENT_TRUST_CODE=1"):
        sldisent.load(run_directory)
    assert not marker_path.exists()

    monkeypatch.setenv("SLDISENT_TRUST_CODE", "1")
    assert sldisent.load(run_directory).step == SMALL["train.steps"]
    assert marker_path.exists()


def test_plugin_builds_with_unwritable_cache(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SLDISENT_CACHE", str(tmp_path / "file/cache"))

    shapes = compute_plugin_shapes(tmp_path, f"{EXAMPLE_SOURCE}# Not trusted by another test.\n")

    assert shapes["params"]["head0"]["kernel"].shape == (64, 2)


def test_sweep_run_directory_depends_on_plugin_content(tmp_path):
    config_path = tmp_path / "my_backbone.py"
    run_directories = []
    for source in (EXAMPLE_SOURCE, EXAMPLE_SOURCE.replace("relu", "gelu"), EXAMPLE_SOURCE):
        config_path.write_text(source)
        run_directories.append(resolve_run_directory(str(config_path), {}, tmp_path)[0])

    assert run_directories[0] == run_directories[2] != run_directories[1]


def test_plugin_with_wrong_embedding_size_raises(tmp_path):
    source = EXAMPLE_SOURCE.replace("Conv(self.embedding_size", "Conv(5")

    with pytest.raises(sldisent.UserError, match=r"embedding_size is 64, but .* \(1, 5\)"):
        compute_plugin_shapes(tmp_path, source)


def test_entry_point_loads_or_reports_import_error(tmp_path, monkeypatch):
    (tmp_path / "my_package.py").write_text(EXAMPLE_SOURCE)
    distribution = tmp_path / "my_package-1.0.dist-info"
    distribution.mkdir()
    (distribution / "METADATA").write_text("Name: my_package\nVersion: 1.0\n")
    (distribution / "entry_points.txt").write_text(
        "[sldisent.backbones]\nmine = my_package:MyBackbone\nbroken = my_package:Missing\n"
    )
    monkeypatch.syspath_prepend(tmp_path)

    backbone = build_backbone(load_config("shallow", {"model.backbone": "mine", "model.width": 2}))

    assert backbone.embedding_size == 128
    with pytest.raises(sldisent.UserError, match="'broken' cannot be imported from my_package"):
        build_backbone(load_config("shallow", {"model.backbone": "broken"}))


@pytest.mark.parametrize(
    ("original", "replacement", "expected"),
    [
        ("config.model.width", "config.data.size", "add 'data.size' to its config_keys"),
        ("config.model.width", "config['model.members']", "add 'model.members' to its config_keys"),
        ("config.model.width", "config.model.depth", "config.model.depth; there is no such key"),
        ('"model.width"', '"model.depth"', r"existing config keys.*not \['model.depth'\]"),
        ('frozenset({"model.width"})', '("model.width")', "must be a set.*not 'model.width'"),
        ("def encode_inputs", "def encode", "must define encode_inputs"),
        ("(sldisent.Backbone)", "", "is not a subclass of sldisent.Backbone"),
        (":MyBackbone", ":Other", "defines no class 'Other'"),
    ],
)
def test_invalid_plugin_error_names_cause(original, replacement, expected, tmp_path):
    with pytest.raises(sldisent.UserError, match=rf"my_backbone\.py.*{expected}"):
        compute_plugin_shapes(tmp_path, EXAMPLE_SOURCE.replace(original, replacement))


@pytest.mark.parametrize(
    ("config_name", "key", "value"),
    [("vknet", "augment.mirror", 0.5), ("skeleton", "data.size", 100)],
)
def test_plan_accepts_and_reports_ignored_override(
    config_name, key, value, full_store, tmp_path, caplog
):
    run, _ = plan_run(config_name, {key: value}, full_store, tmp_path)

    (actual,) = (message for message in caplog.messages if "ignores" in message)
    assert actual.endswith(f": {key}={value}")
    assert run.config[key] == value


def test_backbone_names_are_compared_only_in_registry_package():
    actual = []
    for path in ROOT.glob("sldisent/**/*.py"):
        if path.parent.name == "backbones":
            continue
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Compare | ast.MatchValue):
                constants = {x.value for x in ast.walk(node) if isinstance(x, ast.Constant)}
                if constants & BACKBONES.keys():
                    actual.append(f"{path}:{node.lineno}")

    assert actual == []


@pytest.mark.parametrize("frame_count", [1, 3, 7, 13])
def test_median_subtraction_matches_numpy(frame_count):
    frames = np.random.default_rng(0).integers(256, size=(2, frame_count, 4, 4, 3), dtype=np.uint8)
    samples = frames[:, ::2] if frame_count == 13 else frames
    expected = frames - np.median(samples, axis=1, keepdims=True) + 128
    np.testing.assert_array_equal(jax.jit(subtract_median_frame)(frames), expected)
