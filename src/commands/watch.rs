//! `mpictl status --watch`: the same report again and again, in place on a terminal and otherwise
//! one after another. A job's ends with the job; a list's goes on until it is interrupted.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use mpictl_common::ids::JobId;
use mpictl_common::states::State;
use mpictl_proto::v1::{JobStatus, WatchRequest};
use tokio::time::timeout;
use tonic::Status;

use crate::client::{Client, explain};
use crate::failure::Failure;

/// The coordinator announces changes of a job, but not of its ranks or of the list.
pub const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Screen {
    shown: String,
}

impl Screen {
    /// False once nobody is reading.
    pub fn show(&mut self, report: String) -> bool {
        if report == self.shown {
            return true;
        }
        self.shown = report;
        let mut stdout = io::stdout().lock();
        let clear = if stdout.is_terminal() { "\x1b[H\x1b[J" } else { "" };
        writeln!(stdout, "{clear}{}\n", self.shown).is_ok()
    }
}

pub async fn job(
    client: &Client,
    job: JobId,
    render: impl Fn(&JobStatus) -> Result<String, Failure>,
) -> Result<(), Failure> {
    let mut changes =
        client.ask(client.jobs().watch(WatchRequest { job: job.to_string() })).await?;
    let mut screen = Screen::default();
    loop {
        let announced = match timeout(INTERVAL, changes.message()).await {
            Err(_) => None,
            Ok(Ok(Some(summary))) => Some(summary),
            Ok(ended) => {
                let early = || Status::unavailable("it closed the stream before the job ended");
                return Err(explain(&client.route, &ended.err().unwrap_or_else(early)));
            }
        };
        let status = match client.get(job).await {
            Ok(status) => status,
            // A `run` leaves with its job, and then its last summary is all that there is.
            Err(failure) => {
                let mut last = announced;
                while let Ok(Ok(Some(later))) = timeout(INTERVAL, changes.message()).await {
                    last = Some(later);
                }
                last.filter(|summary| summary.state().is_final()).ok_or(failure)?
            }
        };
        if !screen.show(render(&status)?) || status.state().is_final() {
            return Ok(());
        }
    }
}
