"""Run the README's first example and its report as a new user would: on the installed package, in an empty folder."""

import re
import shutil
import tempfile
from contextlib import chdir
from importlib.metadata import version
from pathlib import Path

import chirho_mediation

ROOT = Path(__file__).resolve().parents[1]

assert "site-packages" in Path(chirho_mediation.__file__).parts, "the package is not an installed copy"
print(*(f"{name} {version(name)}" for name in ("numpy", "pandas", "scikit-learn", "torch")), sep=", ")
readme = (ROOT / "README.md").read_text(encoding="utf-8")
example = re.findall(r"^```python\n(.*?)^```", readme, re.MULTILINE | re.DOTALL)[0]
with tempfile.TemporaryDirectory() as folder, chdir(folder):
    shutil.copytree(ROOT / "data", "data")
    names = {"__name__": "example"}
    exec(example, names)
    page = names["result"].report("paper")
    assert "weight gain" in page.read_text(encoding="utf-8")
    assert "multiply robust" in page.with_name("supplement.html").read_text(encoding="utf-8")
