from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    code: str
    message: str
    step: int
    allowed: bool = False
