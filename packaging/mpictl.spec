# The RPM package. scripts/dist defines `mpictl_version`, `revision` and `stage`, a directory that
# already holds the files. The scriptlets do what those in packaging/deb do.

# The files are ready, so rpmbuild must not strip, compress or link to them.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
# RHEL 7 cannot unpack zstd, which is the default on newer systems.
%global _binary_payload w6.xzdio

Name: mpictl
Version: %{mpictl_version}
Release: %{revision}
Summary: MPI launcher that needs no ssh
License: Apache-2.0
Requires(pre): /usr/sbin/useradd

%description
mpictl starts MPI programs on many machines over mutual TLS. This package has
the command, and systemd units for a cluster's coordinator and agents.

%install
cp -a "%{stage}/." "%{buildroot}"

%pre
if ! getent passwd mpictl >/dev/null; then
    useradd --system --user-group --comment 'mpictl coordinator' \
        --home-dir /var/lib/mpictl --shell /sbin/nologin mpictl
fi

%post
# Restarts what is running. Nothing is enabled or started, since only the operator knows a machine's role.
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
    systemctl try-restart mpictl-coordinator.service mpictl-agent.service || true
fi

%preun
# $1 is 0 on removal, and 1 on an upgrade.
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then
    systemctl stop mpictl-agent.service mpictl-coordinator.service || true
    systemctl disable mpictl-agent.service mpictl-coordinator.service || true
fi

%postun
# The state directories and their owner stay, because a cluster's CA cannot be made again.
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
fi

%files
%defattr(-,root,root,-)
%dir /etc/mpictl
%config(noreplace) /etc/mpictl/*.conf
/usr/bin/mpictl
/usr/lib/mpictl
/usr/lib/systemd/system/*
/usr/share/bash-completion/completions/mpictl
/usr/share/fish/vendor_completions.d/mpictl.fish
/usr/share/zsh/site-functions/_mpictl
%doc /usr/share/doc/mpictl
%doc /usr/share/man/man1/*
%license /usr/share/licenses/mpictl
