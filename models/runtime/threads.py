"""The number of threads for CPU inference."""

import os


def get_inference_thread_count() -> int:
    """Return `OMP_NUM_THREADS`, which torch also follows, or the number of cores that the process may use."""
    requested = os.environ.get("OMP_NUM_THREADS", "")
    return (int(requested) if requested.isdecimal() else 0) or len(os.sched_getaffinity(0))
