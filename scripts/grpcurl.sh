#!/usr/bin/env bash
# Puts grpcurl, which the tests drive, in .tools/bin, unless it is there or on PATH already.
set -euo pipefail
tools="$(cd "$(dirname "$0")/.." && pwd)/.tools"
version=1.9.3

if command -v grpcurl >/dev/null || [[ -x $tools/bin/grpcurl ]]; then
    exit 0
fi
mkdir -p "$tools/bin"

for conda in micromamba mamba conda; do
    if command -v $conda >/dev/null &&
        $conda create --yes --quiet --prefix "$tools/conda" --override-channels --channel conda-forge grpcurl; then
        ln -sf ../conda/bin/grpcurl "$tools/bin/grpcurl"
        exit 0
    fi
done
if command -v go >/dev/null && GOBIN="$tools/bin" go install "github.com/fullstorydev/grpcurl/cmd/grpcurl@v$version"; then
    exit 0
fi

cat >&2 <<END
grpcurl is not on PATH, and none of micromamba, mamba, conda and go could install it.
Get it with \`brew install grpcurl\`, or unpack a release from https://github.com/fullstorydev/grpcurl/releases
into $tools/bin.
END
if [[ ${CI:-} == true ]]; then
    echo "With CI=true the tests that drive it must run." >&2
    exit 1
fi
echo "The tests that drive it will be skipped." >&2
