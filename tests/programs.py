"""Looks inside a traced function, to see which kernels it reaches."""

import jax
from jax.extend.core import jaxprs_in_params

FLOAT_PRODUCTS = {"dot_general", "conv_general_dilated"}


def equations(function, *args):
    def walk(jaxpr):
        for equation in jaxpr.eqns:
            yield equation
            for inner in jaxprs_in_params(equation.params):
                yield from walk(inner)

    return list(walk(jax.make_jaxpr(lambda *args: function(*args))(*args).jaxpr))


def primitives(function, *args):
    return [equation.primitive.name for equation in equations(function, *args)]


def products(function, *args):
    """The description of each packed product, in order."""
    return [
        equation.params["problem"]
        for equation in equations(function, *args)
        if equation.primitive.name in ("bnn_matmul", "bnn_conv")
    ]


def prepared(function, *args):
    """The description of each call on prepared weights, in order."""
    found = equations(function, *args)
    return [own.params["problem"] for own in found if own.primitive.name == "bnn_dense"]


def nbytes(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))
