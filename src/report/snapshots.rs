//! Compares the tables and the JSON with recorded snapshots. The JSON may gain keys, but no key may
//! be removed or changed.

use insta::assert_snapshot;
use mpictl_proto::v1 as pb;

use super::{job, json, lists, members};

const NOW: u64 = 1_800_000_100_000;

fn failed_job() -> pb::JobStatus {
    let share = |rank: u32, state: pb::RankState, exit_code| pb::ShareStatus {
        node: format!("n{}", rank + 1),
        state: pb::ShareState::ErrorFinished.into(),
        ranks: vec![pb::RankStatus {
            process: Some(pb::Process { world: 0, rank }),
            state: state.into(),
            pid: Some(4711 + rank),
            exit_code: Some(exit_code),
            cpu_ms: Some(1500),
            peak_memory_bytes: Some(64 << 20),
            ..Default::default()
        }],
        ..Default::default()
    };
    pb::JobStatus {
        id: "7k2m9x4bq0ta".into(),
        user: "u1".into(),
        state: pb::JobState::ErrorFinished.into(),
        size: 2,
        command: vec!["./solver".into(), "a b".into()],
        attempt: 1,
        verdict: Some(pb::Verdict {
            reason: pb::Reason::RankExit.into(),
            exit_code: 3,
            message: "rank 1 on node n2 (pid 4712) exited with code 3".into(),
        }),
        submitted_at_ms: NOW - 90_000,
        started_at_ms: Some(NOW - 80_000),
        ended_at_ms: Some(NOW - 5_000),
        shares: vec![
            share(0, pb::RankState::Killed, 143),
            share(1, pb::RankState::ErrorFinished, 3),
        ],
        ..Default::default()
    }
}

fn node() -> pb::NodeStatus {
    let attributes = [("rack".into(), "a".into())].into();
    let facts = pb::NodeFacts {
        host: "h1".into(),
        address: "10.0.0.1".into(),
        cores: 8,
        memory_bytes: 32 << 30,
        attributes,
        ..Default::default()
    };
    pb::NodeStatus {
        name: "n1".into(),
        facts: Some(facts),
        free_cores: 6,
        free_memory_bytes: 30 << 30,
        jobs: 1,
        ..Default::default()
    }
}

fn tokens_and_users(as_json: bool) -> [String; 2] {
    let expires_at_ms = NOW + 5_400_000;
    let token = pb::TokenStatus {
        id: "9f86d081884c".into(),
        user: None,
        creator: Some("root".into()),
        uses: 3,
        uses_left: 1,
        expires_at_ms,
        admin: false,
    };
    let user = pb::UserStatus { name: "u1".into(), admin: false, keys: 2, expires_at_ms };
    [
        members::tokens(&[token], as_json, NOW).unwrap(),
        members::users(&[user], as_json, NOW).unwrap(),
    ]
}

#[test]
fn tables() {
    let own = [
        lists::jobs(&[failed_job()], NOW),
        job::render(&failed_job(), false, NOW),
        lists::nodes(&[node()]),
    ];
    assert_snapshot!([&own[..], &tokens_and_users(false)].concat().join("\n=====\n"));
}

#[test]
fn json() {
    let (job, node) = (failed_job(), node());
    let own = [
        json::render(&json::job(&job)),
        json::render(&[json::summary(&job)]),
        json::render(&[json::node(&node)]),
    ];
    assert_snapshot!(
        [&own.map(Result::unwrap)[..], &tokens_and_users(true)].concat().join("\n=====\n")
    );
}
