//! What the ResourceManager says of an application, and the job's end as a master leaves it there.

use std::fmt;
use std::str::FromStr;

use mpictl_common::files::Hasher;
use mpictl_common::ids::JobId;
use mpictl_common::signal::Signal;
use mpictl_common::trust::Address;
use mpictl_common::verdict;
use mpictl_proto::v1::{Application, JobState, JobStatus, Reason, Verdict};
use serde::{Deserialize, Serialize};

use super::bridge::Row;
use super::{Error, exits};

/// Stands between the verdict's words and the rest of it, in the application's diagnostics.
const MARK: &str = "\nmpictl:";

/// Stands for a reason that a later release named. No `Reason` has this number, so it reads as a failure.
const UNKNOWN_REASON: i32 = -1;

/// YARN's id for an application, `application_TIME_NUMBER`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ApplicationId(String);

/// What the ResourceManager says of an application.
#[derive(Debug, Clone)]
pub struct Report {
    pub id: ApplicationId,
    pub queue: String,
    pub state: State,
    /// The name, the user, the times and the tracking URL.
    facts: JobStatus,
}

/// The state of an application.
#[derive(Debug, Clone, PartialEq)]
pub enum State {
    /// The master is not up yet. The text has YARN's state, and its reason if it gives one.
    Waiting(String),
    /// The master listens at this host and port.
    Running(String, u16),
    /// The job has ended. Its id is empty if the master died without leaving a verdict.
    Ended(Box<JobStatus>),
}

/// What a master writes after [`MARK`], as JSON.
#[derive(Serialize, Deserialize)]
struct End {
    job: String,
    /// The reason's name in the protocol, or its number if the writer knew no name for it.
    reason: String,
    exit_code: u32,
    attempt: u32,
    size: u32,
}

impl FromStr for ApplicationId {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (time, number) =
            text.strip_prefix("application_").and_then(|rest| rest.split_once('_')).ok_or(())?;
        let digits = |text: &str| {
            (1..=18).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_digit())
        };
        (digits(time) && digits(number)).then(|| Self(text.to_owned())).ok_or(())
    }
}

impl fmt::Display for ApplicationId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl ApplicationId {
    /// Returns the id of the application's job. It follows from the application's, so that any edge
    /// node can find the one from the other. The jobs of release 0.1.0 had random ids.
    pub fn job_id(&self) -> JobId {
        let mut hasher = Hasher::default();
        hasher.update(self.0.as_bytes());
        let digest = hasher.finish().to_bytes();
        JobId::from_bits(digest.iter().take(8).fold(0, |bits, byte| bits << 8 | u64::from(*byte)))
    }
}

impl Report {
    pub(super) fn read(mut row: Row) -> Result<Self, Error> {
        let id: ApplicationId = row.parse()?;
        let (queue, name, user, tracking_url) = (row.text(), row.text(), row.text(), row.text());
        let (submitted_at_ms, ended_at_ms) =
            (row.parse()?, Some(row.parse()?).filter(|ms| *ms > 0));
        let application = Some(Application { id: id.to_string(), tracking_url });
        let facts = JobStatus {
            name,
            user,
            submitted_at_ms,
            ended_at_ms,
            application,
            ..JobStatus::default()
        };
        Ok(Self { state: State::read(&id, row)?, id, queue, facts })
    }

    /// Returns where the application's master listens, if one does.
    pub fn master_address(&self) -> Option<Address> {
        let State::Running(host, port) = &self.state else { return None };
        Address::with_default_port(host, *port).ok()
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.state, State::Ended(_))
    }

    pub fn ended_at_ms(&self) -> Option<u64> {
        self.has_ended().then(|| self.facts.ended_at_ms.unwrap_or_default())
    }

    /// Describes the job, from this report and from its description at submission if that is known.
    pub fn status(&self, described: Option<JobStatus>) -> JobStatus {
        let JobStatus { submitted_at_ms, ended_at_ms, application, .. } = self.facts.clone();
        let base = described.unwrap_or_else(|| JobStatus {
            id: self.id.job_id().to_string(),
            ..self.facts.clone()
        });
        let mut status = JobStatus { submitted_at_ms, ended_at_ms, application, ..base };
        match &self.state {
            State::Waiting(phase) => status.progress.clone_from(phase),
            State::Running(..) => status.set_state(JobState::Running),
            State::Ended(end) => {
                (status.state, status.verdict) = (end.state, end.verdict.clone());
                if !end.id.is_empty() {
                    (status.id, status.attempt, status.size) =
                        (end.id.clone(), end.attempt, end.size);
                }
            }
        }
        status
    }
}

