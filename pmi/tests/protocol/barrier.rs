//! Barriers across nodes, and what a rank may do while it waits in one.

use bytes::Bytes;
use mpictl_pmi::{Effect, ReleaseError};

use crate::node::{Node, reply};

const IN: &str = "cmd=barrier_in\n";
const OUT: &str = "cmd=barrier_out rc=0\n";

#[test]
fn puts_appear_everywhere_at_the_release_and_the_last_one_wins() {
    let mut nodes = [Node::new(0..2), Node::new(2..4)];
    let mut joined = Vec::new();
    for (n, node) in nodes.iter_mut().enumerate() {
        node.ask(&format!("cmd=put key=node{n} value=a{n}\n"));
        node.ask(&format!("cmd=put key=both value=b{n}\n"));
        assert!(node.ask("cmd=get key=both\n").contains("rc=1"));
        assert_eq!(node.send(1, IN), [Effect::EnteredBarrier { local: 1 }]);
        joined.extend(node.contribute(0, IN));
    }
    for node in &mut nodes {
        assert_eq!(node.release(joined.clone()), [reply(0, OUT), reply(1, OUT)]);
        node.send(0, IN);
        assert_eq!(node.contribute(1, IN), "", "puts are sent once");
        node.release("");
        for (key, value) in [("node0", "a0"), ("node1", "a1"), ("both", "b1")] {
            let got = node.ask(&format!("cmd=get key={key}\n"));
            assert_eq!(got, format!("cmd=get_result rc=0 value={value}\n"));
        }
    }
}

#[test]
fn requests_behind_a_barrier_wait_for_it() {
    let mut node = Node::new(0..1);
    let data = node.contribute(0, &format!("cmd=put key=k value=v\n{IN}cmd=get key=k\n{IN}{IN}"));
    let next = [Effect::EnteredBarrier { local: 0 }, Effect::Contribute(Bytes::new())];
    let effects = node.release(data);
    assert_eq!(effects[..2], [reply(0, OUT), reply(0, "cmd=get_result rc=0 value=v\n")]);
    assert_eq!(effects[2..], next);
    assert_eq!(node.release("")[1..], next);
}

#[test]
fn an_abort_does_not_wait_for_the_barrier() {
    let mut node = Node::new(0..2);
    node.send(0, IN);
    assert_eq!(node.send(0, "cmd=abort exitcode=7\n"), [Effect::Abort { local: 0, code: 7 }]);
}

#[test]
fn a_refused_release_changes_nothing() {
    let mut node = Node::new(0..1);
    let mut out = Vec::new();
    assert_eq!(node.0.release(Bytes::new(), &mut out), Err(ReleaseError::NotInBarrier));
    let data = node.contribute(0, &format!("cmd=put key=k value=v\n{IN}"));
    for cut in 1..data.len() {
        let cut_short = [&data, &data[..cut]].concat();
        assert_eq!(node.0.release(cut_short.into(), &mut out), Err(ReleaseError::Truncated));
    }
    assert_eq!(out, []);
    assert_eq!(node.release(""), [reply(0, OUT)]);
    assert!(node.ask("cmd=get key=k\n").contains("rc=1"));
}

#[test]
fn the_addresses_of_1024_nodes_are_served_from_the_release_itself() {
    let address = |n: usize| format!("{n:05}").repeat(1000);
    let contributions = (0..1024).map(|n| {
        Node::new(0..1).contribute(0, &format!("cmd=put key=bc-{n} value={}\n{IN}", address(n)))
    });
    let data = Bytes::from(contributions.collect::<Vec<_>>().concat());
    let mut node = Node::new(0..1);
    node.contribute(0, IN);
    node.release(data.clone());
    assert!(!data.is_unique());
    for n in 0..1024 {
        let got = node.ask(&format!("cmd=get key=bc-{n}\n"));
        assert_eq!(got, format!("cmd=get_result rc=0 value={}\n", address(n)));
    }
}

#[test]
fn a_dropped_rank_is_not_waited_for_whether_or_not_it_had_entered() {
    for entered in [false, true] {
        let (mut node, mut out) = (Node::new(0..3), Vec::new());
        node.send(2, &format!("cmd=put key=last value=words\n{}", if entered { IN } else { "" }));
        node.send(0, IN);
        node.0.drop_rank(2, &mut out);
        node.0.drop_rank(2, &mut out);
        assert_eq!(out, []);
        node.0.drop_rank(1, &mut out);
        let [Effect::Contribute(data)] = &out[..] else { panic!("{out:?}") };
        assert_eq!(node.release(data.clone()), [reply(0, OUT)]);
        assert_eq!(node.ask("cmd=get key=last\n"), "cmd=get_result rc=0 value=words\n");

        // The release still comes after the last rank has died in the barrier.
        node.contribute(0, IN);
        node.0.drop_rank(0, &mut out);
        assert_eq!((out.len(), node.release("")), (1, vec![]));
    }
}

#[test]
fn the_list_of_the_dead_fits_a_line_of_mpich() {
    let mut node = Node::new(0..1);
    node.0.list_dead(0..1000);
    let reply = node.ask("cmd=get key=PMI_dead_processes\n");
    assert!(
        reply.starts_with("cmd=get_result rc=0 value=0,1,2,") && reply.ends_with(",266\n"),
        "{reply}"
    );
    assert!(reply.len() < 1024);
}
