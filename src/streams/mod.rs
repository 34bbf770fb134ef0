//! The client's end of the ranks' standard streams: [`AttachedStreams`] for an attached `run`, and
//! [`print_logs`] for stored output.
//!
//! Output goes from the call through [`printer`], which keeps lines whole with [`merge`], to a
//! [`sink`] for each descriptor, or else to [`files`]. Only threads of their own touch the
//! descriptors, so no reader or writer can block the runtime or the exit of the process.

mod attached;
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
#[cfg(test)]
mod tests;

pub use attached::{AttachedStreams, AttachedStreams as Terminal, Options};
pub use logs::print_logs;
pub use pattern::{Pattern, Style};

type Descriptor = Box<dyn std::os::fd::AsFd + Send>;
