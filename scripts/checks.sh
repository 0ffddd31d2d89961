# shellcheck shell=bash
# Sourced by .ci/run and scripts/test-all, after common.sh: builds of the tarball with other options.
# shellcheck disable=SC2154 # common.sh sets them
cd "$source_dir" || exit 1
work=$(mktemp -d)
meanwhile= # a process group that is working there
trap 'kill -- "-$meanwhile" 2>/dev/null && wait; chmod -R u+w "$work" && rm -rf "$work"' EXIT

step() {
    printf '\n== %s (at %d:%02d)\n' "$*" $((SECONDS / 60)) $((SECONDS % 60))
}

# All at once, because two jobs cannot run apt-get together.
need_every_package() {
    need_compiler libcheck:check libjansson:libjansson-dev libjemalloc:libjemalloc-dev \
        libnuma:libnuma-dev c++:g++ valgrind:valgrind mandoc:mandoc cmake:cmake clang:clang git:git \
        clang-format:clang-format clang-tidy:clang-tidy shellcheck:shellcheck \
        abidiff:abigail-tools readelf:binutils
    need_python_headers
    need_cuda
}

make_tarball() {
    configure_build
    build dist
    tarball=$work/release.tar.gz
    cp "$build_dir/pinpool-$(configured VERSION).tar.gz" "$tarball"
}

# Usage: unpack NAME  Enters a fresh copy of the release tarball.
unpack() {
    mkdir "$work/$1"
    cd "$work/$1" || exit 1
    tar -xzf "$tarball" --strip-components=1
}

# Usage: build_variant NAME TARGETS [CONFIGURE_OPTION]...  The options win over the variant's own.
build_variant() (
    sanitizing="-O1 -g -fno-omit-frame-pointer -fno-sanitize-recover=all"
    case $1 in
    cuda-12.0)
        need_cuda_version 12.0
        options=(CC=gcc --with-cuda="$cuda_home" --without-libnuma --without-jansson)
        ;;
    clang) options=(CC=clang CFLAGS="-O2 -gdwarf-4") ;; # Valgrind cannot read clang's DWARF 5
    asan) options=(CC=gcc --enable-assertions CFLAGS="$sanitizing -fsanitize=address,undefined") ;;
    tsan) options=(CC=gcc --enable-assertions CFLAGS="$sanitizing -fsanitize=thread") ;;
    esac
    unpack "$1"
    quietly ./configure --enable-tests=require --enable-werror --disable-dependency-tracking \
        "${options[@]}" "${@:3}"
    # shellcheck disable=SC2086 # a list
    quietly make -j"$(nproc)" sim $2
)

# Usage: test_variant NAME [VARIABLE=VALUE]...
test_variant() (
    cd "$work/$1" || exit 1
    export TSAN_OPTIONS=halt_on_error=1:atexit_sleep_ms=0
    quietly make -j"$(nproc)" check-TESTS TEST_SUITE_LOG="$work/$1.log" VERBOSE=1 "${@:2}"
    summarize "$work/$1.log" | sed "s/^/$1: /"
)
