"""Users' text in Markdown."""

import re


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|$&~#])", r"\\\1", " ".join(text.split()))
