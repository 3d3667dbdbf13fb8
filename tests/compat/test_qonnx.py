"""QONNX files in and out. The `qonnx` package's executor is the reference both ways."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import programs
import pytest
from flax import linen as nn
from flax import nnx
from float_models import error, normal
from onnx import helper, numpy_helper
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx
from qonnx.transformation.infer_shapes import InferShapes

import bnnjax as bnn
from bnnjax import layers, models, quant
from bnnjax.compat import qonnx

DOMAIN = "qonnx.custom_op.general"


def executed(path, x):
    model = ModelWrapper(str(path)).transform(InferShapes())
    (given,), (result,) = model.graph.input, model.graph.output
    batches = np.split(np.float32(x), len(x) // model.get_tensor_shape(given.name)[0])
    return np.concatenate([execute_onnx(model, {given.name: own})[result.name] for own in batches])


class File:
    """Each attribute is an operator, which takes names or arrays and returns a name."""

    def __init__(self, shape, opset=13, domain=DOMAIN, version=1):
        self.shape, self.domain, self.nodes, self.constants = shape, domain, [], []
        self.opsets = [helper.make_opsetid("", opset), helper.make_opsetid(domain, version)]

    def _name(self, x):
        if not isinstance(x, str):
            array = np.asarray(x, np.int64 if type(x) is list else np.float32)
            self.constants.append(numpy_helper.from_array(array, x := f"c{len(self.constants)}"))
        return x

    def __getattr__(self, kind):
        def add(*inputs, **attributes):
            domain = self.domain if "Quant" in kind or kind == "Trunc" else ""
            names = [*map(self._name, inputs)], [name := f"v{len(self.nodes)}"]
            self.nodes.append(helper.make_node(kind, *names, domain=domain, **attributes))
            return name

        return add

    def rounded(self, x, scale, bits, zero=0, signed=1, narrow=0, mode="ROUND"):
        return self.Quant(x, scale, zero, bits, signed=signed, narrow=narrow, rounding_mode=mode)

    def norm(self, x, size):
        return self.BatchNormalization(x, *normal(3, size), 4 + 20 * abs(normal(size)))

    def write(self, folder, result):
        given = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, self.shape)
        result = helper.make_tensor_value_info(result, onnx.TensorProto.FLOAT, None)
        graph = helper.make_graph(self.nodes, "test", [given], [result], self.constants)
        path = folder / "model.onnx"
        onnx.save(helper.make_model(graph, opset_imports=self.opsets, ir_version=8), path)
        return path


def loaded_and_checked(file, result, folder, x=None):
    x = normal(3, *file.shape[1:], seed=5) if x is None else x
    model = qonnx.load(path := file.write(folder, result))
    expected = executed(path, x)
    assert expected.std() > 0
    np.testing.assert_allclose(bnn.fuse(model)(x), expected, atol=2e-5 * abs(expected).max())
    return model, x


@pytest.mark.parametrize(
    "mode", ["ROUND", "half_even", "CEIL", "FLOOR", "UP", "DOWN", "HALF_UP", "HALF_DOWN"]
)
def test_each_rounding_mode_at_its_ties(mode, tmp_path):
    file = File((1, 40))
    kernel = file.rounded(np.arange(-20, 20)[:, None] / 4 * [1, -1], 0.5, 3, mode=mode)
    y = file.MatMul(file.rounded("x", 0.25, 4, narrow=1, mode=mode), kernel)
    model, x = loaded_and_checked(
        file, y, tmp_path, np.roll(np.arange(-40, 40) / 8, 7).reshape(2, 40)
    )
    assert len(programs.products(model, x)) == 1


@pytest.mark.parametrize(
    ("inputs", "weights", "is_packed"),
    [
        ({"bits": 1}, {"bits": 1}, True),
        ({"bits": 1, "signed": 0}, {"bits": 2, "narrow": 1}, True),
        (
            {"bits": 3, "signed": 0, "narrow": 1, "zero": 2},
            {"bits": 8, "signed": 0, "zero": 9},
            True,
        ),
        ({"bits": 8, "signed": 0}, {"bits": 4, "zero": 0.5}, True),
        ({"bits": 16}, {"bits": 4}, True),
        ({"bits": 4, "scale": 0.1 + abs(normal(1, 5, 1, 1))}, {"bits": 1, "zero": 0.25}, True),
        ({"bits": 4}, {"bits": 12}, False),
        ({"bits": 4}, {"bits": 4, "scale": 0.1 + abs(normal(1, 5, 1, 1))}, False),
    ],
)
def test_the_kinds_of_quant(inputs, weights, is_packed, tmp_path):
    file = File((1, 5, 6, 7), domain="onnx.brevitas")
    kernel = file.rounded(normal(4, 5, 3, 2), **{"scale": 0.1 + abs(normal(4, 1, 1, 1))} | weights)
    x, bias = file.rounded("x", **{"scale": 0.3} | inputs), file.rounded(normal(4), 0.01, 32)
    y = file.Conv(x, kernel, bias, kernel_shape=[3, 2], pads=[1, 0, 2, 1], strides=[2, 1])
    model, x = loaded_and_checked(file, y, tmp_path)
    assert len(programs.products(model, x)) == is_packed


@pytest.mark.parametrize("bits", [1, 2])
def test_a_published_kind_of_network_runs_on_thresholds_at_any_batch(bits, tmp_path):
    file = File((1, 3, 10, 10), opset=9)

    def rounded(x, scale=0.7):
        return file.BipolarQuant(x, scale) if bits == 1 else file.rounded(x, scale, 2, narrow=1)

    x = file.Conv(file.rounded("x", 1 / 64, 8), rounded(normal(32, 3, 3, 3)), kernel_shape=[3, 3])
    x = file.MaxPool(rounded(file.norm(x, 32)), kernel_shape=[2, 2], strides=[2, 2])
    x = file.Conv(x, rounded(normal(40, 32, 3, 3), 0.2), kernel_shape=[3, 3])
    x = file.Reshape(rounded(file.norm(x, 40)), [1, -1])
    x = rounded(file.norm(file.MatMul(x, file.Transpose(rounded(normal(24, 160)))), 24))
    y = file.Gemm(x, rounded(normal(10, 24)), normal(10), transB=1, alpha=0.5, beta=2.0)
    model, x = loaded_and_checked(file, y, tmp_path)
    assert bnn.summary(model, x).count("packed by thresholds") == 3

    bnn.save(model, tmp_path / "packed")
    again = bnn.load(tmp_path / "packed", like=model)
    assert error(jax.jit(again)(x[:2].tolist()), bnn.fuse(model)(x)[:2]) < 1e-5
    qonnx.save(model, tmp_path / "again.onnx", x[:1])
    assert error(executed(tmp_path / "again.onnx", x), bnn.fuse(model)(x)) < 1e-5
    with pytest.raises(ValueError, match=r"shape \[batch, 3, 10, 10\], got \(3, 10, 10\)"):
        model(x[0])


POOL = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 1]}
OPERATIONS = {
    "pools": lambda f: f.Add(f.MaxPool("x", **POOL), f.AveragePool("x", **POOL)),
    "ceil": lambda f: f.Add(
        f.MaxPool("x", ceil_mode=1, **POOL),
        f.AveragePool("x", ceil_mode=1, count_include_pad=1, **POOL),
    ),
    "same": lambda f: f.Conv("x", normal(4, 2, 2, 2), group=2, auto_pad="SAME_LOWER"),
    "global": lambda f: f.Softmax(f.Flatten(f.Sub(f.GlobalAveragePool("x"), f.GlobalMaxPool("x")))),
    "activations": lambda f: f.Concat(
        *(
            f.PRelu("x", normal(4, 1, 1)),
            f.LeakyRelu("x"),
            f.HardSigmoid("x"),
            f.Clip("x", "", 0.5),
        ),
        axis=1,
    ),
    "moves": lambda f: f.Pad(
        f.Slice("x", [-1], [-(2**63)], [2], [-2]), [0, 1, 0, 0, 0, 0, 2, 1], 3
    ),
    "shapes": lambda f: f.Reshape("x", f.Concat(f.Gather(f.Shape("x"), [0]), [-1, 2], axis=0)),
    "means": lambda f: f.Squeeze(f.ReduceMean(f.Dropout("x"), axes=[2, 3]), [3]),
    "trunc": lambda f: f.Trunc("x", 1 / 32, 1, 8, 5, rounding_mode="FLOOR"),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_ordinary_operators(name, tmp_path):
    file = File((1, 4, 6, 7), opset=13)
    loaded_and_checked(file, OPERATIONS[name](file), tmp_path)


def test_the_second_trunc(tmp_path):
    file = File((1, 50), version=2)
    y = file.Trunc("x", 1 / 32, 4, 8, 1 / 4, 3, rounding_mode="ROUND", narrow=1)
    loaded_and_checked(file, y, tmp_path)


def test_an_open_batch_may_move_to_another_axis(tmp_path):
    file, x = File(("n", 3, 4)), normal(2, 3, 4)
    path = file.write(tmp_path, file.Reshape(file.Transpose("x", perm=[1, 0, 2]), [3, -1]))
    np.testing.assert_array_equal(qonnx.load(path)(x), x.swapaxes(0, 1).reshape(3, -1))


def test_save_keeps_an_integer_input(tmp_path):
    def apply(w, x):
        return nn.softplus(nn.elu((x / 255 if x.dtype == np.uint8 else x) @ w))

    x = np.arange(16, dtype=np.uint8).reshape(2, 8) * 15
    pair = bnn.convert(apply, normal(8, 3), example=x)
    qonnx.save(pair, path := tmp_path / "model.onnx", x)
    assert error(qonnx.load(path)(x), bnn.fuse(pair)(x)) < 1e-5


def test_a_network_that_mixes_its_batch_takes_only_the_files(tmp_path):
    file = File((2, 4))
    model, _ = loaded_and_checked(file, file.Reshape("x", [4, 2]), tmp_path, normal(2, 4))
    with pytest.raises(ValueError, match=r"shape \[2, 4\], got \(4, 4\)"):
        model(normal(4, 4))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda f: f.LSTM(f.FloatQuant("x")), "operator FloatQuant, LSTM"),
        (lambda f: f.Relu("x", alpha=2.0), "the Relu that gives v0 is malformed"),
        (lambda f: f.MatMul("x", normal(5, 2)), "the MatMul that gives v0"),
        (lambda f: f.Expand("x", [2**20, 2**20, 4]), "absurdly large"),
        (lambda f: f.rounded("x", 1, 2.5), "bit width must be one constant"),
        (lambda f: f.rounded("x", 1, 2, mode="odd"), "rounding_mode"),
        (lambda f: "missing", "nothing computes its output"),
    ],
)
def test_load_names_what_it_refuses(make, message, tmp_path):
    file = File((1, 4))
    with pytest.raises(ValueError, match=message):
        qonnx.load(path := file.write(tmp_path, make(file)))
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match="Cannot load"):
        qonnx.load(path)


def saved_and_checked(model, x, folder):
    qonnx.save(model, path := folder / "model.onnx", x[:1])
    expected = bnn.fuse(model)(x)
    assert expected.std(0).mean() > 1e-3
    assert error(executed(path, x), expected) < 1e-5
    assert error(bnn.fuse(qonnx.load(str(path)))(x), expected) < 1e-5
    return [node.op_type for node in onnx.load(path).graph.node]


@pytest.mark.parametrize(
    ("inputs", "kernel", "quants"),
    [
        (quant.RSign(6), quant.MagnitudeAwareSign(), 2),
        (quant.SteHeaviside(), quant.SteTern(), 2),
        (quant.DoReFa(2), quant.DoReFa(3, "weights"), 2),
        (quant.Lsq(3), quant.Lsq(4), 2),
        (quant.Uniform(4, calibration="minmax"), quant.Uniform(3, 16, "minmax"), 2),
        (quant.Uniform(7, calibration="minmax"), quant.Uniform(8), 2),
        (quant.AbsmaxInt8(), quant.AbsmeanTernary(), 1),
        (jnp.tanh, None, 0),
    ],
    ids=lambda x: type(x).__name__,
)
def test_save_writes_each_quantizer(inputs, kernel, quants, tmp_path):
    x, sides = (
        np.clip(normal(4, 5, 6), -0.5, 0.5),
        {"input_quantizer": inputs, "kernel_quantizer": kernel},
    )
    model = layers.Conv(6, 8, 2, bias_init=nnx.initializers.normal(), rngs=nnx.Rngs(0), **sides)
    model(x)
    if isinstance(inputs, quant.Uniform):
        model = bnn.calibrate(model, [x], progress=False)
    assert sum("Quant" in kind for kind in saved_and_checked(model, x, tmp_path)) == quants


def test_save_takes_linen_and_functions(tmp_path):
    x, module = normal(2, 8), layers.linen.Dense(3)
    saved_and_checked((module, module.init(jax.random.key(0), x)), x, tmp_path)
    pair = bnn.convert(lambda w, x: nn.softmax(x @ w.T), normal(5, 8), bits=8, example=x)
    assert saved_and_checked(pair, x, tmp_path).count("Quant") == 1


def with_statistics(model, x):
    """As if it were trained on `x`, and with no sum exactly on its threshold."""
    norms = [own for _, own in nnx.iter_modules(model) if isinstance(own, nnx.BatchNorm)]
    for norm in norms:
        norm.momentum = 0.0
    nnx.jit(lambda model: model(x))(model)
    for norm in norms:
        norm.mean[...] += 0.0371
    return model


class SmallQuickNet(models.QuickNet):
    _depths, _widths = (1, 1), (32, 64)


def test_a_residual_network_is_transposed_only_at_its_ends(tmp_path):
    x = normal(2, 16, 16, 3)
    kinds = saved_and_checked(with_statistics(SmallQuickNet(5, rngs=nnx.Rngs(0)), x), x, tmp_path)
    assert (kinds.count("Transpose"), kinds.count("BipolarQuant")) == (1, 4)


@pytest.mark.slow
def test_binarynet(tmp_path):
    x = np.round(8 * normal(2, 32, 32, 1))
    saved_and_checked(with_statistics(models.BinaryNet(10, 1, rngs=nnx.Rngs(0)), x), x, tmp_path)


def test_save_names_what_it_refuses_and_keeps_the_old_file(tmp_path):
    (path := tmp_path / "model.onnx").write_text("old")
    model = nnx.Sequential(layers.Linear(4, 4, rngs=nnx.Rngs(0)), jnp.sin)
    with pytest.raises(ValueError, match="it has a sin"):
        qonnx.save(model, path, normal(1, 4))
    assert path.read_text() == "old"
