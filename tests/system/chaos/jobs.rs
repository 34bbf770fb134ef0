//! The jobs that run under the faults. Each runs until the test writes the file that halts it.

use std::fs;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Instant;

use fastrand::Rng;
use serde_json::Value;

use super::hosts::NODES;
use crate::rig::programs::{pmi_client, witness};
use crate::rig::{Client, Outcome, Process};

/// The size of a spawned world.
pub const SPAWNED_RANKS: usize = 2;
/// An input has up to this many bytes, which is more than a node fetches in one call.
const MAX_INPUT_BYTES: usize = 600_000;
/// Keeps Open MPI from trying each of its transports, and from spinning at full speed.
const OPEN_MPI_OPTIONS: &str = "--env OMPI_MCA_pml=ob1 --env OMPI_MCA_btl=self,tcp \
                                --env OMPI_MCA_mpi_yield_when_idle=1";

/// What a job's ranks do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Work {
    /// They pass PMI barriers and write numbered lines. The first barrier is large.
    Barriers,
    /// They pass barriers and write lines, and copy an input to two results: one for each rank, and one that they share.
    Staging,
    /// They pass barriers and write lines, and so does a world that they spawn.
    Spawn,
    /// Two ranks of Open MPI wire up through PMIx, and reduce at the start and at the end.
    Pmix,
    /// They pass barriers and write lines, without the last rank, which kills itself, and without lost nodes.
    Outliving,
    /// They pass barriers and write lines on as many nodes as can be had, and restart to take more.
    Elastic,
}

/// Jobs take their work from this list in turn. Spawns are far apart, so that parents never hold all the cores
/// while they wait for their children.
pub const TURNS: [Work; 10] = {
    use Work::*;
    [Staging, Outliving, Barriers, Spawn, Elastic, Staging, Pmix, Barriers, Staging, Spawn]
};

/// A job that the test has submitted, and what the test knows about it.
pub struct Job {
    pub number: usize,
    pub name: String,
    /// Holds the job's input, its results, the file that halts it, and the record of its ranks' starts.
    pub dir: PathBuf,
    pub work: Work,
    /// The size of world 0, at its largest.
    pub ranks: usize,
    pub detached: bool,
    pub restartable: bool,
    /// `mpictl run`, until it has exited.
    pub submitter: Option<Process>,
    /// How `mpictl run` exited.
    pub answer: Option<Outcome>,
    pub submitted: Instant,
    /// When the test first saw that the job had ended.
    pub seen_ended: Option<Instant>,
    /// The job as `status` last showed it.
    pub shown: Option<Value>,
    pub halted: bool,
    /// Whether someone has asked to kill the job.
    pub killed: bool,
    /// How many signals were sent to it.
    pub signals: usize,
}

