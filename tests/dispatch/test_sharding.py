"""Beyond one device: each shard runs the fast kernel, and nothing is gathered."""

import functools
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import reference
from backends import every_backend
from flax import nnx
from harness import BINARY, TERNARY, random_operand
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import bnnjax as bnn

SHAPES = {"matmul": ((8, 1088), (1088, 64)), "conv": ((4, 4, 5, 128), (3, 3, 128, 64))}


def mesh_of(axis_type):
    return jax.make_mesh((2, 2), ("rows", "columns"), axis_types=(axis_type,) * 2)


def operands(op, lhs=BINARY, rhs=TERNARY):
    rng = np.random.default_rng(0)
    a_values, a = random_operand(rng, SHAPES[op][0], lhs)
    b_values, b = random_operand(rng, SHAPES[op][1], rhs, axis=-2)
    return a, b, getattr(reference, op)(a_values, b_values)


def on_last_axes(x, *names):
    return P(*[None] * (x.ndim - len(names)), *names)


def run(function, *arguments):
    """The result, and the compiled program."""
    compiled = jax.jit(function).lower(*arguments).compile()
    program = compiled.as_text()
    assert "all-gather" not in program
    assert "all-to-all" not in program
    return compiled(*arguments), program


@pytest.mark.parametrize("op", SHAPES)
@pytest.mark.parametrize("style", ["explicit", "shard_map", "auto"])
def test_batch_and_output_channels(op, style):
    mesh = mesh_of(AxisType.Auto if style == "auto" else AxisType.Explicit)
    a, b, expected = operands(op)
    specs = P("rows"), on_last_axes(b, "columns")
    result = P("rows", *[None] * (a.ndim - 2), "columns")
    function = getattr(bnn, op)
    if style == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=result)
    got, program = run(
        function, *jax.device_put((a, b), tuple(NamedSharding(mesh, s) for s in specs))
    )
    np.testing.assert_array_equal(got, expected)
    assert got.sharding.is_equivalent_to(NamedSharding(mesh, result), got.ndim)
    assert ("bnnjax_product" in program) == (style != "auto")


@every_backend
@pytest.mark.parametrize("manual", [False, True])
def test_every_back_end_runs_per_shard(implementation, manual):
    a, b, expected = operands("matmul", rhs=BINARY)
    function = functools.partial(bnn.matmul, implementation=implementation)
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        if manual:
            function = jax.shard_map(function, out_specs=P("rows", "columns"))
        got, _ = run(function, *jax.device_put((a, b), (P("rows"), P(None, "columns"))))
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("op", SHAPES)
@pytest.mark.parametrize("lhs", [BINARY, "int8"], ids=["binary", "int8"])
def test_the_summed_axis(op, lhs):
    a, b, expected = operands(op, lhs, BINARY)
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        specs = on_last_axes(a, "rows"), on_last_axes(b, "rows", "columns")
        got, program = run(getattr(bnn, op), *jax.device_put((a, b), specs))
    np.testing.assert_array_equal(got, expected)
    assert "bnnjax_product" in program


@pytest.mark.parametrize(
    ("op", "rhs", "specs", "message"),
    [
        ("matmul", TERNARY, (P(None, "rows"), P("rows")), "several bit planes"),
        ("matmul", BINARY, (P("rows"), P(None, "rows")), "one mesh axis cannot split two"),
        ("conv", BINARY, (P(None, "rows"), P()), "along its spatial axes"),
    ],
)
def test_other_splits_say_what_to_do(op, rhs, specs, message):
    a, b, _ = operands(op, rhs=rhs)
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        a, b = jax.device_put((a, b), specs)
        with pytest.raises(ValueError, match=f"{message}.*reshard"):
            getattr(bnn, op)(a, b)


def test_a_shard_must_be_whole_words():
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        x = jax.device_put(np.ones((2, 40), np.float32), P(None, "rows"))
        with pytest.raises(ValueError, match="each shard needs a multiple of 32"):
            bnn.binarize(x)


def test_a_named_kernel_refuses_an_auto_mesh():
    a, b, _ = operands("matmul")
    a = jax.device_put(a, NamedSharding(mesh_of(AxisType.Auto), P("rows")))
    with pytest.raises(NotImplementedError, match="explicit mesh or shard_map"):
        bnn.matmul(a, b, "native")


def test_vmap_over_a_sharded_axis():
    a, b, expected = operands("matmul")
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        got, _ = run(jax.vmap(bnn.matmul, (0, None)), jax.device_put(a, P("rows")), b)
        np.testing.assert_array_equal(got, expected)
        stack = jax.device_put(jax.tree.map(lambda x: np.stack([x, x]), b), P("columns"))
        got, _ = run(jax.vmap(bnn.matmul, (None, 0)), a, stack)
        np.testing.assert_array_equal(got, [expected] * 2)


class Network(nnx.Module):
    def __init__(self, rngs):
        self.conv, self.norm = (
            bnn.layers.Conv(3, 32, (3, 3), rngs=rngs),
            nnx.BatchNorm(32, rngs=rngs),
        )
        self.hidden = bnn.layers.Linear(128, 64, rngs=rngs)
        self.head = bnn.layers.Linear(64, 10, rngs=rngs)

    def __call__(self, x):
        x = self.norm(nnx.max_pool(self.conv(x), (2, 2), (2, 2)))
        return self.head(self.hidden(x.reshape(x.shape[0], -1)))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("style", ["explicit", "shard_map", "auto", "output channels"])
@pytest.mark.slow
def test_a_whole_frozen_model(style, fused):
    frozen = bnn.freeze(Network(nnx.Rngs(0)))
    x = np.random.default_rng(0).standard_normal((4, 4, 4, 3), np.float32)
    expected = jax.jit(frozen)(x)
    with jax.set_mesh(mesh_of(AxisType.Auto if style == "auto" else AxisType.Explicit)):
        if style == "output channels":  # the next layer then sums over a sharded axis
            for variable in (frozen.hidden.kernel, frozen.hidden.bias):
                spec = on_last_axes(variable, "columns")
                variable.set_value(jax.device_put(variable.get_value(), spec))
        function = bnn.fuse(frozen) if fused else lambda x: frozen(x)
        if style == "shard_map":
            function = jax.shard_map(function, in_specs=P("rows"), out_specs=P("rows"))
        got, program = run(function, jax.device_put(x, P("rows")))
    np.testing.assert_array_equal(got, expected)
    assert program.count('custom_call_target="bnnjax_product"') == (0 if style == "auto" else 3)


# Gloo would listen on the machine's own address.
ON_LOOPBACK = """
import functools, runpy, sys
from jaxlib import _jax
gloo = _jax.make_gloo_tcp_collectives
_jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.slow
def test_two_processes_train_and_serve():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    script = Path(__file__).parents[2] / "examples" / "data_parallel.py"
    command = [sys.executable, "-c", ON_LOOPBACK, script, "--coordinator", address]
    command += ["--processes", "2", "--process"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    workers = [subprocess.Popen([*command, str(i)], **options) for i in range(2)]
    try:
        reports = [worker.communicate(timeout=300)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    for worker, report in zip(workers, reports, strict=True):
        assert worker.returncode == 0, report
        assert "4 devices in 2 processes" in report
        assert "Agreement of the trained and the packed model: 100.0%" in report
        assert "Native kernel calls per device: 3; all-gathers: 0" in report
