"""Reports, records and shipments get passed on, so they hold no login and name no private folder."""

import os
import re
from pathlib import Path

from workbench.device.system.storage import home_expanded

HIDDEN = ".../"  # in place of folders that are left out
_PATH_START = re.compile(r"(?<![\w./\\:)~-])(?:~|[A-Z]:|/[\w.-]+)(?=[/\\])")


def without_login(address: str) -> str:
    """The host alone, as ssh takes it after the user."""
    return re.sub(r"[^\s/@]+@", "", address)


def without_folders(text: str) -> str:
    """Of each absolute path in a text, only the last name stays."""
    for start in _PATH_START.finditer(text):
        # The nodes of an ONNX graph have names such as /model.22/Concat, which are no paths.
        if start[0].startswith("/") and start[0] not in ("/home", "/Users") and not Path(start[0]).is_dir():
            continue
        rest = text[start.start() :]
        folders = [rest[: slash.end()] for slash in re.finditer(r"[/\\]", rest)]
        # A space or a comma ends a path, unless there is such a folder.
        longest = [each for each in folders if not re.search(r"[\s,+]", each) or os.path.isdir(each)][-1]  # noqa: PTH112
        return text[: start.start()] + HIDDEN + without_folders(rest.removeprefix(longest))
    return text


def seen_from(folder: Path, path: str | Path) -> str:
    """The way from `folder` to `path`, unless it names folders that the way from the working folder does not.

    From results/mine, models/a.onnx is ../../models/a.onnx. An absolute path outside the project is .../a.onnx.
    """
    place = Path(os.path.normpath(home_expanded(path).absolute()))
    way = Path(os.path.relpath(place, folder.resolve()))
    harmless = {"..", place.name}
    in_project = place.is_relative_to(Path.cwd()) and not Path.home().parent.is_relative_to(Path.cwd())
    if in_project or not home_expanded(path).is_absolute():
        harmless |= set(Path(os.path.relpath(place)).parts)
    return way.as_posix() if harmless.issuperset(way.parts) else HIDDEN + place.name
