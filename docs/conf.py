"""Sphinx's settings. Nothing runs here: the test suite executes the examples and the notebooks."""

from pathlib import Path

import bayesq

project = "bayesq"
release = bayesq.__version__

extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinxcontrib.bibtex"]
exclude_patterns = ["_build", "**/.ipynb_checkpoints"]
default_role = "py:obj"

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"

bibtex_bibfiles = ["references.bib"]
bibtex_default_style = "plain"
bibtex_reference_style = "author_year"

autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "none"
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = "bayesq"
html_show_copyright = False


def _set_image_directory(app):
    # myst-nb would unpack images beside the build directory, which here is among the sources.
    image_directory = Path(app.doctreedir, "images")
    app.env.mystnb_config = app.env.mystnb_config.copy(output_folder=str(image_directory))


def setup(app):
    app.connect("builder-inited", _set_image_directory, priority=900)
