//! A job's specification once it has been checked. Clients check before they submit, so that bad
//! input starts nothing, and the coordinator checks again.

mod elastic;
mod queueing;

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use mpictl_proto::v1 as pb;
use prost::Message;

pub use self::elastic::MAX_GROWTHS;
pub use self::queueing::{MAX_PREDECESSORS, PRIORITIES};
use crate::capability::{self, Capability};
use crate::constraint::Constraints;
use crate::hosts::{self, MAX_HOSTS, MAX_RUNS};
use crate::ids::NodeName;
use crate::signal::{Signal, SignalError};
use crate::units::{MAX_DURATION, Size, millis};

pub const MAX_RANKS: u32 = 1 << 20;
/// The most worlds that one attempt may have. A further spawn is refused.
pub const MAX_WORLDS: usize = 10_000;
/// Arguments and environment together; Linux's usual limit for one exec.
pub const MAX_BYTES: usize = 2 << 20;
pub const MAX_NAME_BYTES: usize = 256;
pub const MAX_RESTARTS: u32 = 10_000;
/// How often a job may move away from nodes that could not prepare it, without spending a restart.
pub const MAX_MOVES: u32 = 7;
/// For each of a rank's CPUs and GPUs.
pub const MAX_DEVICES_PER_RANK: u32 = 4096;
/// Below this, no program gets through exec.
pub const MIN_MEMORY: Size = Size(1 << 20);
/// How many unknown capabilities a refusal names.
const MAX_NAMED_NEEDS: usize = 16;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct SpecError(String);

impl From<SignalError> for SpecError {
    fn from(error: SignalError) -> Self {
        Self(error.to_string())
    }
}

impl From<SpecError> for tonic::Status {
    fn from(error: SpecError) -> Self {
        Self::invalid_argument(error.0)
    }
}

/// Cheap to clone.
#[derive(Debug, Clone)]
pub struct Spec {
    message: Arc<pb::JobSpec>,
    size: u32,
    constraints: Arc<Constraints>,
    checkpoint_signal: Option<Signal>,
}

macro_rules! require {
    ($holds:expr, $($complaint:tt)+) => {{
        let holds: bool = $holds;
        if !holds {
            return Err(SpecError(format!($($complaint)+)));
        }
    }};
}
use require;

impl TryFrom<pb::JobSpec> for Spec {
    type Error = SpecError;

    fn try_from(mut message: pb::JobSpec) -> Result<Self, SpecError> {
        check_needs(&message)?;
        let ranks: u64 = message.apps.iter().map(|app| u64::from(app.ranks)).sum();
        require!(
            (1..=MAX_RANKS.into()).contains(&ranks) && message.apps.iter().all(|app| app.ranks > 0),
            "a job has 1 to {MAX_RANKS} ranks, and each program at least one; this has {ranks}"
        );
        let size = ranks as u32;
        check_text(&message)?;
        let least_size = elastic::check(&message, size)?;
        check_layout(&message, size)?;
        check_named_ranks(&message, least_size)?;
        message.layout.iter().try_for_each(|layout| check_hosts(layout, size))?;
        check_bounds(&message)?;
        queueing::check(&message)?;
        crate::cpu_map::check(&message, size).map_err(SpecError)?;
        if let Some(files) = &message.files {
            let checkpoints =
                message.restart.as_ref().map_or(&[][..], |policy| &policy.checkpoint_dir);
            let may_lack_client = message.detached || message.detach_on_disconnect;
            crate::files::check(files, size, may_lack_client, &[&message.log_dir, checkpoints])
                .map_err(SpecError)?;
        }
        let checkpoint_signal =
            message.restart.as_ref().and_then(|policy| policy.checkpoint_signal);
        let checkpoint_signal = checkpoint_signal.map(Signal::try_from).transpose()?;
        let constraints = Constraints::parse(
            message.layout.as_ref().map_or(&[], |layout| &layout.constraints[..]),
        );
        let constraints = Arc::new(constraints.map_err(|error| SpecError(error.to_string()))?);
        message.needs = capability::used_by(&message).map(|it| it.name.to_owned()).collect();
        Ok(Self { message: Arc::new(message), size, constraints, checkpoint_signal })
    }
}

