"""The other tests run on an editable install, which would hide a file that the wheel leaves out."""

from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[1]


def test_the_wheel_has_every_module_template_and_recipe():
    shipped = {Path(file.path).resolve() for file in WheelBuilder(str(ROOT)).recurse_included_files()}
    patterns = ("gd2po_trl/**/*.py", "gd2po_trl/**/*.html", "configs/**/*.yaml")
    needed = {path.resolve() for pattern in patterns for path in ROOT.glob(pattern)}

    assert needed
    assert needed - shipped == set()
