# shellcheck shell=bash
# Messages shared by the scripts in this folder.

say() {
    echo "tests/ndif: $*" >&2
}

# As with env and timeout, 125 tells a failure of the harness from one of the command.
die() {
    say "$@"
    exit 125
}