impl State {
    fn read(id: &ApplicationId, mut row: Row) -> Result<Self, Error> {
        let (state, kind, host, port, diagnostics) =
            (row.text(), row.text(), row.text(), row.text(), row.text());
        if kind != "mpictl" {
            return Err(Error::Setup(format!(
                "{id} is not mpictl's but of type {kind}; use `yarn application`"
            )));
        }
        let detail = exits::detail(&diagnostics);
        let verdict = match (state.as_str(), port.parse()) {
            ("RUNNING", Ok(port)) => return Ok(Self::Running(host, port)),
            ("FINISHED" | "FAILED" | "KILLED", _) if let Some(status) = ending(&diagnostics) => {
                return Ok(Self::Ended(status.into()));
            }
            ("KILLED", _) => verdict::killed(Signal::TERM, format!("YARN: {detail}")),
            ("FINISHED" | "FAILED", _) if diagnostics.contains("exitCode") => Verdict {
                message: format!(
                    "the ApplicationMaster of {id} was lost: {}",
                    exits::of_master(&diagnostics)
                ),
                reason: Reason::NodeLost.into(),
                ..verdict::internal("")
            },
            ("FINISHED" | "FAILED", _) => verdict::internal(format!("{id} failed: {detail}")),
            _ => {
                // The scheduler starts with a time and ends with a page of figures.
                let reason = detail
                    .strip_prefix('[')
                    .and_then(|rest| rest.split_once(']'))
                    .map_or(&*detail, |(_, rest)| rest);
                let reason = reason.split("Details :").next().unwrap_or_default().trim();
                return Ok(Self::Waiting(
                    format!("{id} is {state}. {reason}").trim_end_matches([' ', '.']).to_owned(),
                ));
            }
        };
        Ok(Self::Ended(ended(verdict, JobStatus::default()).into()))
    }
}

/// Builds the application's last diagnostics: the verdict's words, and then what else `status` and
/// `wait` need.
pub(super) fn diagnostics(status: &JobStatus) -> String {
    let verdict = status.verdict.clone().unwrap_or_default();
    let reason = Reason::try_from(verdict.reason);
    let end = End {
        job: status.id.clone(),
        reason: reason.map_or_else(|_| verdict.reason.to_string(), |it| it.as_str_name().into()),
        exit_code: verdict.exit_code,
        attempt: status.attempt,
        size: status.size,
    };
    format!("{}{MARK}{}", verdict.message, serde_json::to_string(&end).unwrap_or_default())
}

/// Reads back what [`diagnostics`] wrote.
fn ending(diagnostics: &str) -> Option<JobStatus> {
    let (message, rest) = diagnostics.rsplit_once(MARK)?;
    let End { job, reason, exit_code, attempt, size } =
        serde_json::Deserializer::from_str(rest).into_iter().next()?.ok()?;
    let known = Reason::from_str_name(&reason).map(i32::from);
    let reason = known.or_else(|| reason.parse().ok()).unwrap_or(UNKNOWN_REASON);
    let verdict = Verdict { reason, exit_code, message: message.to_owned() };
    Some(ended(verdict, JobStatus { id: job, attempt, size, ..JobStatus::default() }))
}

fn ended(verdict: Verdict, status: JobStatus) -> JobStatus {
    JobStatus { state: verdict::final_state(&verdict).into(), verdict: Some(verdict), ..status }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_verdict_comes_back_from_the_diagnostics_whatever_its_words() {
        for verdict in [Verdict::default(), verdict::not_found("no \"x\"\nmpictl:{} here")] {
            let status = ended(
                verdict,
                JobStatus { id: "j".into(), attempt: 2, size: 4, ..Default::default() },
            );
            assert_eq!(ending(&format!("{} and YARN's own", diagnostics(&status))), Some(status));
        }
    }

    #[test]
    fn a_reason_from_a_later_release_is_a_failure_with_its_own_words() {
        let newer = Verdict { reason: 1000, exit_code: 0, message: "new".into() };
        let written = diagnostics(&ended(newer.clone(), JobStatus::default()));
        assert_eq!(ending(&written).unwrap().verdict, Some(newer));

        let status = ending(&written.replace("1000", "REASON_NEW")).unwrap();
        assert_eq!(status.state(), mpictl_proto::v1::JobState::ErrorFinished);
        let verdict = status.verdict.unwrap();
        assert_eq!((verdict::exit_code(&verdict), &*verdict.message), (125, "new"));
    }
}
