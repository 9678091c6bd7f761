"""A shipment goes to other people, so it names no folder and no login. A record may hold both."""

import re

from workbench.device.schema.notice import Notice
from workbench.device.schema.row import Row
from workbench.models.origin import given_files

# All of an absolute or upward path but its last name. A folder's name may hold spaces, and does not end in one.
FOLDERS = re.compile(r"""(?<![\w./\\])(?:[A-Za-z]:|~|\.\.)?[\\/]+(?:[^\\/\n,'"]*[^\\/\s][\\/])+""")


def for_strangers(row: Row) -> Row:
    """The command goes altogether: it is of no use without the user's files."""
    row = row.model_copy(update={"command": "", "remarks": _without_folders(row.remarks)}, deep=True)
    if row.on_device:
        row.host.name = row.host.name.rpartition("@")[2]
    for part in filter(None, [row, row.artifact, row.accuracy]):
        part.notices[:] = _without_folders(part.notices)
    if row.accuracy:
        row.accuracy.notes = [FOLDERS.sub("", note) for note in row.accuracy.notes]
    if row.format < 4 and (files := given_files(row)) and files[0].stem in ("model", "inference_model"):
        # Those formats named such a file after its folder.
        name = re.sub(f"^{re.escape(files[0].parent.name)}(?=$|[@#])", files[0].name, row.model)
        return row.having(model=name, search=None)
    return row


def _without_folders(notices: list[Notice]) -> list[Notice]:
    return [Notice(kind, FOLDERS.sub("", text)) for kind, text in notices]
