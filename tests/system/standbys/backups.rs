//! `mpictl backup` and `coordinator --restore`.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use nix::sys::signal::Signal::{SIGKILL, SIGTERM};

use super::PATIENT;
use crate::rig::{Cluster, Etcd, GATE, Sandbox, wait_until};

#[test]
fn a_running_cluster_moves_to_etcd_and_back() {
    let sandbox = Sandbox::new();
    let Some(etcd) = Etcd::on_loopback(&sandbox, 1) else { return };
    let to_etcd = format!("{} {PATIENT} --restore backup", etcd.options());
    let mut cluster = Cluster::with_agents(&sandbox, 1);
    let (admin, revoked) = (cluster.admin(), cluster.user("leaver"));
    admin.mpictl("user revoke leaver").succeed();
    let job = admin.detach("", &format!("echo ready; {GATE}; echo done"));
    let pids = admin.rank_pids(&job);
    admin.mpictl("logs --follow").arg(&job).start_resident().wait_for_output("ready", 1);
    for options in [&to_etcd, "--restore backup"] {
        admin.mpictl("backup backup").succeed();
        assert_eq!(sandbox.path("backup").metadata().unwrap().permissions().mode() & 0o777, 0o600);
        cluster.stop_coordinator(SIGKILL);
        sandbox.command("rm -r ../coordinator").succeed();
        cluster.set_options(options);
        cluster.start_coordinator();
        assert_eq!(admin.rank_pids(&job), pids);
        revoked.mpictl("status").finish().assert_refused(&["revoked"]);
    }
    sandbox.write("go", "");
    assert_eq!(admin.mpictl("logs --follow").arg(&job).finish().finished(), "ready\ndone\n");

    // The option may stay, and does not undo what has happened since.
    cluster.stop_coordinator(SIGKILL);
    cluster.start_coordinator();
    assert_eq!(admin.status(&job)["state"], "FINISHED");
}

#[test]
fn a_cluster_that_moves_to_etcd_in_its_own_directory_keeps_what_followed_the_backup() {
    let sandbox = Sandbox::new();
    let Some(etcd) = Etcd::on_loopback(&sandbox, 1) else { return };
    let to_etcd = format!("{} {PATIENT} --restore backup", etcd.options());
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    let (admin, revoked) = (cluster.admin(), cluster.user("leaver"));
    admin.mpictl("backup backup").succeed();
    admin.mpictl("user revoke leaver").succeed();
    cluster.set_options(&to_etcd);
    for _ in 0..2 {
        cluster.stop_coordinator(SIGTERM);
        cluster.start_coordinator();
        revoked.mpictl("status").finish().assert_refused(&["revoked"]);
        assert!(!sandbox.path("../coordinator/state.db").exists());
    }
}

#[test]
fn a_running_cluster_moves_to_a_head_node_with_a_new_address() {
    let sandbox = Sandbox::new();
    let (old, new) = (Cluster::free_address(), Cluster::free_address());
    let both = format!("--advertise {old},{new}");
    let mut cluster = Cluster::start(sandbox.client(), old, "coordinator", "");
    cluster.add_agent("n1", "");
    let user = cluster.user("root");
    let job = user.detach("", &format!("{GATE}; echo done"));
    let pids = user.rank_pids(&job);

    cluster.stop_coordinator(SIGKILL);
    cluster.set_options(&both);
    cluster.start_coordinator();
    let knows_new = |file: &Path| std::fs::read_to_string(file).unwrap().contains(&new.to_string());
    wait_until("the agent to learn", || {
        knows_new(&cluster.agent_dir("n1").join("credentials.toml"))
    });
    user.mpictl("status").succeed();
    cluster.admin().mpictl("backup backup").succeed();
    cluster.stop_coordinator(SIGKILL);

    let _moved = Cluster::start(sandbox.client(), new, "moved", "--restore backup");
    assert_eq!(user.rank_pids(&job), pids);
    sandbox.write("go", "");
    assert_eq!(user.mpictl("logs --follow").arg(&job).finish().finished(), "done\n");
}

#[test]
fn only_an_admin_takes_a_backup_and_only_a_whole_one_is_restored_into_a_new_directory() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    cluster.user("analyst").mpictl("backup backup").finish().assert_refused(&["admin"]);
    assert!(!sandbox.path("backup").exists());
    cluster.admin().mpictl("backup backup").succeed();
    cluster.stop_coordinator(SIGKILL);

    let restore = |file: &str, state: &str| {
        let command = format!(
            "coordinator --listen {} --restore {file} --state-dir ../{state}",
            cluster.address
        );
        sandbox.client().mpictl(&command).finish()
    };
    restore("backup", "coordinator").assert_refused(&["holds a cluster already"]);
    let whole = std::fs::read(sandbox.path("backup")).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    for (name, bytes) in
        [("short", &whole[..whole.len() - 20]), ("flipped", &flipped), ("empty", &[])]
    {
        sandbox.write(name, bytes);
        restore(name, "new").assert_refused(&[name]);
        assert!(!sandbox.path("../new/state.db").exists());
    }
}
