"""Generates the files that a machine's GPU drivers would expose under /dev, /proc and /sys."""

import os

# Capability: architecture, implementation, SM version, and the classes for user mode, channels, copies and compute.
NVIDIA_CHIPS = {
    "7.5": "160 4 705 c461 c46f c5b5 c5c0",
    "8.0": "170 0 802 c461 c56f c6b5 c6c0",
    "8.6": "170 2 806 c461 c56f c7b5 c7c0",
    "8.9": "190 2 809 c461 c56f c7b5 c9c0",
    "9.0": "180 0 900 c661 c86f c8b5 cbc0",
    "10.0": "1a0 0 a00 c661 c96f c9b5 cdc0",
    "10.3": "1a0 3 a03 c661 c96f c9b5 cdc0",
    "12.0": "1b0 2 a04 c661 c96f cab5 cec0",
    "12.1": "1b0 b a04 c661 c96f cab5 cec0",
}


def make_driver_files(gpus):
    """Return the text of each file for a machine with `gpus`, by relative path."""
    nvidia = [gpu for gpu in gpus if not gpu.startswith("gfx")]
    amd = [gpu for gpu in gpus if gpu.startswith("gfx")]
    return (_make_nvidia_files(nvidia) if nvidia else {}) | (_make_amd_files(amd) if amd else {})


def _make_nvidia_files(capabilities):
    return {
        "proc/devices": "Character devices:\n195 nvidia\n240 nvidia-uvm\n",
        "proc/modules": "nvidia_uvm 0 0 - Live 0x0\nnvidia 0 1 - Live 0x0\n",
        "proc/driver/nvidia/params": "ModifyDeviceFiles: 0\n",
        "dev/nvidiactl": "",
        "dev/nvidia-uvm": "",
        "dev/nvidia-uvm-tools": "",
        **{f"dev/nvidia{index}": NVIDIA_CHIPS[capability] for index, capability in enumerate(capabilities)},
    }


def _make_amd_files(processors):
    topology = {
        "generation_id": "1\n",
        "system_properties": _format_properties(platform_oem=0, platform_id=0, platform_rev=0),
    }
    for index, node in enumerate([_make_cpu_node(), *(_make_gpu_node(*gpu) for gpu in enumerate(processors))]):
        topology |= {f"nodes/{index}/{path}": text for path, text in node.items()}
    return {
        "dev/kfd": "",
        "sys/module/amdgpu/initstate": "live\n",
        **{f"dev/dri/renderD{128 + index}": "" for index in range(len(processors))},
        **{
            f"sys/{parent}/kfd/kfd/topology/{path}": text
            for parent in ("class", "devices/virtual")
            for path, text in topology.items()
        },
    }


def _make_cpu_node():
    return {
        "gpu_id": "0\n",
        "properties": _format_properties(
            cpu_cores_count=os.cpu_count(), mem_banks_count=1, max_engine_clk_ccompute=3000
        ),
        "mem_banks/0/properties": _format_properties(heap_type=0, size_in_bytes=16 << 30, width=64, mem_clk_max=3200),
    }


def _make_gpu_node(index, processor):
    major, minor, stepping = int(processor[3:-2]), int(processor[-2], 16), int(processor[-1], 16)
    first_simd = 0x80001000 + 0x1000 * index
    counts = _format_properties(
        simd_count=4, mem_banks_count=1, caches_count=1, io_links_count=1, array_count=1, num_xcc=1
    )
    geometry = _format_properties(
        simd_id_base=first_simd,
        simd_arrays_per_engine=1,
        cu_per_simd_array=2,
        simd_per_cu=2,
        max_waves_per_simd=8,
        max_slots_scratch_cu=32,
        lds_size_in_kb=64,
        wave_front_size=64 if major < 10 else 32,
        num_cp_queues=24,
        max_engine_clk_fcompute=1700,
        capability=0x0440A280,
    )
    identity = _format_properties(
        gfx_target_version=major * 10000 + minor * 100 + stepping,
        vendor_id=0x1002,
        device_id=0x7FFF,
        location_id=(index + 1) << 8,
        unique_id=index + 1,
        drm_render_minor=128 + index,
        fw_version=1000,
    )
    return {
        "gpu_id": f"{1000 + index}\n",
        "properties": counts + geometry + identity,
        "mem_banks/0/properties": _format_properties(heap_type=1, size_in_bytes=4 << 30, width=4096, mem_clk_max=1600),
        "caches/0/properties": _format_properties(
            processor_id_low=first_simd, level=1, size=16, cache_line_size=64, type=9
        ),
        "io_links/0/properties": _format_properties(type=2, node_from=index + 1, node_to=0, weight=20, flags=1),
    }


def _format_properties(**values):
    return "".join(f"{name} {value}\n" for name, value in values.items())
