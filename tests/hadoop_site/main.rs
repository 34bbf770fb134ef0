//! The tests that need `scripts/with-hadoop --kerberos --shared-site`, and skip without it.

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "a panic is how a test fails")]
#![allow(clippy::disallowed_methods, reason = "a test may start bare threads and tasks")]

/// These two are public, since only a part of each is used here.
#[path = "../hadoop/yarn/edge_node.rs"]
pub mod edge_node;
#[path = "../system/rig/mod.rs"]
#[expect(unused_macros, unused_imports, clippy::new_without_default)]
pub mod rig;

mod java;
mod kerberos;
mod page;
mod queues;
#[path = "../hadoop/yarn/succession.rs"]
mod succession;

use self::edge_node::EdgeNode;

/// Returns the edge node if its cluster is the one that these tests need.
fn of_site(edge: Option<EdgeNode>) -> Option<EdgeNode> {
    let edge = edge?;
    let site = std::fs::read_to_string(edge.home.join("etc/hadoop/yarn-site.xml")).unwrap();
    if site.contains("root.narrow") && site.contains("keytab") {
        return Some(edge);
    }
    rig::skip("it runs under scripts/with-hadoop --kerberos --shared-site");
    None
}
