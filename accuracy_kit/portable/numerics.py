"""Which of the portable numerics hold. Autograd has threads of its own, so the choice is the whole process's."""

import torch

from accuracy_kit_kernels import tensor_core


class Chosen:
    name = "portable"


def uses_tensor_cores(*factors: torch.Tensor) -> bool:
    dtype = factors[0].dtype
    return Chosen.name == "tensor-core" and dtype in tensor_core.DTYPES and all(item.dtype == dtype for item in factors)
