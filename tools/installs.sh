#!/usr/bin/env bash
# Installs the last commit as a wheel and from a git URL, each into a fresh environment outside the clone,
# and runs the README's example there.
set -euo pipefail
python=${1:-python3}
root=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
commit=$(git -C "$root" rev-parse HEAD)
cd "$(mktemp -d)"
trap 'rm -rf "$PWD"' EXIT

mkdir source
git -C "$root" archive "$commit" | tar -x -C source
sed -n '/^```python$/,/^```$/{/^```/!p;}' source/README.md > example.py
sed -n '/^```output$/,/^```$/{/^```/!p;}' source/README.md > expected.txt
"$python" -m pip wheel -q --no-deps ./source
rm -r source

for package in emzoo-*.whl "git+file://$root@$commit"; do
    "$python" -m venv --clear env
    env/bin/python -m pip install -q --no-compile -c "$root/constraints.txt" "$package"
    env/bin/python example.py | diff expected.txt -
    env/bin/emzoo fit gaussian faithful -k 2 > /dev/null
    echo "$package installs, and runs the example."
done
