import importlib.metadata
import subprocess
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import jax
import nbformat
import numpy as np
import pytest
from conftest import release_weights
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from nbclient import NotebookClient
from safetensors.numpy import save_file

from sldisent.notebook import Workspace

COLAB = Path(__file__).parents[1] / "colab"
NOTEBOOK_NAMES = sorted(path.stem for path in COLAB.glob("*.ipynb"))
WHEEL_NAME = "sldisent-1.0-py3-none-any.whl"
PNG = "image/png"
HTML = "text/html"
# Adam compiles faster than Muon, and a batch of 5 uses one of the four devices.
SETTINGS = {"train.steps": 2, "train.batch_size": 5, "optimizer.name": "adam"}


def read_notebook(name, **parameters):
    notebook = nbformat.read(COLAB / f"{name}.ipynb", 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    cell = get_tagged_cell(notebook, "parameters")
    cell.source += "".join(f"\n{key} = {value!r}" for key, value in parameters.items())
    return notebook


def get_tagged_cell(notebook, tag):
    (cell,) = [cell for cell in notebook.cells if tag in cell.metadata.get("tags", [])]
    return cell


def execute_notebook(name, **parameters):
    """Run the cells of `name` in this process, and return the MIME types of their rich outputs."""
    source = "\n".join(
        cell.source for cell in read_notebook(name, **parameters).cells if cell.cell_type == "code"
    )
    InteractiveShell.instance()
    try:
        with capture_output(stdout=False, stderr=False) as captured:
            exec(compile(source, name, "exec"), {})
    finally:
        InteractiveShell.clear_instance()
    return [key for output in captured.outputs for key in output.data if key != "text/plain"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    (tmp_path / "notebooks").mkdir()
    monkeypatch.chdir(tmp_path / "notebooks")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # IPython replaces it.
    return tmp_path / "notebooks"


@pytest.fixture
def corpus_parameters(manifest):
    video = min(manifest.parent.glob("videos/*"))
    keypoints = manifest.parent / f"keypoints/{video.stem}.npz"
    return {"MY_CORPUS": str(manifest), "MY_VIDEO": str(video), "MY_KEYPOINTS": str(keypoints)}


def test_unseen_signers_notebook_runs(working_directory, corpus_parameters):
    actual = execute_notebook("unseen_signers", SETTINGS=SETTINGS, **corpus_parameters)
    assert actual == [PNG, HTML, HTML, HTML, HTML]
    assert list(working_directory.glob("*/elan/*.eaf"))


def test_components_notebook_runs(manifest):
    settings = SETTINGS | {"data.split": "store"}
    actual = execute_notebook("components", SETTINGS=settings, MY_CORPUS=str(manifest))
    assert actual == [PNG, HTML, HTML, PNG]


@pytest.mark.slow
def test_components_notebook_runs_from_checkpoint(corpus_parameters):
    save_file(release_weights("keypoint"), "best.safetensors")
    parameters = {"CHECKPOINT": "best.safetensors", "FRAMES": 16, "SIZE": 64}
    settings = {"train.steps": 2, "data.min_examples": 1, "data.split": "store"}
    actual = execute_notebook("components", SETTINGS=settings, **parameters, **corpus_parameters)
    assert actual == [PNG, HTML, HTML, PNG]


def test_scaling_notebook_runs(monkeypatch):
    devices = jax.local_devices()[:2]  # Each device count takes two compilations.
    monkeypatch.setattr(jax, "local_devices", lambda *_, **__: devices)
    settings = SETTINGS | {"train.batch_size": 2, "model.width": 0.125}
    actual = execute_notebook("scaling", SETTINGS=settings, STEPS=2, SIGNERS=3, CPU_DEVICES=4)
    assert actual == [PNG, "text/markdown", PNG, PNG]


@pytest.mark.slow
@pytest.mark.parametrize("name", NOTEBOOK_NAMES)
def test_unedited_notebook_runs_in_kernel(working_directory, name):
    notebook = read_notebook(name)
    NotebookClient(notebook, timeout=1200).execute()
    nbformat.write(notebook, working_directory / "executed.ipynb")
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any(PNG in output.get("data", {}) for output in outputs)


def test_setup_cells_are_identical():
    sources = {get_tagged_cell(read_notebook(name), "setup").source for name in NOTEBOOK_NAMES}
    assert len(sources) == 1


def execute_setup(monkeypatch, installed_names=(), install=lambda: None):
    """Run the setup cell with `install` in place of pip, and return pip's requirements."""
    requirements = []

    def run_pip(command, **_):
        requirements.append(command[-1])
        install()
        return SimpleNamespace(returncode=0)

    packages = [SimpleNamespace(name=name) for name in installed_names]
    notebook = read_notebook("scaling")
    namespace = {}
    with monkeypatch.context() as patch:
        patch.setattr(importlib.metadata, "distributions", lambda: packages)
        patch.setattr(subprocess, "run", run_pip)
        for tag in ("parameters", "setup"):
            exec(get_tagged_cell(notebook, tag).source, namespace)
    return requirements


@pytest.mark.parametrize(
    ("existing_file", "installed_name", "expected_extra", "expected_source"),
    [
        ("../sldisent/py.typed", "jax", "", ".."),
        ("sldisent-main/sldisent/py.typed", "libtpu", "tpu", "sldisent-main"),
        (WHEEL_NAME, "jax_cuda12_plugin", "cuda", WHEEL_NAME),
    ],
)
def test_setup_installs_nearby_source_with_accelerator_extra(
    monkeypatch, existing_file, installed_name, expected_extra, expected_source
):
    Path(existing_file).parent.mkdir(parents=True, exist_ok=True)
    Path(existing_file).touch()
    expected = f"sldisent[{expected_extra}] @ {Path(expected_source).resolve().as_uri()}"
    assert execute_setup(monkeypatch, [installed_name]) == [expected]
    assert execute_setup(monkeypatch, [installed_name, "sldisent"]) == []


def test_setup_without_source_requests_upload_on_colab(monkeypatch):
    with pytest.raises(FileNotFoundError, match="wheel or checkout"):
        execute_setup(monkeypatch)
    files = SimpleNamespace(upload=lambda: {WHEEL_NAME: b""})
    monkeypatch.setitem(sys.modules, "google.colab", ModuleType("google.colab"))
    monkeypatch.setitem(sys.modules, "google.colab.files", files)
    assert execute_setup(monkeypatch) == [f"sldisent[] @ {Path(WHEEL_NAME).resolve().as_uri()}"]


def test_setup_requests_restart_after_upgrade_of_loaded_module(monkeypatch):
    Path(WHEEL_NAME).touch()
    Path("loaded.py").touch()
    monkeypatch.setitem(sys.modules, "loaded", SimpleNamespace(__file__="loaded.py"))
    with pytest.raises(RuntimeError, match="Restart"):
        execute_setup(monkeypatch, install=Path("loaded.py").unlink)


def test_workspace_prepares_again_only_after_change():
    keypoints = np.random.default_rng(0).uniform(0.5, 1, (50, 133, 3)) * [200, 200, 1]
    np.savez("a.npz", keypoints=keypoints, fps=25)
    manifest = Path("manifest.csv")
    header = "keypoints,signer,split,start,end,gloss\n"
    manifest.write_text(f"{header}a.npz,anna,train,0,0.8,book\na.npz,anna,train,1,1.8,tree\n")
    workspace = Workspace("workspace")
    store = workspace.prepare(manifest)
    assert workspace.prepare(manifest).path == store.path

    clip_path, _ = workspace.get_test_files(store)
    np.testing.assert_allclose(np.load(clip_path)["keypoints"], keypoints[:20], rtol=1e-3)

    np.savez("a.npz", keypoints=keypoints[::-1], fps=25)
    assert workspace.prepare(manifest).path != store.path
