"""What a call should give, by a way that shares as little as it can with the kernel that ran."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

from accuracy_kit.audit.operators.calls import Call, written_by
from accuracy_kit.audit.operators.formulas import FORMULAS
from accuracy_kit.audit.operators.rounding import Rounding
from accuracy_kit.audit.precision import widened
from accuracy_kit.audit.tape.entries import items_in, mapped

aten = torch.ops.aten
_EXACT = frozenset(
    """_to_copy copy clone contiguous convert_element_type cat stack repeat repeat_interleave roll flip tril triu fill
    zero index _unsafe_index index_select index_copy index_fill gather take embedding masked_select masked_fill
    masked_scatter where constant_pad_nd slice_scatter select_scatter slice_backward select_backward diag_embed
    _unsafe_view pixel_shuffle pixel_unshuffle im2col split_with_sizes_copy _chunk_cat neg abs sign sgn relu floor ceil
    trunc maximum minimum max min amax amin aminmax clamp clamp_min clamp_max nan_to_num nextafter frexp sort topk
    kthvalue median nanmedian mode cummax cummin _unique2 unique_dim unique_consecutive histc zeros_like ones_like
    full_like new_zeros new_ones new_full max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d
    adaptive_max_pool3d max_unpool2d max_unpool3d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _amp_update_scale _foreach_copy _foreach_zero fake_quantize_per_tensor_affine_cachemask
    _fused_moving_avg_obs_fq_helper""".split()  # noqa: SIM905
)
_NOT_DECOMPOSED = ("mm", "addmm", "bmm", "baddbmm", "mv", "dot", "sum", "mean", "index_put", "_index_put_impl")
"""Their decompositions only call them again."""
_WITH_OPAQUE_STATE = ("cudnn", "miopen", "mkldnn", "_flash_attention", "_efficient_attention", "_scaled_")
_BACKENDS = ("CPU", "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")


def is_exact(call: Call) -> bool:
    """It moves or picks values, and rounds nothing but in a cast."""
    if call.name in ("index_put", "_index_put_impl", "put", "scatter"):
        return not call.named.get("accumulate") and not call.named.get("reduce")
    return call.func.namespace in ("aten", "prims") and call.name in _EXACT


def has_opaque_state(call: Call) -> bool:
    """Its buffers are laid out for its dtype, so the kernel must not get wider ones."""
    return any(word in call.name for word in _WITH_OPAQUE_STATE)


def replaced_kernels() -> frozenset[str]:
    """The overloads of aten, as "add.Tensor", whose kernels somebody has replaced through `torch.library`."""
    entries = (entry.split("/") for entry in torch.library._impls)
    return frozenset(name for space, name, key in entries if space == "aten" and key in _BACKENDS)


def _signature(func: Any) -> list[tuple[str, str]]:
    return [(item.name, str(item.type)) for item in func._schema.arguments if not item.is_out]


@functools.cache
def _sibling(func: Any, has_out: bool) -> Any:
    """The same operator with `out=`, or else in the form that writes to nothing."""
    name = func.overloadpacket.__name__
    packet = getattr(aten, name if name.endswith("__") else name.removesuffix("_"), None)
    for other in (getattr(packet, overload) for overload in packet.overloads()) if packet else ():
        outs = [item for item in other._schema.arguments if item.is_out]
        is_wanted = bool(outs) and torch.Tag.generated not in other.tags if has_out else not other._schema.is_mutable
        if is_wanted and _signature(other) == _signature(func):
            return other
    return None


class _Arithmetic(TorchDispatchMode):
    """It avoids replaced kernels, and may round each step that depends on the inputs anew."""

    def __init__(self, inputs: list[torch.Tensor], rounding: Rounding | None, avoided: frozenset[str]) -> None:
        super().__init__()
        self._rounding, self._avoided = rounding, avoided
        # The other floats are constants and coordinates, which must not stray beyond a tensor's end.
        self._moving = weakref.WeakSet(item.untyped_storage() for item in inputs if _is_inexact(item))

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_avoided = func.namespace == "aten" and func.__name__.removesuffix(".default") in self._avoided
        result = _otherwise(func, args, kwargs) if is_avoided else func(*args, **kwargs)
        given = items_in((args, kwargs), torch.Tensor)
        if not self._rounding or func.is_view or not any(item.untyped_storage() in self._moving for item in given):
            return result
        if not func._schema.is_mutable and not is_exact(Call.of(func, args, kwargs)):
            result = mapped(self._rounding.of_step, result, torch.Tensor)
        self._moving.update(item.untyped_storage() for item in items_in(result, torch.Tensor) if _is_inexact(item))
        return result


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _otherwise(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """torch registers the kernel with `out=` apart, so it is still torch's own."""
    if not func._schema.is_mutable and (twin := _sibling(func, True)):
        device = next((item.device for item in items_in(args, torch.Tensor)), "cpu")
        shapes = func(*args, **kwargs)
        outs = [torch.empty(0, dtype=item.dtype, device=device) for item in items_in(shapes, torch.Tensor)]
        return twin(*args, **kwargs, **dict(zip(written_by(twin), outs, strict=True)))
    if func._can_decompose():
        return func.decompose(*args, **kwargs)
    return decomposition_table.get(func, func)(*args, **kwargs)


