//! Each limit admits what it states and refuses more, by name.

use bytes::Bytes;
use mpictl_pmi::limits::*;
use mpictl_pmi::{Effect, ProtocolError, ReleaseError};

use crate::node::{Node, mpich};

const IN: &str = "cmd=barrier_in\n";

/// Sends the texts in turn, and returns how many passed before one broke `limit`.
#[track_caller]
fn admitted(node: &mut Node, limit: usize, texts: impl IntoIterator<Item = String>) -> usize {
    for (count, text) in texts.into_iter().enumerate() {
        if let Some(Effect::Violation { error, .. }) = node.send(0, &text).pop() {
            assert!(
                matches!(error, ProtocolError::TooLarge { limit: named, .. } if named == limit)
            );
            return count;
        }
    }
    panic!("the limit of {limit} was never reached");
}

fn put(key: usize, value: usize) -> String {
    format!("cmd=put key={} value={}\n", "k".repeat(key), "v".repeat(value))
}

#[test]
fn keys_values_and_messages() {
    let padded = |head: &str, size: usize| head.to_owned() + &"x".repeat(size - head.len());
    let cases: [(usize, &dyn Fn(usize) -> String); 4] = [
        (MAX_KEY_BYTES, &|size| put(size, 1)),
        (MAX_VALUE_BYTES, &|size| put(1, size)),
        (MAX_MESSAGE_BYTES, &|size| padded("cmd=get_appnum x=", size) + "\n"),
        (MAX_MESSAGE_BYTES, &|size| mpich(&padded("cmd=job-getid;x=", size))),
    ];
    for (limit, text) in cases {
        assert_eq!(admitted(&mut Node::new(0..1), limit, [text(limit), text(limit + 1)]), 1);
    }
}

#[test]
fn an_oversized_message_is_refused_before_its_end() {
    for text in ["999999".into(), "cmd=".repeat(MAX_MESSAGE_BYTES)] {
        assert_eq!(admitted(&mut Node::new(0..1), MAX_MESSAGE_BYTES, [text]), 0);
    }
}

#[test]
fn a_spawn_that_never_ends() {
    let mut node = Node::new(0..1);
    node.send(0, "mcmd=spawn\n");
    let lines = (0..2000).map(|_| "x".repeat(1023) + "\n");
    assert_eq!(admitted(&mut node, MAX_SPAWN_BYTES, lines), MAX_SPAWN_BYTES / 1024 - 1);
}

#[test]
fn requests_sent_while_waiting() {
    let mut node = Node::new(0..1);
    node.send(0, IN);
    let requests = (0..MAX_PIPELINED_BYTES).map(|_| IN.into());
    assert_eq!(admitted(&mut node, MAX_PIPELINED_BYTES, requests), MAX_PIPELINED_BYTES / IN.len());
}

#[test]
fn puts_between_barriers() {
    let fits = MAX_CONTRIBUTION_BYTES / (4 + 1 + MAX_VALUE_BYTES);
    let puts = (0..=fits).map(|_| put(1, MAX_VALUE_BYTES));
    assert_eq!(admitted(&mut Node::new(0..1), MAX_CONTRIBUTION_BYTES, puts), fits);
}

#[test]
fn node_attributes_count_once_however_often_they_are_replaced() {
    let value = "v".repeat(MAX_VALUE_BYTES);
    let put = |key| mpich(&format!("cmd=info-putnodeattr;key={key};value={value};"));
    let puts = (0..300).map(|_| 0).chain(0..300).map(put);
    // Keys and the table's own entries count too, so a little under 256 such values fit.
    assert_eq!(admitted(&mut Node::new(0..1), MAX_NODE_ATTRIBUTE_BYTES, puts), 300 + 254);
}

#[test]
fn the_store_is_bounded_across_barriers() {
    let mut node = Node::new(0..1);
    let mebibyte = node.contribute(0, &(put(1, (16 << 10) - 5).repeat(64) + IN));
    for _ in 0..MAX_STORE_BYTES >> 20 {
        node.release(mebibyte.clone());
        node.contribute(0, IN);
    }
    assert_eq!(node.0.release(mebibyte, &mut Vec::new()), Err(ReleaseError::StoreFull));
}

#[test]
fn tiny_pairs_are_bounded_by_their_number() {
    let mut node = Node::new(0..1);
    let pair = node.contribute(0, &(put(1, 1) + IN));
    let data = Bytes::from(pair.repeat(MAX_STORE_PAIRS + 1));
    assert_eq!(node.0.release(data, &mut Vec::new()), Err(ReleaseError::StoreFull));
}
