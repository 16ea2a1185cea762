"""Table 3 of Inoue et al.: location with and without neutral space, here the label Neutral.

sldisent sweep --config components_table3 --data DATA --workdir DIR
"""

from sldisent.configs import components

get_config = components.get_config
COLUMNS = ("micro_f1",)
ROWS = {
    "with neutral space": ("pretrained+location",),
    "without neutral space": ("pretrained+location+data.leave_out=location=Neutral",),
}
