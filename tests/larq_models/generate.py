"""Writes small Larq models with random weights, and what Larq computes with them.

Needs Python 3.11 with larq==0.14.0, larq-zoo==2.4.0 and tensorflow-cpu==2.15.1. With --zoo, it
writes Larq Zoo's full-size models instead, whole and as weights only; BNNJAX_LARQ_MODELS points the
tests at that folder.
"""

import argparse
import json
import os
from pathlib import Path

os.environ.update(NO_GCE_CHECK="true", TF_CPP_MIN_LOG_LEVEL="3", TF_ENABLE_ONEDNN_OPTS="0")

import larq as lq
import numpy as np
import tensorflow as tf
from larq_zoo import literature, sota
from larq_zoo.literature import dorefanet, xnornet
from larq_zoo.sota.quicknet import blurpool_initializer

L, Q = tf.keras.layers, lq.quantizers
BINARY = {"input_quantizer": "ste_sign", "kernel_quantizer": "ste_sign"}


def zoo_blocks():
    """The kinds of block in QuickNet, Bi-Real Net and BinaryResNetE."""
    image = L.Input((13, 13, 3))
    x = L.BatchNormalization()(L.Conv2D(8, 3, padding="same", use_bias=False)(image))
    x = lq.layers.QuantDepthwiseConv2D(3, padding="same", use_bias=False)(x)
    x = L.BatchNormalization(scale=False, center=False)(x)
    y = lq.layers.QuantConv2D(8, 3, padding="same", pad_values=1.0, activation="relu", **BINARY)(x)
    x = L.MaxPool2D(2, strides=1)(L.Activation("relu")(L.BatchNormalization()(y) + x))
    blur = {"depthwise_initializer": blurpool_initializer, "trainable": False, "use_bias": False}
    x = L.DepthwiseConv2D(3, 2, "same", name="blur", **blur)(x)
    x = L.MaxPool2D(3, 1, "same")(L.Cropping2D(((0, 1), (1, 0)))(L.BatchNormalization()(x)))
    shortcut = L.BatchNormalization()(L.Conv2D(16, 1)(L.AvgPool2D(2, 2, "same")(x)))
    y = lq.layers.QuantConv2D(
        16, 3, 2, "same", input_quantizer="approx_sign", kernel_quantizer="magnitude_aware_sign"
    )(x)
    x = L.Flatten()(L.AveragePooling2D(3)(L.add([L.BatchNormalization()(y), shortcut])))
    return tf.keras.Model(image, L.Activation("softmax")(lq.layers.QuantDense(5)(x)))


def quantizers():
    """Every quantizer, by alias, class or function, on its own branch."""
    image = L.Input((6, 5, 4))
    pairs = [
        ("swish_sign", "ste_tern"),
        ("ste_heaviside", Q.SteTern(ternary_weight_networks=True)),
        ("dorefa_quantizer", Q.DoReFa(3, "weights")),
        (Q.DoReFa(12), Q.NoOp(precision=1)),
        (Q.SteTern(0.4), xnornet.xnor_weight_scale),
        (lq.activations.hard_tanh, dorefanet.magnitude_aware_sign_unclipped),
    ]
    outputs = [
        lq.layers.QuantConv2D(3, 2, input_quantizer=a, kernel_quantizer=b)(image) for a, b in pairs
    ]
    scaled = {"input_quantizer": "ste_sign", "depthwise_quantizer": "magnitude_aware_sign"}
    outputs += [
        lq.layers.QuantDepthwiseConv2D(3, depth_multiplier=2, **scaled)(image),
        lq.layers.QuantSeparableConv2D(
            3, 3, padding="same", pad_values=-1.0, pointwise_quantizer="ste_sign", **scaled
        )(image),
        lq.layers.QuantConv2DTranspose(2, (3, 4), (2, 3), "same", **BINARY)(image),
        lq.layers.QuantConv2DTranspose(2, (3, 1), 2, **BINARY)(image),
        lq.layers.QuantConv2D(4, 2, dilation_rate=2, groups=2, **BINARY)(Q.ApproxSign()(image)),
        lq.layers.QuantConv2D(2, 3, padding="same", pad_values=0.5, **BINARY)(image),
        lq.layers.QuantConv3D(2, 2, **BINARY)(L.Reshape((3, 2, -1, 4))(image)),
        lq.layers.QuantConv1D(2, 3, padding="causal", **BINARY)(L.Reshape((30, 4))(image)),
        L.Dense(3, activation=Q.SteHeaviside())(image),
    ]
    return tf.keras.Model(image, outputs)


