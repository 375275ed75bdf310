"""Which part may import which."""

import ast
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PARTS = {"producers", "streams", "sinks", "cli"}


def imported_names(source, package):
    """The dotted names that a module of `package` imports, inside functions too."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    return names


def imported_parts(source, package):
    names = imported_names(source, package)
    return {name.split(".")[1] for name in names if name.startswith("rankwatch.")} & PARTS


def package_of(path):
    folders = path.parent.relative_to(ROOT).parts
    return ".".join(["rankwatch", *(folders[1:] if folders[0] == "core" else folders)])


def source_files(*folders):
    # `python -m rankwatch` has to start the command line from core.
    paths = {path for folder in folders for path in (ROOT / folder).rglob("*.py")}
    return sorted(paths - {ROOT / "core" / "__main__.py"})


def packages_loaded_by(module):
    """The packages beyond the standard library that a fresh interpreter loads for `module`."""
    code = f"import sys; old = set(sys.modules); import {module}; print(*set(sys.modules) - old)"
    names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names


@pytest.mark.parametrize(
    "source",
    [
        "import rankwatch.sinks.slack",
        "from rankwatch import errors, sinks",
        "from ..sinks import slack",
        "def late():\n    from rankwatch.sinks.slack import send",
    ],
)
def test_every_form_of_import_is_seen(source):
    assert imported_parts(source, "rankwatch.streams") == {"sinks"}


@pytest.mark.parametrize("folder", ["core", "producers", "streams", "sinks"])
def test_only_cli_wires_the_parts_together(folder):
    assert source_files(folder)
    for path in source_files(folder):
        others = imported_parts(path.read_text(), package_of(path)) - {folder}
        assert not others, f"{path.relative_to(ROOT)} imports {sorted(others)}"


def test_no_two_folders_import_each_other():
    paths = source_files("core", *PARTS)
    packages = set(map(package_of, paths))
    imports = defaultdict(set)
    for path in paths:
        for name in imported_names(path.read_text(), package_of(path)):
            while name and name not in packages:
                name = name.rpartition(".")[0]
            imports[package_of(path)] |= {name} - {"", package_of(path)}
    assert "rankwatch" in imports["rankwatch.streams.detect"]
    TopologicalSorter(imports).prepare()  # Raises CycleError, which names the folders.


def test_only_the_agents_import_faust():
    folders = {
        package_of(path)
        for path in source_files("core", *PARTS)
        for name in imported_names(path.read_text(), package_of(path))
        if name.partition(".")[0] in {"faust", "mode", "aiokafka"}
    }
    assert folders == {"rankwatch.streams.agents"}


def test_the_lab_does_not_import_the_tests():
    for path in source_files("lab"):
        names = imported_names(path.read_text(), "lab")
        assert not [name for name in names if name.startswith("tests.")], path


def test_importing_rankwatch_needs_only_the_standard_library():
    assert packages_loaded_by("rankwatch") == {"rankwatch"}


def test_tail_stays_light_enough_for_a_sidecar():
    loaded = packages_loaded_by("rankwatch.cli.main, rankwatch.cli.commands.tail")
    assert not loaded & {"faust", "numpy", "redis", "rich"}


def test_no_folder_shadows_the_package():
    assert not (ROOT / "rankwatch").exists()
