# shellcheck shell=bash
# Functions for the scripts that start the tests' Kubernetes. Its files are in $MPICTL_TEST_KUBERNETES.

hierarchies=(cpu cpuacct cpuset memory devices freezer blkio pids systemd)

# Prints the directory of this process's cgroup in one hierarchy.
own_group() {
    echo "/sys/fs/cgroup/$1$(sed -n "s/^[0-9]*:\(name=\)\?$1://p" /proc/self/cgroup)"
}

# Moves this shell into a new group of this name, beneath each of its own.
enter_new_groups() {
    local hierarchy parent file
    for hierarchy in "${hierarchies[@]}"; do
        parent=$(own_group "$hierarchy")
        mkdir "$parent/$1"
        for file in "$parent"/cpuset.{cpus,mems}; do
            [[ ! -e $file ]] || cat "$file" >"$parent/$1/${file##*/}"
        done
        echo "$BASHPID" >"$parent/$1/cgroup.procs"
    done
}

# Gives new namespaces a /run, a /sys and cgroup roots of their own. The kubelet changes kernel settings
# that are the whole machine's, so those become read-only, and it is shown the values that it wants.
isolate() {
    local hierarchy tree setting file
    umount --lazy /sys
    mount -t sysfs -o ro sysfs /sys 2>/dev/null || { mount -t sysfs sysfs /sys && mount -o remount,bind,ro /sys; }
    mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
    for hierarchy in "${hierarchies[@]}"; do
        mkdir "/sys/fs/cgroup/$hierarchy"
        mount -t cgroup -o "${hierarchy/systemd/none,name=systemd}" cgroup "/sys/fs/cgroup/$hierarchy"
    done
    mount -t tmpfs tmpfs /run
    for tree in vm kernel fs; do
        mount --bind -o ro "/proc/sys/$tree" "/proc/sys/$tree"
    done
    for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        file=/run/${setting//[\/=]/-}
        echo "${setting#*=}" >"$file"
        [[ ! -e /proc/sys/${setting%=*} ]] || mount --bind "$file" "/proc/sys/${setting%=*}"
    done
    ip link set lo up
}

# Starts a command in the background, with a log of this name.
daemon() {
    setsid --fork "${@:2}" </dev/null >"$MPICTL_TEST_KUBERNETES/$1.log" 2>&1
}

# Waits until a command succeeds. After ten minutes it shows the logs and gives up.
await() {
    until "$@" >/dev/null 2>&1; do
        if ((SECONDS > 600)); then
            tail -n 5 "$MPICTL_TEST_KUBERNETES"/*.log >&2
            echo "Kubernetes did not start: $*" >&2
            exit 125
        fi
        sleep 0.5
    done
}
