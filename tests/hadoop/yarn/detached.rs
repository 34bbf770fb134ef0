//! A detached job is not lost: not under another home directory, and not after YARN has killed it.

use serde_json::Value;

use super::edge_node::EdgeNode;
use crate::rig::{HOLD, Outcome, assert_mentions, wait_for, wait_until};

/// Runs a command under a home directory that has no record of any job.
fn elsewhere(edge: &EdgeNode, words: &str) -> Outcome {
    let state = edge.sandbox.path(&format!("state{}", fastrand::u64(..)));
    edge.mpictl(words).env("XDG_STATE_HOME", state).finish()
}

fn json(outcome: Outcome) -> Value {
    serde_json::from_str(&outcome.success()).unwrap()
}

fn row_of(listing: &Value, job: &str) -> Value {
    listing.as_array().unwrap().iter().find(|row| row["id"] == job).unwrap().clone()
}

#[test]
fn another_home_directory_lists_reads_and_ends_a_live_job_by_our_id() {
    let Some(edge) = EdgeNode::new() else { return };
    let job =
        edge.detach("-n 2 --name far", "trap 'echo graceful' TERM; echo ready; sleep 600 & wait");
    let application = edge.application_id();
    wait_until("both ranks", || {
        elsewhere(&edge, &format!("logs {job}")).success() == "ready\nready\n"
    });
    for shown in [
        edge.mpictl("status").arg(&job).succeed(),
        elsewhere(&edge, &format!("status {job}")).success(),
    ] {
        assert_mentions(
            &shown,
            &["RUNNING", &format!("App      {application}"), &format!("/proxy/{application}")],
        );
    }
    let row = row_of(&json(elsewhere(&edge, "status --json")), &job);
    assert_eq!(
        [&row["state"], &row["name"], &row["application_id"]],
        ["RUNNING", "far", &application]
    );

    let stranger =
        edge.mpictl("logs").arg(&application).env("XDG_STATE_HOME", edge.sandbox.path("stranger"));
    assert_mentions(
        stranger.env("HADOOP_USER_NAME", "stranger").finish().refusal(1),
        &["another user's"],
    );

    elsewhere(&edge, &format!("kill {job}")).success();
    assert_eq!(elsewhere(&edge, &format!("logs {job} --rank 0")).success(), "ready\ngraceful\n");
    for listing in
        [json(edge.mpictl("status --json").finish()), json(elsewhere(&edge, "status --json"))]
    {
        assert_eq!(row_of(&listing, &job)["exit_code"], 143);
    }
    assert!(!edge.mpictl("status --ended 0").succeed().contains(&job));
    edge.assert_ended("KILLED");
}

#[test]
fn a_job_that_yarn_has_killed_is_still_described() {
    let Some(edge) = EdgeNode::new() else { return };
    let job = edge.detach("-n 2 --name doomed", HOLD);
    let application = edge.application_id();
    assert_eq!(edge.tool("yarn", "application -kill").arg(&application).finish().code, 0);
    wait_until("the master to be gone", || edge.processes("yarn-master").is_empty());
    for status in [json(elsewhere(&edge, &format!("status --json {job}"))), edge.status(&job)] {
        assert_eq!(
            [
                &status["id"],
                &status["name"],
                &status["state"],
                &status["command"][2],
                &status["application_id"]
            ],
            [&job, "doomed", "KILLED", HOLD, &application]
        );
        assert!(
            status["size"] == 2 && status["exit_code"] == 143 && status["ended_at"].is_string(),
            "{status}"
        );
    }
    for logs in [edge.mpictl("logs").arg(&job).finish(), elsewhere(&edge, &format!("logs {job}"))] {
        assert_mentions(&logs.stderr, &[&format!("yarn logs -applicationId {application}")]);
    }
}

#[test]
fn the_command_that_logs_gives_reads_the_output_of_a_job_that_yarn_has_killed() {
    let Some(edge) = EdgeNode::new() else { return };
    let job = edge.detach("-n 2", &format!("echo from rank $MPICTL_RANK; {HOLD}"));
    wait_until("both ranks", || {
        edge.mpictl("logs").arg(&job).succeed().matches("ready").count() == 2
    });
    assert_eq!(edge.tool("yarn", "application -kill").arg(edge.application_id()).finish().code, 0);
    let hint = wait_for("the hint", || {
        Some(edge.mpictl("logs").arg(&job).finish().stderr).filter(|it| it.contains('`'))
    });
    let command = hint.split('`').nth(1).unwrap().replace('\'', "");
    let logs = wait_for("both containers' logs", || {
        let text = edge.tool("yarn", command.strip_prefix("yarn ").unwrap()).finish().text();
        (text.matches("ready").count() == 2).then_some(text)
    });
    assert_mentions(&logs, &["LogAggregationType: AGGREGATED", "from rank 0", "from rank 1"]);
    assert!(!logs.contains("launch_container"), "{logs}");
}

#[test]
fn a_job_that_is_detached_later_is_entered_and_kept_like_any_detached_one() {
    let Some(edge) = EdgeNode::new() else { return };
    let rank = "trap 'echo bye; exit 3' USR1; echo $MPICTL_JOB; while :; do sleep 0.1; done";
    let mut run = edge.run("").sh(rank).start();
    run.wait_for_output("\n", 1);
    let first_line = run.stdout();
    let job = first_line.trim_end();
    assert_eq!(edge.mpictl(&format!("exec {job} printenv MPICTL_JOB")).succeed(), first_line);

    edge.mpictl("detach").arg(job).succeed();
    assert_eq!(run.finish().code, 0);
    let mut attach = edge.mpictl("attach").arg(job).start();
    attach.wait_for_output(job, 1);
    edge.mpictl(&format!("signal {job} USR1")).succeed();
    let attached = attach.finish();
    assert_eq!((attached.code, attached.text()), (3, format!("{job}\nbye\n")));

    // Only the `run` that submitted a job waits for the end of its application.
    edge.wait_for_end();
    edge.assert_ended("FAILED");
    assert_eq!(
        elsewhere(&edge, &format!("logs --stdout {job}")).success(),
        format!("{job}\nbye\n")
    );
}
