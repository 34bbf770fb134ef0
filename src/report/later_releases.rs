//! Checks that the reports show the values of a later release as unknown.

use mpictl_common::wording::has_ended;
use mpictl_proto::v1::{JobStatus, NodeFacts, NodeStatus, RankStatus, ShareStatus, Verdict};
use serde_json::to_value;

use crate::report::{job, json, lists};

/// A number that no enum has in this release.
const NEWER: i32 = 1000;

fn newer_job() -> JobStatus {
    let share = ShareStatus {
        node: "n1".into(),
        state: NEWER,
        enforcement: NEWER,
        node_state: Some(NEWER),
        ranks: vec![RankStatus { state: NEWER, ..RankStatus::default() }],
    };
    let verdict = Some(Verdict { reason: NEWER, ..Verdict::default() });
    JobStatus { state: NEWER, verdict, shares: vec![share], ..JobStatus::default() }
}

fn newer_node() -> NodeStatus {
    let facts = Some(NodeFacts { enforcement: NEWER, ..NodeFacts::default() });
    NodeStatus { name: "n1".into(), state: NEWER, facts, ..NodeStatus::default() }
}

/// Replaces each run of blanks and newlines with one space.
fn words(text: String) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn json_shows_values_of_a_later_release_as_unknown() {
    let job = to_value(json::job(&newer_job())).unwrap();
    for key in ["/state", "/nodes/0/state", "/nodes/0/node_state", "/ranks/0/state"] {
        assert_eq!(job.pointer(key).unwrap(), "UNKNOWN", "{key}");
    }
    assert_eq!(job["nodes"][0]["enforcement"], "unknown");
    assert_eq!(job["reason"], "unknown");
    assert_eq!(job["exit_code"], 125);
    let node = to_value(json::node(&newer_node())).unwrap();
    assert_eq!([&node["state"], &node["enforcement"]], ["UNKNOWN", "unknown"]);
}

#[test]
fn tables_show_values_of_a_later_release_as_unknown() {
    let mut large = newer_job();
    large.shares[0].ranks = vec![large.shares[0].ranks[0]; 17];
    let small = words(job::render(&newer_job(), false, 0));
    let nodes = words(lists::nodes(&[newer_node()]));
    for (text, part) in [
        (&small, "State UNKNOWN Exit 125 (unknown) Limits unknown on n1"),
        (&small, "UNKNOWN, node UNKNOWN 1 n1"),
        (&small, "0 n1 - UNKNOWN"),
        (&words(job::render(&large, false, 0)), "RANKS UNKNOWN 17"),
        (&words(lists::jobs(&[newer_job()], 0)), "UNKNOWN 125"),
        (&nodes, "n1 - UNKNOWN"),
        (&nodes, "- unknown -"),
    ] {
        assert!(text.contains(part), "{part:?} is not in {text:?}");
    }
}

#[test]
fn a_job_in_an_unknown_state_has_ended_only_with_a_verdict() {
    assert!(has_ended(&newer_job()));
    assert!(!has_ended(&JobStatus { verdict: None, ..newer_job() }));
}
