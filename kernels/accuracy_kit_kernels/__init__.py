"""Kernels whose bits depend on neither the device, the thread count nor the back end.

Each kernel is a folder: `reference.py` is its specification, `cpu.py` the Numba version and
`gpu.py` the Triton version.
"""

import torch  # noqa: F401 - first, so that a hook on its import finds no kernel half imported
