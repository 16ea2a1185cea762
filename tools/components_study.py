"""The second paper's four conditions with a small keypoint-stream VKNet, on WLASL100's signs.

    python tools/components_study.py WLASL100_DIRECTORY WORKDIR [--seeds 0 1 2]

WLASL100_DIRECTORY has manifest.csv and phonology.csv. Forty signs pre-train the network on glosses.
The other sixty are split by sign, anew for each seed, so test signs were seen in neither stage.
Run it again to resume.
"""

import argparse
import csv
import hashlib
import itertools
import json
import logging
import statistics
from collections import defaultdict
from pathlib import Path

import sldisent
from sldisent.configs.components import COMPONENTS
from sldisent.io.tables import read_table

PRETRAINING_SIGNS = 40
SMALL = {"model.streams": "keypoints"}  # The cheapest stream, so that 25 runs fit two cores.


def prepare_stores(corpus: Path, workdir: Path) -> None:
    """Split `corpus` into a pre-training store and a component store in `workdir`.

    Pre-training takes every sign with a duplicate video, then those with the fewest component
    labels.
    """
    rows = [row.cells for row in read_table(corpus / "manifest.csv", "video")]
    label_counts = {
        row.cells["gloss"]: sum(
            bool(row.cells[name]) for name in ("major_location", "movement", "handshape")
        )
        for row in read_table(corpus / "phonology.csv", "gloss")
    }
    glosses_by_digest = defaultdict(set)
    for row in rows:
        digest = hashlib.sha256((corpus / row["video"]).read_bytes()).digest()
        glosses_by_digest[digest].add(row["gloss"])
        row.update(video=corpus / row["video"], keypoints=corpus / row["keypoints"])
    duplicated_glosses = {
        gloss for glosses in glosses_by_digest.values() if len(glosses) > 1 for gloss in glosses
    }
    ranked = sorted(
        label_counts, key=lambda gloss: (gloss not in duplicated_glosses, label_counts[gloss])
    )
    pretraining_glosses = ranked[:PRETRAINING_SIGNS]

    components = {"join": corpus / "phonology.csv", "labels": ["location=major_location"]}
    for name, options in {"glosses": {}, "components": components}.items():
        if (workdir / name).exists():
            continue
        with (workdir / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            columns = ["video", "keypoints", "signer", "gloss"]
            if name == "glosses":
                columns.append("split")
            writer = csv.DictWriter(file, columns, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(
                row for row in rows if (row["gloss"] in pretraining_glosses) == (name == "glosses")
            )
        sldisent.prepare(file.name, workdir / name, view="full", size=80, **options)


def train_and_evaluate(config: str, data: Path, run: Path, settings: dict) -> dict:
    """Return the test scores of `run`, training it first unless they are cached."""
    result = run.with_suffix(".json")
    if not result.exists():
        sldisent.train(config, data, run, SMALL | settings)
        result.write_text(json.dumps(sldisent.evaluate(run).scores))
    return json.loads(result.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus", type=Path)
    parser.add_argument("workdir", type=Path)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    arguments = parser.parse_args()
    workdir = arguments.workdir.resolve()
    workdir.mkdir(parents=True, exist_ok=True)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("sldisent").setLevel(logging.INFO)

    prepare_stores(arguments.corpus.resolve(), workdir)
    settings = {"train.epochs": 30, "train.validate_every": 700, "train.checkpoint_every": 700}
    scores = train_and_evaluate(
        "vknet:small", workdir / "glosses", workdir / "pretrained", settings
    )
    gloss = scores["heads"]["gloss"]
    print(
        f"Pre-training: top-1 {gloss['top1']:.1%} on test signers, majority "
        f"{gloss['majority_top1']:.1%}\n"
    )

    table: dict[tuple[str, str], dict[int, dict]] = defaultdict(dict)
    tasks = ["+".join(COMPONENTS), *COMPONENTS]
    for seed, task, initialisation in itertools.product(
        arguments.seeds, tasks, ("random", "pretrained")
    ):
        settings = {"seed": seed, "data.split_seed": seed, "train.epochs": 4, "train.steps": 400}
        settings |= {"train.checkpoint_every": 400, "train.validate_every": 200}
        settings["model.weights"] = (
            workdir / initialisation if initialisation == "pretrained" else ""
        )
        scores = train_and_evaluate(
            f"components:small+{task}",
            workdir / "components",
            workdir / f"{task}-{initialisation}-{seed}",
            settings,
        )
        if scores["clips_of_seen_signs"]:
            raise SystemExit("a test sign was in training")
        condition = f"{'Multitask' if '+' in task else 'Single-task'}, {initialisation}"
        for head, head_scores in scores["heads"].items():
            table[condition, head][seed] = head_scores["micro_f1"]
            table["Majority baseline", head][seed] = head_scores["majority_micro_f1"]

    print("| Micro-F1, % | " + " | ".join(COMPONENTS) + " |\n" + "| --- " * 4 + "|")
    for condition in sorted({condition for condition, _ in table}):
        cells = [[100 * value for value in table[condition, head].values()] for head in COMPONENTS]
        texts = [
            f"{statistics.mean(cell):.1f} ({min(cell):.0f} to {max(cell):.0f})" for cell in cells
        ]
        print(f"| {condition} | {' | '.join(texts)} |")


if __name__ == "__main__":
    main()
