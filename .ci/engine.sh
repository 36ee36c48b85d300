#!/usr/bin/env bash
# engine.sh NAME FOLDER: sets up an environment for `make test-vllm` or `make test-sglang`.
# It shares torch and this package with $PYTHON's, and adds the engine's own wheel. That wheel's
# requirements name several GB of CUDA, so only what the tests import is installed.
set -euo pipefail
cd "$(dirname "$0")/.."

lists=tests/plugins/$1 venv=$2 base=${PYTHON:-.venv/bin/python}
site() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
install() { "$venv/bin/python" -m pip install -q --no-compile --no-warn-conflicts "$@"; }

"$base" -m venv --clear --without-pip "$venv"
echo "import site; site.addsitedir('$(site "$base")')" >"$(site "$venv/bin/python")/rest.pth"
install -r "$lists/requirements.txt"
install --no-deps --only-binary :all: -r "$lists/engine.txt"
# The series before is put first on the path when its turn comes.
if [ -f "$lists/previous.txt" ]; then
  install --no-deps --only-binary :all: --target "$venv/previous" -r "$lists/previous.txt"
fi
