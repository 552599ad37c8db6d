"""Read pyproject.toml's requirements for the shell scripts. It needs only Python and pip.

python scripts/requirements.py missing   those that this environment lacks; status 1 if any
python scripts/requirements.py oldest    all floors, with the extras', as pip's constraints
"""

import sys
import tomllib
from importlib import metadata
from pathlib import Path

try:
    from packaging.requirements import Requirement
except ImportError:
    from pip._vendor.packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


def is_met(requirement: Requirement) -> bool:
    try:
        version = metadata.version(requirement.name)
    except metadata.PackageNotFoundError:
        return False
    return requirement.specifier.contains(version, prereleases=True)


def missing() -> list[str]:
    return [text for text in PROJECT["dependencies"] if not is_met(Requirement(text))]


def oldest() -> list[str]:
    optional = PROJECT["optional-dependencies"]
    extras = [optional[name] for name in optional if name not in ("dev", "slow", "test")]
    pins = []
    for requirement in map(Requirement, sum(extras, PROJECT["dependencies"])):
        floors = [clause.version for clause in requirement.specifier if clause.operator == ">="]
        if not floors:
            sys.exit(f"error: {requirement.name} has no floor in pyproject.toml.")
        pins.append(f"{requirement.name}=={floors[0]}")
    return pins


if __name__ == "__main__":
    lines = {"missing": missing, "oldest": oldest}[sys.argv[1]]()
    print(*lines, sep="\n")
    sys.exit(sys.argv[1] == "missing" and bool(lines))
