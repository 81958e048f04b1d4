# shellcheck shell=bash
# Functions that install whatever is missing to build, test or lint scrollgate on Debian 12, Ubuntu 24.04 or a later
# release. Each prints what it installs. Source this file from the root of the repository.
#
# System packages come from apt, through sudo unless you are root. Everything else goes into the cache directory.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/scrollgate
# Debian installs nginx and PgBouncer in /usr/sbin, which only root has on its path.
PATH=$cache/rust/bin:$cache/firefox/bin:$cache/kubernetes/bin:$cache/seaweedfs/bin:$PATH:/usr/sbin

# Takes pairs of a package and a command that succeeds if the package is not needed, and installs the others.
install_packages() {
  local missing=() sudo=()
  while (($#)); do
    eval "$2" &>/dev/null || missing+=("$1")
    shift 2
  done
  ((${#missing[@]})) || return 0
  if ! command -v apt-get >/dev/null; then
    echo "This system has no apt. Install the equivalents of these Debian packages: ${missing[*]}" >&2
    return 1
  fi
  echo "Installing with apt: ${missing[*]}" >&2
  ((EUID == 0)) || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# Runs the command in $3... unless it has already succeeded for the directory $1. $2 describes what it installs, and a
# changed description installs again.
install_once() {
  local directory=$1 description=$2
  [[ $(cat "$directory/.installed" 2>/dev/null) != "$description" ]] || return 0
  echo "Installing into $directory: $description" >&2
  "${@:3}"
  echo "$description" >"$directory/.installed"
}

# Installs the Python requirements $2... into the virtual environment $1 in the cache.
install_python() {
  local venv=$cache/$1
  install_packages python3-venv 'python3 -c "import ensurepip"'
  [[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
  install_once "$venv" "${*:2}" "$venv/bin/pip" install --quiet --disable-pip-version-check "${@:2}"
}

# Installs the conda-forge packages $2... into the directory $1.
install_conda() {
  install_python conda 'py-rattler~=0.30'
  install_once "$1" "${*:2}" "$cache/conda/bin/python" scripts/conda_install.py "$@"
}

# A C toolchain for librdkafka, and the version of Rust that Cargo.toml asks for.
set_up_build() {
  install_packages \
    build-essential 'command -v cc && command -v c++ && command -v make' \
    pkg-config 'command -v pkg-config' \
    libssl-dev 'pkg-config --exists openssl' \
    zlib1g-dev 'pkg-config --exists zlib' \
    ca-certificates 'test -s /etc/ssl/certs/ca-certificates.crt' \
    curl 'command -v curl'
  local needed installed
  needed=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
  installed=$(cargo --version 2>/dev/null | cut -d ' ' -f 2) || true
  # An older Rust is left as it is, because other projects on this machine may depend on it.
  printf '%s\n' "$needed" "$installed" | sort --check=quiet --version-sort || install_conda "$cache/rust" "rust $needed.*"
  hash -r
}

# The servers and clients that the tests run. deploy/kafka/cluster downloads Kafka when it first starts.
set_up_tests() {
  set_up_build
  install_packages \
    default-jre-headless 'command -v java' \
    maven 'command -v mvn' \
    postgresql 'ls /usr/lib/postgresql/*/bin/initdb || command -v initdb' \
    pgbouncer 'command -v pgbouncer' \
    chromium-driver 'command -v chromedriver' \
    nginx-light 'command -v nginx' \
    prometheus 'command -v promtool' \
    npm 'command -v npm' \
    openssl 'command -v openssl' \
    jq 'command -v jq' \
    sqlite3 'command -v sqlite3'
  # Ubuntu has Firefox only as a snap, which cannot read the profiles that geckodriver creates.
  if grep -qx ID=debian /etc/os-release; then
    install_packages firefox-esr 'command -v firefox'
    install_conda "$cache/firefox" geckodriver
  else
    install_conda "$cache/firefox" geckodriver firefox
  fi
  hash helm kubectl kube-apiserver etcd 2>/dev/null ||
    install_conda "$cache/kubernetes" kubernetes-helm kubernetes-client kubernetes-server etcd
  install_conda "$cache/seaweedfs" 'seaweedfs 4.*'

  # The oldest and the newest PostgreSQL that the source supports. Under root the servers run as another user, who
  # cannot read root's cache.
  local servers=$cache
  ((EUID != 0)) || servers=/var/cache/scrollgate
  install_conda "$servers/postgres-oldest" 'postgresql 14.*'
  install_conda "$servers/postgres-newest" 'postgresql 18.*'
  export TEST_POSTGRES_OLDEST=$servers/postgres-oldest/bin TEST_POSTGRES_NEWEST=$servers/postgres-newest/bin

  local requirements debezium
  mapfile -t requirements < <(cat docs/consumers/requirements.txt tests/requirements.txt)
  install_python venv "${requirements[@]}"
  PATH=$cache/venv/bin:$PATH
  install_once node_modules "package-lock.json $(cksum <package-lock.json)" npm ci --no-audit --no-fund --loglevel error
  install_once clients/typescript/dist "the TypeScript client $(cat clients/typescript/{*.json,src/*} | cksum)" \
    npm run prepare --silent --prefix clients/typescript

  export TEST_DEBEZIUM=$cache/debezium
  debezium=tests/fixtures/debezium/pom.xml
  install_once "$TEST_DEBEZIUM" "Debezium, from pom.xml $(cksum <$debezium)" \
    mvn -q -B -f $debezium dependency:copy-dependencies -DoutputDirectory="$TEST_DEBEZIUM"
}

# The first release's binary, for the tests of upgrades and rollbacks. Call set_up_tests first.
set_up_first_release() {
  local commit=1003d9954180ca70d4270783a4f5ff3e465b28ba
  export TEST_FIRST_RELEASE=$cache/first-release/scrollgate
  install_once "$cache/first-release" "the first release, built from commit $commit" \
    scripts/build-first-release $commit "$TEST_FIRST_RELEASE"
}

# The linters and type checkers. Those for JavaScript come with the tests' packages.
set_up_linters() {
  set_up_tests
  install_packages shellcheck 'command -v shellcheck'
  { cargo clippy --version && cargo fmt --version; } &>/dev/null || rustup component add clippy rustfmt
  local requirements
  mapfile -t requirements < <(cat docs/consumers/requirements.txt tests/requirements.txt)
  install_python linters ruff mypy 'py-rattler~=0.30' "${requirements[@]}"
}
