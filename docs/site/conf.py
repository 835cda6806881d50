"""The site's settings. Its source is the repository's root, so a link works there as it does in a clone."""

import sys
from importlib import metadata
from pathlib import Path

from pygments.lexers import TextLexer

sys.path.insert(0, str(Path(__file__).parent))

project = "emzoo"
release = metadata.version("emzoo")
extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx_copybutton",
    "docstrings",
    "formulas",
    "source_pages",
]

root_doc = "docs/index"
include_patterns = ["*.md", "docs/*.md", "docs/*.ipynb", "docs/reference/*.rst", "tutorials/*.*"]
exclude_patterns = [".*", "build"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 4
myst_dmath_double_inline = True
nb_execution_mode = "off"  # the tests run the notebooks; `make notebooks` stores their outputs
nb_merge_streams = True

smartquotes = False  # a docstring's "em" is a string to be typed
default_role = "code"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_default_options = {"members": True}
add_module_names = False
toc_object_entries_show_parents = "hide"

html_math_renderer = "svg"
html_theme = "furo"
html_title = f"emzoo {release}"
html_static_path = ["static"]
html_css_files = ["site.css"]
html_extra_path = ["index.html"]
html_show_copyright = False
html_sourcelink_suffix = ""


def setup(app):
    app.add_lexer("output", TextLexer)  # what the example above it prints
