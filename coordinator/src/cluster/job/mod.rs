//! One job, from its submission until it is stored as ended and its nodes are clean.
//!
//! An event changes a job's parts. The cluster then calls [`Job::advance`], which makes the moves
//! that follow, and at last [`Job::follow_up`], which stores the job, sends orders and shows the result.

mod attachment;
mod client;
mod deadlines;
mod deaths;
mod follow_up;
mod growth;
mod inheritance;
mod lifecycle;
mod members;
mod meter;
mod news;
mod records;
mod relations;
mod results;
mod status;
mod teardowns;
mod traces;
mod waiting;

use std::cmp::Ordering;
use std::collections::BTreeMap;

use mpictl_common::ids::{AttemptId, JobId, NodeName, UserName};
use mpictl_common::spec::Spec;
use mpictl_proto::v1 as pb;

use self::attachment::Attachment;
use self::client::ClientState;
use self::deaths::EventCount;
use self::growth::Growth;
use self::inheritance::Origin;
pub use self::lifecycle::Advance;
use self::meter::Meter;
pub use self::records::RestoreError;
use self::records::{Revision, UnwrittenParts};
use self::relations::Role;
use self::status::ShownAttempt;
use self::teardowns::Teardowns;
use self::traces::Traces;
use super::Time;
use super::attempt::Attempt;
use super::failure::{self, Fault, Outcome};
use super::queue::Arrival;
use super::saving::Saving;
use super::scheduler::{Obstacle, Shape};

/// The most notices that a job collects. Later ones are dropped, except those of restarts and deaths.
const MAX_NOTICES: usize = 32;
/// How many restarts get a notice each. One more notice says that later ones get none.
const MAX_NOTICED_RESTARTS: u32 = 32;

pub struct Job {
    id: JobId,
    owner: UserName,
    request_id: String,
    spec: Spec,
    arrival: Arrival,
    priority: i32,
    role: Role,
    /// The predecessors that have not ended, each with whether it may fail.
    awaited: BTreeMap<JobId, bool>,
    /// The nodes that could not prepare the job. It goes there again only if they have recovered.
    avoided_nodes: Vec<NodeName>,
    /// Counts the changes to the four fields above, which must be stored.
    edits: u32,
    shape: Shape,
    meter: Meter,
    origin: Origin,
    /// The cluster's count of restores when the job was submitted.
    restores_at_submission: u32,
    submitted_at: Time,
    /// When the job was first `RUNNING`, in any attempt.
    started_at: Option<Time>,
    /// What `started_at` is by this coordinator's clock, if an earlier one stored it.
    corrected_start: Option<Time>,
    phase: Phase,
    /// When the present phase began. For a delayed job it is when the delay ends.
    since: Time,
    /// How many attempts in a row have failed soon after they were placed.
    quick_failures: u32,
    /// How many ranks its latest placed attempt started with, and before that the most that one can.
    size: u32,
    growth: Growth,
    events: EventCount,
    outcome: Outcome,
    shown: Shown,
    /// What is shown instead while a new attempt is not stored.
    shown_attempt: Option<ShownAttempt>,
    client: ClientState,
    attachment: Attachment,
    /// Things to tell the user once.
    notices: Vec<String>,
    /// What the job's provider says that it is waiting for.
    provider_progress: Option<String>,
    /// The job has failed, and its results are final all the same.
    has_partial_results: bool,
    /// When a node last saved a checkpoint, in any attempt that this coordinator has heard from.
    checkpoint_saved_at_ms: Option<u64>,
    traces: Traces,
    saving: Saving<Revision>,
    unwritten: UnwrittenParts,
    /// Nodes that take no new job until this one is stored.
    nodes_awaiting_save: Vec<NodeName>,
    teardowns: Teardowns,
}

enum Phase {
    /// The job waits for its predecessors.
    Held,
    /// The job is an array, and makes its members.
    Dealing,
    Queued(Waiting),
    Placed(Box<Attempt>),
    /// The job waits for its end to be stored and for its nodes to clean up. These were its shares.
    Ended(Vec<pb::ShareStatus>),
}

#[derive(Default)]
struct Waiting {
    delay: Option<Delay>,
    /// What `since` is by this coordinator's clock, if an earlier one stored it.
    corrected_since: Option<Time>,
    obstacle: Obstacle,
    /// Until then an elastic job starts only at its largest size.
    gathers_until: Option<Time>,
    /// How many nodes the job had, if it was stopped to grow.
    grows_from: Option<u32>,
}

/// Why a job that restarts may not be placed before `since`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Delay {
    /// Ranks of the previous attempt may be alive.
    Fence,
    /// Its attempts keep failing quickly.
    BackOff,
}

/// How much of a job's end its watchers have been shown.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Shown {
    Nothing,
    Verdict,
    /// They have also been told that nothing more will come.
    Over,
}

