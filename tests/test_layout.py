"""The direction of imports is checked by import-linter, from pyproject.toml."""

from collections import Counter
from pathlib import Path

import raycompile

PACKAGE, TESTS = Path(raycompile.__file__).parent, Path(__file__).parent


def test_no_folder_holds_more_than_14_source_files():
    sizes = Counter(file.parent for file in PACKAGE.rglob("*.py"))
    assert {folder: size for folder, size in sizes.items() if size > 14} == {}


def test_the_folders_of_the_tests_mirror_the_package():
    folders = {file.parent.relative_to(TESTS) for file in TESTS.rglob("test_*.py")}
    assert {str(folder) for folder in folders if not (PACKAGE / folder).is_dir()} == {"gpu", "usage"}
