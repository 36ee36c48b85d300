"""`gemm-router explain`."""

from collections import defaultdict

from gemm_router.cli import models
from gemm_router.cli.fallbacks import slow_fallback
from gemm_router.cli.options import (
    Backends,
    DeviceName,
    Ep,
    Json,
    Layer,
    ModelName,
    Size,
    Tp,
    layer_options,
)
from gemm_router.cli.output import print_json, print_table, print_text
from gemm_router.cli.request import Request, split_sizes
from gemm_router.device import probe
from gemm_router.errors import NoBackendError
from gemm_router.ops.explain import Explanation, explain_call


def _require_backend(found: Explanation) -> None:
    if found.backend is None:
        passed_over = {ranked.backend: ranked.note for ranked in found.ranking}
        raise NoBackendError(str(found.problem), passed_over | found.rejected | found.excluded)


def _explain_model(model: models.Model, tables: dict[int, list[models.Row]], json: bool) -> None:
    every, sizes = [], []
    for tokens, rows in tables.items():
        layers, lines, notes = [], [], defaultdict(list)
        for row in rows:
            device = row.request.device
            every.append(found := explain_call(row.request.call(row.plain), device))
            if fallback := slow_fallback(row.request, row.plain):
                notes[fallback].append(row.name)
            kernel = {"backend": found.backend, "tactic": found.tactic, "fallback": fallback}
            layers.append(row.fields() | kernel)
            lines.append((*row.cells(), found.backend or "none", found.tactic or ""))
        sizes.append({"tokens": tokens, "layers": layers})
        if not json:
            headers = (*models.HEADERS, "Backend", "Tactic")
            print_table(f"{model} on {device}, M={tokens}", headers, lines, folds=False)
            for note, names in notes.items():
                print_text(f"Slow: {', '.join(names)}: {note}")
    if json:
        print_json({"model": model.name, "device": str(device), "sizes": sizes})
    for found in every:
        _require_backend(found)


@layer_options()
def command(
    sizes: Size = None,
    *,
    layer: Layer,
    model: ModelName = None,
    tp: Tp = None,
    ep: Ep = None,
    backend: Backends = None,
    device: DeviceName = None,
    json: Json = False,
) -> None:
    """Show which backend would run a product, why, which come next, and which could not."""
    if named := models.named(model, tp, ep):
        _explain_model(named, models.tables(named, sizes, layer, backend, probe(device)), json)
        return
    request = Request.read(split_sizes(sizes or ()), layer, backend, probe(device))
    found = explain_call(request.call(layer.plain), request.device)
    if json:
        ranking = [ranked._asdict() for ranked in found.ranking]
        print_json(vars(found) | {"problem": str(found.problem), "ranking": ranking})
    elif found.backend:
        print_text(str(found))
    _require_backend(found)
