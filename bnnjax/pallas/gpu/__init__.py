"""The `"pallas_gpu"` back end: Mosaic GPU kernels for NVIDIA GPUs from Ampere to Blackwell.

One kernel does every product. Its tiles follow the shapes, the multiprocessors and the shared
memory. Its family of instructions follows the compute capability:

| GPU                      | Family | Copies   | Products     | Products of bits            |
| Ampere and Ada (8.x)     | mma    | cp.async | IMMA, HMMA   | BMMA                        |
| Hopper (9.0)             | wgmma  | TMA      | IGMMA, HGMMA | BGMMA                       |
| Blackwell (10.x to 12.x) | mma    | cp.async | IMMA, HMMA   | IMMA: it has no 1-bit form  |

The families share all but the copies and the products. Blackwell's own tcgen05 is not used.

_call       lays out the operands, and forms the sums that correct a kernel's dot products
_tiles      the choice of tiles
_kernel     the loop over a block's tiles, which matmul and convolution share
_hopper     one family of copies and products: TMA and wgmma
_ampere     the other: cp.async and mma
_unpacked   the inner step on the int8 and 16-bit tensor cores
_scaled     the inner step for block scales; `_scale_layout` lays out and applies those scales
_unpacker   how both turn words of weights into the tensor cores' operands
_one_bit    the inner step on the 1-bit tensor cores; `_one_bit_ptx` has its instructions
_epilogue   corrections and output stages; `_masked` has its loads and stores
_layouts    which thread holds what
_registers  new views of the same registers; `_threads` has each thread's own addresses
"""

import functools
import re

import jax

from bnnjax._core._code import Code
from bnnjax._core._problem import Backend, Conv, Gpu, Operands, Problem, Product, Shaped, Target
from bnnjax._core._work import Work
from bnnjax.pallas import _shared

_OLDEST_JAX = (0, 11, 2)
_CAPABILITIES = range(8, 13)  # the major versions

# With no GPU at hand, as under `jax.export`, Mosaic assumes Hopper. So does the interpreter.
_ASSUMED = Gpu(capability=(9, 0), multiprocessors=132, shared_memory=227 * 1024)
_HOPPER_OR_NO_DEVICE = re.compile(r"\bG?H\d{2,3}|^(cpu)?$")


def _refusal(problem: Problem, target: Target, operands: Shaped) -> str | None:
    if jax.__version_info__ < _OLDEST_JAX:
        return f"it needs jax {'.'.join(map(str, _OLDEST_JAX))} or later, not {jax.__version__}"
    if target.platform not in ("cuda", "cpu"):
        return f"it needs an NVIDIA GPU, or a CPU to interpret it, not {target.platform!r}"
    kind = target.device_kind
    if target.gpu is None and not _HOPPER_OR_NO_DEVICE.search(kind):
        return f"it needs a GPU at hand to read its compute capability, and has only {kind!r}"
    major, minor = (target.gpu or _ASSUMED).capability
    if major not in _CAPABILITIES:
        return f"it needs compute capability 8.0 to 12.x, and {kind!r} has {major}.{minor}"
    return None


def _product(
    problem: Product, target: Target, operands: Operands, *, one_bit: bool, only_mma: bool
) -> jax.Array:
    # These import Pallas, which is slow.
    from bnnjax.pallas.gpu import _ampere, _call, _hopper, _plan

    gpu = target.gpu or _ASSUMED
    major, _ = gpu.capability
    family = _hopper if major == 9 and not only_mma else _ampere
    device = _plan.Device(gpu, family, interpret=target.platform == "cpu")
    # From Blackwell on, the 1-bit instruction is only a sequence of int8 ones.
    return _call.compute(problem, operands, device, one_bit and major < 10)


def _reads_tap_sums(problem: Product, *, one_bit: bool) -> bool:
    """The weights' sums correct for activations that are shifted, or padded with zeros."""
    if problem.lhs_code is None or problem.blocks:
        return False
    if one_bit and isinstance(problem.lhs, Code):
        return problem.lhs.offset != 0 or (isinstance(problem, Conv) and problem.pad_value != 0)
    return problem.lhs_code.int8_affine[1] != 0


def _family(work: Work, target: Target, *, one_bit: bool, only_mma: bool) -> str | None:
    major, _ = (target.gpu or _ASSUMED).capability
    if (one_bit and (work.factors != "bits" or major >= 10)) or (only_mma and major != 9):
        return None
    return work.factors


def _configured(*, one_bit: bool, only_mma: bool) -> Backend:
    product = functools.partial(_product, one_bit=one_bit, only_mma=only_mma)
    return _shared.backend(_refusal, product)._replace(
        reads_tap_sums=functools.partial(_reads_tap_sums, one_bit=one_bit),
        family=functools.partial(_family, one_bit=one_bit, only_mma=only_mma),
    )


# Best first: a call gets the first that passes its check. "b1" takes packed activations without
# block scales to the 1-bit tensor cores, and "unpacked" takes everything. "mma_b1" and "mma" are
# the same in the mma family, for a Hopper on which the wgmma family fails.
KERNELS = {
    "pallas_gpu:b1": _configured(one_bit=True, only_mma=False),
    "pallas_gpu:mma_b1": _configured(one_bit=True, only_mma=True),
    "pallas_gpu:unpacked": _configured(one_bit=False, only_mma=False),
    "pallas_gpu:mma": _configured(one_bit=False, only_mma=True),
}
# What "pallas_gpu" means where nothing can be checked. It has no hand-written PTX.
UNCHECKED = "pallas_gpu:unpacked"
