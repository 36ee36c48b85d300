"""Hardware that can be described without being here: architectures, and products."""

import difflib
import re
from dataclasses import replace

from gemm_router.device.model import Device

# A typical part of each architecture, and its compute units.
_PARTS = {
    ("cuda", "nvidia"): {
        "sm_70": ("V100", 80),
        "sm_75": ("T4", 40),
        "sm_80": ("A100", 108),
        "sm_86": ("A10", 72),
        "sm_87": ("Jetson AGX Orin", 16),
        "sm_89": ("L40S", 142),
        "sm_90": ("H100", 132),
        "sm_100": ("B200", 148),
        "sm_103": ("B300", 148),
        "sm_107": ("Rubin", 224),
        "sm_110": ("Jetson AGX Thor", 20),
        "sm_120": ("RTX 5090", 170),
        "sm_121": ("GB10", 48),
    },
    ("cuda", "amd"): {
        "gfx908": ("MI100", 120),
        "gfx90a": ("MI210", 104),
        "gfx942": ("MI300X", 304),
        "gfx950": ("MI355X", 256),
        "gfx1100": ("RX 7900 XTX", 48),
        "gfx1101": ("RX 7800 XT", 30),
        "gfx1102": ("RX 7600", 16),
        "gfx1103": ("Radeon 780M", 6),
        "gfx1150": ("Radeon 890M", 8),
        "gfx1151": ("Radeon 8060S", 20),
        "gfx1152": ("Radeon 860M", 4),
        "gfx1153": ("Radeon 820M", 1),
        "gfx1200": ("RX 9060 XT", 16),
        "gfx1201": ("RX 9070 XT", 32),
        "gfx1250": ("MI455X", 256),
    },
    ("xpu", "intel"): {
        "dg2": ("Arc A770", 512),
        "pvc": ("Data Center GPU Max 1100", 448),
        "mtl": ("Arc Graphics", 128),
        "arl": ("Arc 140T", 128),
        "bmg": ("Arc B580", 160),
        "lnl": ("Arc 140V", 64),
        "ptl": ("Arc B390", 96),
    },
}

ABSENT = {
    arch: Device(kind, 0, name, arch, units, vendor, present=False)
    for (kind, vendor), parts in _PARTS.items()
    for arch, (name, units) in parts.items()
}

# Other well-known parts, by architecture.
_OTHER_PARTS = {
    "sm_75": {"RTX 2080 Ti": 68},
    "sm_80": {"A30": 56, "A800": 108},
    "sm_86": {
        "A10G": 80, "A40": 84, "RTX A6000": 84, "RTX 3060": 28, "RTX 3080": 68, "RTX 3090": 82,
    },
    "sm_89": {
        "L4": 58, "L40": 142, "RTX 6000 Ada": 142,
        "RTX 4060": 24, "RTX 4070": 46, "RTX 4080": 76, "RTX 4090": 128,
    },
    "sm_90": {"H20": 78, "H200": 132, "H800": 132, "GH200": 132},
    "sm_100": {"GB200": 152},
    "sm_103": {"GB300": 152},
    "sm_120": {"RTX 5070": 48, "RTX 5080": 84, "RTX PRO 6000": 188},
    "sm_121": {"DGX Spark": 48},
    "gfx90a": {"MI250": 104, "MI250X": 110},
    "gfx942": {"MI300A": 228, "MI325X": 304},
    "gfx950": {"MI350X": 256},
    "pvc": {"Data Center GPU Max 1550": 512},
}  # fmt: skip

# The flags are those of `torch.cpu.get_capabilities` that bear on a matrix product.
_AVX2 = "avx avx2 f16c fma3"
_AVX512 = f"{_AVX2} avx512_f avx512_bw avx512_dq avx512_vl"
_AVX512_BF16 = f"{_AVX512} avx512_bf16 avx512_vbmi avx512_vnni"
_AMX = f"{_AVX512_BF16} avx512_fp16 amx_tile amx_bf16 amx_int8"
CPUS = {
    key: Device("cpu", None, name, arch, cores, vendor, frozenset(flags.split()), present=False)
    for key, (name, arch, cores, vendor, flags) in {
        "avx2": ("Zen 3", "x86_64", 16, "amd", _AVX2),
        "avx512bw": ("Skylake", "x86_64", 24, "intel", _AVX512),
        "avx512": ("Zen 4", "x86_64", 16, "amd", _AVX512_BF16),
        "amx": ("Sapphire Rapids", "x86_64", 48, "intel", _AMX),
        "neon": ("Cortex-A72", "arm64", 4, "", "neon"),
        "aarch64": ("Graviton 3", "arm64", 64, "", "neon dot fp16_arith bf16 i8mm"),
    }.items()
}
CPUS |= {"x86_64": CPUS["avx2"], "arm64": CPUS["aarch64"]}

_BRAND = r"\b(nvidia|tesla|geforce|amd|instinct|radeon|intel|jetson|agx|data ?center|gpu)\b"


def _plain(name: str) -> str:
    """Without case, brands, punctuation, or the letter that nvcc puts after an architecture."""
    name = re.sub(r"[^a-z0-9]", "", re.sub(_BRAND, "", name.lower()))
    return re.sub(r"^(sm\d+)[af]$", r"\1", name)


_PRODUCTS = [
    *ABSENT.values(),
    *CPUS.values(),
    *(
        replace(ABSENT[arch], name=name, units=units)
        for arch, parts in _OTHER_PARTS.items()
        for name, units in parts.items()
    ),
]
_NAMED = {_plain(part.name): part for part in _PRODUCTS} | ABSENT | CPUS
_SPELLINGS = {_plain(name): name for name in _NAMED}


def find(name: str) -> Device | None:
    """The architecture or the product of that name, however it is spelled."""
    return _NAMED.get(_SPELLINGS.get(_plain(name), ""))


def nearest(name: str) -> list[str]:
    """The known names that are most like an unknown one, if any are."""
    spellings, plain = _SPELLINGS | {kind: kind for kind in ("cpu", "cuda", "xpu")}, _plain(name)
    close = difflib.get_close_matches(plain, spellings, 4, cutoff=0.5)
    within = [known for known in spellings if len(known) > 2 and known in plain]  # as in "H100 SXM"
    return [spellings[known] for known in dict.fromkeys(within + close)][:4]
