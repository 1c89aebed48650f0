import runpy
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "scripts/describe_host_api.py"


def test_the_reference_of_the_host_api_is_current():
    script = runpy.run_path(str(SCRIPT))
    is_current = script["PAGE"].read_text(encoding="utf-8") == script["reference_page"]()
    assert is_current, f"run `python scripts/{SCRIPT.name}`"
