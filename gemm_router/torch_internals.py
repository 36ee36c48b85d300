"""Every private name of torch's that the core uses, with what stands in for it if it goes.

A stand-in is public, or else gives the cautious answer. Either is slower, and never wrong.
"""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from gemm_router.errors import warn_once

lost: list[str] = []


def _private(path: str, stand_in: Any) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except (AttributeError, RuntimeError):
        lost.append(f"torch.{path}")
        return stand_in


def _variable(path: str, cautious: object) -> Callable[[], Any]:
    """A call that reads it."""
    if _private(path, lost) is lost:
        return lambda: cautious
    module, _, name = path.rpartition(".")
    return functools.partial(getattr, operator.attrgetter(module)(torch), name)


def warn_of_losses() -> None:
    """Tell the user, once, why calls take longer than they should."""
    if lost:
        what = f"torch {torch.__version__} has changed {', '.join(lost)}"
        warn_once("torch", f"{what}, so each call takes longer; upgrade gemm-router")


def _autocast_kinds() -> list[str]:
    kinds = ("cpu", getattr(torch.accelerator.current_accelerator(), "type", "cpu"))
    return [k for k in kinds if torch.amp.is_autocast_available(k) and torch.is_autocast_enabled(k)]


@contextlib.contextmanager
def _autocast_off() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind in _autocast_kinds():
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


autocast_off = _private("_C._DisableAutocast", _autocast_off)
is_deterministic = _private(
    "_C._get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled
)
fp32_precision = _private(
    "_C._get_fp32_precision_getter",
    lambda owner, op: getattr(getattr(torch.backends, owner), op).fp32_precision,
)
is_profiling = _variable("autograd.profiler._is_profiler_enabled", True)
profiler_range = _private("_C._profiler._RecordFunctionFast", torch.profiler.record_function)
# Inductor's allocator skips the dispatcher, which is two thirds of `torch.empty`'s time.
empty_on_cpu = _private(
    "_C._dynamo.guards._empty_strided_cpu",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cpu"),
)


def raw_stream(kind: str) -> Callable[[int | None], int]:
    """Gives a device's current stream. The public way makes an object, 25 times as slowly."""
    found: Callable[[int | None], int] = _private(
        f"_C._{kind}_getCurrentRawStream",
        lambda index: torch.accelerator.current_stream(index).native_handle,  # type: ignore[attr-defined]
    )
    return found


_is_view = _private("Tensor._is_view", lambda _: True)
_unsafe_view = _private("ops.aten._unsafe_view", lambda t, _: t.clone())


def as_no_view(t: torch.Tensor) -> torch.Tensor:
    """An op's result. Autograd would forbid changing a view in place."""
    return _unsafe_view(t, t.shape) if _is_view(t) else t


def wrap_op(op: Any, wrap: Callable[[Any], Any]) -> None:
    """Replace what an operator calls. It changes the operator's hash, so it must come early."""
    if callable(vars(op).get("_op")):
        op._op = wrap(op._op)
    else:
        lost.append("OpOverload._op")


_storage_users = _private("_C._storage_Use_Count", None)


def is_aliased(t: torch.Tensor) -> bool:
    """Whether another tensor, an array or a file may have its memory too."""
    storage = t.untyped_storage()  # which is a user itself
    return not (_storage_users and storage.resizable()) or _storage_users(storage._cdata) > 2


# The documented way to write a tensor subclass. These have no stand-in.
def as_subclass(cls: type, t: torch.Tensor) -> Any:
    """A tensor of that class with `t`'s memory."""
    return torch.Tensor._make_subclass(cls, t)


def make_wrapper(cls: type, like: torch.Tensor, device: torch.device) -> Any:
    """A tensor of that class with no memory, and never an inference tensor, which views forbid."""
    form = {"strides": like.stride(), "dtype": like.dtype, "device": device}
    with torch.inference_mode(False):
        return torch.Tensor._make_wrapper_subclass(cls, like.shape, **form)  # type: ignore[arg-type]


def subclasses_off() -> Any:
    """A context in which `__torch_function__` is not asked."""
    return torch._C.DisableTorchFunctionSubclass()


def tree_map(change: Callable[[Any], Any], tree: Any) -> Any:
    """`change` on every leaf of an operator's arguments or results."""
    return torch.fx.node.map_aggregate(tree, change)


