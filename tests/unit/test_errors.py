import importlib
import re
from pathlib import Path

import cri_shim
from cri_shim.errors import CriError

PACKAGE = Path(cri_shim.__file__).parent


def list_subclasses(error_class):
    return [
        error_class,
        *(
            subclass
            for child in error_class.__subclasses__()
            for subclass in list_subclasses(child)
        ),
    ]


def test_the_docs_list_every_reason():
    for path in PACKAGE.rglob("*.py"):
        if re.search(r"^    (code, )?reason\b", path.read_text(), re.MULTILINE):
            importlib.import_module(
                ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
            )
    actual = {
        (error.reason, error.code, "yes" if error.is_terminal else "no")
        for error in list_subclasses(CriError)
    }
    page = (Path(__file__).parents[2] / "docs/errors.md").read_text()
    assert set(re.findall(r"^\| `(\w+)` \| `(\w+)` \| (\w+) \|", page, re.MULTILINE)) == actual
