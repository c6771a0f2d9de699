"""The build hook that turns `protos/*.proto` into the typed modules of `cri_shim.api`."""

from importlib.resources import files
from pathlib import Path
from typing import Any

from grpc_tools import protoc
from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class ProtocBuildHook(BuildHookInterface[Any]):
    """Runs protoc before each build."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Generate the modules, and add them to the artifacts in `build_data`."""
        root = Path(self.root)
        sources = sorted(f"cri_shim/api/{path.name}" for path in root.glob("protos/*.proto"))
        includes = [f"-Icri_shim/api={root / 'protos'}", f"-I{files('grpc_tools') / '_proto'}"]
        outputs = [
            f"--{output_type}_out={root}" for output_type in ("python", "pyi", "grpc_python")
        ]
        if protoc.main(["protoc", *includes, *outputs, *sources]):
            raise RuntimeError("protoc could not compile protos/")
        build_data["artifacts"].append("cri_shim/api/*_pb2*")
