"""Table 4 of Inoue et al.: all four conditions.

sldisent sweep --config components_table4 --data DATA --workdir DIR
"""

from sldisent.configs import components

get_config = components.get_config
COLUMNS = ("micro_f1",)
ROWS = {
    "multitask": ("baseline",),
    "multitask + pre-training": ("pretrained",),
    "single-task": components.COMPONENTS,
    "single-task + pre-training": components.PRETRAINED_TASKS,
}
