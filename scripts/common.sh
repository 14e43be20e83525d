# Sourced by the other scripts, from the project's root. They report on standard error only, which leaves
# standard output to `dualplane demo --json`.

say() { printf '%s\n' "$*" >&2; }

fail() {
    say "$@"
    exit 1
}

have() { command -v "$1" >/dev/null 2>&1; }

# Shows a command's output only if it fails.
quietly() {
    output=$("$@" 2>&1 </dev/null) && return
    printf '%s\n' "$output" | tail -n 30 >&2
    return 1
}

can_be_root() { [ "$(id -u)" = 0 ] || sudo -n true 2>/dev/null; }

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo -n "$@"; fi
}

# What a user would type to install the first packages with apt, the second with dnf or the third with brew.
install_command() {
    if [ "$(id -u)" = 0 ]; then sudo=""; else sudo="sudo "; fi
    if have apt-get; then
        echo "${sudo}apt-get update && ${sudo}apt-get install -y $1"
    elif have dnf; then
        echo "${sudo}dnf install -y $2"
    else
        echo "brew install $3"
    fi
}

# Whether apt installed the packages. It starts and enables no service.
apt_install() {
    have apt-get && can_be_root || return 1
    say "Installing $*..."
    quietly as_root sh scripts/apt-install "$@"
}

is_supported_python() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' >/dev/null 2>&1; }

find_python() {
    for candidate in ${PYTHON:-python3 python3.11 python3.12 python3.13 python3.14}; do
        if is_supported_python "$candidate"; then
            echo "$candidate"
            return
        fi
    done
    [ -z "${PYTHON:-}" ] || fail "PYTHON=$PYTHON is not Python 3.11 or newer; unset it or name another."
    fail "dualplane needs Python 3.11 or newer; run: $(install_command "$(apt_python)" python3.12 python@3.12)"
}

# The distribution's own Python, unless that is the one that is too old.
apt_python() {
    if [ -x /usr/bin/python3 ]; then echo "python3.11 python3.11-venv"; else echo "python3 python3-venv"; fi
}

create_venv() {
    python=$(find_python)
    # Debian and Ubuntu ship this part of Python separately.
    if ! "$python" -c 'import ensurepip' 2>/dev/null; then
        package=$("$python" -c 'import sys; print("python%d.%d-venv" % sys.version_info[:2])')
        apt_install "$package" ||
            fail "$python cannot create a venv; run: $(install_command "$package" python3-pip python)"
    fi
    quietly "$python" -m venv --clear "$1"
}
