"""One model file with its manifest: the thing that is both timed and scored."""

from pathlib import Path

from pydantic import BaseModel

from workbench.schema.manifest import Manifest
from workbench.system.errors import InputError
from workbench.system.storage import cache_dir, file_sha256, key_of, write_text


class TensorSpec(BaseModel):
    name: str
    shape: tuple[int | None, ...]
    dtype: str

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype} ({', '.join('?' if side is None else str(side) for side in self.shape)})"


class Artifact(BaseModel):
    """What a record keeps of the file."""

    sha256: str
    size_bytes: int
    manifest: Manifest
    weight_files: list[str] = []  # relative to the model file
    method: str | None = None
    delegates: list[str] | None = None  # one backend name for each partition of a .pte
    arena_bytes: int | None = None
    warnings: list[str] = []

    @property
    def key(self) -> str:
        """The same for artifacts that compute the same."""
        return key_of(self.sha256, self.method, self.manifest.precision, self.manifest.processing())


class ArtifactFile(Artifact):
    """An artifact and where it lies on this machine."""

    path: Path

    def files(self) -> list[Path]:
        return [self.path, *(self.path.parent / name for name in self.weight_files)]

    def verify(self) -> None:
        if not all(file.is_file() for file in self.files()) or content_sha256(self.files()) != self.sha256:
            raise InputError(f"{self.path} was changed or removed since it was first read. Run the sweep again.")

    def remember(self) -> None:
        """Note the place, which records leave out because they travel."""
        write_text(_pointer(self.sha256), str(self.path.absolute()))


def content_sha256(files: list[Path]) -> str:
    """The file's SHA-256 or, with external weights, a digest of all the files' own."""
    digests = [file_sha256(file) for file in files]
    return digests[0] if len(digests) == 1 else key_of(digests, length=64)


def locate(artifact: Artifact) -> ArtifactFile:
    pointer = _pointer(artifact.sha256)
    if not pointer.is_file():
        raise InputError("This row's model file is not on this machine. Run its sweep here first.")
    located = ArtifactFile(**dict(artifact), path=Path(pointer.read_text(encoding="utf-8")))
    located.verify()
    return located


def _pointer(sha256: str) -> Path:
    return cache_dir() / "artifacts" / "places" / key_of(sha256)
