"""A Pallas kernel is a default only once it has passed its check, here in the interpreter."""

import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import planted
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import bnnjax as bnn
from bnnjax._check import _report, _timing, _trial
from bnnjax._check._cases import Case
from bnnjax._dispatch import _backends, _cache, _trust

RNG = np.random.default_rng(0)
X, W = (RNG.choice(np.float32([-1, 1]), shape) for shape in [(2, 3, 70), (70, 9)])


def forget():
    """As in a new process."""
    _trust._answers.clear()
    _trust._say_once.cache_clear()
    _trust._warn_once.cache_clear()
    planted.calls.clear()


@pytest.fixture
def plant(monkeypatch, tmp_path):
    def plant(fault="", in_thread=True):
        planted.plant(fault, monkeypatch.setitem, monkeypatch.setattr)
        monkeypatch.setenv("FAULT", fault)
        monkeypatch.setattr(_trial, "_EXCLUSIVE_PLATFORMS", ("cpu",) if in_thread else ())
        monkeypatch.setattr(_trial, "_PATIENCE", 1 if fault == "hangs" else _trial._PATIENCE)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv(_trust.VARIABLE, raising=False)
    planted.released.clear()
    forget()
    yield plant
    planted.released.set()
    forget()


@pytest.fixture
def trials(monkeypatch):
    """The family of each trial."""
    families, run = [], _trial.run
    monkeypatch.setattr(_trial, "run", lambda *own: families.append(own[1]) or run(*own))
    return families


def product(x):
    return bnn.matmul(bnn.binarize(x), bnn.pack(W, axis=-2)).astype(np.float32)


def sharded():
    with jax.set_mesh(jax.make_mesh((2,), ("rows",))):
        function = jax.shard_map(product, in_specs=P("rows"), out_specs=P("rows"))
        return jax.jit(function)(jax.device_put(X, P("rows")))


def guarded():
    x = jnp.asarray(X)
    with jax.transfer_guard("disallow"):
        return jax.jit(lambda x: product(x))(x)


# Each makes a new function, so that it is lowered again.
TRANSFORMS = {
    "jit": lambda: jax.jit(lambda x: product(x))(X),
    "vmap": lambda: jax.jit(jax.vmap(product))(X),
    "grad": lambda: jax.jit(jax.grad(lambda g, x: (g * product(x)).sum()))(X @ W * 0, X),
    "scan": lambda: jax.lax.scan(lambda _, x: (None, product(x)), None, X)[1],
    "shard_map": sharded,
    "transfer guard": guarded,
}


def uses_the_kernel(transform="jit"):
    """The result must be right either way."""
    np.testing.assert_array_equal(TRANSFORMS[transform](), X @ W)
    return (3, 9) in planted.calls


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("ragged edge", r"differs from NumPy in matmul \(21, 70, 131\)"),
        ("aborts", r"did not finish matmul \(24, 64, 128\).*status -6"),
        ("hangs", r"did not finish matmul .* it hung"),
        ("does not lower", r"fails in matmul .*RuntimeError: no such instruction"),
    ],
)
def test_a_faulty_kernel_ends_on_xla(plant, trials, fault, message):
    plant(fault, in_thread=False)
    with pytest.warns(RuntimeWarning, match=f"on 'xla', because pallas_tpu {message}") as caught:
        assert not any(map(uses_the_kernel, TRANSFORMS))
    assert len(caught) == 1
    forget()
    with pytest.warns(RuntimeWarning, match=message):
        assert not uses_the_kernel()
    assert trials == ["matmul"]


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.slow
def test_a_thread_checks_from_inside_any_transform(plant, transform):
    plant("ragged edge")
    with pytest.warns(RuntimeWarning, match=r"differs from NumPy in matmul \(21, 70, 131\)"):
        assert not uses_the_kernel(transform)


@pytest.mark.parametrize("fault", ["hangs", "does not lower"])
def test_a_thread_survives(plant, fault):
    plant(fault)
    with pytest.warns(RuntimeWarning, match="it hung|no such instruction"):
        assert not uses_the_kernel()


