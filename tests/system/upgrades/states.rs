//! Today's daemons open the state directories of every release. `scripts/record-state` writes one
//! archive for each release into `tests/states`.

use std::fs;
use std::path::{Path, PathBuf};

use mpictl_common::trust::Key;
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::rig::{Cluster, Etcd, Sandbox};
use crate::standbys::PATIENT;

/// Tells whether everything in `old` is in `new`, which may have gained fields and entries.
fn is_within(old: &Value, new: &Value) -> bool {
    match (old, new) {
        (Value::Object(old), _) => old.iter().all(|(key, value)| {
            // The admin logs in again, with the new CA. A node's present state is not stored.
            let renewed = old.get("role").is_some_and(|role| role == "admin") && key != "name";
            renewed || key == "node_state" || is_within(value, &new[key])
        }),
        (Value::Array(old), Value::Array(new)) => {
            old.iter().all(|old| new.iter().any(|new| is_within(old, new)))
        }
        _ => old == new,
    }
}

/// Starts today's daemons on a recorded state, and checks that commands show what they showed then. With `etcd`,
/// it first moves the state there, from a backup into a new directory.
fn assert_opens(sandbox: &Sandbox, archive: &Path, etcd: Option<&Etcd>) {
    let moved =
        etcd.map(|etcd| format!("--keep-jobs 3650d --restore backup {PATIENT} {}", etcd.options()));
    eprintln!("opening {}", archive.display());
    let root = sandbox.root();
    sandbox.command("tar --no-same-owner -xzf").arg(archive).arg("-C").arg(root).succeed();
    Key::load_or_create(&root.join("coordinator/ca.key")).unwrap();
    let mut cluster = Cluster::start(
        sandbox.client(),
        Cluster::free_address(),
        "coordinator",
        "--keep-jobs 3650d",
    );
    let admin = cluster.admin();
    if let Some(options) = &moved {
        admin.mpictl("backup backup").succeed();
        cluster.stop_coordinator(Signal::SIGTERM);
        fs::remove_dir_all(root.join("coordinator")).unwrap();
        cluster.set_options(options);
        cluster.start_coordinator();
        // The next leader has only what etcd holds.
        cluster.stop_coordinator(Signal::SIGTERM);
        cluster.start_coordinator();
    }

    let shown: Vec<_> = fs::read_dir(root.join("shown")).unwrap().flatten().collect();
    assert!(!shown.is_empty());
    for file in shown {
        let words = file.file_name().into_string().unwrap();
        let (old, new) = (fs::read_to_string(file.path()).unwrap(), admin.mpictl(&words).succeed());
        if words.ends_with("--json") {
            let parse = |text| serde_json::from_str(text).unwrap();
            assert!(is_within(&parse(&old), &parse(&new)), "{words}: {old} became {new}");
        } else {
            assert!(new == old, "{words}");
        }
    }
    assert!(!admin.mpictl("user list").succeed().contains("revoked"));
    let nodes = admin.json("nodes");
    assert_eq!([&nodes[0]["name"], &nodes[1]["attributes"]["rack"]], ["n1", "n2"]);

    // The agent's directory has lost its key, so its name must be freed first.
    admin.mpictl("node remove n1").succeed();
    fs::rename(root.join("n1"), cluster.agent_dir("n1")).unwrap();
    cluster.add_agent("n1", "--attr rack=later");
    let waiting = fs::read_to_string(root.join("waiting")).unwrap();
    if nix::unistd::geteuid().is_root() {
        assert_eq!(admin.mpictl("logs --follow").arg(waiting.trim()).succeed(), "kept\n");
    } else {
        // It is root's job, which this agent cannot take.
        assert_eq!(admin.status(waiting.trim())["state"], "PENDING");
    }
}

fn archives() -> Vec<PathBuf> {
    let states = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/states");
    let archives: Vec<_> = fs::read_dir(states).unwrap().map(|it| it.unwrap().path()).collect();
    assert!(!archives.is_empty());
    archives
}

#[test]
fn the_state_of_every_release_opens_whole() {
    archives().iter().for_each(|archive| assert_opens(&Sandbox::new(), archive, None));
}

#[test]
fn the_state_of_every_release_moves_to_etcd_whole() {
    for archive in archives() {
        let sandbox = Sandbox::new();
        let Some(etcd) = Etcd::on_loopback(&sandbox, 1) else { return };
        assert_opens(&sandbox, &archive, Some(&etcd));
    }
}

#[test]
fn a_second_upgrade_after_a_return_to_the_first_release_takes_that_releases_state() {
    let sandbox = Sandbox::new();
    Cluster::with_agents(&sandbox, 0).stop_coordinator(Signal::SIGTERM);
    fs::remove_file(sandbox.root().join("coordinator/admin.toml")).unwrap();
    let first = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/states/0.1.0.tar.gz");
    assert_opens(&sandbox, &first, None);
}

#[test]
fn the_state_of_this_version_is_recorded() {
    let archive = concat!("tests/states/", env!("CARGO_PKG_VERSION"), ".tar.gz");
    let exists = Path::new(env!("CARGO_MANIFEST_DIR")).join(archive).exists();
    assert!(exists, "{archive} is missing; write it with scripts/record-state");
}
