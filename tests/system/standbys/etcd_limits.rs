//! What etcd limits, and what it must not keep.

use nix::sys::signal::Signal::SIGTERM;

use super::PATIENT;
use crate::rig::{Cluster, Etcd, Sandbox, Standbys, assert_mentions, wait_for, wait_until};

#[test]
fn a_job_larger_than_a_request_and_a_commit_of_more_rows_than_a_transaction_outlive_the_leader() {
    let sandbox = Sandbox::new();
    let Some(mut bed) = Standbys::on_loopback(&sandbox, 1, PATIENT) else { return };
    let admin = bed.admin();
    (1..=2).for_each(|node| drop(admin.mpictl(&format!("node drain n{node}")).succeed()));
    let large = (0..17).fold(admin.mpictl("run --detach"), |run, number| {
        run.env(&format!("V{number}"), "x".repeat(100_000))
    });
    let large = large.sh("echo ${#V0} ${#V16}").succeed();
    let first = admin.detach("", "true");
    let followers =
        Vec::from_iter((0..150).map(|_| admin.detach(&format!("--after {first}"), "true")));
    // They all end in one step.
    admin.mpictl("kill").arg(&first).succeed();
    admin.wait_for_state(followers.last().unwrap(), "KILLED");

    bed.stop_coordinator(0, SIGTERM);
    bed.wait_for_leader(1);
    let jobs = admin.json("status");
    assert_eq!(jobs.as_array().unwrap().iter().filter(|job| job["state"] == "KILLED").count(), 151);
    admin.mpictl("node resume n1").succeed();
    assert_eq!(
        admin.mpictl("logs --follow").arg(large.trim()).finish().finished(),
        "100000 100000\n"
    );
}

#[test]
fn etcd_never_holds_an_environment_or_the_key_in_clear_and_drops_its_history() {
    let sandbox = Sandbox::new();
    let Some(bed) = Standbys::on_loopback(&sandbox, 1, PATIENT) else { return };
    bed.admin().run("true").env("PASSWORD", "open-sesame").succeed();
    let found = sandbox
        .command("grep -rlF -e open-sesame -e")
        .arg(sandbox.read("../state0/ca.key").lines().nth(1).unwrap());
    let found = found.arg("../etcd/m0").finish();
    assert_eq!((found.code, &*found.text()), (1, ""));

    let commit: serde_json::Value =
        serde_json::from_str(&bed.etcd.etcdctl("get /mpictl/commit -w json").succeed()).unwrap();
    let before = commit["kvs"][0]["mod_revision"].as_u64().unwrap() - 1;
    wait_until("the history to be dropped", || {
        bed.etcd
            .etcdctl(&format!("get /mpictl/commit --rev {before}"))
            .finish()
            .stderr
            .contains("compacted")
    });
}

#[test]
fn near_the_quota_jobs_are_refused_and_users_can_still_be_revoked() {
    let sandbox = Sandbox::new();
    let Some(etcd) = Etcd::on_loopback(&sandbox, 1) else { return };
    let options = format!("{} {PATIENT} --etcd-quota 1M", etcd.options());
    let cluster = Cluster::start(sandbox.client(), Cluster::free_address(), "state", &options);
    let user = cluster.user("analyst");
    etcd.etcdctl("put /other").input("x".repeat(1 << 20)).succeed();
    let refused = wait_for("a refusal", || {
        Some(user.mpictl("run --detach --queue-timeout 1h true").finish())
            .filter(|run| run.code != 0)
    });
    assert_mentions(refused.refusal(125), &["etcd holds", "quota"]);
    cluster.admin().mpictl("user revoke analyst").succeed();
}
