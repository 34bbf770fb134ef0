//! Implements `mpictl usage`.

use std::time::Duration;

use clap::Args;
use mpictl_common::units::{millis, parse_duration};
use mpictl_proto::v1::UsageRequest;

use crate::client::{Client, answer, explain_newer_call};
use crate::console;
use crate::failure::Failure;
use crate::profile::Profiles;
use crate::report::usage;

#[derive(Args)]
pub struct Usage {
    /// Count only this much of the past [default: all]
    #[arg(long, value_name = "DUR", value_parser = parse_duration)]
    since: Option<Duration>,
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
    /// Print CSV, for a spreadsheet
    #[arg(long, conflicts_with = "json")]
    csv: bool,
}

impl Usage {
    pub async fn execute(self, profiles: &Profiles) -> Result<(), Failure> {
        let client = Client::of_cluster(profiles).await?;
        let answered =
            answer(client.jobs().usage(UsageRequest { span_ms: self.since.map(millis) })).await;
        let users = answered.map_err(|it| explain_newer_call(&client.route, &it, "usage"))?.users;
        console::print(&match (self.json, self.csv) {
            (true, _) => usage::json(&users)?,
            (_, true) => usage::csv(&users),
            _ => usage::table(&users),
        })
    }
}
