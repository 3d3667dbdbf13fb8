"""From a problem to a kernel: the JAX primitives, their sharding, and the choice of back end."""
