import importlib
import re
from pathlib import Path

import pytest

from sldisent.config.loading import SHIPPED, load_config
from sldisent.config.settings import default_config, flatten_config
from sldisent.errors import UserError

# (reversal, KL, OT, MSE) in the order of the paper's rows.
SHALLOW_ROWS = ["0000", "0001", "1000", "1001", "1100", "0010", "1010"]
TABLES = {
    "bosphorus_shallow": ("shallow", "constant", SHALLOW_ROWS),
    "autsl_shallow": ("shallow", "cyclical", SHALLOW_ROWS),
    "bosphorus_resnet18": ("resnet18", "constant", ["0000", "0001", "0001", "1000", "0010"]),
    "autsl_resnet34": ("resnet34", "cyclical", ["0000", "0010", "1100", "0001", "0100"]),
}


@pytest.mark.parametrize("table", TABLES)
def test_paper_table_rows_have_configs(table):
    backbone, schedule, rows = TABLES[table]
    configs = [
        load_config(f"{table}:{row}")
        for row in importlib.import_module(f"sldisent.configs.{table}").ROWS
    ]
    assert [
        "".join(str(int(c.loss[term])) for term in ("reversal", "kl", "ot", "mse")) for c in configs
    ] == rows
    assert {(c.model.backbone, c.optimizer.schedule) for c in configs} == {(backbone, schedule)}
    assert len({repr(c) for c in configs}) == len(rows)


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("[!_]*.py")), ids=lambda path: path.stem)
def test_shipped_config_loads_by_name_and_path(path):
    assert load_config(path.stem) == load_config(path)
    assert load_config(f"{path}:kl").loss.kl > 0


@pytest.mark.parametrize("pretrained", ["", "+pretrained"])
@pytest.mark.parametrize(
    "task", ["location+movement+handshape", "location", "movement", "handshape"]
)
def test_component_conditions_have_configs(task, pretrained):
    config = load_config(f"components:{task}{pretrained}")
    assert config.model.heads == tuple(task.split("+"))
    assert bool(config.model.weights) == bool(pretrained)
    assert (config.model.backbone, config.optimizer.learning_rate, config.data.min_examples) == (
        "vknet",
        5e-5,
        5,
    )


def test_overrides_are_parsed_from_text():
    config = load_config(
        "shallow",
        {"seed": "3", "loss.kl": "1e-2", "data.trim_rest": "False", "model.heads": "('a', 'b c')"},
    )
    assert (config.seed, config.loss.kl, config.data.trim_rest, config.model.heads) == (
        3,
        0.01,
        False,
        ("a", "b c"),
    )


@pytest.mark.parametrize(
    ("source", "overrides", "message"),
    [
        ("shalow", {}, "neither a Python file nor a shipped config"),
        ("shallow:reversl", {}, "variant 'reversl'"),
        ("shallow", {"train.step": 5}, "did you mean 'train.steps'"),
        ("shallow", {"train.steps": "1.5"}, "whole number"),
        ("shallow", {"train.batch_size": 0}, "from 1 to"),
        ("shallow", {"loss.kl": "nan"}, "0 or more"),
        ("shallow", {"optimizer.name": "sgd"}, "one of adam, adamw"),
        ("shallow:mse", {"train.batch_size": 5}, "multiple of 2"),
    ],
)
def test_invalid_setting_error_names_key(source, overrides, message):
    with pytest.raises(UserError, match=message):
        load_config(source, overrides)


@pytest.mark.parametrize("unlock", ["", "config.unlock(); "])
def test_unknown_key_in_config_file_is_rejected(tmp_path, unlock):
    path = tmp_path / "mine.py"
    path.write_text(
        "from sldisent.config import default_config\n"
        f"def get_config():\n    config = default_config(); {unlock}config.loss.revrsal = 1.0\n    "
        "return config\n"
    )
    with pytest.raises(UserError, match="revrsal"):
        load_config(path)


def test_manual_lists_all_config_keys():
    manual = (Path(__file__).parents[1] / "docs/configuration.md").read_text(encoding="utf-8")
    assert set(re.findall(r"^\| `(seed|\w+\.\w+)` \|", manual, re.MULTILINE)) == set(
        flatten_config(default_config())
    )