@pytest.mark.slow
def test_the_process_after_a_thread_that_aborted_runs_on_xla(plant):
    plant("aborts")
    script = """if 1:
        import planted
        from dispatch import test_trust
        planted.plant("aborts")
        planted._trial._EXCLUSIVE_PLATFORMS = ("cpu",)
        test_trust.uses_the_kernel()
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == -6
    with pytest.warns(RuntimeWarning, match="did not finish"):
        assert not uses_the_kernel()


@pytest.mark.parametrize("in_thread", [True, False])
@pytest.mark.slow
def test_a_sound_kernel_is_checked_once(plant, trials, capsys, in_thread):
    plant(in_thread=in_thread)
    with warnings.catch_warnings(action="error"), ThreadPoolExecutor(2) as threads:
        assert all(threads.map(uses_the_kernel, ["jit", "vmap"]))
    assert capsys.readouterr().err.count("checking its kernels against NumPy") == 1
    forget()
    assert uses_the_kernel()
    assert (trials, capsys.readouterr().err) == (["matmul"], "")


@pytest.mark.parametrize("damage", [b"", b"\xff", b"[]", b'{"question": "", "answer": "passed"}'])
def test_a_damaged_cache_vouches_for_nothing(plant, trials, damage):
    plant("does not lower")
    for _ in range(2):
        with pytest.warns(RuntimeWarning):
            assert not uses_the_kernel()
        (file,) = _cache.folder().iterdir()
        file.write_bytes(damage)
        forget()
    assert len(trials) == 2


def test_without_a_cache_a_process_still_checks_once(plant, trials):
    plant("does not lower")
    _cache.folder().write_text("a file, so that no folder can be made")
    with pytest.warns(RuntimeWarning):
        assert not any(map(uses_the_kernel, ["jit", "vmap"]))
    assert len(trials) == 1


def test_a_verdict_ends_with_the_source(plant, trials, monkeypatch):
    plant("does not lower")
    for source in "ab":
        monkeypatch.setattr(_cache, "_source_digest", lambda source=source: source)
        forget()
        with pytest.warns(RuntimeWarning):
            uses_the_kernel()
    assert len(trials) == 2


@pytest.mark.slow
def test_a_trial_that_cannot_start_is_not_remembered(plant, trials, monkeypatch):
    plant(in_thread=False)
    monkeypatch.setattr(_trial, "_MODULE", "no_such_module")
    for _ in range(2):
        forget()
        with pytest.warns(RuntimeWarning, match="could not be checked.*no_such_module"):
            assert not uses_the_kernel()
    assert len(trials) == 2


def test_a_crowded_device_leaves_the_kept_verdict_alone(plant):
    plant("no memory")
    target, question = _backends.local_target(), _trust.verdict_question(planted.KERNEL, "matmul")
    _trust.record(target, question, _trust.PASSED)
    assert _trial.run(planted.KERNEL, "matmul", target).startswith("could not be checked in matmul")
    assert _cache.read(target, question) == _trust.PASSED


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("", False),
        ("xla", False),
        ("pallas_tpu", True),
        ("pallas_gpu", False),
        ("bits-matvec=xla, pallas_tpu", False),
        ("bits-conv=xla,pallas_tpu", True),
    ],
)
def test_on_several_hosts_only_the_variable_chooses(plant, trials, monkeypatch, value, expected):
    plant()
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setenv(_trust.VARIABLE, value)
    assert (uses_the_kernel(), trials) == (expected, [])


@pytest.mark.parametrize("value", ["pallas", "matmul=xla", "xla,"])
def test_a_wrong_variable_is_refused(plant, monkeypatch, value):
    plant()
    monkeypatch.setenv(_trust.VARIABLE, value)
    with pytest.raises(ValueError, match=f"BNNJAX_KERNELS must be .* got '{value}'"):
        uses_the_kernel()


def test_summary_says_why(plant):
    plant("does not lower")
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        bnn.layers.Conv(8, 8, (3, 3), rngs=rngs), bnn.layers.Linear(8, 8, rngs=rngs)
    )
    with pytest.warns(RuntimeWarning):
        _, conv, dense, *_ = bnn.summary(model, np.ones((1, 3, 3, 8), np.float32)).splitlines()
    assert conv.split(None, 7)[-1] == "xla       no kernel has been timed as faster"
    assert "no kernel passed its check; pallas_tpu fails in matmul" in dense


@pytest.fixture
def report(plant, monkeypatch, capsys):
    """Runs the command, on a few kinds of work."""
    works = [case.work for case in planted.CASES[1:]]
    monkeypatch.setattr(_report, "WORKS", works)
    monkeypatch.setattr(_report, "_compared", lambda *_: [])
    return lambda **options: (_report.check(**options), " ".join(capsys.readouterr().out.split()))


def test_the_report_checks_again(plant, report):
    plant("does not lower")
    is_right, text = report()
    assert not is_right
    assert "FAILS pallas_tpu matmul: fails in matmul" in text
    assert text.endswith("BNNJAX_KERNELS=bits-matmul=xla,floats-matvec=xla,pallas_tpu")
    plant()
    is_right, text = report()
    assert is_right
    assert "chosen pallas_tpu bits-matmul: it passed its check" in text
    assert text.endswith("BNNJAX_KERNELS=pallas_tpu")


def test_tuning_keeps_the_winners(plant, report, monkeypatch):
    def seconds(work, kernels):
        return dict(zip(kernels, [1, 2] if work.op == "conv" else [2, 1], strict=True))

    plant()
    monkeypatch.setattr(_timing, "seconds", seconds)
    _, text = report(tune=True)
    assert "chosen pallas_tpu bits-conv: it passed its check, and was timed as the fastest" in text
    assert text.endswith("=bits-matmul=xla,floats-matvec=xla,bits-conv=pallas_tpu,pallas_tpu")
    forget()
    x, w = bnn.pack(np.ones((1, 3, 3, 8))), bnn.pack(np.ones((3, 3, 8, 5)), axis=-2)
    assert jax.jit(lambda x: bnn.conv(x, w))(x)[0, 1, 1].tolist() == [72] * 5
    assert planted.calls == [(3, 3, 1, 5)]


def test_only_a_kernel_that_is_right_is_timed(plant, monkeypatch):
    plant("ragged edge")
    monkeypatch.setattr(_timing, "case_for", lambda _: Case((2, 40, 5)))
    monkeypatch.setattr(_timing, "_LAYERS", 2)
    times = _timing.seconds(planted.CASES[0].work, [planted.KERNEL, "xla"])
    assert list(times) == ["xla"]
    assert 0 < times["xla"] < np.inf
