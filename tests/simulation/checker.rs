//! What really happens on the machines, whatever anybody believes. Each step that starts a rank is
//! checked here as it is taken, and no other kind of step can break these rules.

use std::collections::{BTreeMap, BTreeSet};

use mpictl_common::ids::{AttemptId, JobId, ProcessId};

macro_rules! situations {
    ($($name:ident),+ $(,)?) => {
        /// Something that the random runs must reach, or they prove too little.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Situation { $($name),+ }

        impl Situation {
            pub const ALL: &[Self] = &[$(Self::$name),+];
        }
    };
}

situations! {
    MessageRepeated,
    MessageDropped,
    HelloOvertaken,
    CrashLostAWrite,
    CrashSplitARelease,
    CoordinatorFrozen,
    StandbyTookOver,
    FormerLeaderDialled,
    TermRaised,
    SaveFailed,
    ShepherdAdopted,
    ShareBroken,
    NodeLost,
    LeaseRanOut,
    StaleShareHadRanks,
    SigtermIgnored,
    JobRestarted,
    WorldSpawned,
    WorldCancelled,
    SubmissionRepeated,
    ClientLost,
    StartedOnFullDisk,
    TimeoutsChanged,
    Restored,
    RestoreFound,
    RanksForgotten,
    FrozenPastLease,
    ResultsCommitted,
    ResultsSalvaged,
    LastCheckpointsSaved,
    CommitUndone,
    NodeGone,
    NodePreempted,
    ProviderFailed,
    AgentDismissed,
    RankOutlived,
    ShareExcused,
    StartedSmaller,
    JobGrew,
}

/// An agent's cores, which a new incarnation does not share with the last.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Cores {
    pub incarnation: String,
    pub count: u32,
}

#[derive(Default)]
pub struct Checker {
    started: BTreeSet<(AttemptId, ProcessId)>,
    /// The ranks that run, each with the cores that it was booked on, if an agent knows of it.
    alive: BTreeMap<(AttemptId, ProcessId), Option<Cores>>,
    succeeded: BTreeSet<(AttemptId, ProcessId)>,
    declared_dead: BTreeSet<(AttemptId, ProcessId)>,
    /// The client that each job was submitted by, and the job of each client that has run.
    clients: BTreeMap<JobId, u64>,
    jobs_run: BTreeMap<u64, JobId>,
    latest_attempt: BTreeMap<JobId, u32>,
    /// For each world and barrier: the shares that have left it, and which coordinator ran when
    /// the first did.
    left: BTreeMap<(AttemptId, u32, u32), (usize, u32)>,
    /// The jobs that may run twice, because of a restore that nothing could reveal.
    pub excused: BTreeSet<JobId>,
    pub coordinator_restarts: u32,
    pub seen: BTreeSet<Situation>,
}

impl Checker {
    pub fn note(&mut self, situation: Situation) {
        self.seen.insert(situation);
    }

    pub fn submitted(&mut self, job: JobId, client: u64) {
        self.clients.insert(job, client);
    }

    pub fn rank_started(&mut self, id: AttemptId, process: ProcessId, cores: Option<&Cores>) {
        if let Some(client) = self.clients.get(&id.job) {
            let first = *self.jobs_run.entry(*client).or_insert(id.job);
            assert_eq!(first, id.job, "one request ran as two jobs");
        }
        if self.excused.contains(&id.job) {
            return;
        }
        assert!(self.started.insert((id, process)), "rank {process} of {id} started twice");
        assert!(
            !self.declared_dead.contains(&(id, process)),
            "dead rank {process} of {id} started"
        );
        assert!(process.world <= 1, "the one spawn of {id} made world {}", process.world);

        let latest = self.latest_attempt.entry(id.job).or_default();
        assert!(*latest <= id.attempt, "a rank of {id} started after attempt {latest} had");
        *latest = id.attempt;
        let other = self.alive.keys().find(|(other, _)| other.job == id.job && *other != id);
        assert!(other.is_none(), "attempts overlap: {id} started while {other:?} was alive");

        self.alive.insert((id, process), cores.cloned());
        let users = self.alive.iter().filter(|(_, used)| used.as_ref() == cores);
        let users: Vec<_> = users.map(|(rank, _)| rank).collect();
        let fits = cores.is_none_or(|cores| users.len() <= cores.count as usize);
        assert!(fits, "a core is booked twice: {cores:?} run {users:?}");
        self.seen.extend((id.attempt > 1).then_some(Situation::JobRestarted));
        self.seen.extend((process.world > 0).then_some(Situation::WorldSpawned));
    }

    pub fn rank_ended(&mut self, id: AttemptId, process: ProcessId, succeeded: bool) {
        self.alive.remove(&(id, process));
        self.succeeded.extend(succeeded.then_some((id, process)));
    }

    /// Checks a rank that the others have been told is dead.
    pub fn declared_dead(&mut self, id: AttemptId, process: ProcessId) {
        assert!(!self.alive.contains_key(&(id, process)), "rank {process} of {id} is not dead");
        self.declared_dead.insert((id, process));
        self.note(Situation::RankOutlived);
    }

    /// Stops counting a rank against its node's cores, because its agent has forgotten it.
    pub fn rank_forgotten(&mut self, id: AttemptId, process: ProcessId) {
        self.alive.entry((id, process)).and_modify(|cores| *cores = None);
    }

    /// Notes a restore from an older copy, after which a request may make a second job.
    pub fn restore(&mut self) {
        self.note(Situation::Restored);
        self.clients.clear();
        self.jobs_run.clear();
    }

    pub fn has_ranks(&self, job: JobId) -> bool {
        self.alive.keys().any(|(id, _)| id.job == job)
    }

    pub fn share_left_barrier(&mut self, id: AttemptId, world: u32, barrier: u32) {
        let (shares, first) =
            self.left.entry((id, world, barrier)).or_insert((0, self.coordinator_restarts));
        *shares += 1;
        if *first != self.coordinator_restarts {
            self.note(Situation::CrashSplitARelease);
        }
    }

    pub fn shares_past(&self, id: AttemptId, barrier: u32) -> usize {
        self.left.get(&(id, 0, barrier)).map_or(0, |(shares, _)| *shares)
    }

    /// Counts the ranks of world 0 that ended well.
    pub fn ranks_succeeded(&self, id: AttemptId) -> usize {
        self.succeeded.iter().filter(|(of, process)| *of == id && process.world == 0).count()
    }
}
