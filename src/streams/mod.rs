//! The client's end of the ranks' standard streams: [`AttachedStreams`] serves an attached `run`,
//! [`CommandStreams`] serves `exec`, and [`print_logs`] prints stored output.
//!
//! Output arrives on a gRPC call. [`offsets`] drops what was received before, and [`printer`]
//! queues the rest. [`merge`] keeps lines whole, and then a [`sink`] writes to stdout or stderr, or
//! [`files`] writes to files. Input goes the other way, from [`stdin`] through [`input`].
//!
//! Only dedicated threads read and write the descriptors, so a blocked read or write never holds up
//! the runtime or the exit of the process.

mod attached;
mod command;
mod connection;
mod files;
mod input;
pub mod live_line;
mod logs;
mod merge;
mod offsets;
mod pattern;
mod printer;
mod sink;
mod stdin;
pub mod terminal;
#[cfg(test)]
mod tests;

pub use attached::{AttachedStreams, Options, Replay};
pub use command::CommandStreams;
pub use input::InputMode;
pub use logs::print_logs;
pub use pattern::{Field, Pattern, Style};

/// Anything that holds a file descriptor: a standard stream, or a pipe in tests.
type Descriptor = Box<dyn std::os::fd::AsFd + Send>;
