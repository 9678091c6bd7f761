"""A path that tells a notebook what was written there."""

import html
import os
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote


class Written(type(Path())):  # type: ignore[misc]
    """Paths that are derived from it, such as `written / "README.md"`, show as any other."""

    what = ""
    link: Path

    @classmethod
    def at(cls, path: Path, what: str, link: Path | None = None) -> Self:
        written = cls(path)
        written.what, written.link = what, link or path
        return written

    def __repr__(self) -> str:
        return f"{self.what}: {self}" if self.what else repr(Path(self))

    def _repr_html_(self) -> Any:
        if not self.what:
            return None
        target = quote(Path(os.path.relpath(self.link)).as_posix())
        link = f'<a href="{target}" target="_blank">{html.escape(str(self))}</a>'
        return f'<p class="tex2jax_ignore">{self.what}: {link}</p>'
