import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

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


@pytest.mark.thorough
def test_a_second_process_loads_its_programs_from_the_persistent_cache(tmp_path):
    check = """
import jax, jaxgap as jg, pytest
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
assert jg.assign([[4, 1], [2, 3]]).value == 3
print(sum(name.endswith("cache_misses") for name in events))
with pytest.raises(Exception, match="Invalid cost"):
    float(jax.jit(jg.assign)(jax.numpy.full((2, 2), float("nan"))).value)
"""
    switches = {"COMPILATION_CACHE_DIR": tmp_path, "PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0}
    settings = os.environ | {f"JAX_{name}": str(value) for name, value in switches.items()}
    command = [sys.executable, "-c", check]
    misses = [int(subprocess.check_output(command, env=settings, cwd=PACKAGE.parent)) for _ in "12"]
    assert misses[0] > 0 and misses[1] == 0
