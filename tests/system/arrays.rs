//! Arrays of jobs, jobs that follow others, and commands that act on several jobs.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::rig::{Cluster, Ended, GATE, HOLD, Sandbox, assert_mentions, wait_until};

#[test]
fn an_array_runs_each_index_once_with_whole_output_with_or_without_a_cluster() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 2);
    for client in
        [sandbox.client(), sandbox.client().running_with("--local-agents 2"), cluster.admin()]
    {
        let run = client.run("--array 1-9:2,20%3 -n 2 --label");
        let outcome = run.sh("echo $MPICTL_INDEX/$MPICTL_SIZE; seq 30000 >&2").finish();
        let lines = [1, 20, 3, 5, 7, 9]
            .into_iter()
            .flat_map(|it| [0, 1].map(|rank| format!("[{it}:{rank}] {it}/2")));
        let mut printed: Vec<_> = outcome.text().lines().map(str::to_owned).collect();
        printed.sort();
        assert_eq!((outcome.code, printed), (0, lines.collect()));
        assert_eq!(
            outcome.stderr.lines().filter(|line| line.starts_with('[')).count(),
            12 * 30_000
        );
        assert_eq!(outcome.ended().0["array"]["finished"], 6);
        sandbox.assert_nothing_left();
    }
}

#[test]
fn an_interrupt_ends_every_member_of_an_array_on_this_machine() {
    let sandbox = Sandbox::new();
    let client = sandbox.client();
    let mut run = client.run("--array 1-100%2").sh("echo ready; exec sleep 600").start();
    run.wait_for_output("ready", 2);
    let array = client.running_job();
    assert_eq!(client.status(&format!("{}_2", &array[..6]))["index"], 2);
    run.signal(Signal::SIGINT);
    let outcome = run.finish();
    client.assert_failed(&outcome, 130, "killed");
    assert_eq!(outcome.text(), "ready\nready\n");
}

#[test]
fn a_detached_array_is_one_row_and_reports_its_failures_after_a_crash() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 1);
    let client = cluster.admin();
    let script = format!(
        "echo $MPICTL_INDEX | tee -a ran; [ $MPICTL_INDEX -lt 6 ] || {{ {GATE}; }}; exit $((MPICTL_INDEX % 4 ? 0 : 7))"
    );
    let array = client.detach("--array 1-12%2", &script);
    let (after, anyway) = (
        client.detach(&format!("--after {array}"), "true"),
        client.detach(&format!("--after-any {array}"), "true"),
    );
    wait_until("members 6 and 7", || {
        sandbox.path("ran").exists() && sandbox.read("ran").lines().count() == 7
    });
    assert_eq!(client.json("status").as_array().unwrap().len(), 3);
    assert_mentions(&client.mpictl("status").succeed(), &["4/12 finished, 1 failed, 2 running"]);
    assert_mentions(client.status(&after)["progress"].as_str().unwrap(), &[&array]);

    assert_mentions(
        client.mpictl(&format!("kill {array}_12")).finish().refusal(1),
        &["in the queue yet"],
    );

    cluster.stop_coordinator(Signal::SIGKILL);
    cluster.start_coordinator();
    let last = client.mpictl(&format!("wait {array}_12")).start();
    sandbox.write("go", "");
    assert_eq!(last.finish().code, 7);
    let waited = client.mpictl(&format!("wait {array}")).finish();
    assert_mentions(waited.refusal(7), &["3 of 12 members failed: 4,8,12", &format!("{array}_4")]);
    let mut ran: Vec<u32> = sandbox.read("ran").lines().map(|it| it.parse().unwrap()).collect();
    ran.sort_unstable();
    assert_eq!(ran, Vec::from_iter(1..=12));
    assert_eq!(
        client.status(&array)["array"]["failures"][0],
        json!({ "index": 4, "exit_code": 7 })
    );
    assert_eq!(client.mpictl(&format!("logs {array}_8")).succeed(), "8\n");
    assert_mentions(client.mpictl(&format!("logs {array}")).finish().refusal(1), &["_INDEX"]);
    Ended(client.wait_for_state(&after, "KILLED")).assert_is(125, "dependency");
    client.wait_for_state(&anyway, "FINISHED");
    assert_eq!(client.json("status").as_array().unwrap().len(), 3);
}

