# shellcheck shell=bash disable=SC2034
# Installing and building, for ./dev and the scripts beside this one. All progress goes to stderr.

ROOT=$(dirname "$(dirname "$(realpath "${BASH_SOURCE[0]}")")")
VENV=${SHARDPLAN_VENV:-$ROOT/.venv}

BUILD_PACKAGES=(gcc libc6-dev meson ninja-build pkgconf protobuf-c-compiler protobuf-compiler
    libcmocka-dev libgrpc-dev libprotobuf-c-dev libsodium-dev
    libprotobuf-dev libsqlite3-dev libssl-dev libucx-dev libuv1-dev libxxhash-dev
    libyajl-dev libzip-dev zlib1g-dev)
PYTHON_PACKAGES=(ca-certificates python3-venv)
# torch.compile needs g++ and Python's headers.
TEST_PACKAGES=("${PYTHON_PACKAGES[@]}" clang g++ iproute2 libclang-rt-14-dev openssl procps
    python3-dev sqlite3 systemd)
LINT_PACKAGES=("${PYTHON_PACKAGES[@]}" clang-format clang-tidy git shellcheck)

# For the builds with sanitizers.
CHECKED=(-Ddebug=false -Doptimization=1 -Dwerror=true -Dcuda=disabled -Db_lundef=false
    "-Dc_args=-g1 -fno-sanitize-recover=all")
export UBSAN_OPTIONS=print_stacktrace=1

say() {
    echo "dev: $*" >&2
}

die() {
    say "$@"
    exit 1
}

# Shows a command's output only if it fails.
quietly() {
    local output
    output=$("$@" 2>&1) || {
        tail -n 80 <<<"$output" >&2
        return 1
    }
}

# one_at_a_time FOLDER COMMAND...: waits for others who work on that folder.
one_at_a_time() {
    mkdir -p "$1"
    (
        flock 9
        "${@:2}" 9<&-
    ) 9<"$1"
}

missing_packages() {
    local installed package
    installed=$(dpkg-query -W -f '${db:Status-Status} ${Package}\n' "$@" 2>/dev/null) || true
    for package; do
        [[ $'\n'$installed$'\n' == *$'\n'"installed $package"$'\n'* ]] || echo "$package"
    done | sort -u
}

install_packages() {
    local missing as_root=(env DEBIAN_FRONTEND=noninteractive)
    # On other systems, Meson names what it cannot find.
    command -v dpkg-query >/dev/null || return 0
    mapfile -t missing < <(missing_packages "$@")
    ((${#missing[@]})) || return 0
    if ((EUID != 0)); then
        if ! command -v sudo >/dev/null || ! { sudo -n true 2>/dev/null || sudo -v; }; then
            say "some packages are missing, and installing them takes root. Have this run:"
            say "  apt-get update && apt-get install ${missing[*]}"
            say "going on, in case they are installed in another way"
            return 0
        fi
        as_root=(sudo "${as_root[@]}")
    fi
    say "installing ${missing[*]}"
    local apt=("${as_root[@]}" apt-get -q -y -o DPkg::Lock::Timeout=600 -o Acquire::Retries=3)
    quietly "${apt[@]}" update || say "apt-get update failed; trying the lists that are here"
    quietly "${apt[@]}" install --no-install-recommends "${missing[@]}" ||
        die "cannot install the packages"
}

make_venv() {
    [[ -x $VENV/bin/uv ]] && return
    quietly python3 -m venv "$VENV" && quietly "$VENV/bin/pip" install uv
}

fill_venv() {
    local wanted=$ROOT/tests/requirements.txt
    cmp -s "$wanted" "$VENV/requirements.txt" && return
    say "installing the Python packages into $VENV"
    make_venv || die "cannot make a Python environment in $VENV"
    # uv is several times faster, but only pip reads pip's own settings, such as a mirror.
    SSL_CERT_FILE=${SSL_CERT_FILE:-/etc/ssl/certs/ca-certificates.crt} \
        "$VENV/bin/uv" pip install --quiet --python "$VENV/bin/python" \
        -r "$wanted" >&2 || quietly "$VENV/bin/pip" install -r "$wanted" ||
        die "cannot install the Python packages"
    cp "$wanted" "$VENV/requirements.txt"
}

install_python() {
    one_at_a_time "$VENV" fill_venv
}

# configure FOLDER OPTIONS...
configure() {
    [[ -f $1/build.ninja ]] && return
    quietly meson setup "${@:2}" "$1" "$ROOT" || die "cannot configure $1"
}

# compile FOLDER TARGETS...
compile() {
    [[ $(ninja -C "$1" -n "${@:2}" 2>&1) == *"no work to do"* ]] && return
    say "compiling in $1"
    if [[ -t 2 ]]; then
        ninja -C "$1" "${@:2}" >&2
    else
        ninja -C "$1" --quiet "${@:2}" >&2
    fi
}

# build_optimised TARGETS...
build_optimised() {
    one_at_a_time "$ROOT/build" configure "$ROOT/build" &&
        one_at_a_time "$ROOT/build" compile "$ROOT/build" "$@"
}

build_programs() {
    install_packages "${BUILD_PACKAGES[@]}"
    build_optimised programs || die "the build failed"
}
