"""The design of a sweep: its rows, and the folds of signers that each is run on."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ml_collections import ConfigDict

from sldisent.config.loading import load_config, read_config_file
from sldisent.data.entries import compute_signer_key
from sldisent.data.labels import get_signers
from sldisent.data.store import Store
from sldisent.errors import UserError
from sldisent.models.backbones import build_backbone
from sldisent.models.backbones.plugins import trust_plugin

type Overrides = dict[str, Any]  # By dotted key.


@dataclass(frozen=True)
class Design:
    """A row has one variant, or several with different heads, whose scores share the row.

    The other fields are a config file's COLUMNS, AGAINST, TUNE and TRIALS.
    """

    config: str
    rows: dict[str, tuple[str, ...]]
    columns: tuple[str, ...]
    against: str
    tune: dict[str, str]
    trials: int

    @classmethod
    def from_config(cls, source: str, variants: Sequence[str]) -> "Design":
        """Read `source`. Rows are `variants` added to its variant, or else the file's ROWS."""
        names, config, variant = read_config_file(source)
        rows = variants or ([variant] if variant else names.get("ROWS", ["default"]))
        if variants and variant:
            rows = {
                row: ("+".join(_split_variant(variant) + _split_variant(row)) or row,)
                for row in variants
            }
        if not isinstance(rows, Mapping):
            rows = {row: (row,) for row in rows}
        return cls(
            config,
            {name: tuple(row_variants) for name, row_variants in rows.items()},
            tuple(names.get("COLUMNS", ())),
            names.get("AGAINST", "first"),
            dict(names.get("TUNE", {})),
            names.get("TRIALS", 20),
        )

    def resolve_variant(self, variant: str, settings: Overrides) -> tuple[str, Overrides]:
        """Return the config name and overrides for `train`: `settings` and those in `variant`."""
        tokens = variant.split("+")
        variant_overrides = dict(token.split("=", 1) for token in tokens if "=" in token)
        name = "+".join(token for token in tokens if "=" not in token)
        # A user's `get_config` need not take a variant.
        source = self.config if name in ("", "default") else f"{self.config}:{name}"
        return source, settings | variant_overrides

    def load_variant(self, variant: str, settings: Overrides) -> ConfigDict:
        """Return the validated config of `variant` with the overrides `settings`."""
        config = load_config(*self.resolve_variant(variant, settings))
        trust_plugin(config.model.backbone)
        build_backbone(config)  # It validates the backbone's settings.
        return config


def _split_variant(variant: str) -> list[str]:
    return [token for token in variant.split("+") if token not in ("baseline", "default")]


def create_signer_folds(store: Store, folds: int | str | None, with_test: bool) -> list[Overrides]:
    """Return overrides that hold out each of `folds` signer groups; "signers" is leave-one-out.

    A group is the test split, or without `with_test` the val split, and the store's test signers
    then stay out of all training.
    """
    if folds is None:
        return [{}]
    signers = get_signers(
        [entry for entry in store.list_entries() if with_test or entry.split != "test"]
    )
    name_by_key = {compute_signer_key(name): name for name in signers}
    clip_counts = Counter(name_by_key[compute_signer_key(name)] for name in signers)
    if folds == "signers":
        fold_count = len(clip_counts)
    else:
        fold_count = int(folds) if str(folds).isdecimal() else 0
    if not 2 <= fold_count <= len(clip_counts):
        raise UserError(
            f"{store.path}: has {len(clip_counts)} signers, so folds must be 'signers' or a "
            f"number from 2 to that count, not {folds!r}"
        )
    groups: list[list[str]] = [[] for _ in range(fold_count)]
    for signer in sorted(clip_counts, key=lambda name: (-clip_counts[name], name)):
        min(groups, key=lambda group: sum(clip_counts[name] for name in group)).append(signer)
    key = "data.test_signers" if with_test else "data.val_signers"
    return [{key: tuple(sorted(group))} for group in groups]
