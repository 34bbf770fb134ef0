//! Plain aligned columns, one row to a line, and the cells that several tables share.

use std::time::Duration;

use comfy_table::{Table, presets};
use mpictl_common::units::show_duration;
use mpictl_proto::v1::JobStatus;

use crate::console::escape;

/// The widest that free text may make a column.
const TEXT_WIDTH: usize = 60;

/// Every cell is escaped, and an empty one is written `-`.
pub fn render<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let cell = |text: String| if text.is_empty() { "-".to_owned() } else { escape(&text) };
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(cell)));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

pub fn shorten(text: &str) -> String {
    match text.char_indices().nth(TEXT_WIDTH) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

/// To the second, once there are more than ten of them.
pub fn span(ms: u64) -> String {
    show_duration(Duration::from_millis(if ms < 10_000 { ms } else { ms - ms % 1000 }))
}

/// How long the job has run, or ran.
pub fn run_time(job: &JobStatus, now_ms: u64) -> Option<String> {
    Some(span(job.ended_at_ms.unwrap_or(now_ms).saturating_sub(job.started_at_ms?)))
}

/// The command, with quotes wherever the end of an argument would be unclear.
pub fn command(job: &JobStatus) -> String {
    let quote = |word: &bytes::Bytes| {
        let word = String::from_utf8_lossy(word);
        if word.is_empty() || word.contains(|c: char| c.is_whitespace() || c == '\'') {
            format!("'{}'", word.replace('\'', r"'\''"))
        } else {
            word.into_owned()
        }
    };
    job.command.iter().map(quote).collect::<Vec<_>>().join(" ")
}
