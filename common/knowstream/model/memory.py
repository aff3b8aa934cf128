"""How an out-of-memory error reads, on any device and system. Travels to the server."""

import re

OUT_OF_MEMORY = re.compile(
    "|".join(
        [
            r"out of memory|OutOfMemory",  # CUDA, ROCm, MPS and Ray
            r"MemoryError",  # Python, NumPy and Arrow
            r"_ALLOC(ATION)?_FAILED|StatusAllocFailed",  # cuBLAS, cuDNN and their like
            r"ERROR_OUT_OF_(DEVICE_|HOST_)?MEMORY|cudaErrorMemoryAllocation",  # GPU drivers
            r"Insufficient Memory|Invalid buffer size",  # MPS, when one tensor is too large
            r"can(no|')t allocate memory|(failed|unable) to allocate",  # Linux and macOS
            r"not enough memory|paging file is too small",  # Windows
            r"bad_alloc|bad allocation",  # C++
        ]
    ),
    re.IGNORECASE,
)


def is_out_of_memory(error: BaseException) -> bool:
    return bool(OUT_OF_MEMORY.search(f"{type(error).__name__} {error}"))  # some have no message