/// Refuses a job from a newer client that uses an option which this release would ignore.
fn check_needs(spec: &pb::JobSpec) -> Result<(), SpecError> {
    let unknown = spec.needs.iter().filter(|name| capability::named(name).is_none());
    let unknown: Vec<_> = unknown.take(MAX_NAMED_NEEDS).map(|name| format!("{name:.64}")).collect();
    require!(
        unknown.is_empty(),
        "the job needs {}, which the coordinator (mpictl {}) does not have; upgrade the coordinator",
        unknown.join(", ").escape_debug(),
        env!("CARGO_PKG_VERSION")
    );
    Ok(())
}

fn check_text(spec: &pb::JobSpec) -> Result<(), SpecError> {
    let bytes =
        Size((spec.encoded_len() - spec.files.as_ref().map_or(0, Message::encoded_len)) as u64);
    let limit = Size(MAX_BYTES as u64);
    require!(bytes <= limit, "the arguments and environment take {bytes}; the limit is {limit}");
    require!(spec.name.len() <= MAX_NAME_BYTES, "--name takes at most {MAX_NAME_BYTES} bytes");
    for app in &spec.apps {
        require!(
            app.argv.first().is_some_and(|program| !program.is_empty()),
            "the program's name is empty"
        );
        require!(app.argv.iter().all(|word| !word.contains(&0)), "an argument holds a NUL byte");
        require!(!app.working_dir.contains(&0), "the working directory holds a NUL byte");
    }
    let of_apps = spec.apps.iter().flat_map(|app| &app.env);
    for pb::Variable { name, value } in of_apps.chain(&spec.env).chain(&spec.storage_env) {
        require!(
            !(name.is_empty() || name.contains(&b'=') || name.contains(&0) || value.contains(&0)),
            "the variable \"{}\" has an empty name, a = in its name, or a NUL byte",
            name.escape_ascii()
        );
    }
    let checkpoint_dir = spec.restart.iter().map(|policy| &policy.checkpoint_dir);
    for path in checkpoint_dir.chain([&spec.log_dir]) {
        let usable = path.is_empty() || (path.starts_with(b"/") && !path.contains(&0));
        require!(usable, "\"{}\" is not an absolute path", path.escape_ascii());
    }
    Ok(())
}

fn check_layout(spec: &pb::JobSpec, size: u32) -> Result<(), SpecError> {
    let (per_node, nodes) =
        spec.layout.as_ref().map_or((None, None), |l| (l.ranks_per_node, l.nodes));
    require!(per_node != Some(0) && nodes != Some(0), "--ppn and --nodes must be at least 1");
    if let (Some(per_node), Some(nodes)) = (per_node, nodes) {
        let room = u64::from(per_node) * u64::from(nodes);
        require!(
            u64::from(size) <= room,
            "{size} ranks do not fit {nodes} nodes with --ppn {per_node}"
        );
    }
    Ok(())
}

/// Checks the options that speak of ranks. `size` is the fewest that an attempt can start with.
fn check_named_ranks(spec: &pb::JobSpec, size: u32) -> Result<(), SpecError> {
    if let Some(rank) = spec.stdin_rank {
        require!(rank < size, "--stdin {rank} names no rank: the last is {}", size - 1);
    }
    require!(
        spec.min_ranks.is_none_or(|fewest| (1..=size).contains(&fewest)),
        "--min-ranks must be from 1 to the {size} that the job starts with"
    );
    require!(
        spec.pty.is_none() || (spec.stdin_rank.is_some() && !spec.detached),
        "--pty needs a rank that reads input: leave out --stdin none and --detach"
    );
    Ok(())
}

fn check_hosts(layout: &pb::Layout, size: u32) -> Result<(), SpecError> {
    let pb::Layout { hosts, ranks_per_node, nodes, distinct_hosts, spread, pack, .. } = layout;
    let arranged = ranks_per_node.or(*nodes).is_some() || spread.is_some() || pack.is_some();
    require!(
        hosts.is_empty() || !(arranged || *distinct_hosts),
        "a job that names its hosts can ask for no other arrangement"
    );
    require!(hosts.len() <= MAX_HOSTS, "a job names at most {MAX_HOSTS} hosts");
    for run in hosts {
        run.host.parse::<NodeName>().map_err(|error| SpecError(error.to_string()))?;
        require!(run.ranks > 0, "host {} is given no ranks", run.host);
    }
    require!(
        hosts::deal(hosts, size).nth(MAX_RUNS).is_none(),
        "the ranks would change host more than {MAX_RUNS} times; give each host more slots"
    );
    Ok(())
}

