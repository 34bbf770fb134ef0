# shellcheck shell=bash
# What the packaging scripts share: facts about a binary, and the files that every package holds.
# A script sets `root` to the checkout before it sources this.

# The glibc of RHEL 7, and of the wheel's manylinux2014 tag.
readonly OLDEST_GLIBC=2.17

# Prints a message after the script's name, and exits with 2.
fail() {
    echo "${0##*/}: $1" >&2
    exit 2
}

# Prints the version of the mpictl at $1, and fails if the file is something else.
version_of() {
    local name version
    [[ -f $1 && -x $1 ]] || fail "$1 is not an executable file"
    read -r name version _ < <("$(realpath "$1")" --version) || true
    [[ $name == mpictl ]] || fail "$1 is not mpictl"
    echo "$version"
}

# Prints the shared libraries that the binary $1 needs besides glibc's own.
libraries_beyond_glibc() {
    objdump --private-headers "$1" |
        awk '$1 == "NEEDED" && $2 !~ /^(lib(c|m|dl|rt|pthread|util)\.so|ld)/ { print $2 }'
}

# Prints the oldest version of glibc that has every symbol of the binary $1.
glibc_needed_by() {
    objdump --private-headers "$1" | grep -oP 'GLIBC_\K[0-9.]+' | sort --version-sort | tail -n 1
}

# Fails unless the binary $1 may be shipped.
check_portable() {
    local glibc others
    glibc=$(glibc_needed_by "$1") || fail "$1 is not linked to glibc, so it cannot load libpmix"
    printf '%s\n' "$glibc" "$OLDEST_GLIBC" | sort --version-sort --check=quiet ||
        fail "$1 needs glibc $glibc, not $OLDEST_GLIBC; build it with scripts/dist-binary"
    others=$(libraries_beyond_glibc "$1")
    [[ -z $others ]] || fail "$1 needs more than glibc: $others"
    [[ $(LC_ALL=C readelf --file-header "$1") =~ Type:\ +DYN ]] || fail "$1 is not position-independent"
    # libpmix must call mpictl's `accept`, which refuses other users. See shepherd/src/sidecar/ffi/gate.rs.
    nm --dynamic --defined-only "$1" | grep ' T accept$' >/dev/null ||
        fail "$1 does not export accept, which guards the PMIx port"
}

# Installs the binary $1 under the prefix $2, with its man pages, completions and manual.
install_program() {
    local mpictl=$2/bin/mpictl share=$2/share each
    install -D --strip "$1" "$mpictl"

    # These are off the PATH, so that no MPI library's own launcher is displaced or shadowed.
    mkdir -p "$2/lib/mpictl/bin"
    ln -s ../../../bin/mpictl "$2/lib/mpictl/bin/mpiexec"
    ln -s ../../../bin/mpictl "$2/lib/mpictl/bin/mpirun"

    install -Dm644 -t "$share/doc/mpictl" "${root:?}/README.md"
    cp -r --no-preserve=mode "$root/docs" "$share/doc/mpictl"
    "$mpictl" man-pages "$share/man/man1"
    gzip -9n "$share"/man/man1/*
    for each in bash:bash-completion/completions/mpictl zsh:zsh/site-functions/_mpictl \
        fish:fish/vendor_completions.d/mpictl.fish; do
        "$mpictl" completions "${each%:*}" | install -Dm644 /dev/stdin "$share/${each#*:}"
    done
}

# Installs the systemd units in the directory $1, and their configuration files in $2.
install_services() {
    install -Dm644 -t "$1" "${root:?}"/systemd/*.{service,slice}
    install -Dm644 -t "$2" "$root"/systemd/*.conf
}
