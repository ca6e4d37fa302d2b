"""Regenerate the committed code in client/rollbook/v1 from protos/, or check that it is current."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROTOS = ROOT / "protos"
PACKAGE = Path("rollbook/v1")
COMMITTED = ROOT / "client" / PACKAGE
GENERATOR = ROOT / ".tools" / "protoc"

# This release's output loads on protobuf 4.21 to 7, so Rollbook installs beside any trainer. It imports pkg_resources,
# which newer setuptools lack.
REQUIREMENTS = ["grpcio-tools==1.49.1", "setuptools<80"]


def find_python() -> str:
    """Return an interpreter for which the pinned grpcio-tools has a wheel."""
    probe = "import sys; sys.exit(sys.version_info[:2] not in [(3, 10), (3, 11)])"
    for python in (sys.executable, shutil.which("python3.11"), shutil.which("python3.10")):
        if python and subprocess.run([python, "-c", probe], capture_output=True).returncode == 0:
            return python
    sys.exit(f"{REQUIREMENTS[0]} needs Python 3.10 or 3.11. Put one on PATH, or run: make protos PYTHON=<its path>")


def install_generator() -> Path:
    """Return the Python of the generator's own environment, which is made anew if REQUIREMENTS changed."""
    python = GENERATOR / "bin" / "python"
    installed = GENERATOR / "installed.txt"
    if not (python.exists() and installed.exists() and installed.read_text().split() == REQUIREMENTS):
        subprocess.run([find_python(), "-m", "venv", "--clear", GENERATOR], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--only-binary=:all:", *REQUIREMENTS], check=True)
        installed.write_text("\n".join(REQUIREMENTS))
    return python


def generated_files(folder: Path) -> dict[str, bytes]:
    """Return the contents, by name, of the files in `folder` that protoc names."""
    return {path.name: path.read_bytes() for path in folder.glob("*_pb2*")}


def generate() -> dict[str, bytes]:
    """Return the contents, by name, of the files that the protos generate now."""
    protoc = [str(install_generator()), "-W", "ignore", "-m", "grpc_tools.protoc", "--proto_path=."]
    sources = sorted(str(path.relative_to(PROTOS)) for path in (PROTOS / PACKAGE).glob("*.proto"))
    with tempfile.TemporaryDirectory() as out:
        subprocess.run([*protoc, f"--python_out={out}", f"--pyi_out={out}", *sources], cwd=PROTOS, check=True)
        subprocess.run([*protoc, f"--grpc_python_out={out}", str(PACKAGE / "service.proto")], cwd=PROTOS, check=True)
        return generated_files(Path(out) / PACKAGE)


def differences(committed: dict[str, bytes], wanted: dict[str, bytes]) -> dict[str, str]:
    """Return "missing", "surplus" or "stale" for the name of each file that differs."""
    return {
        name: "missing" if name not in committed else "surplus" if name not in wanted else "stale"
        for name in sorted(committed.keys() | wanted.keys())
        if committed.get(name) != wanted.get(name)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail on a stale, missing or surplus file; write nothing")
    check = parser.parse_args().check

    try:
        wanted = generate()
    except subprocess.CalledProcessError:
        sys.exit("The code could not be generated, for the reason above. client/rollbook/v1 is unchanged.")

    different = differences(generated_files(COMMITTED), wanted)
    for name, fault in different.items():
        path = COMMITTED / name
        if check:
            print(f"{path.relative_to(ROOT)} is {fault}", file=sys.stderr)
        elif name in wanted:
            path.write_bytes(wanted[name])
            print(f"wrote {path.relative_to(ROOT)}")
        else:
            path.unlink()
            print(f"removed {path.relative_to(ROOT)}")
    if check and different:
        sys.exit("The generated code does not match protos/. Regenerate it with: make protos")
    print("The generated code is current.")


if __name__ == "__main__":
    main()
