#!/usr/bin/env bash
# Installs the committed tree from a clone, a git URL, the sdist and a wheel, into a new
# environment, and runs the demo from another folder after each.
set -euo pipefail
repository=$(git rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

git clone -q "$repository" "$work/clone"
"${PYTHON:-python3}" -m venv "$work/venv"
python=$work/venv/bin/python
"$python" -m pip install -q build "$(grep '^torch==' "$work/clone/requirements-dev.txt")"
"$python" -m build --sdist --outdir "$work/dist" "$work/clone" >/dev/null
"$python" -m pip wheel -q --no-deps --wheel-dir "$work/dist" "$work/clone"

mkdir "$work/elsewhere"
cd "$work/elsewhere"
for source in "$work"/dist/*.whl "$work"/dist/*.tar.gz "$work/clone" "git+file://$work/clone"; do
  echo "== pip install $source"
  "$python" -m pip install -q --no-cache-dir "$source"
  "$python" -m softleap info
  "$python" -m softleap demo
  "$python" -m pip uninstall -q -y softleap
done
