"""Measure the `pretrain` recipe on unseen signers, and train the shipped run `asl2000`.

    python tools/pretraining_study.py DATA_DIRECTORY WORKDIR STAGE... [--split val] [--seed 0]

DATA_DIRECTORY has wlasl100/ and wlasl2000/, each with manifest.csv and keypoints. Each stage prints
its scores as JSON. Run it again to resume. The stages are:

    withheld   pre-train without WLASL100's glosses; enrol those, and predict their components
    finetune   fine-tune that run on two clips of each withheld gloss, with three seeds
    scratch    train `recommended` on the same two clips
    glosses    pre-train on all glosses of the training signers
    refit      pre-train on every clip; tools/package_run.py then makes `asl2000` of it
"""

import argparse
import json
import logging
import random
import statistics
from collections import defaultdict
from pathlib import Path

import sldisent
from sldisent.configs.pretrain import COMPONENTS
from sldisent.io.tables import read_table, write_csv

type Row = dict[str, str]

COLUMNS = ("keypoints", "signer", "split", "gloss", *COMPONENTS)
CORPUS_OPTIONS = {"fps": 25, "labels": COMPONENTS}
ENROLMENT_DRAW_COUNT = 5
TWO_CLIP_SEED_COUNT = 3


class Study:
    """The stages, which share `workdir`. `overrides` apply to pre-training."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.workdir = arguments.workdir
        self.split = arguments.split
        self.seed = arguments.seed
        self.overrides = dict(item.split("=", 1) for item in arguments.set)
        self.run_directory = self.workdir / f"{arguments.name}-seed{self.seed}"
        large_rows = read_rows(arguments.data / "wlasl2000")
        rows_by_gloss = {row["gloss"]: row for row in large_rows}
        self.small_rows = [
            rows_by_gloss.get(row["gloss"], {}) | row
            for row in read_rows(arguments.data / "wlasl100")
        ]
        withheld_glosses = {row["gloss"] for row in self.small_rows}
        self.corpora = {
            "wlasl100": self.small_rows,
            "wlasl2000": large_rows,
            "withheld": [row for row in large_rows if row["gloss"] not in withheld_glosses],
            "merged": large_rows + self.small_rows,
        }

    def run_withheld(self) -> dict:
        run = self.train_run("pretrain", "withheld", "withheld", self.overrides)
        scores = self.score_run(run, "wlasl100")
        del scores["gloss"]
        for clip_count in (1, 3):
            accuracies = []
            for draw in range(ENROLMENT_DRAW_COUNT):
                name = f"enrolled-{clip_count}-{draw}"
                enrolled = self.run_directory / name
                if not enrolled.exists():
                    manifest = write_manifest(enrolled, self.sample_rows(clip_count, draw))
                    sldisent.enroll(run, manifest, enrolled, fps=CORPUS_OPTIONS["fps"])
                accuracies.append(self.score_run(enrolled, "wlasl100")["gloss"][0])
            scores[f"{clip_count} examples"] = [statistics.mean(accuracies), accuracies]
        return scores

    def run_finetune(self) -> dict:
        return self.train_on_two_clips(
            "finetune", {"model.weights": self.run_directory / "withheld"}
        )

    def run_scratch(self) -> dict:
        return self.train_on_two_clips("recommended", {})

    def run_glosses(self) -> dict:
        run = self.train_run("pretrain", "merged", "glosses", self.overrides)
        return {name: self.score_run(run, name) for name in ("wlasl2000", "wlasl100")}

    def run_refit(self) -> dict:
        run = self.train_run("pretrain", "merged", "refit", self.overrides | {"data.split": "none"})
        return {"run": str(run)}

    def train_on_two_clips(self, config: str, overrides: dict) -> dict:
        """Return the mean top-1 of `config` and each seed's. A seed also draws the clips."""
        held_out_rows = [row for row in self.small_rows if row["split"] != "train"]
        accuracies = []
        for seed in range(TWO_CLIP_SEED_COUNT):
            store_name = f"two-clips-{seed}"
            self.corpora[store_name] = self.sample_rows(2, seed) + held_out_rows
            run = self.train_run(config, store_name, f"{config}-{seed}", overrides | {"seed": seed})
            accuracies.append(self.score_run(run, store_name)["gloss"][0])
        return {"2 examples": [statistics.mean(accuracies), accuracies]}

    def sample_rows(self, clip_count: int, seed: int) -> list[Row]:
        """Return `clip_count` random training rows of each WLASL100 gloss."""
        rows_by_gloss = defaultdict(list)
        for row in self.small_rows:
            if row["split"] == "train":
                rows_by_gloss[row["gloss"]].append(row)
        rng = random.Random(seed)
        return [row for rows in rows_by_gloss.values() for row in rng.sample(rows, clip_count)]

    def prepare_store(self, name: str) -> Path:
        path = self.workdir / name
        if not path.exists():
            sldisent.prepare(write_manifest(path, self.corpora[name]), path, **CORPUS_OPTIONS)
        return path

    def train_run(self, config: str, store_name: str, run_name: str, overrides: dict) -> Path:
        run = self.run_directory / run_name
        sldisent.train(config, self.prepare_store(store_name), run, {"seed": self.seed} | overrides)
        return run

    def score_run(self, run: Path, store_name: str) -> dict:
        """Return each head's top-1 and its majority baseline."""
        scores = sldisent.evaluate(run, self.prepare_store(store_name), split=self.split).scores
        if scores["protocol"] != "signer-independent":
            raise RuntimeError(f"{run}: its scores on {store_name} are {scores['protocol']}")
        return {
            name: [head["top1"], head["majority_top1"]] for name, head in scores["heads"].items()
        }


def read_rows(corpus: Path) -> list[Row]:
    """Return the manifest rows of `corpus`, with absolute keypoint paths."""
    rows = [row.cells for row in read_table(corpus / "manifest.csv", "keypoints")]
    return [row | {"keypoints": str(corpus.resolve() / row["keypoints"])} for row in rows]


def write_manifest(path: Path, rows: list[Row]) -> Path:
    """Write `rows` to a keypoint-only manifest beside `path`."""
    manifest = path.with_name(f"{path.name}.csv")
    manifest.parent.mkdir(parents=True, exist_ok=True)
    write_csv(manifest, [COLUMNS, *([row.get(name, "") for name in COLUMNS] for row in rows)])
    return manifest


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    stages = [name.removeprefix("run_") for name in vars(Study) if name.startswith("run_")]
    parser.add_argument("data", type=Path)
    parser.add_argument("workdir", type=Path)
    parser.add_argument("stages", nargs="+", choices=stages)
    parser.add_argument("--split", choices=("val", "test"), default="val")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--name", default="pretrain", help="of the runs, if --set differs")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.WARNING)
    logging.getLogger("sldisent").setLevel(logging.INFO)
    study = Study(arguments)
    for stage in arguments.stages:
        print(json.dumps({stage: getattr(study, f"run_{stage}")()}), flush=True)


if __name__ == "__main__":
    main()
