# shellcheck shell=bash
# Building programs against the library in the build folder, and reading the pages' examples.
mapfile -t cuda < <("$SOURCE_DIR/scripts/find-cuda" "$CUDA_ROOT")
includes=(-I"$SOURCE_DIR/include")
# Naming /usr/include would upset the compiler's own search order.
[ "${cuda[0]}" = /usr/include ] || includes+=(-isystem "${cuda[0]}")
library=(-L"$BUILD_DIR/.libs" -lpinpool -Xlinker -rpath="$BUILD_DIR/.libs:${cuda[1]}")

# Usage: build COMPILER ARGUMENT...
build() {
    needs "$1"
    needs_plain_build
    "$@" -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Werror -pthread "${includes[@]}" \
        "${library[@]}" -L"${cuda[1]}" -lcudart -ldl
}

# Usage: build_with_nvcc ARGUMENT...  The program has a static runtime of its own.
build_with_nvcc() {
    needs "$CUDA_ROOT/bin/nvcc"
    needs c++
    needs_plain_build
    [ "$ON" = sim ] || set -- -arch=native "$@"
    "$CUDA_ROOT/bin/nvcc" -std=c++17 "$@" -I"$SOURCE_DIR/include" "${library[@]}"
}

# Usage: blocks_of LANGUAGE PAGE
blocks_of() {
    awk -v fence='```'"$1" '/^```/ { inside = $0 == fence; next } inside' "$SOURCE_DIR/docs/$2"
}
