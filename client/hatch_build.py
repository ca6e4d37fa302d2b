"""Builds the optional compiled capture into the wheel. Where it cannot be built, the wheel is pure Python."""

import tempfile
from pathlib import Path
from typing import Any

import numpy
from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from setuptools import Distribution, Extension

_CLIENT = Path(__file__).parent
_MODULES = ("rollbook._columns._copies", "rollbook._capture._buffer")


class CompiledCapture(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        build = Distribution({"ext_modules": list(map(_extension, _MODULES))}).get_command_obj("build_ext")
        build.build_temp, build.force = self._scratch.name, True
        build.build_lib = str(_CLIENT) if version == "editable" else self._scratch.name
        build.ensure_finalized()
        build.run()
        for module in _MODULES if version != "editable" else ():
            if (built := Path(build.get_ext_fullpath(module))).exists():
                build_data["force_include"][str(built)] = build.get_ext_filename(module)
                build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()


def _extension(module: str) -> Extension:
    """What is built with the headers of NumPy 2 also loads beside NumPy 1. A failure to build is only a warning."""
    source = _CLIENT.joinpath(*module.split(".")).with_suffix(".c")
    return Extension(module, [str(source)], include_dirs=[numpy.get_include()], optional=True)
