"""A class name identifies one concept in the package."""

import ast
from collections import defaultdict

from testing.node import REPOSITORY_ROOT


def find_ambiguous_names(sources):
    """Return the modules of each class name that is reused without a common interface.

    `sources` maps module paths to their text. An interface is a base class that they define.
    """
    definitions = defaultdict(list)
    for path, source in sources.items():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ClassDef):
                bases = {ast.unparse(base).partition("[")[0].split(".")[-1] for base in node.bases}
                definitions[node.name].append((path, bases))
    return {
        name: [path for path, _ in classes]
        for name, classes in definitions.items()
        if len(classes) > 1 and not set(definitions).intersection(*(bases for _, bases in classes))
    }


def test_classes_share_a_name_only_if_they_implement_one_interface():
    package = REPOSITORY_ROOT / "cri_shim"
    sources = {
        str(path.relative_to(package)): path.read_text()
        for path in package.rglob("*.py")
        if not path.is_relative_to(package / "api")  # generated
    }
    assert sources
    assert find_ambiguous_names(sources) == {}


def test_only_a_base_class_of_the_package_counts_as_an_interface():
    source = "class Backend(base.Interface): ...\nclass Entry(NamedTuple): ..."
    sources = {"base.py": "class Interface: ...", "a.py": source, "b.py": source}
    assert find_ambiguous_names(sources) == {"Entry": ["a.py", "b.py"]}