impl Job {
    pub fn new(
        id: JobId,
        owner: UserName,
        request_id: String,
        spec: Spec,
        arrival: Arrival,
        restores_at_submission: u32,
        now: Time,
    ) -> Self {
        let (role, awaited) = (Role::of(id, &spec), predecessors(&spec.queueing().after));
        Self {
            id,
            priority: spec.queueing().priority,
            phase: if awaited.is_empty() { role.first_phase() } else { Phase::Held },
            role,
            awaited,
            avoided_nodes: Vec::new(),
            edits: 0,
            shape: Shape::of(&spec, &owner, &[]),
            meter: Meter::new(pb::StoredMeter { until_ms: now.0, ..Default::default() }),
            owner,
            request_id,
            attachment: Attachment::new(&spec, None),
            size: spec.size(),
            spec,
            arrival,
            origin: Origin::Submitted,
            restores_at_submission,
            submitted_at: now,
            started_at: None,
            corrected_start: None,
            since: now,
            quick_failures: 0,
            growth: Growth::NotRunning,
            events: EventCount::default(),
            outcome: Outcome::default(),
            shown: Shown::Nothing,
            shown_attempt: None,
            client: ClientState::new(false, now),
            notices: Vec::new(),
            provider_progress: None,
            has_partial_results: false,
            checkpoint_saved_at_ms: None,
            traces: Traces::default(),
            saving: Saving::default(),
            unwritten: UnwrittenParts::default(),
            nodes_awaiting_save: Vec::new(),
            teardowns: Teardowns::default(),
        }
    }

    pub fn id(&self) -> JobId {
        self.id
    }

    /// The id of the present attempt.
    pub fn attempt_id(&self) -> AttemptId {
        AttemptId { job: self.id, attempt: self.outcome.attempt() }
    }

    pub fn owner(&self) -> &UserName {
        &self.owner
    }

    /// The owner and id of the request that made the job.
    pub fn request(&self) -> (UserName, String) {
        (self.owner.clone(), self.request_id.clone())
    }

    /// Whether the job counts on a lost share's lease to run out, before a further attempt starts or before
    /// the ranks there are declared dead.
    pub fn relies_on_leases(&self) -> bool {
        matches!(self.phase, Phase::Queued(_))
            || self.outcome.will_restart(&self.spec)
            || self.outlives_ranks()
    }

    /// The lease that a share of the present attempt was granted.
    pub fn lease_of(&self, share: u32) -> Option<pb::Lease> {
        self.phase.attempt()?.lease_of(share)
    }

    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    pub fn shape(&self) -> Shape {
        self.shape
    }

    pub fn avoided_nodes(&self) -> &[NodeName] {
        &self.avoided_nodes
    }

    pub fn change_avoided_nodes(&mut self, change: impl FnOnce(&mut Vec<NodeName>)) {
        change(&mut self.avoided_nodes);
        self.shape = Shape::of(&self.spec, &self.owner, &self.avoided_nodes);
        self.edits += 1;
    }

    /// Whether the job's verdict is final.
    pub fn has_ended(&self) -> bool {
        self.outcome.ended_at().is_some()
    }

    /// Whether the job has ended, and is on no node.
    pub fn has_left_nodes(&self) -> bool {
        matches!(self.phase, Phase::Ended(_))
    }

    /// When the job was first `RUNNING`, by this coordinator's clock.
    pub fn started_at(&self) -> Option<Time> {
        self.corrected_start.or(self.started_at)
    }

    pub fn arrival(&self) -> Arrival {
        self.arrival
    }

    /// The present attempt, while it is placed.
    pub fn attempt(&self) -> Option<&Attempt> {
        self.phase.attempt()
    }

    pub fn is_placed_on(&self, name: &NodeName) -> bool {
        self.phase.attempt().is_some_and(|attempt| attempt.nodes().any(|node| node == name))
    }

    pub fn client(&mut self) -> &mut ClientState {
        &mut self.client
    }

    pub fn teardowns(&mut self) -> &mut Teardowns {
        &mut self.teardowns
    }

    /// Hands a fault to the failure policy.
    pub fn judge(&mut self, fault: Fault) {
        if matches!(self.phase, Phase::Ended(_)) {
            return;
        }
        if self.phase.attempt().is_some_and(Attempt::results_are_final) {
            return self.outcome.stop_without_failure();
        }
        let was_stopping = self.outcome.stop().is_some();
        self.outcome.judge(fault, &self.spec);
        if let Some(attempt) = self.phase.attempt_mut()
            && !was_stopping
            && self.outcome.stop().is_some()
        {
            attempt.cancel_unassigned();
        }
    }

    /// Adds something to tell the user, unless they have been told it.
    fn notice(&mut self, text: &str) {
        let text = failure::shortened(text);
        if self.notices.len() < MAX_NOTICES && !self.notices.contains(&text) {
            self.notices.push(text);
        }
    }

    /// Tells the user that the present attempt is a restart, for this cause.
    fn notice_restart(&mut self, cause: &str) {
        let attempt = self.outcome.attempt();
        let attempts = attempt + self.outcome.restarts_left(&self.spec);
        let text = format!("{cause}; starting attempt {attempt} of {attempts}");
        match (self.outcome.place_in_series(&self.spec) - 1).cmp(&(MAX_NOTICED_RESTARTS + 1)) {
            Ordering::Less => self.notices.push(text),
            Ordering::Equal => self.notices.push(format!(
                "{text}; later restarts get no notice, but `mpictl status` shows the attempt"
            )),
            Ordering::Greater => {}
        }
    }
}

/// Reads a list of predecessors. One that is named in both ways must finish well.
fn predecessors(listed: &[pb::Predecessor]) -> BTreeMap<JobId, bool> {
    let mut all = BTreeMap::new();
    for (job, may_fail) in listed.iter().filter_map(|it| Some((it.job.parse().ok()?, it.may_fail)))
    {
        *all.entry(job).or_insert(true) &= may_fail;
    }
    all
}

impl Phase {
    fn attempt(&self) -> Option<&Attempt> {
        if let Self::Placed(attempt) = self { Some(attempt) } else { None }
    }

    fn attempt_mut(&mut self) -> Option<&mut Attempt> {
        if let Self::Placed(attempt) = self { Some(attempt) } else { None }
    }
}
