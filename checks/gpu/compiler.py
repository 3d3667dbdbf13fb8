"""Compiles a function for a GPU that is not there, and reads its Mosaic kernels' machine code."""

import contextlib
import ctypes
import functools
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import core as mosaic_core
from jax.experimental.mosaic.gpu import utils as mosaic_utils
from jax.extend.mlir import ir

from checks.gpu import sass

_NVIDIA = Path(sysconfig.get_path("purelib"), "nvidia")
_TOOLS = _NVIDIA / "cu13" / "bin"
_CUDA12_PTXAS = _NVIDIA / "cuda_nvcc" / "bin" / "ptxas"
_CUDA12_PTX_VERSION = "8.8"  # the newest that ptxas 12.9 reads
_KERNEL_CALL = "mosaic_gpu_v2"
_OPTIONS = {"xla_gpu_autotune_level": 0}


class Gpu(NamedTuple):
    name: str
    arch: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_memory: int  # the most that a block may ask for


GPUS = {
    gpu.arch: gpu
    for gpu in (
        Gpu("NVIDIA A100-SXM4-80GB", "sm_80", (8, 0), 108, 163 * 1024),
        Gpu("NVIDIA GeForce RTX 3090", "sm_86", (8, 6), 82, 99 * 1024),
        Gpu("NVIDIA GeForce RTX 4090", "sm_89", (8, 9), 128, 99 * 1024),
        Gpu("NVIDIA H100 80GB HBM3", "sm_90a", (9, 0), 132, 227 * 1024),
        Gpu("NVIDIA B200", "sm_100", (10, 0), 148, 227 * 1024),
        Gpu("NVIDIA GeForce RTX 5090", "sm_120", (12, 0), 170, 99 * 1024),
    )
}
A100, H100 = GPUS["sm_80"], GPUS["sm_90a"]


@dataclass(frozen=True)
class Kernel:
    """A Mosaic kernel. It is assembled when its report or its SASS is first asked for."""

    ptx: str = field(repr=False)
    host: str = field(repr=False)  # LLVM IR of the code that launches it
    ptxas: Path = _TOOLS / "ptxas"

    @property
    def target(self) -> str:
        return re.findall(r"^\.target (\w+)", self.ptx, re.MULTILINE)[0]

    @property
    def report(self) -> str:
        """What ptxas said."""
        return self._assembled[0]

    @functools.cached_property
    def sass(self) -> str:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            Path(cubin.name).write_bytes(self._assembled[1])
            return _run(_TOOLS / "cuobjdump", "-sass", cubin.name)

    @property
    def matrix_instructions(self) -> Counter[str]:
        return Counter(each.name for each in sass.parse(self.sass) if each.is_matrix)

    def assembled_by_cuda12(self) -> "Kernel":
        """The same PTX in the hands of the ptxas that jax's `cuda12` extra installs."""
        ptx = re.sub(r"(?m)^\.version .*", f".version {_CUDA12_PTX_VERSION}", self.ptx)
        return replace(self, ptx=ptx, ptxas=_CUDA12_PTXAS)

    @functools.cached_property
    def _assembled(self) -> tuple[str, bytes]:
        with tempfile.TemporaryDirectory() as folder:
            ptx, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
            ptx.write_text(self.ptx)
            report = _run(self.ptxas, "-v", f"-arch={self.target}", ptx, "-o", cubin)
            return report, cubin.read_bytes()


# Mosaic compiles a kernel once in a process, and shows its PTX only then.
_compiled: dict[bytes, Kernel] = {}
_first_seen: dict[str, str] = {}


def compile_for(
    gpu: Gpu, function: Callable[..., Any], *arguments: Any
) -> tuple[str, list[Kernel]]:
    """The optimized HLO, and the distinct Mosaic kernels that it calls.

    bnnjax's operations tell Mosaic their device. A bare Pallas kernel needs `targeting`.
    """
    lowered = _lower(gpu, function, *arguments)
    kernels = [_kernel(gpu, call) for call in _kernel_calls(lowered.compiler_ir())]
    return lowered.compile(_OPTIONS).as_text(), kernels


