from typing import ClassVar

from accuracy_kit import Check, Finding


class SameBatch(Check):
    codes = ("same-batch",)
    sentences: ClassVar = {"same-batch": "ranks {ranks} got the same batch at step {step}"}
    watcher = "toy_check.watcher:Batches"

    def add(self, step):
        sums = {rank: step.floats(total).item() for rank, total in step.on("batch sum")}
        if len(set(sums.values())) < len(sums):
            yield Finding("same-batch", step.number, ranks=list(sums))