def written_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """What an operator writes into."""
    written: list[Any] = []
    for at, formal in enumerate(op._schema.arguments):
        if formal.alias_info and formal.alias_info.is_write:
            tree_map(written.append, args[at] if at < len(args) else kwargs.get(formal.name))
    return written


_skip_autograd = _private("_C._AutoDispatchBelowAutograd", None)


def below_autograd(op: Callable[..., Any], *arguments: Any) -> Any:
    """Call an op from its own autograd kernel."""
    if _skip_autograd:
        with _skip_autograd():
            return op(*arguments)
    with torch.inference_mode():
        result = op(*arguments)
    return result if result is None else result.clone()  # into a tensor that autograd can use


# What may be watching torch's operations, and would not see a raw pointer's work.
compiling = torch.compiler.is_dynamo_compiling
_dispatch_modes = _private("_C._len_torch_dispatch_stack", lambda: 1)
_function_mode = _private(
    "_C._is_torch_function_mode_enabled", lambda: torch.overrides.has_torch_function((None,))
)
_tracing = _private("_C._is_tracing", torch.jit.is_tracing)  # type: ignore[attr-defined]
_transforms = _private("_C._are_functorch_transforms_active", None)
is_autocasting = _private("_C._is_any_autocast_enabled", _autocast_kinds)
_dual_level = _variable("autograd.forward_ad._current_level", 0)


def exporting() -> bool:
    """Whether `torch.export` is tracing."""
    return torch.compiler.is_exporting()


# Traced by torch 2.11, that is true under `torch.compile` too, so the tracer must call it instead.
# The public `assume_constant_result` sets this, but takes seconds to import.
exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def intercepted() -> bool:
    """Whether a call must go through the op."""
    return bool(
        compiling()
        or _dispatch_modes()
        or _function_mode()
        or _tracing()
        or not _transforms
        or _transforms()
        or is_autocasting()
        or _dual_level() >= 0
    )


# The same for the fast path, as what each reads when nothing watches. Profiling is left to Python.
# The rest would cost it more than its guards do, which see them in the dispatch keys.
UNWATCHED = (
    (_dispatch_modes, 0),
    (_function_mode, False),
    (_dual_level, -1),
    (is_profiling, False),
)


def is_transformed(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether `torch.func` or forward-mode AD is following any of them."""
    if _transforms() if _transforms else any(torch.func.debug_unwrap(t) is not t for t in tensors):
        return True
    duals = map(torch.autograd.forward_ad.unpack_dual, tensors if _dual_level() >= 0 else ())
    return any(dual.tangent is not None for dual in duals)


_TensorGuards = _private("_C._dynamo.guards.TensorGuards", None)
_trace = _private("_C._create_function_from_trace", None)  # `torch.jit.trace` would warn


def _guard(*tensors: torch.Tensor) -> Any:
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    return _TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def _guards_notice_everything() -> bool:
    """Whether a guard refuses all that the fast path leaves to it. It needs a thread of its own."""
    pairs = torch.zeros(2, 2, dtype=torch.complex64, device="cpu")
    x, fits = pairs.imag, _guard(pairs.imag)
    others = [x[:1], x.T, x.view(torch.int32), pairs.conj().imag, pairs.to("meta").imag]
    others += [x.detach().requires_grad_(), torch.nn.Parameter(x, requires_grad=False)]
    accepts, wrongly = fits(x), [fits(other) for other in others]

    def watched(t: torch.Tensor) -> torch.Tensor:
        wrongly.append(fits(x))
        return t

    _trace("probe", watched, (x,), lambda _: "", False, False)
    torch.func.functionalize(watched)(x)
    torch.set_autocast_enabled("cpu", True)
    return accepts is True and not any(wrongly) and not fits(x)


@functools.cache
def _guards_work() -> bool:
    """Probed in a new thread, which has none of the caller's modes, tracers and transforms."""
    found = []

    def probe() -> None:
        with contextlib.suppress(Exception):
            found.append(_guards_notice_everything())

    with contextlib.suppress(RuntimeError):  # there may be no thread to be had
        (thread := threading.Thread(target=probe)).start()
        thread.join()
    if _TensorGuards and _trace and found != [True]:
        lost.append("what TensorGuards compares")
        warn_of_losses()
    return found == [True]


def tensor_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool] | None:
    """Tells whether other tensors are like these, under the same dispatch keys as now.

    It is None where torch's guards cannot be trusted, and for a tensor that is given twice.
    """
    fits = _guards_work() and _guard(*tensors)
    return fits if fits and fits(*tensors) else None
