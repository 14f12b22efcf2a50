"""Settings shared by the tests and the docstring examples."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgap

jax.config.update("jax_num_cpu_devices", 2)


@pytest.fixture(autouse=True)
def _docstring_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, jg=jaxgap)


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    """Run a test in both precisions, with JAX's x64 mode set to suit."""
    with jax.enable_x64(request.param == "float64"):
        yield np.dtype(request.param)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
