"""The user's own weights that an export was made from, and whether they have changed since."""

import json
import os
from pathlib import Path

from pydantic import RootModel

from workbench.models.source import Source, key_of_weights
from workbench.schema.artifact import ArtifactFile, content_sha256
from workbench.schema.record import FROM_FILE, Record
from workbench.system.storage import cache_dir, key_of, read_checked, write_text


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


def changed_origin(record: Record) -> Path | None:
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
