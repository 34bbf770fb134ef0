//! Implements `mpictl status --watch`, which shows a report again whenever it changes.
//!
//! On a terminal each report replaces the last, and otherwise they follow one another. Watching a
//! job ends with the job. Watching the list goes on until it is interrupted.

use std::io::{self, Write};
use std::time::Duration;

use mpictl_common::ids::JobId;
use mpictl_common::wording::has_ended;
use mpictl_proto::v1::{JobStatus, WatchRequest};
use tokio::time::timeout;
use tonic::Status;

use super::control::RECONNECT_TIMEOUT;
use crate::client::{Client, answer};
use crate::console;
use crate::failure::Failure;

/// How often the status is fetched. The coordinator announces changes of a job, but not of its
/// ranks or of the list.
pub const INTERVAL: Duration = Duration::from_secs(1);

/// Prints each report that differs from the one before.
#[derive(Default)]
pub struct ReportPrinter {
    shown: String,
}

impl ReportPrinter {
    /// Prints the report if it has changed. Returns false once stdout can no longer be written.
    pub fn show(&mut self, report: String) -> bool {
        if report == self.shown {
            return true;
        }
        self.shown = report;
        let text = match console::screen() {
            Some(screen) => format!("\x1b[H\x1b[J{}", fit(&self.shown, screen.height)),
            None => self.shown.clone(),
        };
        writeln!(io::stdout().lock(), "{text}\n").is_ok()
    }
}

/// Cuts a report to a terminal's height, leaving room for the blank line and the cursor.
fn fit(report: &str, height: usize) -> String {
    let (lines, room) = (report.lines().count(), height.saturating_sub(2).max(2));
    if lines <= room {
        return report.to_owned();
    }
    let kept: Vec<_> = report.lines().take(room - 1).collect();
    format!("{}\n… {} more lines", kept.join("\n"), lines - kept.len())
}

/// Shows a job until it ends. It reconnects if the connection breaks.
pub async fn job(
    mut client: Client,
    job: JobId,
    render: impl Fn(&JobStatus) -> Result<String, Failure>,
) -> Result<(), Failure> {
    let mut printer = ReportPrinter::default();
    loop {
        match follow(&client, job, |status| Ok(printer.show(render(status)?))).await {
            Ok(shown) => return shown,
            Err(status) => client.recover(&status, RECONNECT_TIMEOUT).await?,
        }
    }
}

/// Calls `show` with each status until the job ends or `show` returns false. The outer error is a
/// failure of the connection, and the inner one is from `show`.
async fn follow(
    client: &Client,
    job: JobId,
    mut show: impl FnMut(&JobStatus) -> Result<bool, Failure>,
) -> Result<Result<(), Failure>, Status> {
    let mut changes = answer(client.jobs().watch(WatchRequest { job: job.to_string() })).await?;
    let early = || Status::unavailable("it closed the stream before the job ended");
    loop {
        let announced = match timeout(INTERVAL, changes.message()).await {
            Err(_) => None,
            Ok(summary) => Some(summary?.ok_or_else(early)?),
        };
        let status = match client.try_get(job).await {
            Ok(status) => status,
            // A `run` that holds the coordinator exits with its job, so only its last summary is
            // left.
            Err(failure) => {
                let mut last = announced;
                while let Ok(Ok(Some(later))) = timeout(INTERVAL, changes.message()).await {
                    last = Some(later);
                }
                last.filter(has_ended).ok_or(failure)?
            }
        };
        match show(&status) {
            Ok(true) if !has_ended(&status) => {}
            shown => return Ok(shown.map(drop)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_keeps_its_top_on_a_low_screen() {
        assert_eq!(fit("a\nb\nc\nd\ne", 5), "a\nb\n… 3 more lines");
        assert_eq!(fit("a\nb\nc", 5), "a\nb\nc");
    }
}