impl Job {
    /// Submits a job. It does not wait for an answer, so a fault may meet the submission itself.
    pub fn submit(user: &Client, number: usize, work: Work, mpi: &Path, random: &mut Rng) -> Self {
        let name = format!("job{number}");
        let dir = user.sandbox.path(&name);
        fs::create_dir_all(dir.join("out")).unwrap();
        let ranks = if work == Work::Pmix { 2 } else { random.usize(2..=*NODES.end()) };
        // Only an attached `run` can receive results.
        let (detached, restartable) = (random.bool() && work != Work::Staging, random.bool());

        let run = if detached { user.mpictl("run --detach") } else { user.run("") };
        let nodes = if work == Work::Elastic { "--grow-after 2s --nodes 1:" } else { "--nodes " };
        let run = run
            .words(&format!("--name {name} {nodes}{ranks} --queue-timeout 1h"))
            .words(if restartable { "--restarts 100 --restart-on any" } else { "" });
        let (starts, halt) = (format!("{name}/starts"), format!("{name}/halt"));
        let busy = format!("pace=100 busy={halt} finalize");
        let (options, program, steps) = match work {
            Work::Barriers => (String::new(), pmi_client(), format!("notice init fill=200 {busy}")),
            Work::Elastic => (String::new(), pmi_client(), format!("notice init {busy}")),
            Work::Outliving => {
                let steps =
                    format!("notice init {}:raise=9 pace=100 outlive={halt} finalize", ranks - 1);
                ("--on-rank-failure continue".to_owned(), pmi_client(), steps)
            }
            Work::Staging => {
                let mut input = vec![0; random.usize(..MAX_INPUT_BYTES)];
                random.fill(&mut input);
                fs::write(dir.join("input"), input).unwrap();
                let options = format!(
                    "--stage-in IN={name}/input --stage-out OWN={name}/out/part-{{rank}} \
                     --stage-out ALL={name}/out/all"
                );
                let copies = "copy={IN},{OWN} copy={IN},{ALL}";
                (options, pmi_client(), format!("notice init {copies} {busy}"))
            }
            Work::Spawn => {
                let (witness, client) = (witness().display(), pmi_client().display());
                let child =
                    format!("{witness},{starts},{client},notice,init,{}", busy.replace(' ', ","));
                let steps = format!("notice init 0:spawn={SPAWNED_RANKS},{child} {busy}");
                (String::new(), pmi_client(), steps)
            }
            Work::Pmix => (OPEN_MPI_OPTIONS.to_owned(), mpi, format!("allreduce {halt}")),
        };
        let submitted = Instant::now();
        let run = run.words(&options).arg(witness()).arg(starts).arg(program).words(&steps);
        Self {
            number,
            name,
            dir,
            work,
            ranks,
            detached,
            restartable,
            submitter: Some(run.start()),
            answer: None,
            submitted,
            seen_ended: None,
            shown: None,
            halted: false,
            killed: false,
            signals: 0,
        }
    }

    /// Tells the ranks to finish.
    pub fn halt(&mut self) {
        fs::write(self.dir.join("halt"), "").unwrap();
        self.halted = true;
    }

    /// Returns the job's id, once `status` has shown it.
    pub fn id(&self) -> Option<&str> {
        self.shown.as_ref()?["id"].as_str()
    }

    /// Notes whether `mpictl run` has exited.
    pub fn poll_submitter(&mut self) {
        if let Some(submitter) = self.submitter.take_if(|it| !it.is_running()) {
            self.answer = Some(submitter.finish());
        }
    }

    /// Returns the id that `mpictl run` was given. `None` if it still runs, or if its submission was not acknowledged.
    pub fn acknowledged_id(&self) -> Option<String> {
        let answer = self.answer.as_ref()?;
        match self.detached {
            true => (answer.code == 0).then(|| answer.text().trim().to_owned()),
            false => answer.ended().0["id"].as_str().map(str::to_owned),
        }
    }

    /// Returns the time in which a fault can have affected the job.
    pub fn life(&self) -> RangeInclusive<Instant> {
        self.submitted..=self.seen_ended.unwrap_or_else(Instant::now)
    }

    /// Lists the ranks that have started, in order of time.
    pub fn starts(&self) -> Vec<Start> {
        let record = fs::read_to_string(self.dir.join("starts")).unwrap_or_default();
        let parse = |line: &str| {
            let [attempt, rank, node, overlap] = line.split(' ').collect::<Vec<_>>()[..] else {
                panic!("{} has a damaged record of starts: {record}", self.name);
            };
            let (attempt, overlaps) = (attempt.parse().unwrap(), overlap != "alone");
            Start { attempt, rank: rank.to_owned(), node: node.to_owned(), overlaps }
        };
        record.lines().map(parse).collect()
    }

    /// Lists what lies where the job's results go, drafts included, in order of name.
    pub fn results(&self) -> Vec<String> {
        names_in(&self.dir.join("out"))
    }
}

/// The start of one rank, as tests/programs/witness.c recorded it.
#[derive(Debug)]
pub struct Start {
    pub attempt: u64,
    pub rank: String,
    pub node: String,
    /// Whether a rank of another attempt was alive.
    pub overlaps: bool,
}

/// Lists a directory in order of name.
pub fn names_in(dir: &Path) -> Vec<String> {
    let entries = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().file_name());
    let mut names: Vec<_> = entries.map(|name| name.into_string().unwrap()).collect();
    names.sort();
    names
}

/// Whether a job's status shows that it has ended.
pub fn has_ended(status: &Value) -> bool {
    ["FINISHED", "ERROR_FINISHED", "KILLED"].iter().any(|state| status["state"] == *state)
}
