"""The direction of imports is checked by import-linter, from pyproject.toml."""

from pathlib import Path

import raycompile

PACKAGE, TESTS = Path(raycompile.__file__).parent, Path(__file__).parent


def test_the_folders_of_the_tests_mirror_the_package():
    folders = {file.parent.relative_to(TESTS) for file in TESTS.rglob("test_*.py")}
    assert {str(folder) for folder in folders if not (PACKAGE / folder).is_dir()} == {"gpu", "usage"}
