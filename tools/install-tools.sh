#!/usr/bin/env bash
# Installs the programs that the tests use and that are not on PATH yet: Debian's packages with
# apt-get (as root), and conda-forge's with micromamba and npm's with npm, into .tools/.
#
#   tools/install-tools.sh test|e2e|all
set -euo pipefail

prefix=$(cd "$(dirname "$0")/.." && pwd)/.tools
PATH=$prefix/bin:$PATH:/usr/sbin:/sbin

# Each entry is PROGRAM:PACKAGE. A name that no program has forces the install.
debian=(ffmpeg:ffmpeg promtool:prometheus)
conda=()
npm=()
# Helm 3 may be there, but lacks options that the tests use.
[[ $(helm version --short 2>/dev/null) == v[4-9]* ]] || conda+=(helm-4:kubernetes-helm=4)
add_test() {
  conda+=(weed:seaweedfs=4 npm:nodejs=22)
  npm+=(azurite-blob:azurite@3)
}
add_e2e() {
  debian+=(buildah:buildah catatonit:catatonit conntrack:conntrack containerd:containerd
    /usr/lib/cni/bridge:containernetworking-plugins git:git ip:iproute2 iptables:iptables
    mmdebstrap:mmdebstrap openssl:openssl runc:runc)
  conda+=(coredns:coredns etcd:etcd kube-apiserver:kubernetes-server=1.34
    kube-apiserver:kubernetes-client=1.34 kubectl:kubernetes-client=1.34
    kubelet:kubernetes-node=1.34)
  # Debian builds Prometheus without Kubernetes discovery.
  grep -qs discovery/kubernetes "$(command -v prometheus)" || conda+=(prometheus-full:prometheus)
}
case ${1:-} in
  test) add_test ;;
  e2e) add_e2e ;;
  all) add_test && add_e2e ;;
  *) echo "usage: $0 test|e2e|all" >&2 && exit 2 ;;
esac

missing() {
  for entry in "$@"; do
    command -v "${entry%%:*}" >/dev/null || echo "${entry#*:}"
  done | sort -u
}
status=0

mapfile -t packages < <(missing "${debian[@]}")
if ((${#packages[@]})); then
  if ((EUID == 0)) && command -v apt-get >/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}"
  else
    echo "Install these Debian packages, or your system's equivalents: ${packages[*]}" >&2
    status=1
  fi
fi

mapfile -t packages < <(missing "${conda[@]}")
if ((${#packages[@]})); then
  if command -v micromamba >/dev/null; then
    [[ -d $prefix/conda-meta ]] && verb=install || verb=create
    micromamba $verb --yes --quiet --prefix "$prefix" --channel conda-forge "${packages[@]}"
  else
    echo "Install micromamba and run this again, or put the programs of these conda-forge" \
      "packages on PATH: ${packages[*]}" >&2
    status=1
  fi
fi

mapfile -t packages < <(missing "${npm[@]}")
if ((${#packages[@]})); then
  if command -v npm >/dev/null; then
    # micromamba refuses to create its environment in a folder that holds other files.
    mkdir -p "$prefix/conda-meta" && touch "$prefix/conda-meta/history"
    npm install --global --prefix "$prefix" --ignore-scripts --no-audit --no-fund \
      --loglevel=error "${packages[@]}"
  else
    echo "Install Node.js and run this again, for these npm packages: ${packages[*]}" >&2
    status=1
  fi
fi
exit $status
