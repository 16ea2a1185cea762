"""Table 5 of Inoue et al.: the heads' weights, optimised on the simplex.

sldisent sweep --config components_table5 --data DATA --workdir DIR
"""

from sldisent.configs import components

get_config = components.get_config
COLUMNS = ("micro_f1",)
ROWS = {"equal weights": ("pretrained",)}
TUNE = {"loss.head_weights": ""}
TRIALS = 70
