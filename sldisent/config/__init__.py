"""The settings of a run. A config file needs only these names."""

from sldisent.config.settings import ABLATION, default_config, with_terms

__all__ = ["ABLATION", "default_config", "with_terms"]
