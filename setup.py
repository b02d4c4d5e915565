"""Hands the extension to CMake and lists the packages; the rest is described in pyproject.toml."""

import os
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": Path(self.get_ext_fullpath(ext.name)).resolve().parent,
            "FASTFAGCN_CUDA": os.environ.get("FASTFAGCN_CUDA", "AUTO"),
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        definitions = [f"-D{name}={value}" for name, value in options.items()]
        self.spawn(
            ["cmake", "--fresh", "-S", str(Path(__file__).parent), "-B", self.build_temp, *definitions]
        )
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", str(os.cpu_count() or 1))
        self.spawn(["cmake", "--build", self.build_temp, "--parallel", jobs])


setup(
    # bench/ is installed inside the package, since other projects have a top-level `bench` too.
    packages=[*find_packages(include=["fastfagcn*"]), "fastfagcn.bench"],
    package_dir={"fastfagcn.bench": "bench"},
    ext_modules=[Extension("fastfagcn._native", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
