"""Small data sets that ship with the package; ``CREDITS.md`` beside this file has their terms."""

from bayesq.datasets.recorded import bike_days, bike_hours, co2, coal, el_nino, nile
from bayesq.datasets.templates import TwoTemplates, two_templates

__all__ = [
    "TwoTemplates",
    "bike_days",
    "bike_hours",
    "co2",
    "coal",
    "el_nino",
    "nile",
    "two_templates",
]
