"""Settings shared by the tests and the docstring examples."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgap
from jaxgap._solvers.assignment import simd

jax.config.update("jax_num_cpu_devices", 2)


def pytest_addoption(parser):
    why = "leave machine code unoptimised, since the tests are mostly compilation"
    parser.addoption("--quick-compile", action="store_true", help=why)
    why = "trace as a machine with a GPU does, and run the GPU's branches"
    parser.addoption("--as-accelerator", action="store_true", help=why)


def pytest_configure(config):
    if config.getoption("--quick-compile"):
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"{flags} --xla_backend_optimization_level=0".strip()
    if config.getoption("--as-accelerator"):
        choose = jax.lax.platform_dependent
        jax.default_backend = lambda: "gpu"
        jax.lax.platform_dependent = lambda *args, cpu, default: choose(
            *args, cpu=default, default=cpu
        )
        jax.lax.platform_dependent.swapped = True
        # Only a CPU's compiler reads this hint, and it cannot follow it for batched loops.
        simd.set_xla_metadata = lambda value, **_: value


@pytest.fixture(autouse=True)
def _docstring_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, jg=jaxgap)


@pytest.fixture(autouse=True, scope="module")
def _release_programs():
    """Each compiled program holds memory maps, of which Linux allows a process only so many."""
    yield
    jax.clear_caches()


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    """Run a test in both precisions, with JAX's x64 mode set to suit."""
    with jax.enable_x64(request.param == "float64"):
        yield np.dtype(request.param)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def data_dir():
    """Published data that the repository does not ship; docs/contributing.md lists the files."""
    path = Path(os.environ.get("JAXGAP_DATA", Path(__file__).parents[1] / "shared" / "data"))
    if not path.is_dir():
        pytest.skip("published data not found: set JAXGAP_DATA to its folder")
    return path
