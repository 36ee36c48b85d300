"""The one path of products and passes to their first use: trial, build, check, or fallback."""

from collections.abc import Callable
from typing import TypeVar

from gemm_router.check.verify import Mismatch
from gemm_router.device import runtime
from gemm_router.errors import Unsupported, raise_if_out_of_memory, summary
from gemm_router.routing.choices import Choice
from gemm_router.routing.trust import history
from gemm_router.routing.trust.fallbacks import pass_over, set_aside
from gemm_router.routing.trust.permission import may_run
from gemm_router.settings import Settings

T = TypeVar("T")


def blame(choice: Choice, stage: str, error: Exception) -> None:
    """Set it aside, unless memory ran out or the backend only lacks such a pass."""
    raise_if_out_of_memory(error)
    if not (choice.is_pass and isinstance(error, Unsupported)):
        detail = str(error) if isinstance(error, Mismatch) else summary(error)
        set_aside(choice, f"{stage} ({detail})")


def make_ready(
    choice: Choice, settings: Settings, build: Callable[[], T], check: Callable[[T], object]
) -> T | None:
    """What `build` gives, once it can be trusted. Or None, and the user has been told why."""
    permission = may_run(choice, settings, holds_trial=True)
    if not permission.granted:
        pass_over(choice, permission.reason, permission.faulty)
        return None
    checks = settings.verify and runtime(choice.problem.device.type).holds_values
    stage = "failed to build"
    try:
        built = build()
        if checks and not history.is_checked(choice):
            stage = "failed its check"
            check(built)
    except Exception as error:
        blame(choice, stage, error)
        return None
    history.record_success(choice, checks)
    return built
