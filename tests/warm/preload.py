"""Importing this loads what every training process needs, so that the forks of this process have it.

Frameworks stay out: they must be imported after the recorder has started, as they are in a user's script.
"""

from accuracy_kit.records import gc_pause

with gc_pause.loading():  # the collector would touch, and so copy, every page in every fork
    import pandas  # noqa: F401 - pyarrow imports it on first use
    import torch._dynamo  # every optimizer imports it
    import torch.distributed.run  # noqa: F401

    from accuracy_kit.portable import context  # noqa: F401
    from accuracy_kit.reference import (
        warmup,
    )

    warmup.load_cpu_kernels()
