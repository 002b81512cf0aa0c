"""The sets of XLA flags: those that each TPU generation has by default, and those that `bench --tune` tries.

The defaults come from MaxText's launch scripts for each generation (`configs/tpu/`), which has none for v2
or v3. Those for v5p and v6e also fuse the all-gather with compute, but recent versions of libtpu refuse that
on both, so they get the replacement in MaxText's `benchmarks/xla_flags_library.py`. The one script for tpu7x
is tuned to one model, so only its asynchronous all-gather is taken. The other sets come from that library and
from XLA's guidance on flags. podctl has run none of these on a TPU.
"""

from collections.abc import Iterable
from typing import NamedTuple

from podctl.deploy.hardware import Hardware


class _FlagSet(NamedTuple):
    name: str
    default_on: str  # TPU generations
    also_tried_on: str  # TPU generations, or platforms
    flags: list[str]
    needs_slices: bool = False


_ALL_TPUS = "v2 v3 v4 v5e v5p v6e tpu7x"
_OVERLAP = "--xla_tpu_overlap_compute_collective_tc=true"
_FUSION = "--xla_tpu_enable_async_collective_fusion"
_OFFLOAD = "--xla_tpu_enable_sparse_core_collective_offload"
_COLLECTIVES = ("all_gather", "all_reduce", "reduce_scatter")
_SPARSE_CORE = [
    *(f"{_FUSION}_fuse_{collective}=false" for collective in _COLLECTIVES),
    *(f"{_OFFLOAD}_{collective}=true" for collective in _COLLECTIVES),
    *(f"--xla_tpu_enable_{collective}_offload_tracing=true" for collective in _COLLECTIVES),
    "--xla_tpu_use_tc_device_shape_on_sc=true",
    "--xla_sc_enable_instruction_fusion=false",
    "--xla_sc_disjoint_spmem=false",
    "--xla_sc_disable_megacore_partitioning=true",
]
_PIPELINED_ALL_GATHER = [
    "--xla_tpu_enable_ici_ag_pipelining=true",
    "--xla_should_allow_loop_variant_parameter_in_chain=ENABLED",
    "--xla_should_add_loop_invariant_op_in_chain=ENABLED",
]
_REDUCE_SCATTER_LAYOUT = [
    "--xla_tpu_assign_all_reduce_scatter_layout=true",
    "--xla_tpu_relayout_group_size_threshold_for_reduce_scatter=1",
    "--xla_tpu_use_minor_sharding_for_major_trivial_input=true",
]
_EARLY_COLLECTIVES = [
    "--xla_enable_async_collective_permute=true",
    "--xla_tpu_enable_ag_backward_pipelining=true",
]
_BETWEEN_SLICES = [
    "--xla_tpu_enable_data_parallel_all_reduce_opt=true",
    "--xla_tpu_data_parallel_opt_different_sized_ops=true",
]


def _fused(collective: str) -> list[str]:
    fusion = [f"{_FUSION}{part}=true" for part in ("", f"_fuse_{collective}", "_multiple_steps")]
    return [f"--xla_enable_async_{collective}=true", _OVERLAP, *fusion]


_FLAG_SETS = [
    _FlagSet("more scoped VMEM", "v6e", "v5e", ["--xla_tpu_scoped_vmem_limit_kib=98304"]),
    _FlagSet("more scoped VMEM", "", "v5p tpu7x", ["--xla_tpu_scoped_vmem_limit_kib=64512"]),
    _FlagSet("asynchronous all-gather", "v4 v5p v6e tpu7x", "v2 v3", ["--xla_enable_async_all_gather=true"]),
    _FlagSet("overlap with compute", "v5p v6e", "v2 v3 v4", [_OVERLAP, f"{_FUSION}=false"]),
    _FlagSet("all-gather fused with compute", "v5e", "v6e tpu7x", _fused("all_gather")),
    _FlagSet("all-reduce fused with compute", "", "v5e v6e", _fused("all_reduce")),
    _FlagSet("collectives started early", "v5p", "", _EARLY_COLLECTIVES),
    _FlagSet("pipelined all-gather", "", _ALL_TPUS, _PIPELINED_ALL_GATHER),
    _FlagSet("layout for reduce-scatter", "", _ALL_TPUS, _REDUCE_SCATTER_LAYOUT),
    _FlagSet("no all-gather in megacore fusion", "v5p", "v4", ["--xla_tpu_megacore_fusion_allow_ags=false"]),
    _FlagSet("collectives on SparseCore", "", "v5p v6e tpu7x", _SPARSE_CORE),
    _FlagSet("overlap between slices", "v5e v5p", _ALL_TPUS, _BETWEEN_SLICES, needs_slices=True),
    _FlagSet("latency-hiding scheduler", "", "gpu", ["--xla_gpu_enable_latency_hiding_scheduler=true"]),
    _FlagSet("wide vectors", "", "cpu", ["--xla_cpu_prefer_vector_width=512"]),
]


def flags_variable(platform: str) -> str:
    return "LIBTPU_INIT_ARGS" if platform == "tpu" else "XLA_FLAGS"


def default_flags(hardware: Hardware) -> list[str]:
    defaults = (row for row in _sets_for(hardware) if _device(hardware) in row.default_on.split())
    return combine(flag for row in defaults for flag in row.flags)


def flag_sets(hardware: Hardware) -> dict[str, list[str]]:
    """Return every set that may help on this hardware by its name, including those of the defaults."""
    return {row.name: row.flags for row in _sets_for(hardware)}


def combine(flags: Iterable[str]) -> list[str]:
    """Keep each flag once, with its last value.

    >>> combine(["--a=1", "--b=1", "--a=2"])
    ['--a=2', '--b=1']
    """
    return list({flag.partition("=")[0]: flag for flag in flags}.values())


def _sets_for(hardware: Hardware) -> list[_FlagSet]:
    return [
        row
        for row in _FLAG_SETS
        if _device(hardware) in f"{row.default_on} {row.also_tried_on}".split()
        and (hardware.slices > 1 or not row.needs_slices)
    ]


def _device(hardware: Hardware) -> str:
    return hardware.accelerator.family.name if hardware.accelerator else hardware.platform
