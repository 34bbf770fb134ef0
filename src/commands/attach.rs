//! Implements `mpictl detach` and `mpictl attach`.

use clap::Args;
use mpictl_common::ids::JobId;
use mpictl_common::transport::Route;
use mpictl_proto::v1::{DetachRequest, TakeOverRequest};

use crate::client::{Client, answer, explain_newer_call};
use crate::failure::Failure;
use crate::job_holder::JobHolder;
use crate::profile::Profiles;
use crate::run::leaving::OnDisconnect;
use crate::run::{self, place};
use crate::streams::Style;

#[derive(Args)]
pub struct Detach {
    /// The job's id
    job: String,
}

#[derive(Args)]
pub struct Attach {
    /// The job's id
    job: String,
    /// Of the output so far, print only the last N lines of each stream
    #[arg(long, value_name = "N")]
    tail: Option<u64>,
    /// Start each line of output with its rank
    #[arg(long)]
    label: bool,
    /// What happens to the job if this command is cut off or hung up
    #[arg(long, value_name = "ACTION", ignore_case = true, default_value = "detach")]
    on_disconnect: OnDisconnect,
}

impl Detach {
    pub async fn execute(self, profiles: &Profiles) -> Result<(), Failure> {
        let (client, job) = reach(&self.job, profiles, "detach").await?;
        let request = DetachRequest { job: job.to_string(), client: None };
        let answered = answer(client.jobs().detach(request)).await;
        answered.map(drop).map_err(|status| explain_newer_call(&client.route, &status, "detach"))
    }
}

impl Attach {
    /// Follows the job, and returns its exit code. If mpictl refuses, the code is 125, as for `run`.
    pub async fn execute(self, profiles: &Profiles) -> Result<u8, Failure> {
        self.carry_out(profiles).await.map_err(Failure::apart_from_programs)
    }

    async fn carry_out(self, profiles: &Profiles) -> Result<u8, Failure> {
        let (client, job) = reach(&self.job, profiles, "attach").await?;
        let detach_on_disconnect = self.on_disconnect == OnDisconnect::Detach;
        let request = TakeOverRequest { job: job.to_string(), detach_on_disconnect };
        let taken = answer(client.jobs().take_over(request)).await;
        let taken = taken.map_err(|status| explain_newer_call(&client.route, &status, "attach"))?;
        let style = Style::labelled(self.label && taken.pty_rank.is_none());
        run::take_up(
            client,
            job,
            run::TakenJob { taken, style, tail_lines: self.tail, detach_on_disconnect },
        )
        .await
    }
}

/// Connects to the job's coordinator, if the job can do without its `run`. A provider's cluster is told to
/// keep the result, which that `run` will no longer collect.
async fn reach(job: &str, profiles: &Profiles, command: &str) -> Result<(Client, JobId), Failure> {
    let holder = JobHolder::find(job, profiles).await?;
    if let JobHolder::Coordinator(Route::Unix(_), job) = &holder {
        return Err(Failure::refused(format!(
            "cannot {command} job {job}: its coordinator lives inside its `mpictl run`, and ends \
             with it; that needs {}",
            place::where_jobs_outlive_run()
        )));
    }
    let (client, job) = Client::of_holder(holder).await?;
    if let Some(found) = client.remote.as_ref().filter(|found| found.live_route().is_ok()) {
        found.keep_result().await?;
    }
    Ok((client, job))
}