fn check_bounds(spec: &pb::JobSpec) -> Result<(), SpecError> {
    let limits = spec.limits.unwrap_or_default();
    require!(
        limits.memory_bytes.is_none_or(|bytes| (MIN_MEMORY.0..1 << 43).contains(&bytes)),
        "--mem-per-rank must be at least {MIN_MEMORY} and below 8 TiB"
    );
    require!(
        limits.cpus.is_none_or(|cpus| (1..=MAX_DEVICES_PER_RANK).contains(&cpus)),
        "--cpus-per-rank must be from 1 to {MAX_DEVICES_PER_RANK}"
    );
    require!(
        limits.gpus <= MAX_DEVICES_PER_RANK,
        "--gpus-per-rank must be at most {MAX_DEVICES_PER_RANK}"
    );
    require!(
        limits.pids.is_none_or(|pids| (1..=1 << 22).contains(&pids)),
        "--pids-per-rank must be from 1 to 4194304"
    );
    let restarts = spec.restart.as_ref().map_or(0, |policy| policy.restarts);
    require!(restarts <= MAX_RESTARTS, "--restarts must be at most {MAX_RESTARTS}");
    let timing = spec.timing.unwrap_or_default();
    require!(
        timing.start_timeout_ms > 0 && timing.timeout_ms != Some(0),
        "--timeout and --start-timeout must be at least 1ms"
    );
    require!(
        timing.stall_timeout_ms.is_none_or(|ms| ms >= 1000),
        "--stall-timeout must be at least 1s"
    );
    let spans = [
        timing.timeout_ms(),
        timing.stall_timeout_ms(),
        timing.grace_ms,
        timing.queue_timeout_ms(),
        timing.start_timeout_ms,
        spec.restart.as_ref().map_or(0, pb::RestartPolicy::grow_after_ms),
    ];
    require!(
        spans.iter().all(|ms| *ms <= millis(MAX_DURATION)),
        "a duration must be at most 3650d"
    );
    Ok(())
}

impl Spec {
    pub fn message(&self) -> &pb::JobSpec {
        &self.message
    }

