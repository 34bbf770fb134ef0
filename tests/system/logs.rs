//! `mpictl logs`, and the plain files of `--log-dir`.

use std::process::Stdio;

use crate::rig::programs::pmi_client;
use crate::rig::{Cluster, GATE, Sandbox, everywhere, wait_until};

everywhere! {
    fn a_log_directory_holds_plain_files_that_grow_as_ranks_write(client) {
        let script = format!("echo out $MPICTL_RANK; echo err $MPICTL_RANK >&2; {GATE}; printf end");
        let run = client.run("-n 2 --log-dir kept").sh(&script).start();
        let attempt = format!("kept/{}/1", client.running_job());
        let growing = client.sandbox.path(&format!("{attempt}/0.1.stdout"));
        wait_until("the first line", || std::fs::read(&growing).is_ok_and(|text| text == b"out 1\n"));
        client.sandbox.write("go", "");
        assert_eq!(run.finish().code, 0);
        for rank in 0..2 {
            let read = |stream| client.sandbox.read(&format!("{attempt}/0.{rank}.{stream}"));
            assert_eq!(read("stdout"), format!("out {rank}\nend"));
            assert_eq!(read("stderr"), format!("err {rank}\n"));
        }
    }
}

#[test]
fn an_agents_log_directory_keeps_every_jobs_output() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    cluster.add_agent("n1", "--log-dir node-logs");
    let job = cluster.admin().run("echo kept").finish().ended().0["id"].take();
    let file = format!("node-logs/{}/1/0.0.stdout", job.as_str().unwrap());
    assert_eq!(sandbox.read(&file), "kept\n");
}

#[test]
fn logs_selects_by_rank_stream_and_tail() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 2);
    let client = cluster.admin();
    let job = client.detach("--nodes 2", "seq -f $MPICTL_RANK:%g 3; echo oops $MPICTL_RANK >&2");
    assert_eq!(client.mpictl(&format!("wait {job}")).succeed(), "");
    let logs = |options| client.mpictl(&format!("logs {job} {options}")).finish();

    let both = logs("--rank 1");
    assert_eq!((both.code, &*both.text(), &*both.stderr), (0, "1:1\n1:2\n1:3\n", "oops 1\n"));
    assert_eq!(logs("--stdout").sorted_lines(), ["0:1", "0:2", "0:3", "1:1", "1:2", "1:3"]);
    assert_eq!(logs("--stdout --rank 0 --tail 2").success(), "0:2\n0:3\n");
    assert_eq!(logs("--stdout --tail 1 --label").sorted_lines(), ["[0] 0:3", "[1] 1:3"]);
    assert_eq!(logs("--stdout --rank 0 --follow").success(), "0:1\n0:2\n0:3\n");
    let errors = logs("--stderr --rank 0");
    assert_eq!(errors.text() + &errors.stderr, "oops 0\n");
    let beyond = logs("--rank 2");
    assert!(matches!(beyond.code, 1 | 2) && beyond.stderr.contains('2'), "{}", beyond.stderr);
}

#[test]
fn a_stalled_follower_never_slows_a_job() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 1);
    let client = cluster.admin();
    let steps = "say=ready await=go lines=400000";
    let run = client.run("").arg(pmi_client()).words(steps).start();
    let follow = client.mpictl(&format!("logs {} --follow", client.running_job()));
    let mut follower = follow.stdout(Stdio::piped()).start();
    let mut pipe = follower.take_stdout();
    std::io::Read::read_exact(&mut pipe, &mut [0; 6]).unwrap();
    sandbox.write("go", "");
    assert_eq!(run.finish().success().len(), 6 + 400_000 * 80);
    drop(pipe);
    assert_eq!(follower.finish().stderr, "");
}
