"""Table 2 of Inoue et al.: pre-training, then multitask learning.

sldisent sweep --config components_table2 --data DATA --workdir DIR
"""

from sldisent.configs import components

get_config = components.get_config
COLUMNS = ("micro_f1",)
AGAINST = "previous"
ROWS = {
    "VKNet": components.COMPONENTS,
    "+ pre-training": components.PRETRAINED_TASKS,
    "+ multitask learning": ("pretrained",),
}
