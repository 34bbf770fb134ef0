# shellcheck shell=bash
# What the suites of scripts/test-applications share. A suite runs in an empty directory, which keeps its logs.
set -euo pipefail

suite=$(basename "$0")
# shellcheck disable=SC2034 # The suites use it.
root=$(realpath "$(dirname "$0")/../..")
cache=${XDG_CACHE_HOME:-$HOME/.cache}/mpictl-tests/applications
launch=("${MPICTL_TEST_BINARY:?run this through scripts/test-applications}" run --local-agents 2)
# Keeps the MPI libraries on loopback. mpictl does that for gloo itself.
export UCX_NET_DEVICES=lo FI_TCP_IFACE=lo OMPI_MCA_btl_tcp_if_include=lo

# Prints the suite's result line.
report() {
    echo "$suite: $1 ($SECONDS s)"
}

# Ends the suite as failed, for the reason $1.
fail() {
    report "FAILED: $1"
    exit 1
}

# run_job NAME ARGS...: runs a job on two agents, with its output in NAME.log and its result in NAME.json.
run_job() {
    "${launch[@]}" --result-file "$1.json" "${@:2}" >"$1.log" 2>&1 </dev/null
}

# start_job NAME ARGS...: starts a job as run_job does, but with its standard output in a pipe, which is $output.
# $job is the pid of mpictl. The job is ended if the suite ends first.
start_job() {
    mkfifo "$1.pipe"
    "${launch[@]}" --result-file "$1.json" "${@:2}" >"$1.pipe" 2>>"$1.log" </dev/null &
    job=$! job_log=$1.log
    trap 'kill "$job" 2>/dev/null && finish_job' EXIT
    exec {output}<"$1.pipe"
}

# Reads the started job's output up to a line that matches $1, and sets BASH_REMATCH. It fails if the output ends first.
await_line() {
    local line
    while IFS= read -r -u "$output" line; do
        printf '%s\n' "$line" >>"$job_log"
        [[ $line =~ $1 ]] && return
    done
    return 1
}

# Reads the rest of the started job's output, and returns the job's exit code.
finish_job() {
    trap - EXIT
    cat <&"$output" >>"$job_log"
    wait "$job"
}

# result_is NAME CONDITION: succeeds if the job's result meets a condition in jq's language.
result_is() {
    jq --exit-status "$2" "$1.json" >/dev/null
}

# spans_agents NAME SIZE: succeeds if the job's first world had SIZE ranks, on both agents unless SIZE is 1.
spans_agents() {
    result_is "$1" "[.ranks[] | select(.world == 0) | .node] | length == $2 and (unique | length) == ([$2, 2] | min)"
}

# install_once NAME COMMAND...: runs COMMAND with a directory in the cache as its last argument, unless that has
# succeeded before. The time that it takes is left out of the suite's.
install_once() {
    local directory=$cache/$1 before=$SECONDS lock
    shift
    mkdir -p "$cache"
    exec {lock}>"$directory.lock"
    flock "$lock"
    if [[ ! -e $directory/installed ]]; then
        echo "Installing $directory" >&2
        rm -rf "$directory"
        "$@" "$directory" >&2
        touch "$directory/installed"
    fi
    exec {lock}>&-
    SECONDS=$before
}

# install_conda NAME PACKAGE...: installs conda-forge's packages in the directory NAME of the cache.
install_conda() {
    command -v micromamba >/dev/null || fail "there is no micromamba in PATH"
    install_once "$1" micromamba create --quiet --yes --override-channels --channel conda-forge "${@:2}" --prefix
}
