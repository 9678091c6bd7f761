"""A notebook's Markdown as HTML. Formulas become MathML, which a browser shows without a script."""

from collections.abc import Callable
from typing import Any

import jinja2
from latex2mathml.converter import convert
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath


class _Renderer(IPythonRenderer):
    def inline_math(self, body: str) -> str:
        return _mathml(body, "inline", super().inline_math)

    def block_math(self, body: str) -> str:
        return _mathml(body, "block", super().block_math)

    def latex_environment(self, name: str, body: str) -> str:
        return self.block_math(f"\\begin{{{name}}}{body}\\end{{{name}}}")


def _mathml(latex: str, display: str, as_typed: Callable[[str], str]) -> str:
    if display == "inline" and latex != latex.rstrip():  # as in "from $5 to $10"
        return as_typed(latex)
    try:
        return convert(latex, display=display)
    except Exception:  # Its errors share no base class.
        return as_typed(latex)


@jinja2.pass_context
def markdown_html(context: Any, source: str) -> str:
    attachments, folder = context.get("cell", {}).get("attachments", {}), context["resources"]["metadata"]["path"]
    renderer = _Renderer(
        escape=False, attachments=attachments, embed_images=True, path=folder, exclude_anchor_links=True
    )
    return MarkdownWithMath(renderer=renderer).render(source)
