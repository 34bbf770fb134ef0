//! Tests what an operator installs: the executable, the daemons as a service manager sees them, and
//! the Debian package. `scripts/test-systemd` runs that package under a real systemd, and
//! `scripts/test-dist` checks all the packages of a release.

use std::fs;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};

use crate::rig::{Cluster, HOLD, Sandbox, assert_mentions, skip, wait_for};

const NO_JITTER: &str = "AWS_LC_SYS_NO_JITTER_ENTROPY=1";
const WATCHDOG_USEC: &str = "200000";

/// Stands in for systemd, and receives what a daemon sends to `NOTIFY_SOCKET`.
struct NotifySocket {
    socket: UnixDatagram,
    path: PathBuf,
}

impl NotifySocket {
    fn new(sandbox: &Sandbox) -> Self {
        let path = sandbox.root().join("notify");
        let socket = UnixDatagram::bind(&path).unwrap();
        socket.set_nonblocking(true).unwrap();
        Self { socket, path }
    }

    /// Returns the next message, if one has arrived.
    fn try_receive(&self) -> Option<String> {
        let mut bytes = [0; 256];
        let length = self.socket.recv(&mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes[..length]).trim_end().to_owned())
    }

    /// Waits for exactly these messages, in this order.
    #[track_caller]
    fn expect(&self, messages: &[&str]) {
        for message in messages {
            assert_eq!(wait_for(message, || self.try_receive()), *message);
        }
    }

    /// Waits for `STOPPING=1`, and ignores the watchdog's messages before it.
    #[track_caller]
    fn expect_stopping(&self) {
        let other = || self.try_receive().filter(|message| message != "WATCHDOG=1");
        assert_eq!(wait_for("the last message", other), "STOPPING=1");
    }
}

#[test]
fn a_coordinator_is_ready_when_it_can_be_used_and_feeds_the_watchdog() {
    let sandbox = Sandbox::new();
    let manager = NotifySocket::new(&sandbox);
    let words = format!("coordinator --state-dir state --listen {}", Cluster::free_address());
    let start = || sandbox.client().mpictl(&words).env("NOTIFY_SOCKET", &manager.path);
    let coordinator = start().start_resident();
    manager.expect(&["READY=1"]);
    sandbox.client().mpictl("nodes --json --profile state/admin.toml").succeed();
    start().finish().assert_refused(&["another process is using it"]);
    assert_eq!(coordinator.terminate().code, 0);
    manager.expect(&["STOPPING=1"]);

    let coordinator = start().env("WATCHDOG_USEC", WATCHDOG_USEC).start_resident();
    manager.expect(&["READY=1", "WATCHDOG=1", "WATCHDOG=1"]);
    coordinator.signal(nix::sys::signal::SIGTERM);
    manager.expect_stopping();
    assert_eq!(coordinator.finish().code, 0);
}

#[test]
fn an_agent_is_ready_and_alive_without_its_coordinator() {
    let sandbox = Sandbox::new();
    let manager = NotifySocket::new(&sandbox);
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    let agent = cluster.agent(&sandbox.client(), "n1", &cluster.token(""));
    cluster.stop_coordinator(nix::sys::signal::SIGTERM);
    let agent = agent.env("NOTIFY_SOCKET", &manager.path).env("WATCHDOG_USEC", WATCHDOG_USEC);
    let agent = agent.start_resident();
    manager.expect(&["READY=1", "WATCHDOG=1", "WATCHDOG=1"]);
    agent.signal(nix::sys::signal::SIGTERM);
    manager.expect_stopping();
    assert_eq!(agent.finish().code, 0);
}

#[test]
fn the_managers_socket_is_kept_from_shepherds_and_ranks() {
    let sandbox = Sandbox::new();
    let manager = NotifySocket::new(&sandbox);
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    let agent = cluster.agent(&sandbox.client(), "n1", &cluster.token("")).words("--name n1");
    cluster.adopt("n1", agent.env("NOTIFY_SOCKET", &manager.path).start_resident());
    manager.expect(&["READY=1"]);
    let admin = cluster.admin();
    let job = admin.detach("", HOLD);
    let rank = admin.rank_pids(&job)[0].to_string();
    let status = fs::read_to_string(format!("/proc/{rank}/status")).unwrap();
    let shepherd = status.lines().find_map(|line| line.strip_prefix("PPid:\t")).unwrap();
    assert_mentions(
        &fs::read_to_string(format!("/proc/{shepherd}/cmdline")).unwrap(),
        &["shepherd"],
    );
    for pid in [&rank, shepherd] {
        let environment = fs::read_to_string(format!("/proc/{pid}/environ")).unwrap();
        assert!(!environment.contains("NOTIFY_SOCKET"), "{environment}");
    }
    admin.mpictl("kill").arg(&job).succeed();
    admin.wait_for_state(&job, "KILLED");
}

#[test]
fn the_local_agents_of_a_run_do_not_speak_for_the_service_that_it_is_in() {
    let sandbox = Sandbox::new();
    let manager = NotifySocket::new(&sandbox);
    sandbox.client().run("--local-agents 1 true").env("NOTIFY_SOCKET", &manager.path).succeed();
    assert_eq!(manager.try_receive(), None);
}

/// `.cargo/config.toml` switches jitter off. With it, each process that uses TLS starts 40 ms later.
#[test]
fn no_build_gathers_cpu_jitter() {
    let jitter = aws_lc_rs::try_fips_cpu_jitter_entropy();
    assert!(jitter.is_err(), "build with {NO_JITTER}");
}

