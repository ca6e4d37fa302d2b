"""Builds the optional compiled capture into the wheel. Where it cannot be built, the wheel is pure Python."""

import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from setuptools import Distribution, Extension

_CLIENT = Path(__file__).parent
_MODULE = "rollbook._recording._pad"


class CompiledCapture(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        source = _CLIENT.joinpath(*_MODULE.split(".")).with_suffix(".c")
        extension = Extension(_MODULE, [str(source)], optional=True)  # a failure is then only a warning
        build = Distribution({"ext_modules": [extension]}).get_command_obj("build_ext")
        build.build_temp, build.force = self._scratch.name, True
        build.build_lib = str(_CLIENT) if version == "editable" else self._scratch.name
        build.ensure_finalized()
        build.run()
        built = Path(build.get_ext_fullpath(_MODULE))
        if version != "editable" and built.exists():
            build_data["force_include"][str(built)] = build.get_ext_filename(_MODULE)
            build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