def _decomposition(call: Call) -> Callable[..., Any] | None:
    if call.name in _NOT_DECOMPOSED or hasattr(torch.ops.prims, call.name) or is_exact(call):
        return None
    return decomposition_table.get(call.func) if any(map(_is_inexact, call.tensors)) else None


def _of_each(call: Call) -> list[torch.Tensor]:
    """A foreach operator is the plain one, at each place of its lists."""
    name, results = call.name.removeprefix("_foreach_"), []
    for place in range(len(call.first_list)):
        args, kwargs = call.at([place]).arguments()
        args = [item[0] if isinstance(item, list) else item for item in args]
        if name in ("addcmul", "addcdiv"):
            kwargs["value"] = float(args.pop())
        if name == "norm":
            results.append(torch.linalg.vector_norm(args[0], args[1]))
        elif name in ("copy", "zero"):
            results.append(getattr(aten, name + "_")(*args))
        else:
            is_clamp = name in ("maximum", "minimum")  # these take numbers too
            plain = {"maximum": "clamp_min", "minimum": "clamp_max"}[name] if is_clamp else name
            results.append(getattr(aten, plain)(*args, **kwargs))
    return results


def _evaluate(call: Call, by_kernel: bool) -> dict[str, Any]:
    if call.name.endswith("dist_backward") and call.named["p"] == float("inf"):
        raise NotImplementedError("it looks for the element that equals a rounded result")
    if by_kernel or call.func.namespace != "aten":
        return call.outputs(call.run())
    if call.name in FORMULAS and not any(item.is_out for item in call.func._schema.arguments):
        return call.outputs(FORMULAS[call.name](SimpleNamespace(**call.named)))
    if call.name.startswith("_foreach_"):
        prefix = "self" if call.written else "result"
        return {f"{prefix} {place}": item for place, item in enumerate(_of_each(call))}
    written = written_by(call.func)
    if written and call.name != "copy" and (pure := _sibling(call.func, False)):
        results = _evaluate(replace(call, func=pure), by_kernel).values()
        return dict(zip(written, results, strict=False))
    if decomposition := _decomposition(call):
        return call.outputs(call.run(decomposition))
    if has_opaque_state(call):
        raise NotImplementedError(call.name)
    return call.outputs(call.run())


def expected(
    call: Call, dtype: torch.dtype | None, avoided: frozenset[str], rounding: Rounding | None, by_kernel: bool = False
) -> dict[str, Any]:
    """On contiguous copies, in `dtype` if there is one. With `rounding`, it is one draw of what that may do."""

    def copied(tensor: torch.Tensor) -> torch.Tensor:
        wide = widened(tensor.dtype, dtype) if dtype else tensor.dtype
        wide = torch.complex128 if tensor.is_complex() and dtype == torch.float64 else wide
        copy = tensor.detach().to(wide, memory_format=torch.contiguous_format, copy=True).resolve_conj()
        return rounding.of_input(copy, tensor.dtype) if rounding else copy

    wide = call if call.name == "nll_loss_forward" and not by_kernel else call.changed(copied)
    if dtype:
        wide = wide.changed(lambda item: widened(item, dtype), torch.dtype)
        if "half_to_float" in wide.named:
            wide.named["half_to_float"] = False
        if call.name == "_fused_rms_norm" and wide.named["eps"] is None:
            wide.named["eps"] = torch.finfo(widened(call.tensors[0].dtype, torch.float32)).eps
        if call.func.namespace == "aten" and call.func._overloadname == "dtype" and "out_dtype" in wide.named:
            wide = replace(wide, func=call.func.overloadpacket.default)
    if rounding and call.name.startswith("_fused_adam"):  # 1 - beta2 magnifies its rounding a thousandfold
        wide.named.update({name: rounding.of_number(wide.named[name]) for name in ("beta1", "beta2")})
    if by_kernel and not rounding:
        return _evaluate(wide, by_kernel)
    with _Arithmetic(wide.tensors, rounding, avoided):
        return _evaluate(wide, by_kernel)
