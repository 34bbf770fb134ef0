//! The client's end of the ranks' standard streams: [`Terminal`] for an attached `run`, and
//! [`print_logs`] for stored output.
//!
//! Output goes from the call through [`printer`], which keeps lines whole with [`weave`], to a
//! [`sink`] for each descriptor, or else to [`files`]. Only threads of their own touch the
//! descriptors, so no reader or writer can block the runtime or the exit of the process.

mod files;
mod input;
pub mod live_line;
mod logs;
mod offsets;
mod pattern;
mod printer;
mod redial;
mod sink;
mod stdin;
mod terminal;
#[cfg(test)]
mod tests;
mod weave;

pub use logs::print_logs;
pub use pattern::{Pattern, Style};
pub use terminal::{Options, Terminal};

type Descriptor = Box<dyn std::os::fd::AsFd + Send>;
