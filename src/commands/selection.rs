//! The options by which `status` and `kill` choose jobs.

use clap::Args;
use mpictl_common::ids::{NodeName, UserName};
use mpictl_proto::v1::{JobFilter, JobState};

#[derive(Args)]
pub struct Selection {
    /// Only this user's jobs
    #[arg(long, value_name = "NAME")]
    user: Option<UserName>,
    /// Only the jobs with this name
    #[arg(long)]
    name: Option<String>,
    /// Only the jobs in one of these states, as in pending,running
    #[arg(long, value_delimiter = ',', value_parser = state)]
    state: Vec<JobState>,
    /// Only the jobs that are on this node, or were when they ended
    #[arg(long, value_name = "NAME")]
    node: Option<NodeName>,
}

impl Selection {
    /// Returns `None` if no option is given.
    pub fn filter(&self) -> Option<JobFilter> {
        let filter = JobFilter {
            user: self.user.as_ref().map(ToString::to_string),
            name: self.name.clone(),
            states: self.state.iter().map(|state| (*state).into()).collect(),
            node: self.node.as_ref().map(ToString::to_string),
            ..Default::default()
        };
        Some(filter).filter(|filter| *filter != JobFilter::default())
    }
}

fn state(text: &str) -> Result<JobState, &'static str> {
    let name = format!("JOB_STATE_{}", text.trim().to_ascii_uppercase().replace('-', "_"));
    JobState::from_str_name(&name)
        .ok_or("write pending, starting, running, finished, error_finished or killed")
}
