#!/bin/sh
# What a task runs, in its sandbox: start.sh BINARY SHA256 'HOST/PORT...' 'CODE PHRASE|...' ARGS...
# It downloads BINARY if there are servers, checks it if there is a sum, and then becomes it.
binary=$1 sum=$2 servers=$3 failures=$4
shift 4

intact() {
    [ "$(sha256sum <"$binary")" = "$sum  -" ]
}

# shellcheck disable=SC2016 # bash expands these
download() {
    for server in $servers; do
        timeout 3 bash -c ': <"/dev/tcp/$0"' "$server" &&
            bash -c 'exec <>"/dev/tcp/$0" && echo "$1" >&0 && exec cat' "$server" "$sum" >"$binary" &&
            intact && return
    done
    return 1
}

if [ -n "$servers" ]; then
    download || exit 91
elif [ -n "$sum" ]; then
    [ -e "$binary" ] || exit 127
    intact || exit 92
fi
[ "$binary" != ./mpictl ] || chmod u+x "$binary"

# Mesos passes on only our exit code. So if the binary cannot start, exit with the CODE of the first
# PHRASE in the complaint.
if ! complaint=$(LC_ALL=C "$binary" --version 2>&1); then
    IFS='|'
    for failure in $failures; do
        case $complaint in *"${failure#* }"*)
            printf '%s\n' "$complaint" >&2
            exit "${failure%% *}"
            ;;
        esac
    done
fi
exec "$binary" "$@"
