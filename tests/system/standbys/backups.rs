//! `mpictl backup` and `coordinator --restore`.

use std::os::unix::fs::PermissionsExt;

use nix::sys::signal::Signal::SIGKILL;

use super::PATIENT;
use crate::rig::{Cluster, Etcd, GATE, Sandbox};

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
