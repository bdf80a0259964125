#!/usr/bin/env bash
# Runs the tests that reach every kernel under compute-sanitizer. Arguments choose its tools.
set -euo pipefail
cd "$(dirname "$0")/.."

# Each buffer gets an allocation of its own; inside XLA's pool an overrun would go unseen.
export XLA_PYTHON_CLIENT_ALLOCATOR=platform TENFERRO_REQUIRE_GPU=1
[ $# -gt 0 ] || set -- memcheck racecheck
for tool in "$@"; do
  chosen=
  # Racecheck crashes cuBLAS's kernel for this product, even in a program with none of our code.
  if [ "$tool" = racecheck ]; then chosen='not (padded_chunks and complex64)'; fi
  # When it follows child processes too, the sanitizer sometimes hangs or dies.
  compute-sanitizer --tool "$tool" --target-processes application-only --error-exitcode 1 \
    --kernel-name kns=tenferro --report-api-errors no \
    "${PYTHON:-python3}" -m pytest -q -m sanitize -k "$chosen"
done
