import ast
import subprocess
import sys
from pathlib import Path

import jaxgap

PACKAGE = Path(jaxgap.__file__).parent
LAYERS = [
    "_core",
    "_optimize",
    "_solvers",
    "_costs",
    "_data",
    "_losses",
    "_ambiguity",
    "_fit",
    "_analysis",
    "datasets",
    "plot",
    "explorer",
    "__init__",
]


def level(name):
    return LAYERS.index(name) if name in LAYERS else -1


def test_imports_point_down_the_layers():
    for path in PACKAGE.rglob("*.py"):
        own = level(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxgap."):
                assert level(node.module.split(".")[1]) <= own, (path, node.module)


def test_import_is_silent_light_and_changes_no_setting():
    check = """
import os, sys, jax
before = dict(os.environ), dict(jax.config.values)
import jaxgap
assert before == (dict(os.environ), {name: jax.config.values[name] for name in before[1]})
assert not {"ott", "matplotlib", "jax.experimental.pallas"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # refused once anything has been computed
"""
    done = subprocess.run(
        [sys.executable, "-c", check], capture_output=True, text=True, cwd=PACKAGE.parent
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