/// `cargo install --git` is the one documented build that ignores `.cargo/config.toml`.
#[test]
fn the_documented_install_from_git_switches_cpu_jitter_off() {
    let lines = include_str!("../../docs/installing.md").lines();
    let commands: Vec<_> =
        lines.filter(|line| line.contains("cargo install") && line.contains("--git")).collect();
    assert!(!commands.is_empty());
    for command in commands {
        assert_mentions(command, &[NO_JITTER]);
    }
}

/// The daemons listen on the network and may run as root, so their addresses must be random.
#[test]
fn the_executable_is_position_independent() {
    let sandbox = Sandbox::new();
    let readelf = sandbox.command("readelf --file-header").arg(env!("CARGO_BIN_EXE_mpictl"));
    let header = readelf.env("LC_ALL", "C").succeed();
    let kind = header.lines().find_map(|line| line.trim().strip_prefix("Type:")).unwrap();
    assert_eq!(kind.split_whitespace().next(), Some("DYN"), "{header}");
}

/// A plain build needs libgcc_s, and the glibc of the machine that made it.
#[test]
fn dist_refuses_a_binary_that_would_not_start_on_old_systems() {
    let sandbox = Sandbox::new();
    let dist = sandbox.command("").arg(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/dist"));
    let outcome = dist.words("--output out --binary").arg(env!("CARGO_BIN_EXE_mpictl")).finish();
    assert_eq!(outcome.code, 2);
    assert_mentions(&outcome.stderr, &["mpictl needs"]);
    assert!(!sandbox.path("out").exists());
}

#[test]
fn the_package_is_complete_and_its_units_verify() {
    for tool in ["dpkg-deb", "systemd-analyze", "man"] {
        if !Path::new("/usr/bin").join(tool).exists() {
            return skip(&format!("it needs {tool}"));
        }
    }
    let sandbox = Sandbox::new();
    let sh = |script: &str| sandbox.command("").sh(script).succeed();
    let build = sandbox.command("").arg(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/build-deb"));
    let build = build.words("--output . --revision 7 --binary").arg(env!("CARGO_BIN_EXE_mpictl"));
    let package = build.env("DPKG_DEB_COMPRESSOR_TYPE", "none").succeed();
    sandbox.command("dpkg-deb --raw-extract").words(&package).arg("root").succeed();

    let version = format!("Version: {}-7\n", env!("CARGO_PKG_VERSION"));
    let control = sandbox.read("root/DEBIAN/control");
    assert_mentions(&control, &[&version, "Depends: libc6 (>= 2.", ", libgcc-s1"]);
    let conffiles = sandbox.read("root/DEBIAN/conffiles");
    assert_eq!(conffiles, "/etc/mpictl/agent.conf\n/etc/mpictl/coordinator.conf\n");
    sh("cd root && md5sum --quiet --check DEBIAN/md5sums && test -x DEBIAN/postinst");
    assert_eq!(sh("ls root/usr/bin"), "mpictl\n", "no other MPI's mpiexec is displaced");
    assert_eq!(sh("root/usr/lib/mpictl/bin/mpiexec -n 2 printenv PMI_SIZE"), "2\n2\n");

    let page =
        sh("LC_ALL=C.UTF-8 man --warnings -M \"$PWD/root/usr/share/man\" mpictl-token-create");
    assert_mentions(&page, &["--uses", "EXAMPLES", "nodes.token\n"]);
    sh("zcat root/usr/share/man/man1/mpictl-mpiexec.1.gz | grep -c genvlist");
    let complete = "source root/usr/share/bash-completion/completions/mpictl
        COMP_WORDS=(mpictl ''); COMP_CWORD=1; _mpictl mpictl '' mpictl; echo \"${COMPREPLY[*]}\"";
    let offered = sandbox.command("bash -c").arg(complete).succeed();
    assert_mentions(&offered, &[" run ", " coordinator ", "--profile"]);
    assert!(!offered.contains("yarn-master"), "{offered}");
    sh(
        "cd root/usr/share && grep -q oversubscribe zsh/*/_mpictl && grep -q ppn fish/*/mpictl.fish",
    );

    // systemd-analyze looks for the program and the man pages. It only warns of a key that it does
    // not know, so its output is checked as well as its status.
    let verdict =
        sh("sed -i \"s|=/usr/bin/mpictl|=$PWD/root/usr/bin/mpictl|\" root/lib/systemd/system/*
        MANPATH=$PWD/root/usr/share/man systemd-analyze verify root/lib/systemd/system/* 2>&1");
    assert!(!verdict.contains("mpictl"), "{verdict}");
}

#[test]
fn the_configuration_files_name_only_options_that_exist() {
    let sandbox = Sandbox::new();
    for (role, text) in [
        ("agent", include_str!("../../systemd/agent.conf")),
        ("coordinator", include_str!("../../systemd/coordinator.conf")),
    ] {
        let help = sandbox.client().mpictl(role).arg("--help").succeed();
        let listed = text.lines().filter_map(|line| line.strip_prefix("#   ")?.split("  ").next());
        let words = listed.flat_map(str::split_whitespace);
        let options: Vec<_> = words.filter(|word| word.starts_with("--")).collect();
        assert!(!options.is_empty());
        assert_mentions(&help, &options);
    }
}