def keras_layers():
    """Two inputs, nested and shared models, TensorFlow functions and the plain Keras layers."""
    image, vector = L.Input((5, 6, 3)), L.Input((3,))
    inner = tf.keras.Sequential(
        [
            L.Conv2D(3, 1, name="items"),
            tf.keras.Sequential([L.BatchNormalization(trainable=False), L.PReLU()]),
        ]
    )
    left, right = L.Input((3,)), L.Input((3,))
    pair = tf.keras.Model([left, right], [L.Dense(3)(left), L.LayerNormalization()(left - right)])
    x = inner(L.SpatialDropout2D(0.5)(inner(L.RandomFlip()(L.Rescaling(0.5, -1.0)(image)))))
    x = L.Normalization(mean=[0.1, 0.2, 0.3], variance=[1.0, 2.0, 3.0])(L.GaussianNoise(1.0)(x))
    first, second = pair([L.GlobalAveragePooling2D()(x), L.Dropout(0.5)(vector)])
    names = "relu elu selu gelu swish mish tanh sigmoid hard_sigmoid softplus softsign exponential"
    activations = [L.Activation(name) for name in (*names.split(), "leaky_tanh", Q.SteSign())]
    activations += [L.ReLU(1.0, 0.1, 0.2), L.LeakyReLU(), L.ELU(0.5), L.Softmax(1)]
    activations += [L.ThresholdedReLU(), L.Activation(L.LeakyReLU(0.1)), L.Activation(tf.nn.relu6)]
    merges = (L.Subtract, L.Multiply, L.Average, L.Maximum, L.Minimum)
    halves = tf.split(x, 2, axis=2)
    outputs = [
        L.Concatenate()([activation(image) for activation in activations]),
        L.Concatenate(1)([merge()([x, second]) for merge in merges]),
        L.UpSampling2D((2, 3))(L.ZeroPadding2D(((1, 0), (0, 2)))(L.Permute((2, 1, 3))(x))),
        L.UpSampling2D(interpolation="bilinear")(L.GlobalMaxPooling2D(keepdims=True)(x) * x),
        tf.concat([1.0 - first, second / 3.0 + [1.0, 2.0, 3.0], tf.reduce_mean(x, (1, 2))], -1),
        tf.clip_by_value(halves[1] - halves[0], -1.0, 1.0)[:, 1:, ..., :2],
        L.AveragePooling1D(3, 2, "same")(tf.reshape(tf.nn.relu(x), (-1, 30, 3))),
    ]
    return tf.keras.Model([image, vector], outputs)


def randomize(model, rng, inputs):
    """Random weights, then BatchNorm statistics near those of the data, so that signs vary."""
    for layer in model.submodules:
        for name, weight in vars(layer).items():
            if isinstance(weight, tf.Variable) and name in ("gamma", "beta", "bias", "alpha"):
                weight.assign(rng.normal(0.7 * (name == "gamma"), 0.5, weight.shape))
        if isinstance(getattr(layer, "kernel_quantizer", None), Q.NoOp):
            layer.kernel.assign(rng.choice([-1.0, 1.0], layer.kernel.shape))
    norms = [layer for layer in model.submodules if isinstance(layer, L.BatchNormalization)]
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.momentum = 0.0
    model(inputs, training=True)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.momentum, shape = momentum, norm.moving_mean.shape
        norm.moving_mean.assign_add(rng.normal(0, 0.1, shape))
        norm.moving_variance.assign((norm.moving_variance + 0.01) * rng.uniform(0.8, 1.2, shape))


def write(model, stem, batch):
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=(batch, *x.shape[1:])).astype("float32") for x in model.inputs]
    randomize(model, rng, inputs)
    outputs = [y.numpy() for y in tf.nest.flatten(model(inputs, training=False))]
    model.save(f"{stem}.h5")
    arrays = {f"x{i}": x for i, x in enumerate(inputs)} | {
        f"y{i}": y for i, y in enumerate(outputs)
    }
    np.savez_compressed(f"{stem}.npz", **arrays)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="output folder")
    parser.add_argument("--zoo", action="store_true", help="write Larq Zoo's models")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    tf.keras.utils.set_random_seed(0)
    if args.zoo:
        ours = (sota.QuickNet, sota.QuickNetSmall, sota.QuickNetLarge, literature.BiRealNet)
        for make in (*ours, literature.BinaryResNetE18, literature.BinaryDenseNet28):
            model = make(weights=None, input_shape=(96, 96, 3))
            write(model, args.out / make.__name__, batch=4)
            if make in ours:
                model.save_weights(args.out / f"{make.__name__}.weights-only.h5")
    else:
        for make in (zoo_blocks, quantizers, keras_layers):
            write(make(), args.out / make.__name__, batch=3)
        tf.keras.backend.clear_session()  # restarts the numbers in layer names
        layers = literature.BiRealNet(weights=None).layers
        layout = {
            layer.name: {w.name: w.shape.as_list() for w in layer.weights} for layer in layers
        }
        (args.out / "birealnet_layout.json").write_text(json.dumps(layout) + "\n")
