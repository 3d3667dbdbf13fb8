import os

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
# Most of the suite's time goes to compiling programs that run once.
jax.config.update("jax_disable_most_optimizations", True)
os.environ.pop("BNNJAX_KERNELS", None)
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # for the Pythons that tests start

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=20
)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """BNNJAX_TEST_EVERY=4 keeps every fourth test, where there is no time for all."""
    items[:] = items[:: int(os.environ.pop("BNNJAX_TEST_EVERY", 1))]


@pytest.fixture
def xla_optimizer():
    """Compiles as users do. The optimizer fuses multiply-adds and reorders sums of floats."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)