#[test]
fn an_attached_array_keeps_its_output_through_a_crash_and_can_be_taken_over() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 1);
    let client = cluster.admin();
    let script = format!("echo a$MPICTL_INDEX; {GATE}; echo b$MPICTL_INDEX");
    let mut run = client.run("--array 1-3%2").sh(&script).start();
    run.wait_for_output("a", 2);
    cluster.stop_coordinator(Signal::SIGKILL);
    sandbox.write("go", "");
    cluster.start_coordinator();
    let sorted =
        |text: String| std::collections::BTreeSet::from_iter(text.lines().map(str::to_owned));
    let outcome = run.finish();
    assert_eq!((outcome.code, outcome.text().len(), sorted(outcome.text()).len()), (0, 18, 6));

    std::fs::remove_file(sandbox.path("go")).unwrap();
    let array = client.detach("--array 1-3%2", &script);
    client.wait_for_state(&array, "RUNNING");
    let mut attached = client.mpictl(&format!("attach {array}")).start();
    attached.wait_for_output("a", 2);
    sandbox.write("go", "");
    let taken = attached.finish();
    assert_eq!((taken.code, sorted(taken.text())), (0, sorted(outcome.text())));
}

#[test]
fn a_job_follows_one_that_has_ended_already_and_not_one_that_is_unknown() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 1);
    let client = cluster.admin();
    let (good, bad) = (client.detach("", "true"), client.detach("", "exit 3"));
    let waited = client.mpictl(&format!("wait {good} {bad}")).finish();
    assert_mentions(waited.refusal(3), &[&format!("job {bad}: rank 0")]);
    assert_eq!(
        client.run(&format!("--after {} --after-any {bad} echo ran", &good[..8])).finish().text(),
        "ran\n"
    );
    let outcome = client.run(&format!("--after {good},{bad} echo ran")).finish();
    assert_mentions(
        client.assert_failed(&outcome, 125, "dependency").message(),
        &[&bad, "ERROR_FINISHED"],
    );
    assert_mentions(client.run("--after 000000000000 true").finish().refusal(125), &["no job"]);
}

#[test]
fn status_and_kill_choose_jobs_and_a_short_list_says_what_it_leaves_out() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 2);
    let (admin, other) = (cluster.admin(), cluster.user("other"));
    let on = |node: &str, name: &str| {
        admin.detach(&format!("-n 4 --constraint node={node} --name {name}"), HOLD)
    };
    let [first, second, third, fourth] =
        [on("n1", "a"), on("n2", "b"), on("n1", "b"), on("n1", "c")];
    [&first, &second].into_iter().for_each(|job| drop(admin.wait_for_state(job, "RUNNING")));
    let ids = |client: &crate::rig::Client<'_>, options: &str| -> Vec<String> {
        let jobs = client.json(&format!("status {options}"));
        jobs.as_array().unwrap().iter().map(|job| job["id"].as_str().unwrap().to_owned()).collect()
    };
    assert_eq!(ids(&admin, "--name b --state Pending"), [&*third]);
    assert_eq!(ids(&admin, "--node n2"), [&*second]);
    assert_eq!((ids(&admin, "--user other").len(), ids(&other, "--name b").len()), (0, 0));
    assert_eq!(other.mpictl("kill --state running").finish().stderr, "mpictl: killing 0 jobs\n");
    let short = admin.mpictl("status --waiting 1").finish();
    assert!(short.text().contains(&third) && !short.text().contains(&fourth));
    assert_mentions(&short.stderr, &["1 more waiting job "]);

    assert_eq!(admin.mpictl("kill --name b").finish().code, 0);
    assert_eq!(ids(&admin, "--state killed").len(), 2);
    assert_mentions(
        admin.mpictl(&format!("kill {fourth} 000000000000 {}", &first[..7])).finish().refusal(1),
        &["no job"],
    );
    assert_mentions(&admin.mpictl("status --ended 1").finish().stderr, &["3 more ended jobs"]);
    assert_eq!(ids(&admin, "--node n2"), [&*second]);
    assert_eq!(admin.mpictl("kill").finish().code, 2);
    sandbox.assert_nothing_left();
}

#[test]
fn a_prefix_that_fits_two_jobs_is_refused() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 0);
    let (client, mut seen) = (cluster.admin(), std::collections::HashSet::new());
    let shared = loop {
        let digit = client.detach("--queue-timeout 1h", "true")[..1].to_owned();
        if !seen.insert(digit.clone()) {
            break digit;
        }
    };
    assert_mentions(
        client.mpictl(&format!("kill {shared}")).finish().refusal(1),
        &["could mean 2 jobs"],
    );
}
