"""Lets a release of an engine that was never tested be tried, and says what it lacks."""

import logging
import pkgutil
from collections.abc import Iterable, Sequence

from gemm_router_serving import NAME


def _lacking(hooks: Iterable[str]) -> str | None:
    for hook in hooks:
        try:
            pkgutil.resolve_name(hook)
        except ImportError as error:  # which names what the module could not import
            return f"a hook ({error})"
        except AttributeError:
            return f"the hook {hook.replace(':', '.')}"
    return None


def require_hooks(engine: str, version: str, series: Sequence[str], hooks: Iterable[str]) -> None:
    """Unless `version` is in one of the tested `series`, each `module:name` must exist."""
    if version.startswith(tuple(f"{one}." for one in series)):
        return
    tested = f"--quantization {NAME} was tested with {engine} {' and '.join(series)}"
    if lacking := _lacking(hooks):
        raise RuntimeError(
            f"{tested}, and {version} lacks {lacking}; install one of those releases, "
            "or leave the option out"
        )
    logging.getLogger(__name__).warning("%s; trying %s", tested, version)
