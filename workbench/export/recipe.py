"""Everything that decides the bytes of an export, and the cache that finds them again by it."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import RootModel

from workbench.coco.dataset import Photo
from workbench.models.source import Source
from workbench.runtimes import RECIPE_SUFFIXES
from workbench.schema.artifact import Artifact, ArtifactFile
from workbench.schema.manifest import manifest_path
from workbench.system.host import library_versions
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
    def suffix(self) -> str:
        return RECIPE_SUFFIXES[self.name]

    @property
    def sizes(self) -> tuple[tuple[int, int] | None, ...]:
        """Only a float `.pte` holds several: each int8 size is calibrated by itself."""
        return self.source.sizes if (self.suffix, self.precision) == (".pte", "fp32") else (self.source.size,)

    @property
    def key(self) -> str:
        libraries = {name: version for name, version in library_versions().items() if name != "openvino"}
        code = source_key(
            *LOADING_CODE, f"models/{self.source.loader}", "export/onnx*" if self.name == "onnx" else "lowering/**/*"
        )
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
