"""Write a script that repeats a wrong call with nothing but torch."""

from pathlib import Path
from typing import Any

import torch

from accuracy_kit.audit.operators.calls import Call, with_strides
from accuracy_kit.audit.operators.judging import Miss
from accuracy_kit.audit.tape.entries import mapped

_MOST_BYTES = 2 << 30
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
# All that varies is in the file of tensors, so that no text of the user's becomes code.
_SCRIPT = '''\
"""Repeat one call of an operator that `accuracy-kit audit` found wrong. It exits with 1 while the fault lasts.

If the operator or its kernel is registered from outside torch, name the modules or files that do so as arguments.
"""

import importlib
import runpy
import sys
from pathlib import Path

import torch

sys.path.append("")
for name in sys.argv[1:]:
    runpy.run_path(name) if name.endswith(".py") else importlib.import_module(name)

case = torch.load(Path(__file__).with_suffix(".pt"), weights_only=True)
torch.use_deterministic_algorithms(case["deterministic"], warn_only=True)
namespace, name, overload = case["operator"]
if not hasattr(getattr(torch.ops, namespace), name):
    print(f"{namespace}::{name} is not registered. Name the module or file that defines it as an argument.")
    sys.exit(2)
operator = getattr(getattr(getattr(torch.ops, namespace), name), overload)
named = {key: getattr(torch, item["torch"]) if isinstance(item, dict) else item for key, item in case["named"].items()}
keywords = {item.name for item in operator._schema.arguments if item.kwarg_only}
result = operator(*(named[key] for key in named if key not in keywords), **{key: named[key] for key in keywords})

first, *places = case["output"].split()
output = named[first] if first != "result" else result if isinstance(result, (list, tuple)) else [result]
for place in places:
    output = output[int(place)]
output = torch.view_as_real(output) if output.is_complex() else output
real, wanted = output.cpu().reshape(-1)[case["places"]].double(), case["wanted"]
wrong = (~((real - wanted).abs() <= case["limits"]) & (real != wanted)).nonzero().flatten().tolist()
print(f"{operator}, {case['output']}: {len(wrong)} of the {len(real)} elements that were kept are wrong")
for at in wrong[:5]:
    print(f"  element {case['places'][at]} is {real[at]:.9g}, not {wanted[at]:.9g} +- {case['limits'][at]:.2g}")
sys.exit(1 if wrong else 0)
'''


def write(path: Path, call: Call, miss: Miss) -> str | None:
    """Return the script's name, unless the call is too large or has arguments that cannot be stored."""
    named: dict[str, Any] = mapped(lambda item: {"torch": str(item).removeprefix("torch.")}, call.named, _CONSTANTS)
    plain = torch.Tensor | list | tuple | dict | int | float | complex | str | torch.device | None
    if sum(item.nbytes for item in call.tensors) > _MOST_BYTES or not all(isinstance(v, plain) for v in named.values()):
        return None
    case = {
        "operator": [call.func.namespace, call.func.overloadpacket.__name__, call.func._overloadname],
        "named": mapped(with_strides, named, torch.Tensor),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        **{key: getattr(miss, key) for key in ("output", "places", "wanted", "limits")},
    }
    path.parent.mkdir(exist_ok=True)
    torch.save(case, path.with_suffix(".pt"))
    path.write_text(_SCRIPT)
    return path.name
