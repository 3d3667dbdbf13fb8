"""Compiles a function for a GPU that is not there, and reads its Mosaic kernels' machine code."""

import os
import re
import subprocess
import sysconfig
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
from flax import nnx
from jax.experimental import topologies

import bnnjax as bnn

_TOOLS = Path(sysconfig.get_path("purelib"), "nvidia", "cu13", "bin")


class Gpu(NamedTuple):
    name: str
    major: int  # of its compute capability
    multiprocessors: int
    shared_memory: int  # the most that a block may ask for


H100 = Gpu("NVIDIA H100 80GB HBM3", 9, 132, 227 * 1024)
A100 = Gpu("NVIDIA A100-SXM4-80GB", 8, 108, 163 * 1024)


class Kernel(NamedTuple):
    ptx: str
    report: str  # what ptxas said
    sass: str

    @property
    def matrix_instructions(self) -> Counter[str]:
        return Counter(re.findall(r"\b([A-Z]GMMA)\.", self.sass))


def compile_for(
    gpu: Gpu, function: Callable[..., Any], *arguments: Any
) -> tuple[str, list[Kernel]]:
    """The optimized HLO, and the kernels that were not compiled earlier in this process."""
    sharding = jax.sharding.make_single_device_sharding(_device(gpu))
    arguments = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments
    )
    with tempfile.TemporaryDirectory() as folder:
        environment = {
            "MOSAIC_GPU_DUMP_PTX": "1",
            "MOSAIC_GPU_DUMP_TO": folder,
            "PATH": f"{_TOOLS}{os.pathsep}{os.environ['PATH']}",
        }
        with mock.patch.dict(os.environ, environment):
            compiled = jax.jit(function).lower(*arguments).compile({"xla_gpu_autotune_level": 0})
            return compiled.as_text(), [_assemble(path) for path in Path(folder).glob("*.ptx")]


def frozen_network() -> tuple[Callable[..., Any], jax.ShapeDtypeStruct]:
    """Three quantized layers with no back end named, and their input."""
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        bnn.layers.Conv(64, 96, (3, 3), rngs=rngs),
        nnx.BatchNorm(96, rngs=rngs),
        bnn.layers.Conv(96, 32, (3, 3), strides=2, rngs=rngs),
        lambda x: x.reshape(len(x), -1),
        bnn.layers.Linear(512, 10, input_quantizer=None, rngs=rngs),
    )
    return bnn.freeze(model), jax.ShapeDtypeStruct((4, 8, 8, 64), "float32")


def _device(gpu: Gpu) -> jax.Device:
    extension = "feature_extension: ACCELERATED_FEATURES" if gpu.major >= 9 else ""
    description = f"""
        platform_name: "CUDA"
        device_description_str: "{gpu.name}"
        gpu_device_info {{
            cuda_compute_capability {{ major: {gpu.major} {extension} }}
            core_count: {gpu.multiprocessors}
            shared_memory_per_block: 49152
            shared_memory_per_block_optin: {gpu.shared_memory}
            shared_memory_per_core: {gpu.shared_memory + 1024}
            threads_per_warp: 32
            threads_per_block_limit: 1024
            threads_per_core_limit: 2048
            registers_per_block_limit: 65536
            registers_per_core_limit: 65536
            block_dim_limit_x: {2**31 - 1}
            block_dim_limit_y: 65535
            block_dim_limit_z: 65535
            fpus_per_core: 128
            clock_rate_ghz: 1.7
            l2_cache_size: {50 * 10**6}
            memory_bandwidth: {3 * 10**12}
            device_memory_size: {80 * 10**9}
        }}"""
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=description, topology="1x1x1"
    )
    return topology.devices[0]


def _assemble(ptx: Path) -> Kernel:
    def run(*command: str | Path) -> str:
        done = subprocess.run(command, check=True, capture_output=True, text=True)
        return done.stdout + done.stderr

    cubin = ptx.with_suffix(".cubin")
    report = run("ptxas", "-v", "-arch=sm_90a", ptx, "-o", cubin)
    return Kernel(ptx.read_text(), report, run("cuobjdump", "-sass", cubin))
