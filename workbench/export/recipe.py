"""Everything that decides the bytes of an export, and the cache that finds them again by it."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import RootModel

from workbench.coco.dataset import Photo
from workbench.models.source import Source
from workbench.runtimes import RUNTIMES, Runtime
from workbench.schema.artifact import Artifact, ArtifactFile
from workbench.schema.manifest import manifest_path
from workbench.schema.precision import PRECISIONS
from workbench.system.host import MODEL_LIBRARIES, library_versions
from workbench.system.storage import cache_dir, file_sha256, key_of, read_checked, source_key, write_text

LOADING_CODE = ("export/build", "models/loading", "models/catalogue", "processing/inputs", "processing/geometry")


class _Methods(RootModel[list[Artifact]]):
    pass


@dataclass(frozen=True)
class Recipe:
    source: Source
    weights: Path | None
    weights_key: str
    name: str  # a runtime's `recipe`
    precision: str
    convolution: str | None
    calibration: tuple[Photo, ...]

    @property
    def runtime(self) -> Runtime:
        """The first that runs such a file."""
        return next(runtime for runtime in RUNTIMES.values() if runtime.recipe == self.name)

    @property
    def suffix(self) -> str:
        return self.runtime.format.suffix

    @property
    def sizes(self) -> tuple[tuple[int, int] | None, ...]:
        """Those that share the file. A calibrated precision has a file for each."""
        shared = self.runtime.format.has_methods and not PRECISIONS[self.precision].calibrated
        return self.source.sizes if shared else (self.source.size,)

    @property
    def key(self) -> str:
        libraries = library_versions(*MODEL_LIBRARIES, *self.runtime.format.libraries)
        code = source_key(*LOADING_CODE, f"models/{self.source.loader}", *self.runtime.format.code)
        photos = [photo.sha256 for photo in self.calibration]
        settings = (self.source.labels, self.sizes, self.name, self.precision, self.convolution, photos)
        return key_of(self.weights_key, settings, libraries, code)

    @property
    def index_path(self) -> Path:
        return cache_dir() / "artifacts" / "recipes" / f"{self.key}.json"

    def cached(self) -> ArtifactFile | None:
        """The artifact of this source's size, if it is in the cache and whole."""
        if (methods := read_checked(_Methods, self.index_path)) is None:
            return None
        artifact = methods.root[self.sizes.index(self.source.size)]
        path = self._stored_path(artifact)
        if not path.is_file() or file_sha256(path) != artifact.sha256:
            return None
        return ArtifactFile(**dict(artifact), path=path)

    def store(self, artifacts: list[ArtifactFile]) -> None:
        """Move a checked file into the cache. The index comes last, so that it never names what is not there."""
        path = artifacts[0].path.replace(self._stored_path(artifacts[0]))
        for artifact in artifacts:
            artifact.manifest.save(manifest_path(path, artifact.method if len(artifacts) > 1 else None))
        write_text(self.index_path, _Methods(list(artifacts)).model_dump_json())

    def _stored_path(self, artifact: Artifact) -> Path:
        return cache_dir() / "artifacts" / f"{artifact.sha256}{self.suffix}"
