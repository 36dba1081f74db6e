"""The device that JAX computes on. Any that is not a CPU counts as a GPU."""

# A gradient holds several arrays at once, so one may take this share of the device's memory.
_SHARE_OF_MEMORY = 1 / 8
_SMALL_GPU_BYTES = 2**33


def is_gpu() -> bool:
    import jax

    return bool(jax.default_backend() != "cpu")


def most_bytes() -> int:
    """The size of the largest array that is worth storing on the GPU."""
    import jax

    memory = jax.local_devices()[0].memory_stats() or {}
    return int(_SHARE_OF_MEMORY * memory.get("bytes_limit", _SMALL_GPU_BYTES))
