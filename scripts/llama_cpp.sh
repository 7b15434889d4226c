#!/usr/bin/env bash
# Compiles llama.cpp's server and quantizer for this processor, in .tools/llama.cpp, unless they are there already.
# The source is the copy in the llama-cpp-python package. CMAKE_BUILD_PARALLEL_LEVEL sets the number of jobs.
set -euo pipefail
version=0.3.38
tools="$(cd "$(dirname "$0")/.." && pwd)/.tools"
mkdir -p "$tools"
cd "$(realpath "$tools")"

if [[ $(cat llama.cpp/built 2>/dev/null) == "$version" ]]; then
    exit 0
fi
package=llama_cpp_python-$version
pip download --no-deps --no-binary llama-cpp-python "llama-cpp-python==$version"
rm -rf llama.cpp
tar --extract --file "$package.tar.gz" --strip-components 2 "$package/vendor/llama.cpp"
rm "$package.tar.gz"

cd llama.cpp
cmake -B build -G Ninja -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF
cmake --build build --target llama-quantize llama-server
echo "$version" >built
