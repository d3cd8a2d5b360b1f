# shellcheck shell=bash disable=SC2034
# Where this checkout's cluster lives, for the scripts that run on the host.

# shellcheck source=hack/lib/cache.sh
source "$(dirname "${BASH_SOURCE[0]}")/cache.sh"

# What a person uses: run, kubeconfig, logs and weights.
CLUSTER=$ROOT/build/cluster

# What the nodes write. It is outside the checkout, so a cluster can be found and stopped after `git clean`.
state_folder() { echo "$CACHE/clusters/$(digest "$ROOT")"; }

# is_running STATE: the cluster's processes hold a lock, which neither a crash nor a reboot can leave behind.
is_running() { [[ -e $1/running ]] && ! flock --nonblock --shared "$1/running" true; }

as_root() {
  if ((EUID == 0)); then
    "$@"
  else
    sudo --preserve-env=http_proxy,https_proxy,no_proxy,HTTP_PROXY,HTTPS_PROXY,NO_PROXY "$@"
  fi
}

# sandbox [OPTION...] -- COMMAND...
sandbox() {
  local toolbox
  toolbox=$("$ROOT/hack/cluster/debian" toolbox)
  as_root "$ROOT/hack/cluster/root/sandbox" "$toolbox" "$@"
}

# image_reference ENTRY: the name and tag of the image that hack/cluster/image keeps there.
image_reference() { echo "localhost/rollout-fleet/$(basename "${1%/*}"):${1##*/}"; }

# load_image ENTRY: imports that image on every node of this checkout's cluster.
load_image() {
  local state
  state=$(state_folder)
  say "Loading $(image_reference "$1")"
  sandbox --offline --mount "$state" /state --read-only "$1/oci" /oci \
    -- /hack/cluster/inside/load-image "$(<"$state/nodes")"
}

# Until its first process runs, a starting cluster looks like a crashed one. So starts and stops take turns.
lock_clusters() {
  mkdir -p "$CACHE/clusters"
  exec 7<"$CACHE/clusters"
  flock --nonblock 7 || { say "Waiting for another cluster to start or stop" && flock 7; }
}

unlock_clusters() { exec 7<&-; }

# Removes this checkout's cluster, and what is left of any that crashed.
stop_clusters() {
  local each
  for each in "$CACHE"/clusters/*; do
    [[ -d $each ]] || continue
    if [[ $each == "$(state_folder)" ]] || ! is_running "$each"; then as_root "$ROOT/hack/cluster/root/stop" "$each"; fi
  done
}
