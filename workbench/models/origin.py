"""The user's own weights that an export was made from, and whether they have changed since."""

import json
import os
from pathlib import Path

from pydantic import RootModel

from workbench.device.schema.artifact import ArtifactFile, content_sha256, last_seen
from workbench.device.schema.row import FROM_FILE, Row
from workbench.device.system.storage import cache_dir, key_of, read_checked, write_text
from workbench.models.source import Source, key_of_weights


def remember_origin(source: Source | ArtifactFile) -> str | None:
    """A digest for the record. Records travel, so the paths stay in the cache."""
    if isinstance(source, ArtifactFile):
        paths = list(map(str, source.files()))
    elif Path(source.reference).is_absolute() and source.loader != "module":
        paths = [source.reference]
    else:
        return None
    write_text(_pointer(origin := key_of(paths, length=8)), json.dumps(paths))
    return origin


def changed_origin(record: Row) -> Path | None:
    """Where other weights now lie. Moved or deleted ones outdate nothing."""
    if not (record.origin and record.model_key and record.artifact):
        return None
    stored = read_checked(RootModel[list[Path]], _pointer(record.origin))
    if not (stored and (paths := stored.root) and all(map(os.path.exists, paths))):
        return None
    if record.model_key.startswith(FROM_FILE):
        key = FROM_FILE + content_sha256(paths)
    else:
        key = key_of_weights(paths[0], record.artifact.manifest.trained)
    return paths[0] if key != record.model_key else None


def _pointer(origin: str) -> Path:
    return cache_dir() / "artifacts" / "origins" / origin


def changed_file(record: Row) -> Path | None:
    """The user's file or weights behind the row, if other bytes lie there now.

    A damaged export outdates nothing, because it is only the cache's, and can be made again.
    """
    if record.model_key:
        return changed_origin(record)
    seen = last_seen(record.artifact) if record.artifact else None
    return seen.path if seen and seen.path.exists() and not seen.is_intact() else None
