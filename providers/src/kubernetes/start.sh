#!/bin/sh
# Usage: start.sh SIZE PATH COMMAND
#
# Starts a pod: writes the next SIZE bytes of standard input to PATH, and runs that as `mpictl COMMAND`.

# Process 1 gets no signal that it does not catch, and a shell acts on one only while it is in `wait`.
trap 'exit 143' TERM
exec 3<&0
timeout 600 head -c "$1" <&3 >"$2" &
wait $! || exit
if [ "$(wc -c <"$2")" -ne "$1" ]; then
    echo "the connection broke while mpictl was being sent" >&2
    exit 75
fi
chmod +x "$2" && echo received && exec "$2" "$3" 3<&-
