"""Builds the aggregator's module for each PyTorch that the wheel is to support."""

import runpy
import sys
import tempfile
import zipfile
from pathlib import Path

import tomllib
from packaging.requirements import Requirement
from packaging.version import Version

from toolchain import BUILD, ROOT, run


def supported() -> list[str]:
    """Returns the first release of each minor version that the wheel's `torch` extra allows."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (extra,) = project["optional-dependencies"]["torch"]
    oldest, beyond = sorted(Version(bound.version) for bound in Requirement(extra).specifier)
    return [f"{oldest.major}.{minor}.0" for minor in range(oldest.minor, beyond.minor)]


def version_of(package: Path) -> str:
    return str(runpy.run_path(str(package / "version.py"))["__version__"])


def choose_pytorch(installed: Path | None) -> list[Path]:
    """Returns the `torch` packages to build for: the installed one, or else every supported one."""
    versions = supported()
    if installed and Version(version_of(installed)).release >= Version(versions[0]).release:
        return [installed]
    return [download(version) for version in versions]


def download(version: str) -> Path:
    """Returns a `torch` package with only headers and metadata, which is kept for later builds."""
    folder = ROOT / ".conda/pytorch" / version
    if not folder.exists():
        print(f"wheel: downloading PyTorch {version} for its headers (once)", file=sys.stderr)
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            pip = sys.executable, "-m", "pip", "download", "--quiet", "--no-cache-dir"
            run(*pip, "--no-deps", "--only-binary=:all:", "--dest", scratch, f"torch=={version}")
            (wheel,) = Path(scratch).glob("*.whl")
            wanted = "torch/include/", "torch/version.py", f"torch-{version}"
            with zipfile.ZipFile(wheel) as archive:
                names = [name for name in archive.namelist() if name.startswith(wanted)]
                archive.extractall(Path(scratch, version), names)
            Path(scratch, version).rename(folder)
    return folder / "torch"


def headers(package: Path) -> Path:
    # conda keeps them with LibTorch, outside the package.
    for home in package, (package / "lib/libtorch.so").resolve().parents[1]:
        if (home / "include/ATen").is_dir():
            return home / "include"
    sys.exit(f"wheel: the PyTorch in {package} has no C++ headers: install it again with pip")


def build(package: Path) -> Path:
    """Returns the module for a `torch` package."""
    version = version_of(package)
    print(f"wheel: building the aggregator for PyTorch {version}", file=sys.stderr)
    folder = BUILD / "wheel" / version
    settings = "-DCMAKE_CXX_FLAGS_RELEASE=-O2", f"-DPYTORCH_HEADERS={headers(package)}"
    run("cmake", "-GNinja", "-S", ROOT / "tools/wheel", "-B", folder, *settings)
    run("cmake", "--build", folder)
    return folder / "lib/gradwire/aggregator.so"
