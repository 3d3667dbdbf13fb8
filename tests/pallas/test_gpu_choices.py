"""Which GPU kernels and tiles a call gets. Nothing here runs a kernel."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import HAS_MOSAIC, needs_mosaic
from hypothesis import given
from hypothesis import strategies as st

import bnnjax as bnn
from bnnjax._check import _cases, _trial
from bnnjax._core._code import BINARY, Code
from bnnjax._core._problem import Binarize, Blocks, Gpu, Matmul, Target
from bnnjax._core._stages import Sums
from bnnjax._dispatch import _backends, _trust
from bnnjax.pallas import gpu
from bnnjax.pallas.gpu import _tiles

A100, H100 = Gpu((8, 0), 108, 163 * 1024), Gpu((9, 0), 132, 227 * 1024)
RTX_4090, B200 = Gpu((8, 9), 128, 99 * 1024), Gpu((10, 0), 148, 227 * 1024)
T4 = Gpu((7, 5), 40, 64 * 1024)

both = pytest.mark.parametrize("implementation", ["pallas_gpu", "pallas_gpu:b1"])


def chosen(target, implementation=None, lhs=BINARY, rhs=BINARY):
    problem = Matmul(lhs=lhs, rhs=rhs, depth=32, stage=Sums(np.dtype(np.int32)))
    operands = dict.fromkeys(["lhs", "rhs"], np.zeros((1, 1), np.uint32))
    kernel = _backends.choose(implementation, problem, target, operands).kernel
    return kernel.removeprefix("pallas_gpu:")


@pytest.fixture
def failing(monkeypatch, tmp_path):
    """The kernels that fail their trial. The others pass."""
    names = set()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(_trust, "_answers", {})
    monkeypatch.setattr(_trial, "run", lambda n, *_: "differs" if n in names else _trust.PASSED)
    _trust._warn_once.cache_clear()
    return names


def at_hand(properties, kind="a GPU"):
    return Target("cuda", kind, properties, jax.devices()[0])


@pytest.mark.parametrize(
    ("properties", "expected"),
    [(A100, "b1"), (RTX_4090, "b1"), (H100, "b1"), (B200, "unpacked"), (T4, "xla")],
)
def test_default_by_device(failing, properties, expected):
    assert chosen(at_hand(properties)) == (expected if HAS_MOSAIC else "xla")


@needs_mosaic
def test_only_narrow_codes_get_the_one_bit_tensor_cores(failing):
    two, four = Code(2, "signed"), Code(4, "signed")
    pairs = [(two, two), (BINARY, four), (two, four), (np.dtype(np.int8), BINARY)]
    assert [chosen(at_hand(H100), None, *pair) for pair in pairs] == ["b1"] * 2 + ["unpacked"] * 2


@needs_mosaic
@pytest.mark.parametrize(
    ("properties", "order"),
    [(H100, ["b1", "mma_b1", "unpacked", "mma"]), (A100, ["b1", "unpacked"])],
)
@pytest.mark.filterwarnings("ignore:bnnjax runs such calls")
def test_the_next_kernel_takes_over(failing, properties, order):
    for name in order:
        assert chosen(at_hand(properties)) == chosen(at_hand(properties), "pallas_gpu") == name
        failing.add(f"pallas_gpu:{name}")
    assert chosen(at_hand(properties)) == "xla"
    with pytest.raises(NotImplementedError, match="pallas_gpu:b1 differs"):
        chosen(at_hand(properties), "pallas_gpu")


@needs_mosaic
@pytest.mark.parametrize("properties", [H100, None])
def test_with_no_device_at_hand(monkeypatch, properties):
    target = Target("cuda", "NVIDIA GH200 480GB", properties)
    assert (chosen(target), chosen(target, "pallas_gpu")) == ("xla", "unpacked")
    monkeypatch.setenv("BNNJAX_KERNELS", "pallas_gpu")
    assert chosen(target) == "b1"
    assert chosen(Target("cuda", "NVIDIA B200")) == chosen(Target("cuda", "a mix")) == "xla"


@pytest.mark.parametrize("name", ["pallas_gpu_" + end for end in ("b1", "mma", "mma_b1")])
def test_configurations_are_not_offered(name):
    with pytest.raises(ValueError, match="one of 'xla', 'native', 'pallas_gpu', 'pallas_tpu', got"):
        bnn.binarize([1.0], implementation=name)


@needs_mosaic
@pytest.mark.parametrize(
    ("properties", "implementation", "family", "has_own_ptx"),
    [
        (H100, "pallas_gpu", "_hopper", False),
        (H100, "pallas_gpu:b1", "_hopper", True),
        (H100, "pallas_gpu:mma", "_ampere", False),
        (H100, "pallas_gpu:mma_b1", "_ampere", True),
        (A100, "pallas_gpu", "_ampere", False),
        (RTX_4090, "pallas_gpu:b1", "_ampere", True),
        (B200, "pallas_gpu:b1", "_ampere", False),
    ],
)
def test_instructions_by_device(monkeypatch, properties, implementation, family, has_own_ptx):
    from bnnjax.pallas.gpu import _kernel, _one_bit_ptx

    seen, launch, assembly = set(), _kernel.launch, _one_bit_ptx._assembly
    monkeypatch.setattr(gpu, "_ASSUMED", properties)
    monkeypatch.setattr(_one_bit_ptx, "_assembly", lambda *a: seen.add("ptx") or assembly(*a))
    monkeypatch.setattr(
        _kernel, "launch", lambda plan, *a: seen.add(plan.family.__name__) or launch(plan, *a)
    )
    a, b = bnn.pack(np.ones((20, 64))), bnn.pack(np.ones((64, 8)), axis=-2)
    traced = jax.jit(lambda a, b: bnn.matmul(a, b, implementation)).trace(a, b)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
    assert seen == {f"bnnjax.pallas.gpu.{family}", *["ptx"] * has_own_ptx}


@needs_mosaic
@both
def test_refusals(implementation):
    kernel = bnn.pack(np.ones((1, 2, 2)), axis=-2)
    with pytest.raises(NotImplementedError, match="grouped"):
        bnn.conv(np.ones((1, 3, 4), np.int8), kernel, groups=2, implementation=implementation)
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 3, 2"), jnp.int8)
    with pytest.raises(NotImplementedError, match="symbolic"):
        jax.export.export(jax.jit(lambda x: bnn.conv(x, kernel, implementation=implementation)))(x)
    with pytest.raises(NotImplementedError, match=r"8\.0 to 12.*T4.*7\.5"):
        _backends.choose(implementation, Binarize(-1), Target("cuda", "Tesla T4", T4), {})


@both
def test_old_jax_is_refused(monkeypatch, implementation):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    with pytest.raises(NotImplementedError, match=r"jax 0\.11\.2 or later"):
        bnn.binarize(np.ones((2, 13), np.float32), implementation=implementation)


@given(
    properties=st.sampled_from([A100, RTX_4090, H100]),
    footprint=st.builds(
        _tiles.Footprint,
        word_bytes=st.just(4),
        word_choices=st.just((8, 16, 32)),
        planes=st.integers(1, 9),
        weight_planes=st.integers(1, 8),
        margin=st.just(8),
        several_sums=st.booleans(),
    ),
    lengths=st.tuples(*[st.integers(1, 10) | st.integers(1, 100_000)] * 5),
)
def test_tiles_cover_the_sum_and_fit(properties, footprint, lengths):
    tiles, words = _tiles.choose(properties, footprint, *lengths), lengths[3]
    per_split = tiles.steps * tiles.words
    assert (tiles.splits - 1) * per_split < words <= tiles.splits * per_split
    assert footprint.planes * tiles.rows in (8, 24, *range(16, 145, 16))  # shapes that wgmma has
    planes = footprint.planes * tiles.rows * (4 * tiles.words + 16)
    used = tiles.slots * (planes + footprint.weight_planes * tiles.words * (tiles.columns + 8) * 4)
    # Only the widest codes on both sides leave a small GPU no room for a second block.
    is_crowded = properties == RTX_4090 and min(footprint.planes, footprint.weight_planes) > 4
    assert 0 < used * (1 if is_crowded else 2) <= properties.shared_memory - 7 * 1024


@needs_mosaic
@pytest.mark.parametrize("family", ["bits", "bytes", "floats", "blocks"])
def test_each_family_is_checked_with_a_split_sum_and_a_cluster(monkeypatch, family):
    from bnnjax.pallas.gpu import _kernel

    class PlannedError(Exception):
        pass

    def launch(plan, *_):
        tiles.append(plan.tiles)
        raise PlannedError

    def operands(rows, depth, columns, case):
        a = jnp.ones((rows, depth), np.int8 if isinstance(case.lhs, Code) else case.lhs)
        b = bnn.pack(jnp.ones((depth, columns)), case.rhs.bits, case.rhs.encoding, -2)
        if size := case.block_size:
            b = bnn.QuantizedArray(b, jnp.ones((-(-depth // size), columns)), block_size=size)
        is_packed = isinstance(case.lhs, Code)
        return bnn.pack(a, case.lhs.bits, case.lhs.encoding) if is_packed else a, b

    tiles, name = [], "pallas_gpu:b1" if family == "bits" else "pallas_gpu:unpacked"
    monkeypatch.setattr(_kernel, "launch", launch)
    for case in _cases.of_family(name, family, Target("cuda", "")):
        if len(case.shape) == 3:
            shapes = jax.eval_shape(lambda case=case: operands(*case.shape, case))
            traced = jax.jit(lambda a, b: bnn.matmul(a, b, name)).trace(*shapes)
            with pytest.raises(PlannedError):
                traced.lower(lowering_platforms=("cuda",))
    assert any(own.splits > 1 for own in tiles)
    assert any(own.cluster != (1, 1) for own in tiles) == (family != "blocks")


@needs_mosaic
def test_named_it_runs_though_no_check_can_start(failing, monkeypatch):
    tried = []
    monkeypatch.setattr(_trial, "run", lambda name, *_: tried.append(name) or _trust.NO_VERDICT)
    assert chosen(at_hand(H100), "pallas_gpu") == "unpacked"
    assert tried == ["pallas_gpu:b1"]


@needs_mosaic
@pytest.mark.parametrize(("name", "cluster"), [("pallas_gpu", (1, 2)), ("pallas_gpu:b1", (2, 2))])
def test_the_self_check_refills_slots_in_a_cluster(monkeypatch, name, cluster):
    from bnnjax.pallas.gpu import _kernel

    plans, launch = [], _kernel.launch
    monkeypatch.setattr(_kernel, "launch", lambda plan, *a: plans.append(plan) or launch(plan, *a))
    rows, depth, columns = _cases.LARGE_CASES[0].shape
    operands = jax.eval_shape(
        lambda: (bnn.pack(jnp.ones((rows, depth))), bnn.pack(jnp.ones((depth, columns)), axis=-2))
    )
    traced = jax.jit(lambda a, b: bnn.matmul(a, b, name)).trace(*operands)
    traced.lower(lowering_platforms=("cuda",))
    assert [(p.tiles.cluster, p.steps > 2 * p.tiles.slots) for p in plans] == [(cluster, True)]


@needs_mosaic
@pytest.mark.parametrize("properties", [RTX_4090, H100])
def test_every_step_with_blocks_has_two_slots_and_fits_twice_on_a_multiprocessor(properties):
    from bnnjax.pallas.gpu._scaled import Scaled

    kinds = map(np.dtype, ["int8", "uint8", "bfloat16", "float32"])
    parts = "rhs_scale", "rhs_zero_point", "rhs_offset", "lhs_scale", "lhs_zero_point"
    for lhs, bits, size, count, rows in itertools.product(
        kinds, [1, 4, 8], [16, 32, 64, 128, 256], range(1, 6), [8, 32, 4096]
    ):
        of_blocks = Blocks(size, size, parts[:count])
        rhs, stage = Code(bits, "signed"), Sums(np.dtype(np.float32))
        method = Scaled.of(Matmul(lhs=lhs, rhs=rhs, depth=4096, stage=stage), of_blocks)
        footprint = method.footprint
        tiles = _tiles.choose(properties, footprint, rows, 1, 1, 128, 2**16)
        per_word = footprint.planes * tiles.rows * footprint.word_bytes + 4 * bits * tiles.columns
        runs = 32 * tiles.words // method.run
        of_rows = (count > 2) + (count > 3)
        per_step = tiles.words * per_word + 4 * runs * min(count, 3) * tiles.columns
        per_step += of_rows * max(4 * runs * tiles.rows, 128)
        assert tiles.slots > 1
        assert 2 * tiles.slots * per_step <= properties.shared_memory - 7 * 1024


@needs_mosaic
@pytest.mark.parametrize("lhs", ["int8", "bfloat16", "float32"])
@pytest.mark.parametrize(
    ("shape", "splits", "blocks"),
    [
        ((1, 2048, 1024), 8, 128),
        ((1, 2048, 2048), 8, 256),
        ((1, 4096, 1024), 16, 256),
        ((1, 4096, 4096), 4, 256),
        ((16, 4096, 4096), 4, 256),
        ((1, 2048, 6144), 2, 192),
        ((1, 1024, 1024), 1, 16),  # too short to pay for another launch
        ((1, 4096, 14336), 1, 224),  # the chip is full already
        ((32, 4096, 4096), 1, 64),  # not few rows
    ],
    ids=str,
)
def test_few_rows_by_a_language_models_blocks_fill_an_h100(lhs, shape, splits, blocks):
    from bnnjax.pallas.gpu._scaled import Scaled

    (rows, depth, columns), stage = shape, Sums(np.dtype(np.float32))
    problem = Matmul(lhs=np.dtype(lhs), rhs=Code(4, "signed"), depth=depth, stage=stage)
    footprint = Scaled.of(problem, Blocks(32, 32, ("rhs_scale",))).footprint
    tiles = _tiles.choose(H100, footprint, rows, 1, 1, depth // 32, columns)
    assert (tiles.splits, rows <= tiles.rows) == (splits, True)
    assert tiles.splits * columns // tiles.columns == blocks
