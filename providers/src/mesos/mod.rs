//! Apache Mesos. `mpictl run` is a framework on the v1 HTTP scheduler API, and each of its tasks
//! runs an agent.
//!
//! `scheduler` makes every decision, with `choice` for the use of offers, and neither does I/O.
//! `framework` feeds them the master's events and carries out what they return.

mod attributes;
mod binary;
mod calls;
mod choice;
mod config;
mod event;
mod framework;
mod master;
mod offer;
mod plan;
mod provider;
mod records;
mod scheduler;
mod status;

pub use self::attributes::Attributes;
pub use self::provider::MesosProvider;

/// How many characters are kept of each end of a long message. Mesos puts paths in the middle, and
/// the cause last.
const KEPT_CHARACTERS: usize = 120;

/// Shortens what a peer said to one line.
fn excerpt(text: &str) -> String {
    let mut line: Vec<char> =
        text.split_whitespace().collect::<Vec<_>>().join(" ").chars().collect();
    if line.len() > 2 * KEPT_CHARACTERS {
        line.splice(KEPT_CHARACTERS..line.len() - KEPT_CHARACTERS, "...".chars());
    }
    line.into_iter().collect()
}
