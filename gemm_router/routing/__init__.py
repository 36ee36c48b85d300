"""From a call to a kernel. Each part imports only from those before it, as import-linter checks.

- `lru`, `counters`: a bounded map; the counts for `gr.stats`, and the log.
- `key`, `call/`: a call as a cache key, validated, and as a `Problem`.
- `choices`: what one backend offers for a problem.
- `trust/`: `may_run`, which says whether a tactic or a pass may run, and the trials behind it.
- `ranking/`: `rank`, which orders the tactics for `route`, `explain`, `pack` and the tuner.
- `plan/`: `make_ready`, which tries, builds and checks a tactic or a pass, or falls back.
- `autotune/`: timing tactics and layouts.
- `planner`: a cache miss.
- `dispatch/`: the cache, and a hit.
"""
