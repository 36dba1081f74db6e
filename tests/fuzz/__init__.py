import gc
import os

os.environ.setdefault("PYTENSOR_FASTPATH_CHECK_BOUNDS", "1")
for variable in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"):
    os.environ.setdefault(variable, "1")
gc.set_threshold(100_000)  # rewriting makes many small objects
