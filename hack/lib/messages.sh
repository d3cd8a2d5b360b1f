# shellcheck shell=bash
# Progress and errors go to stderr, because many scripts here answer with a path on stdout.

say() { printf '==> %s\n' "$*" >&2; }

die() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}
