import json
import shutil
from collections import Counter

import pytest
from conftest import stand_in_video

import sldisent
from sldisent.data.splits import classify_protocol
from sldisent.errors import UserError


def list_rows(corpus):
    return [(e.video, e.signer, e.split, *e.labels["gloss"]) for e in corpus.entries]


def count_splits_and_glosses(corpus):
    splits = Counter(entry.split for entry in corpus.entries)
    return dict(splits), len({entry.labels["gloss"][0] for entry in corpus.entries})


def write_text_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def test_autsl_layout_reads_labels_and_splits(tmp_path):
    write_text_file(tmp_path / "train_labels.csv", "signer0_sample1,1\r\nsigner2_sample1,0\r\n")
    write_text_file(tmp_path / "validation_labels.csv", "signer1_sample1;2\r\n")
    write_text_file(
        tmp_path / "SignList_ClassId_TR_EN.csv", "ClassId,TR,EN\n0,abla,a\n1,yuz,b\n2,yuz,c"
    )
    for name in ("validation/signer1_sample1_color.mp4", "validation/signer1_sample1_depth.mp4"):
        stand_in_video(tmp_path / name)
    corpus = sldisent.survey(tmp_path)
    assert list_rows(corpus) == [
        ("train/signer0_sample1_color.mp4", "signer0", "train", "yuz 1"),
        ("train/signer2_sample1_color.mp4", "signer2", "train", "abla"),
        ("validation/signer1_sample1_color.mp4", "signer1", "val", "yuz 2"),
    ]
    assert list(corpus.faults) == [1, 2]


def test_asl_citizen_layout_reads_signers_and_splits(tmp_path):
    header = "Participant ID,Video file,Gloss,ASL-LEX Code\n"
    for number, split in enumerate(("test", "train", "val")):
        write_text_file(
            tmp_path / f"splits/{split}.csv", f"{header}P{number},0{number}-A.mp4,NONE,A_01"
        )
    assert list_rows(sldisent.survey(tmp_path))[:2] == [
        ("videos/00-A.mp4", "P0", "test", "NONE"),
        ("videos/01-A.mp4", "P1", "train", "NONE"),
    ]
    write_text_file(tmp_path / "train_labels.csv", "signer0_sample1,1")
    with pytest.raises(UserError, match="looks like autsl and aslcitizen; pass --layout"):
        sldisent.survey(tmp_path)


def test_wlasl_layout_cuts_raw_videos_and_redraws_splits(tmp_path):
    def make_instance(name, signer, split):
        url = "https://www.youtube.com/watch?v=abcdefghijk"
        fields = {"video_id": name, "signer_id": signer, "split": split, "url": url, "source": "x"}
        return fields | {"fps": 25, "frame_start": 26, "frame_end": 50}

    instances = [
        make_instance("00001", 14, "train"),
        make_instance("00002", 20, "test"),
        make_instance("00003", 3, "val"),
    ]
    content = [{"gloss": "book", "instances": instances}, {"gloss": "no", "instances": instances}]
    write_text_file(tmp_path / "WLASL_v0.3.json", json.dumps(content))
    stand_in_video(tmp_path / "videos/00001.mp4", frames=25)
    stand_in_video(tmp_path / "videos/00003.mp4", frames=25)
    stand_in_video(tmp_path / "raw_videos/abcdefghijk.mp4", frames=150, fps=50)

    store = sldisent.prepare(tmp_path, tmp_path / "out", classes=1, signer_dependent=True, size=32)
    assert [len(store.clips(split)[0].frames) for split in ("train", "test")] == [25, 50]
    signers = [[entry.signer for entry in store.split(split)] for split in ("train", "test")]
    assert classify_protocol(*signers) == "signer-dependent"
    drawn = sldisent.survey(tmp_path, classes=1).entries
    assert drawn[0].split == drawn[1].split != drawn[2].split


def test_msasl_layout_cuts_by_timestamp(tmp_path):
    clip = {"url": "www.youtube.com/watch?v=abcdefghijk", "signer_id": 4, "text": "help"}
    clips = [clip | {"start_time": n, "end_time": n + 0.2, "label": 99 + n} for n in (0, 1)]
    write_text_file(tmp_path / "MSASL_test.json", json.dumps(clips))
    stand_in_video(tmp_path / "downloads/Help [abcdefghijk].mkv", frames=40)
    store = sldisent.prepare(tmp_path, tmp_path / "out", classes=100, size=32)
    assert [len(clip.frames) for clip in store.clips("test")] == [5]
    write_text_file(tmp_path / "MSASL_test.json", json.dumps([clip]))
    with pytest.raises(UserError, match="is not as MS-ASL publishes it: it lacks 'start_time'"):
        sldisent.survey(tmp_path)


def test_directory_layout_requires_unambiguous_pattern(tmp_path):
    for name in ("thank_you/thank_you_001_1.MOV", "yes/Yes_002_1.mp4", "yes/._yes_002_1.mp4"):
        write_text_file(tmp_path / name, "")
    with pytest.raises(UserError, match="say where the signer is"):
        sldisent.survey(tmp_path)
    options = {"pattern": "{gloss}_{signer}_{take}", "test_signers": ["002"]}
    assert [row[1:] for row in list_rows(sldisent.survey(tmp_path, **options))] == [
        ("001", "train", "thank_you"),
        ("002", "test", "yes"),
    ]
    write_text_file(tmp_path / "yes/yes_anna_b_1.mp4", "")
    with pytest.raises(UserError, match="its signer may be 'anna' or 'anna_b'"):
        sldisent.survey(tmp_path, **options)
    write_text_file(tmp_path / "yes/yes_002_2.mp4", "")
    write_text_file(tmp_path / "yes/predicted.eaf", "")
    with pytest.raises(UserError, match="'002_1' and '002_2' are two signers"):
        sldisent.survey(tmp_path, pattern="{gloss}_{signer}")
    (tmp_path / "yes/yes_002_2.mp4").unlink()
    by_directory = sldisent.survey(tmp_path, pattern="{signer}/{gloss}_1", test_signers=["yes"])
    assert list_rows(by_directory)[0][1:] == ("thank_you", "train", "thank_you_001")


