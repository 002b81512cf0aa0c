"""What `bench --tune` tries on each kind of device. It starts from the released sizes, and from no flags."""

from dataclasses import replace

from podctl.deploy.hardware import Hardware
from trainer.spec.kernel_sizes import RELEASED, SMALLEST_VMEM, KernelSizes, usable_vmem_mib

_ALL = "v2 v3 v4 v5e v5p v6e tpu7x"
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


def _fused(collective: str) -> list[str]:
    fusion = [f"{_FUSION}{part}=true" for part in ("", f"_fuse_{collective}", "_multiple_steps")]
    return [f"--xla_enable_async_{collective}=true", _OVERLAP, *fusion]


# The TPUs' are from XLA's docs/flags_guidance.md and MaxText's benchmarks/xla_flags_library.py.
# Where those name no generation for a set, the trial decides. podctl has run none of these on a TPU.
_FLAG_SETS = [
    ("more scoped VMEM", "v5e v6e", ["--xla_tpu_scoped_vmem_limit_kib=98304"]),
    ("more scoped VMEM", "v5p tpu7x", ["--xla_tpu_scoped_vmem_limit_kib=64512"]),
    (
        "asynchronous all-gather",
        "v2 v3 v4 v5p",
        ["--xla_enable_async_all_gather=true", _OVERLAP, f"{_FUSION}=false"],
    ),
    ("all-gather fused with compute", "v5e v6e tpu7x", _fused("all_gather")),
    ("all-reduce fused with compute", "v5e v6e", _fused("all_reduce")),
    (
        "pipelined all-gather",
        _ALL,
        [
            "--xla_tpu_enable_ici_ag_pipelining=true",
            "--xla_should_allow_loop_variant_parameter_in_chain=ENABLED",
            "--xla_should_add_loop_invariant_op_in_chain=ENABLED",
        ],
    ),
    (
        "layout for reduce-scatter",
        _ALL,
        [
            "--xla_tpu_assign_all_reduce_scatter_layout=true",
            "--xla_tpu_relayout_group_size_threshold_for_reduce_scatter=1",
            "--xla_tpu_use_minor_sharding_for_major_trivial_input=true",
        ],
    ),
    ("no all-gather in megacore fusion", "v4 v5p", ["--xla_tpu_megacore_fusion_allow_ags=false"]),
    ("collectives on SparseCore", "v5p v6e tpu7x", _SPARSE_CORE),
    ("latency-hiding scheduler", "gpu", ["--xla_gpu_enable_latency_hiding_scheduler=true"]),
    ("wide vectors", "cpu", ["--xla_cpu_prefer_vector_width=512"]),
]
_BETWEEN_SLICES = [
    "--xla_tpu_enable_data_parallel_all_reduce_opt=true",
    "--xla_tpu_data_parallel_opt_different_sized_ops=true",
]


def flag_sets(hardware: Hardware) -> dict[str, list[str]]:
    device = hardware.accelerator.family.name if hardware.accelerator else hardware.platform
    sets = {name: flags for name, devices, flags in _FLAG_SETS if device in devices.split()}
    return sets | ({"overlap between slices": _BETWEEN_SLICES} if hardware.slices > 1 else {})


def kernel_candidates(hardware: Hardware) -> list[tuple[str, KernelSizes]]:
    """Each with the kernel that it is for."""
    family = hardware.accelerator.family if hardware.accelerator else SMALLEST_VMEM
    vmem, has_room = usable_vmem_mib(family), family.vmem_mib > SMALLEST_VMEM.vmem_mib
    blocks = [512, 256, 1024] if has_room else [512, 256]
    budgets = [0, vmem, vmem // 2, vmem // 4] if has_room else [0, vmem]
    return [
        *(("attention", KernelSizes(block, fuses, 0)) for block in blocks for fuses in (False, True)),
        *(("grouped_matmul", replace(RELEASED, matmul_mib=budget)) for budget in budgets),
    ]
