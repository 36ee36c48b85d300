"""Prints the requirements of one of pyproject.toml's extras, with those of the extras it names.

With no extra, it prints the package's own.
"""

import re
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

PROJECT = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]


def requirements(extra: str) -> Iterator[str]:
    for line in PROJECT["optional-dependencies"][extra]:
        if nested := re.fullmatch(rf"{PROJECT['name']}\[(.+)\]", line):
            for name in nested[1].split(","):
                yield from requirements(name)
        else:
            yield line


print(*(requirements(sys.argv[1]) if sys.argv[1:] else PROJECT["dependencies"]), sep="\n")