def test_split_directories_apply_and_zero_padded_ids_match(tmp_path):
    for name in ("train/hi/1.3gp", "train/no/2.mp4", "val/hi/03.mp4", "Test/hi/4.mp4"):
        write_text_file(tmp_path / name, "")
    splits = {e.signer: e.split for e in sldisent.survey(tmp_path, pattern="{signer}").entries}
    assert splits == {"1": "train", "2": "train", "03": "val", "4": "test"}
    (tmp_path / "manifest.csv").write_text("video,signer,split,gloss\na,03,train,x\nb,3,test,x")
    with pytest.raises(UserError, match="signer '03' is in train"):
        sldisent.survey(tmp_path)


@pytest.mark.parametrize("seed", range(4))
def test_signer_without_readable_files_is_not_held_out(tmp_path, seed):
    for signer in range(1, 5):
        write_text_file(tmp_path / f"{signer:03}/001_{signer:03}_001.mp4", "")
    for signer in range(1, 4):
        stand_in_video(tmp_path / f"{signer:03}/001_{signer:03}_001.mp4")
    corpus = sldisent.survey(tmp_path, seed=seed)
    assert (corpus.layout, len(corpus.entries), corpus.entries[3].split) == ("lsa64", 4, "train")


def test_lsa64_detection_rejects_out_of_range_numbers(tmp_path):
    stand_in_video(tmp_path / "book/120_002_003.mp4")
    with pytest.raises(UserError, match="pattern"):
        sldisent.survey(tmp_path)


@pytest.mark.slow
def test_published_metadata_matches_stated_counts(shared):
    def inspect_official_splits(path, **options):
        return sldisent.survey(shared / path, signer_dependent=True, **options)

    assert count_splits_and_glosses(inspect_official_splits("formats/autsl"))[0] == {
        "train": 200,
        "val": 200,
        "test": 200,
    }
    assert len(inspect_official_splits("formats/bosphorussign22k").entries) == 200
    assert count_splits_and_glosses(inspect_official_splits("formats/msasl"))[0] == {"val": 200}
    assert (
        count_splits_and_glosses(inspect_official_splits("formats/wlasl/asl100_first3.json"))[1]
        == 3
    )
    wlasl100 = ({"train": 1442, "val": 338, "test": 258}, 100)
    assert (
        count_splits_and_glosses(inspect_official_splits("formats/wlasl/nslt_100.json")) == wlasl100
    )
    wlasl = inspect_official_splits("wlasl100/asl100.json")
    assert count_splits_and_glosses(wlasl) == wlasl100
    assert sum("no such video" in error_message for error_message in wlasl.faults.values()) == 165
    lsa64 = sldisent.survey(shared / "lsa64_sample")
    assert (len(lsa64.entries), count_splits_and_glosses(lsa64)[1]) == (21, 4)
    isl = sldisent.survey(shared / "isl_emergency", pattern="{gloss}_{signer}_{take}")
    assert (
        len(isl.entries),
        count_splits_and_glosses(isl)[1],
        len({e.signer for e in isl.entries}),
    ) == (412, 8, 26)


@pytest.mark.parametrize("table", ["lsa64_signs.md", "lsa64_signs.es.md"])
def test_lsa64_layout_reads_gloss_names_from_table(shared, tmp_path, table):
    shutil.copy(shared / "formats/lsa64" / table, tmp_path)
    for sign in range(1, 65):
        for signer in (1, 2):
            write_text_file(tmp_path / f"all/{sign:03}_{signer:03}_001.mp4", "")
    corpus = sldisent.survey(tmp_path, test_signers=["2"])
    assert count_splits_and_glosses(corpus) == ({"train": 64, "test": 64}, 64)
    assert list_rows(corpus)[0][-1] in ("Opaque", "Opaco")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("directory", "config"),
    [
        ("autsl", "autsl_shallow:reversal+ot"),
        ("autsl", "autsl_resnet34:reversal+kl"),
        ("bosphorussign22k", "bosphorus_shallow:reversal+mse"),
        ("bosphorussign22k", "bosphorus_resnet18:ot"),
    ],
)
def test_paper_configs_train_on_published_layouts(shared, tmp_path, directory, config):
    tree = shutil.copytree(shared / "formats" / directory, tmp_path / "tree")
    for entry in sldisent.survey(tree).entries:
        stand_in_video(tree / entry.video)
    # The first 200 list_rows of AUTSL have one training signer, and the regularisers need two.
    options = (
        {"test_signers": ["signer34"], "signer_dependent": True} if directory == "autsl" else {}
    )
    store = sldisent.prepare(tree, tmp_path / "data", size=32, **options)
    small = {"data.size": 32, "data.frames": 2, "train.steps": 2}
    assert sldisent.train(config, store.path, tmp_path / "run", small).step == 2
    scores = sldisent.evaluate(tmp_path / "run").scores
    assert scores["protocol"] == "signer-independent"
    assert list(scores["signers"]) == ["signer34" if directory == "autsl" else "User_4"]