@contextlib.contextmanager
def targeting(gpu: Gpu) -> Iterator[None]:
    """Makes Mosaic trace and lower as it would with `gpu` present.

    Its Python side asks the default device, which here is a CPU, and then assumes an H100.
    Its C++ side follows the device that XLA compiles for.
    """
    with (
        mock.patch.object(mosaic_utils, "_infer_arch", return_value=gpu.capability),
        mosaic_core.artificial_shared_memory_limit(gpu.shared_memory),
        mock.patch.dict(os.environ, _with_our_tools()),
    ):
        yield


def _lower(gpu: Gpu, function: Callable[..., Any], *arguments: Any) -> jax.stages.Lowered:
    sharding = jax.sharding.make_single_device_sharding(_device(gpu))
    arguments = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments
    )
    return jax.jit(function, out_shardings=sharding).lower(*arguments)


def _kernel_calls(module: ir.Module) -> list[dict[str, Any]]:
    """The attributes of each distinct call of a Mosaic kernel."""
    calls = {}

    def visit(operation: ir.Operation) -> ir.WalkResult:
        attributes = operation.attributes
        if (
            operation.name == "stablehlo.custom_call"
            and attributes["call_target_name"].value == _KERNEL_CALL
        ):
            call = {
                name: value.value_bytes if isinstance(value, ir.StringAttr) else value.value
                for name, value in ((x.name, x.attr) for x in attributes["mhlo.backend_config"])
            }
            calls[call["kernel_hash"]] = call
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return list(calls.values())


def _kernel(gpu: Gpu, call: dict[str, Any]) -> Kernel:
    if (first := _first_seen.setdefault("arch", gpu.arch)) != gpu.arch:
        raise RuntimeError(
            f"Mosaic assembles for the first architecture that it sees in a process, here {first}. "
            f"Compile for {gpu.arch} in a process of its own."
        )
    if (key := call["kernel_hash"]) not in _compiled:
        _compiled[key] = _compile_alone(gpu, call)
    return _compiled[key]


def _compile_alone(gpu: Gpu, call: dict[str, Any]) -> Kernel:
    """Compiles a program of one call, since a dump does not say which kernel it is of."""
    unused = jax.ShapeDtypeStruct((1,), "int32")  # the kernel's own module has the real types
    lowered = _lower(gpu, lambda x: jax.ffi.ffi_call(_KERNEL_CALL, unused)(x, **call), unused)
    # MOSAIC_GPU_DUMP_TO would also log every pass, which is slow, and leave folders in /tmp.
    dumps = {"MOSAIC_GPU_DUMP_PTX": "1", "MOSAIC_GPU_DUMP_HOST_LLVM": "1"}
    with tempfile.TemporaryFile("w+") as output:
        with mock.patch.dict(os.environ, dumps), _native_stdout_to(output):
            lowered.compile(_OPTIONS)
        output.seek(0)
        ptx, start_of_host, host = output.read().partition("; ModuleID")
    if ".entry" not in ptx or not host:
        raise RuntimeError("Mosaic dumped no kernel. Was it compiled without compile_for before?")
    return Kernel(ptx, start_of_host + host)


@contextlib.contextmanager
def _native_stdout_to(file: IO[str]) -> Iterator[None]:
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(file.fileno(), 1)
    try:
        yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(original, 1)
        os.close(original)


@functools.cache
def _device(gpu: Gpu) -> jax.Device:
    major, minor = gpu.capability
    extension = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    description = f"""
        platform_name: "CUDA"
        device_description_str: "{gpu.name}"
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} {extension} }}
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


def _with_our_tools() -> dict[str, str]:
    """XLA and Mosaic take the first ptxas on the path, and cuobjdump the first nvdisasm."""
    return os.environ | {"PATH": f"{_TOOLS}{os.pathsep}{os.environ['PATH']}"}


def _run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, env=_with_our_tools())
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stderr}")
    return done.stdout + done.stderr
