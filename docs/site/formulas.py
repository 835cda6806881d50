"""Formulas drawn as SVG when the site is built, so that it needs no script or font from another host."""

import html
import re

import ziamath
from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util import logging
from sphinx.writers.html5 import HTML5Translator

logger = logging.getLogger(__name__)
ziamath.config.svg2 = False  # shared glyphs would repeat their ids on a page
ziamath.config.precision = 2
ziamath.config.minsizefraction = 0.55
ziamath.config.math.color = "currentColor"


def drawn(node: nodes.Element, inline: bool) -> str:
    latex = " ".join(node.astext().split())
    # Its own \sim is a keyboard's tilde, with no space about it.
    formula = ziamath.Latex(latex.replace(r"\sim ", r"\,∼\,"), size=17.5, inline=inline)
    for command in re.findall(r"\\[A-Za-z]+", formula.mathmlstr()):  # it would be drawn as letters
        logger.warning("The formula's command %s is not supported.", command, location=node)
    attributes = (
        f'role="img" aria-label="{html.escape(latex)}" style="vertical-align: {formula.getyofst() - 1:.1f}px"'
    )
    return formula.svg().replace("<svg", f"<svg {attributes}", 1)


def attach_punctuation(app: Sphinx, page: nodes.document) -> None:
    """A line may break after any picture, which would strand a comma."""
    for node in list(page.findall(nodes.math)):
        after = node.next_node(descend=False, siblings=True)
        if isinstance(after, nodes.Text) and (found := re.match(r"[.,:;?)]+", after)):
            node["punctuation"] = found[0]
            node.parent[node.parent.index(node) + 1] = nodes.Text(after[found.end() :])


def visit_inline(writer: HTML5Translator, node: nodes.math) -> None:
    writer.body.append(
        f'<span class="unbroken">{drawn(node, inline=True)}{node.get("punctuation", "")}</span>'
    )
    raise nodes.SkipNode


def visit_block(writer: HTML5Translator, node: nodes.math_block) -> None:
    writer.body.append(f'<div class="formula">{drawn(node, inline=False)}</div>')
    raise nodes.SkipNode


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("doctree-read", attach_punctuation)
    app.add_html_math_renderer("svg", (visit_inline, None), (visit_block, None))
    return {"parallel_read_safe": True}
