"""Fail if the service imports a name that starts with an underscore from any module.

Ruff's PLC2701 cannot check this, because it also refuses every name from the client's packages, such as
`rollbook._store`. The contracts in pyproject.toml say which of those the service may use.
"""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def private_imports(path: Path) -> Iterator[str]:
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                if alias.name.startswith("_") and not alias.name.endswith("__"):
                    yield f"{path}:{alias.lineno}: {alias.name} is private to {node.module}; give it a public name"


if __name__ == "__main__":
    found = [problem for path in sorted(ROOT.glob("service/**/*.py")) for problem in private_imports(path)]
    sys.exit("\n".join(found) or None)
