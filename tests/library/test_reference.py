import runpy
from pathlib import Path

import treadle as wp

SCRIPT = Path(__file__).parents[2] / "scripts/describe_builtins.py"


def test_every_public_builtin_has_a_docstring():
    assert [name for name, value in vars(wp).items() if isinstance(value, wp.Function) and not value.__doc__] == []


def test_the_reference_page_and_the_stubs_are_current():
    files = runpy.run_path(str(SCRIPT))["generated_files"]()
    stale = [path.name for path, text in files.items() if path.read_text(encoding="utf-8") != text]
    assert not stale, f"run `python scripts/{SCRIPT.name}`"
