import collections
import gzip
import itertools
import json
import os
import pickle
import re
import struct
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import synthetic
from conftest import release_weights

import sldisent
from sldisent.cli.main import main
from sldisent.config.loading import load_config
from sldisent.errors import UserError
from sldisent.io.pickles import read_pickle
from sldisent.io.video import write_video
from sldisent.keypoints.files import read_keypoints
from sldisent.models.network import build_network, get_variable_shapes
from sldisent.training.transfer import load_backbone_variables, replace_backbone_variables
from sldisent.weights.release import read_tensors
from sldisent.weights.release_data import read_vocabulary

STREAM = "recognition_network.visual_backbone.backbone."
HEAD = "recognition_network.visual_head.gloss_output_layer."


class MkdirOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def save_tensors(tensors, directory):
    safetensors.numpy.save_file(tensors, directory / "weights.safetensors")
    return directory / "weights.safetensors"


def make_clip(name, label, video_file="a.mp4"):
    return {"name": name, "label": label, "seq_len": 12, "video_file": video_file}


@pytest.mark.parametrize("zipped", [True, False])
def test_convert_reads_checkpoint_with_cuda_storages(zipped, tmp_path, monkeypatch, capsys):
    torch = pytest.importorskip("torch")
    state = {key: torch.from_numpy(value) for key, value in release_weights("rgb").items()}
    content = {
        "model_state": state | {"spare.weight": torch.ones(1)},
        "epoch": 3,
        "global_step": None,
    }
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
        torch.save(content, tmp_path / "best.ckpt", _use_new_zipfile_serialization=zipped)
    assert b"cuda:3" in (tmp_path / "best.ckpt").read_bytes()

    assert main(["convert", str(tmp_path / "best.ckpt"), "--out", str(tmp_path / "run")]) == 0

    assert "1 extra keys, which are not used: spare.weight" in capsys.readouterr().err
    kernel = sldisent.load(tmp_path / "run").variables["params"]["head0_rgb_h"]["kernel"]
    np.testing.assert_array_equal(kernel, state[HEAD + "weight"].T)


def test_convert_reports_invalid_keys_without_output(tmp_path):
    tensors = dict(release_weights("rgb"))
    del tensors[STREAM + "base.5.branch1.1.bn_t.running_var"]
    tensors[STREAM + "base.2.conv.weight"] = np.zeros((64, 63, 1, 1, 1), np.float32)
    with pytest.raises(UserError) as error:
        sldisent.convert(save_tensors(tensors, tmp_path), tmp_path / "run")
    assert "base.5.branch1.1.bn_t.running_var is missing" in str(error.value)
    assert "base.2.conv.weight has the shape (64, 63, 1, 1, 1), not (64, 64, 1, 1, 1)" in str(
        error.value
    )
    with pytest.raises(UserError, match="no checkpoint of VKNet's release"):
        sldisent.convert(save_tensors({"conv1.weight": np.zeros(3)}, tmp_path), tmp_path / "run")
    assert [path.name for path in tmp_path.iterdir()] == ["weights.safetensors"]