    /// The capabilities that the job's coordinator must have.
    pub fn needs(&self) -> impl Iterator<Item = &'static Capability> {
        capability::used_by(&self.message)
    }

    /// Those of them that each of its nodes must have too.
    pub fn needs_on_nodes(&self) -> impl Iterator<Item = &'static Capability> {
        capability::used_on_nodes_by(&self.message)
    }

    /// The oldest protocol version that has all that this job needs.
    pub fn protocol_version(&self) -> u32 {
        self.needs().map(|it| it.since).max().unwrap_or(1)
    }

    /// Ranks in world 0. For an elastic job it is the most that an attempt can have.
    pub fn size(&self) -> u32 {
        self.size
    }

    pub fn limits(&self) -> pb::RankLimits {
        self.message.limits.unwrap_or_default()
    }

    pub fn layout(&self) -> &pb::Layout {
        static NONE: LazyLock<pb::Layout> = LazyLock::new(pb::Layout::default);
        self.message.layout.as_ref().unwrap_or(&NONE)
    }

    /// If `--ppn` or `--nodes` fixes them: so many nodes with so many ranks each, the larger first.
    pub fn fixed_shares(&self) -> Option<[(u32, u32); 2]> {
        let (ranks, layout) = (self.size, self.layout());
        if let Some(each) = layout.ranks_per_node {
            return Some([(ranks / each, each), ((ranks % each).min(1), ranks % each)]);
        }
        let nodes = layout.nodes?.min(ranks);
        let (each, fuller) = (ranks / nodes, ranks % nodes);
        Some([(fuller, each + 1), (nodes - fuller, each)])
    }

    /// Returns the ranks in the fullest of the job's containers: one, unless `--ppn` or `--nodes` says more.
    pub fn ranks_per_container(&self) -> u32 {
        let layout = self.layout();
        let even = layout.nodes.map(|nodes| self.size.div_ceil(nodes));
        layout.ranks_per_node.or(even).unwrap_or(1).min(self.size)
    }

    pub fn constraints(&self) -> &Constraints {
        &self.constraints
    }

    /// Returns the same job without its constraints, `--spread` and `--pack`.
    pub fn without_attribute_tests(&self) -> Self {
        let mut message = self.message().clone();
        if let Some(layout) = &mut message.layout {
            (layout.constraints, layout.spread, layout.pack) = Default::default();
        }
        Self { message: Arc::new(message), constraints: Arc::default(), ..*self }
    }

    pub fn timeout(&self) -> Option<Duration> {
        self.timing().timeout_ms.map(Duration::from_millis)
    }

    pub fn stall_timeout(&self) -> Option<Duration> {
        self.timing().stall_timeout_ms.map(Duration::from_millis)
    }

    pub fn stacks_on_timeout(&self) -> bool {
        self.timing().stacks_on_timeout
    }

    pub fn grace(&self) -> Duration {
        Duration::from_millis(self.timing().grace_ms)
    }

    pub fn queue_timeout(&self) -> Option<Duration> {
        self.timing().queue_timeout_ms.map(Duration::from_millis)
    }

    pub fn start_timeout(&self) -> Duration {
        Duration::from_millis(self.timing().start_timeout_ms)
    }

    pub fn restarts(&self) -> u32 {
        self.message.restart.as_ref().map_or(0, |policy| policy.restarts)
    }

    /// The fewest ranks that an attempt goes on with. `None` if any death ends it.
    pub fn min_ranks(&self) -> Option<u32> {
        self.message.min_ranks
    }

    pub fn restarts_on_any_failure(&self) -> bool {
        self.message.restart.as_ref().is_some_and(|policy| policy.on_any_failure)
    }

    /// The signal that tells ranks that their time is up.
    pub fn timeout_signal(&self) -> Signal {
        self.checkpoint_signal.unwrap_or(Signal::TERM)
    }

    fn timing(&self) -> pb::Timing {
        self.message.timing.unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn complaint(change: impl FnOnce(&mut pb::JobSpec)) -> Option<String> {
        let mut spec = pb::JobSpec {
            apps: vec![pb::App { argv: vec!["true".into()], ranks: 4, ..Default::default() }],
            timing: Some(pb::Timing { start_timeout_ms: 1, ..Default::default() }),
            ..Default::default()
        };
        change(&mut spec);
        Spec::try_from(spec).err().map(|error| error.0)
    }

    #[test]
    fn each_complaint_names_its_cause() {
        assert_eq!(complaint(|_| ()), None);
        assert!(complaint(|s| s.apps[0].ranks = 0).unwrap().contains("ranks"));
        assert!(complaint(|s| s.apps[0].argv.push("a\0".into())).unwrap().contains("NUL"));
        assert!(
            complaint(|s| s.apps[0].argv.push(vec![b'a'; MAX_BYTES].into()))
                .unwrap()
                .contains("2 MiB")
        );
        assert!(complaint(|s| s.stdin_rank = Some(4)).unwrap().contains("the last is 3"));
        assert!(complaint(|s| s.log_dir = "logs".into()).unwrap().contains("absolute"));
        let layout = pb::Layout { ranks_per_node: Some(1), nodes: Some(3), ..Default::default() };
        assert!(complaint(|s| s.layout = Some(layout)).unwrap().contains("do not fit"));
    }

    #[test]
    fn a_job_that_needs_an_unknown_capability_is_refused_by_name() {
        let needs = vec!["log-dir".into(), "teleport".into()];
        let refusal = complaint(|s| s.needs = needs).unwrap();
        assert!(refusal.starts_with("the job needs teleport, which the coordinator"), "{refusal}");
    }

    #[test]
    fn named_hosts_are_checked_and_their_turns_limited() {
        let with = |hosts: &[(&str, u32)], ranks| {
            let run = |&(host, ranks): &(&str, u32)| pb::HostRun { host: host.into(), ranks };
            let layout =
                pb::Layout { hosts: hosts.iter().map(run).collect(), ..Default::default() };
            complaint(|s| (s.layout, s.apps[0].ranks) = (Some(layout), ranks))
        };
        assert_eq!(with(&[("a", 1)], MAX_RANKS), None);
        assert_eq!(with(&[("a", 8), ("b", 8)], MAX_RANKS), None);
        assert!(with(&[("a", 1), ("b", 1)], MAX_RANKS).unwrap().contains("more slots"));
        assert!(with(&[("a", 0)], 1).unwrap().contains("no ranks"));
        assert!(with(&[("a\n", 1)], 1).unwrap().contains("not a node name"));
    }
}
