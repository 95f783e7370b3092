"""The dependency rules between the packages."""

import ast

import pytest

from tests.conftest import ROOT, start_python, wait_for_process

PACKAGE = ROOT / "robustqa_jax"
# From top to bottom. Names on one line must not import one another.
LAYERS = [
    "__init__",
    "cli",
    "experiment",
    "training",
    "inference",
    "reporting",
    "evaluation",
    "model meta data",
    "storage",
    "runtime",
    "config",
    "defaults",
    "files",
    "errors version",
]
DEPTHS = {name: depth for depth, line in enumerate(LAYERS) for name in line.split()}


def list_imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for root, *submodules in ((prefix + alias.name).split(".") for alias in node.names):
                if root == PACKAGE.name:
                    yield submodules[0] if submodules and submodules[0] in DEPTHS else "__init__"


def test_imports_point_only_downward():
    violations = []
    for path in PACKAGE.rglob("*.py"):
        package = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        violations += [
            f"{path.relative_to(PACKAGE)} imports {imported}"
            for imported in list_imported_packages(path)
            if imported != package and DEPTHS[imported] <= DEPTHS[package]
        ]
    assert not violations


def test_packages_without_a_model_import_no_jax():
    paths = [
        path
        for name in ("data", "evaluation", "reporting")
        for path in (PACKAGE / name).rglob("*.py")
    ]
    modules = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths]
    code = f"import sys, robustqa_jax.config, {', '.join(modules)}; print('jax' in sys.modules)"
    assert wait_for_process(start_python("-c", code))[0] == "False\n"


def test_top_level_has_at_most_eight_modules():
    assert len(list(PACKAGE.glob("*.py"))) <= 8


@pytest.mark.parametrize(
    "path", sorted(PACKAGE.glob("*/__init__.py")), ids=lambda path: path.parent.name
)
def test_each_package_has_a_test_directory(path):
    assert list((ROOT / "tests" / path.parent.name).glob("test_*.py"))