def test_legacy_torch_file_matches_pytorch(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    block = torch.arange(-30.0, 30).reshape(3, 4, 5)
    kinds = "float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"
    state = torch.nn.BatchNorm1d(3).state_dict(keep_vars=True)
    state |= {kind: block.to(getattr(torch, kind)) for kind in kinds}
    state |= {"original": block, "view": block.permute(2, 0, 1)[1::2, 1:], "empty": block[:0]}
    unused = [collections.Counter([30]), block.shape, block.device, {1}, b"", 1j, bytearray(2)]
    content, path = {"model_state": state, "unused": unused}, tmp_path / "old.pt"
    torch.save(content, path, _use_new_zipfile_serialization=False)
    expected = {key: tensor.detach().float().numpy() for key, tensor in state.items()}
    monkeypatch.setitem(sys.modules, "torch", None)

    tensors = read_tensors(path)

    assert tensors.keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_array_equal(tensors[key], values, strict=True)
    original = path.read_bytes()
    out_of_bounds = original.replace(b"K\x14K\x05K\x01\x87", b"K\x78K\x05K\x01\x87")  # The strides.
    negative_stride = original.replace(b"K\x14K\x05K\x01\x87", b"K\x14K\x05J\xff\xff\xff\xff\x87")
    shorter = original.replace(struct.pack("<Q", 60), struct.pack("<Q", 59))
    for corrupt in (
        out_of_bounds,
        negative_stride,
        shorter,
        original + b"\0",
        *(original[:end] for end in range(0, len(original), 37)),
    ):
        path.write_bytes(corrupt)
        with pytest.raises(UserError, match="not a PyTorch file"):
            read_tensors(path)


@pytest.mark.parametrize("zipped", [True, False])
def test_checkpoint_cannot_execute_code(zipped, tmp_path):
    torch = pytest.importorskip("torch")
    content = {"model_state": MkdirOnUnpickle(tmp_path / "made")}
    torch.save(content, tmp_path / "best.ckpt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(UserError, match=r"not a PyTorch file of plain tensors.*posix"):
        sldisent.convert(tmp_path / "best.ckpt", tmp_path / "run")
    assert [path.name for path in tmp_path.iterdir()] == ["best.ckpt"]


def test_kinetics_initialises_streams_except_keypoint_stem(tmp_path):
    tensors = {
        key.replace(STREAM, "module."): value
        for key, value in release_weights("rgb").items()
        if key.startswith(STREAM)
    }
    sldisent.convert(
        save_tensors(tensors | {"module.fc.0.bias": np.zeros(400)}, tmp_path), tmp_path / "run"
    )
    with pytest.raises(UserError, match="has no heads"):
        sldisent.load(tmp_path / "run")

    network = build_network(load_config("vknet", {"data.size": 64}), {"gloss": "ab"}, 0)
    shapes = get_variable_shapes(network)
    encoder = replace_backbone_variables(
        network.backbone, shapes, load_backbone_variables(tmp_path / "run")
    )["params"]["encoder"]

    for stream in ("rgb_h", "rgb_l", "kp_h", "kp_l"):
        np.testing.assert_array_equal(
            encoder[stream]["layer3"]["bn_t"]["scale"], tensors["module.base.3.bn_t.weight"]
        )
        assert isinstance(
            encoder[stream]["layer0"]["conv_s"]["kernel"], np.ndarray
        ) == stream.startswith("rgb")


def test_read_vocabulary_sorts_in_release_order(tmp_path):
    (tmp_path / "list.txt").write_text(
        "zebra\r\n\r\néclair\r\nApple\r\napple pie\r\n", encoding="utf-16"
    )
    (tmp_path / "list.json").write_text(json.dumps(["zebra", "éclair", "Apple", "apple pie"]))
    items = [
        make_clip(str(i), label)
        for i, label in enumerate(["zebra", "éclair", "Apple", "zebra", "apple pie"])
    ]
    items += [make_clip("0", "copy", "augmentation/0.mp4"), make_clip("9", "elsewhere")]
    (tmp_path / "train.pkl").write_bytes(gzip.compress(pickle.dumps(items)))
    (tmp_path / "4.json").write_text(json.dumps(dict.fromkeys("01234")))
    for name in ("list.txt", "list.json", "train.pkl"):
        assert read_vocabulary(tmp_path / name, 4) == ["Apple", "apple pie", "zebra", "éclair"]
    with pytest.raises(UserError, match="has 4 names, but the checkpoint has 3 classes"):
        read_vocabulary(tmp_path / "list.txt", 3)


def test_read_vocabulary_selects_published_subsets(shared):
    glosses = read_vocabulary(shared / "formats/wlasl/wlasl_class_list.txt", 100)
    assert glosses == read_vocabulary(shared / "wlasl100/asl100.json", 100) == sorted(glosses)
    assert read_vocabulary(shared / "formats/msasl/MSASL_classes.json", 100)[2:4] == [
        "teacher",
        "eat",
    ]


@pytest.mark.parametrize("protocol", range(2, 6))
def test_pickled_keypoints_are_read(protocol, tmp_path):
    keypoints = synthetic.make_keypoints(0)
    clips = {"a": keypoints, "b": np.asfortranarray(keypoints[:3].astype(">f8")), "n": np.int64(3)}
    (tmp_path / "all.pkl").write_bytes(pickle.dumps(clips, protocol))
    for name in "ab":
        np.testing.assert_array_equal(
            read_keypoints(tmp_path / "all.pkl", tmp_path / f"{name}.mp4"), clips[name]
        )
    with pytest.raises(UserError, match="has no clip named like"):
        read_keypoints(tmp_path / "all.pkl", tmp_path / "c.mp4")


def test_read_pickle_rejects_code_and_object_arrays(tmp_path):
    for content in (MkdirOnUnpickle(tmp_path / "made"), np.array([None])):
        (tmp_path / "bad.pkl").write_bytes(pickle.dumps({"a": content}))
        with pytest.raises(UserError, match="not a pickle of plain containers"):
            read_pickle(tmp_path / "bad.pkl")
    assert not (tmp_path / "made").exists()


def test_corrupt_pickle_memo_index_uses_bounded_memory(tmp_path):
    (tmp_path / "a.pkl").write_bytes(b"\x80\x02]r" + struct.pack("<I", 1 << 24) + b".")
    tracemalloc.start()
    content, (_, peak) = read_pickle(tmp_path / "a.pkl"), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert content == []
    assert peak < 1 << 20


def test_corrupt_npz_reads_correctly_or_raises(tmp_path):
    keypoints, path = np.ones((2, 133, 3), np.float32), tmp_path / "a.npz"
    np.savez_compressed(path, keypoints=keypoints)
    original = path.read_bytes()
    for offset, byte in itertools.product(range(len(original)), (1, 12, 14, 93, 255)):
        path.write_bytes(original[:offset] + bytes([byte]) + original[offset + 1 :])
        try:
            np.testing.assert_array_equal(read_keypoints(path, None), keypoints)
        except UserError as error:
            assert re.search(r"a\.npz: (is not an|has no array|keypoints may)", str(error))  # noqa: PT017


def test_check_release_scores_release_directory(tmp_path):
    import check_release

    tensors = release_weights("rgb") | {
        HEAD + "weight": np.zeros((2, 1024), np.float32),
        HEAD + "bias": np.float32([0, 1]),
    }
    clips = [
        make_clip("1", "yes"),
        make_clip("2", "no"),
        make_clip("3", "yes"),
        make_clip("4", "yes"),
    ]
    (tmp_path / "test.pkl").write_bytes(pickle.dumps(clips))
    (tmp_path / check_release.KEYPOINTS).write_bytes(
        pickle.dumps(dict.fromkeys("1234", np.zeros((12, 133, 3))))
    )
    write_video(tmp_path / "a.mp4", np.zeros((12, 32, 32, 3), np.uint8), 25)
    with zipfile.ZipFile(tmp_path / "WLASL2000.zip", "w") as archive:
        for name in "1234":
            archive.write(tmp_path / "a.mp4", f"WLASL2000/{name}.mp4")
    sldisent.convert(
        save_tensors(tensors, tmp_path),
        tmp_path / "run",
        vocabulary=tmp_path / "test.pkl",
        frames=16,
        size=64,
    )
    assert check_release.compute_top1_accuracy(tmp_path / "run", tmp_path) == (0.75, 4)
