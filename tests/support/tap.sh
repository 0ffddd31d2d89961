# shellcheck shell=bash
# Sourced by the script tests. Each test is a function, which stops at its first failing command.
script=$(readlink -f "$0")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch" || exit 1
unset PINPOOL_CONF MAKEFLAGS MAKELEVEL
count=0

# Usage: check FUNCTION
check() {
    count=$((count + 1))
    (
        exec {BASH_XTRACEFD}>&2 # keeps the trace out of the files that a test reads
        set -exo pipefail
        "$1"
    ) >"$scratch/trace" 2>&1 </dev/null
    case $? in
    0) echo "ok $count - $1" ;;
    77) echo "ok $count - $1 # SKIP $(cat "$scratch/reason")" ;;
    *)
        echo "not ok $count - $1"
        tail -n 30 "$scratch/trace" | sed 's/^/# /'
        ;;
    esac
}

# The tests are the file's functions whose names have four words or more, so none can be forgotten.
run_all() {
    while read -r name; do
        check "$name"
    done < <(grep -oE '^([a-z0-9]+_){3,}[a-z0-9]+\(\)' "$script" | tr -d '()')
    echo "1..$count"
}

skip() {
    echo "$*" >"$scratch/reason"
    exit 77
}

needs() {
    command -v "$1" >/dev/null || skip "needs $1"
}

needs_simulator() {
    [ "$ON" = sim ] || skip "needs the simulator"
}

needs_gpu() {
    [ "$ON" = gpu ] || skip "needs a GPU"
}

needs_plain_build() {
    [[ $CFLAGS != *-fsanitize* ]] || skip "needs a build without sanitizers"
}

# Runs a program on the runtime under test.
on_runtime() {
    "$SOURCE_DIR/tests/run" "$@"
}

# Usage: make_into PREFIX TARGET [VARIABLE=VALUE]...
make_into() {
    "$MAKE" -s -C "$BUILD_DIR" prefix="$1" exec_prefix="$1" bindir="$1/bin" libdir="$1/lib" \
        includedir="$1/include" pkgconfigdir="$1/lib/pkgconfig" mandir="$1/share/man" \
        DESTDIR= "${@:2}"
}

# Usage: compile COMPILER ARGUMENT...
compile() {
    needs pkg-config
    needs_plain_build
    # shellcheck disable=SC2046,SC2086 # lists
    "$@" -o program $(pkg-config --cflags --libs ${package:-pinpool})
}

# Usage: exits STATUS COMMAND...  Leaves the command's output in the files out and err.
exits() {
    local status=0
    "${@:2}" >out 2>err || status=$?
    cat out err
    [ "$status" = "$1" ]
}

# Usage: lacks PATTERN FILE  ("! grep" would not stop a test.)
lacks() {
    local status=0
    grep -E -e "$1" "$2" || status=$?
    [ "$status" = 1 ] # 2 is a missing file or a bad pattern
}

# Usage: json_holds EXPRESSION  The expression is Python's, about the result r in the file out.
json_holds() {
    needs python3
    python3 -c "import json; r = json.load(open('out', encoding='utf-8')); assert ($1), r"
}
