"""`python -m epifuse` says what this installation can use, and why not the rest."""

import importlib.metadata
import os

from . import info

# The modules that need another package.
_INTEGRATIONS = ("torch", "transformers")


def _describe_package(name: str) -> str:
    # Importing it would take seconds, and a broken copy should not stop the report.
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return f"not installed; only epifuse.{name} needs it"


def main() -> None:
    print(info())
    for name in _INTEGRATIONS:
        print(f"{name}: {_describe_package(name)}")
    print(f"location: {os.path.dirname(__file__)}")


if __name__ == "__main__":
    main()
