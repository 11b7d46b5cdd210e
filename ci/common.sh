# shellcheck shell=bash
# What the scripts in this folder share. Sourcing it moves to the top of the checkout.
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

cache=${XPSHM_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/xpshm}
target=${CARGO_TARGET_DIR:-$PWD/target}
PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
export cache target

heading() {
    printf '\n== %s\n' "$*" >&2
}

fail() {
    echo "$0: $*" >&2
    exit 1
}
