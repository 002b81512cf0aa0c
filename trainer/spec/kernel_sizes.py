"""The limits within which the Pallas kernels choose their blocks, on each generation."""

import re
from dataclasses import dataclass, replace

from trainer.spec.accelerators import FAMILIES, TpuFamily
from trainer.spec.errors import RequestError

SIZES_VARIABLE = "PODCTL_KERNEL_SIZES"
SMALLEST_VMEM = FAMILIES["v3"]  # stands in for a device that is no known TPU
# A kernel's relative error may be this large. Rounding to bfloat16 gives about 0.005.
TOLERANCE = 0.02
_PATTERN = re.compile(r"attention=(auto|128|256|512|1024|2048),backward=(fused|split),matmul=([0-9]{1,3})")


@dataclass(frozen=True)
class KernelSizes:
    attention_block: int | None  # the most queries, and keys, in one block, or None to go by the packing
    fuses_backward: bool  # whether attention's backward pass is one kernel, if that fits in VMEM
    matmul_mib: int  # the VMEM that the grouped matmul's blocks may fill, or 0 for fixed blocks

    @property
    def has_released_attention(self) -> bool:
        return replace(self, matmul_mib=0) == RELEASED

    def __str__(self) -> str:
        backward = "fused" if self.fuses_backward else "split"
        return f"attention={self.attention_block or 'auto'},backward={backward},matmul={self.matmul_mib}"


RELEASED = KernelSizes(512, fuses_backward=False, matmul_mib=0)  # A TPU compiler has seen only these.


def usable_vmem_mib(family: TpuFamily) -> int:
    """Return the VMEM that one kernel may use. The compiler needs the rest, for example to prefetch."""
    return family.vmem_mib * 7 // 8 if family.vmem_mib == SMALLEST_VMEM.vmem_mib else family.vmem_mib * 3 // 4


def attention_blocks(length: int, window: int | None) -> list[int]:
    """List the blocks that `attention=auto` may take for these rows, the best first.

    A larger block has less overhead. But a span should be eight blocks long, so that the masked halves of
    those on the diagonal add only an eighth. None is smaller than 256, the width of a v6e's matrix unit.
    """
    return [512, 256] if min(length, window or length) >= 8 * 512 else [256, 512]


def default_sizes(family: TpuFamily | None) -> KernelSizes:
    if family is None:
        return RELEASED
    return KernelSizes(None, fuses_backward=True, matmul_mib=usable_vmem_mib(family))


def parse_sizes(text: str, family: TpuFamily | None) -> KernelSizes:
    if text in ("", "default"):
        return default_sizes(family)
    if text == "released":
        return RELEASED
    if match := _PATTERN.fullmatch(text):
        return KernelSizes(None if match[1] == "auto" else int(match[1]), match[2] == "fused", int(match[3]))
    raise RequestError(
        f"{SIZES_VARIABLE} cannot be {text!r}.",
        hint="Write default, released, or sizes such as attention=1024,backward=fused,matmul=48. "
        "Attention's block is auto or a power of two from 128 to 2048, "
        "and its backward pass is fused or split.",
    )
