//! Checks a job against the promises of docs/failures.md and docs/files.md.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use serde_json::Value;

use super::causes::{
    can_repeat, explains_failure, explains_refusal, is_lost_cause, mentions_full_disk,
};
use super::faults::{Action, Fault};
use super::hosts::COORDINATOR;
use super::jobs::{Job, SPAWNED_RANKS, Work, has_ended, names_in};
use super::tally::{Section, Tally};
use crate::rig::busy_job::assert_no_line_lost;
use crate::rig::{Client, Outcome};

/// Checks that the job's new status undoes nothing that an earlier one showed.
pub fn assert_nothing_undone(earlier: &Value, now: &Value) {
    let verdict = ["state", "exit_code", "reason", "message", "attempt"];
    let kept = if has_ended(earlier) { &verdict[..] } else { &[] };
    let undone = earlier["id"] != now["id"]
        || earlier["attempt"].as_u64() > now["attempt"].as_u64()
        || kept.iter().any(|key| earlier[key] != now[key]);
    assert!(!undone, "a job was shown as\n{earlier}\nand later as\n{now}");
}

/// Checks that no rank started twice, and that no attempt overlapped or followed a later one.
pub fn check_starts(job: &Job) {
    let (starts, name) = (job.starts(), &job.name);
    let distinct: BTreeSet<_> = starts.iter().map(|start| (start.attempt, &start.rank)).collect();
    assert!(distinct.len() == starts.len(), "a rank of {name} started twice: {starts:?}");
    assert!(!starts.iter().any(|start| start.overlaps), "attempts of {name} overlap: {starts:?}");
    assert!(
        starts.is_sorted_by_key(|start| start.attempt),
        "{name} went back an attempt: {starts:?}"
    );
    let last = job.shown.as_ref().and_then(|status| status["attempt"].as_u64()).unwrap_or(0);
    assert!(
        starts.iter().all(|it| it.attempt <= last),
        "{name} ran after it had ended: {starts:?}"
    );
}

/// The check of one job that is over.
pub struct JobCheck<'a> {
    pub job: &'a Job,
    /// The faults in the job's life that have not yet been blamed for a failure of it.
    pub faults: Vec<Fault>,
    pub tally: &'a mut Tally,
}

impl JobCheck<'_> {
    /// Checks everything about the job, and counts its outcome.
    pub fn run(mut self, admin: &Client) {
        let job = self.job;
        let answer = job.answer.as_ref().unwrap();
        check_starts(job);
        self.tally.add(Section::Jobs, &format!("{:?}", job.work), 1);
        let Some(id) = job.acknowledged_id() else { return self.check_unacknowledged(answer) };
        let status = job.shown.as_ref().unwrap();
        assert_eq!(status["id"], id, "{} has two ids", job.name);
        let agrees = job.detached || status["exit_code"] == answer.code;
        assert!(agrees, "`run` of {} exited with {}: {}", job.name, answer.code, answer.stderr);

        let attempt = status["attempt"].as_u64().unwrap_or(1);
        self.explain_deaths(status, attempt);
        self.explain_restarts(status, attempt);
        let finished = self.check_verdict(status, attempt).then_some(attempt);
        self.check_results(finished);
        remove_kept_results(admin, &id, status);
        if !job.detached {
            self.check_output(&answer.text(), finished);
        }
        self.check_logs(&admin.mpictl(&format!("logs {id}")).finish(), finished);
    }

    /// Checks a job whose `run` got no id. The coordinator may have stored it all the same.
    fn check_unacknowledged(&mut self, answer: &Outcome) {
        let (job, said) = (self.job, &answer.stderr);
        let stopped = job.killed && answer.code == 143;
        let explained = stopped || (answer.code == 125 && self.faults.iter().any(explains_refusal));
        assert!(explained, "no fault explains why {} got {}: {said}", job.name, answer.code);
        let refused = mentions_full_disk(said);
        assert!(
            !refused || job.starts().is_empty(),
            "{} ran though it was refused: {said}",
            job.name
        );
        self.check_results(None);
        let outcome = if refused { "refused, for a full disk" } else { "not acknowledged" };
        self.tally.add(Section::Outcomes, outcome, 1);
    }

    /// Finds the fault behind each attempt before the last.
    fn explain_restarts(&mut self, status: &Value, last_attempt: u64) {
        let mut last_allowed = if self.job.restartable { 101 } else { 1 };
        for attempt in 1..last_attempt {
            let ending = format!("; starting attempt {} of ", attempt + 1);
            let notice = notices(status).find_map(|notice| notice.split_once(&ending));
            let Some((cause, most)) = notice else {
                let ending = format!("; moving the job to other nodes, as attempt {}", attempt + 1);
                let cause = notices(status).find_map(|notice| notice.strip_suffix(&ending));
                let cause = cause.unwrap_or_else(|| panic!("a restart has no notice: {status}"));
                let has_started = self.job.starts().iter().any(|it| it.attempt == attempt);
                assert!(!has_started, "a job that had started was moved for free: {status}");
                self.blame(attempt, cause);
                last_allowed += 1;
                continue;
            };
            if self.job.work == Work::Elastic && cause.contains(", and can have ") {
                last_allowed += 1;
                self.tally.add(Section::Other, "attempts that were stopped to grow", 1);
            } else {
                self.blame(attempt, cause);
            }
            assert!(most == last_allowed.to_string(), "the restarts are miscounted: {status}");
        }
        assert!(last_attempt <= last_allowed, "a job restarted unasked: {status}");
    }

    /// Finds a fault behind each node that the job went on without.
    fn explain_deaths(&mut self, status: &Value, last_attempt: u64) {
        for (cause, _) in notices(status).filter_map(|it| it.split_once("; going on without ")) {
            let explains =
                |fault| (1..=last_attempt).any(|it| explains_failure(fault, self.job, it, cause));
            let is_explained = self.is_own_death(cause) || self.faults.iter().any(explains);
            assert!(
                self.job.work == Work::Outliving && is_explained,
                "nothing explains {cause:?}: {status}"
            );
            self.tally.add(Section::Other, "deaths and losses that were outlived", 1);
        }
    }

    /// Whether a message tells of the rank that kills itself.
    fn is_own_death(&self, message: &str) -> bool {
        self.job.work == Work::Outliving
            && message.starts_with(&format!("rank {} on ", self.job.ranks - 1))
            && message.contains("SIGKILL")
    }

    /// Checks that the verdict has a cause, and returns whether the job finished well.
    fn check_verdict(&mut self, status: &Value, attempt: u64) -> bool {
        let outcome = match (status["state"].as_str().unwrap(), status["reason"].as_str()) {
            ("FINISHED", None) => {
                assert!(self.job.halted && status["exit_code"] == 0, "it finished early: {status}");
                if attempt == 1 { "finished" } else { "finished after restarts" }.to_owned()
            }
            ("KILLED", Some("killed")) => {
                assert!(self.job.killed && status["exit_code"] == 143, "nobody killed {status}");
                "killed on request".to_owned()
            }
            ("ERROR_FINISHED", Some(reason)) => {
                let message = status["message"].as_str().unwrap();
                let is_final = !self.job.restartable || self.job.killed || is_lost_cause(message);
                assert!(is_final && status["exit_code"] != 0, "it should have restarted: {status}");
                self.blame(attempt, message);
                format!("failed as {reason}")
            }
            _ => panic!("the state and the reason disagree: {status}"),
        };
        self.tally.add(Section::Outcomes, &outcome, 1);
        status["state"] == "FINISHED"
    }

    /// Finds a fault that can have made the attempt fail with this message.
    fn blame(&mut self, attempt: u64, message: &str) {
        // The other ranks had been lost, and those losses are explained.
        if self.is_own_death(message) && message.ends_with("leaves no rank") {
            return;
        }
        let explains = |fault: &Fault| explains_failure(fault, self.job, attempt, message);
        let repeating = self.faults.iter().position(|it| can_repeat(it) && explains(it));
        let Some(index) = repeating.or_else(|| self.faults.iter().position(explains)) else {
            let faults: Vec<_> = self.faults.iter().map(Fault::to_string).collect();
            panic!("none of {faults:?} explains attempt {attempt} of {}: {message}", self.job.name);
        };
        self.tally.add(Section::Causes, self.faults[index].kind.name, 1);
        if repeating.is_none() {
            self.faults.remove(index);
        }
    }

    /// Checks that the results are exactly those of the attempt that finished, or that there are none.
    fn check_results(&mut self, finished: Option<u64>) {
        let (job, found) = (self.job, self.job.results());
        let Some(attempt) = finished.filter(|_| job.work == Work::Staging) else {
            return assert!(found.is_empty(), "{} failed, and left {found:?}", job.name);
        };
        let expected =
            [format!("{attempt}\n").into(), fs::read(job.dir.join("input")).unwrap()].concat();
        let ranks: Vec<_> = (0..job.ranks).map(|rank| rank.to_string()).collect();
        let mut dirs = BTreeMap::from([("all".to_owned(), ranks.clone())]);
        dirs.extend(ranks.into_iter().map(|rank| (format!("part-{rank}"), vec![rank])));
        assert!(dirs.keys().eq(&found), "{} finished with the results {found:?}", job.name);
        for (dir, files) in dirs {
            let dir = job.dir.join("out").join(dir);
            assert_eq!(names_in(&dir), files, "in {dir:?}");
            for file in files.iter().map(|file| dir.join(file)) {
                assert!(
                    fs::read(&file).unwrap() == expected,
                    "{file:?} is not of attempt {attempt}"
                );
                self.tally.add(Section::Other, "result files checked", 1);
            }
        }
    }

    /// Checks that no line is lost or repeated, and that the attempt that finished has all of its lines.
    fn check_output(&mut self, output: &str, finished: Option<u64>) {
        let job = self.job;
        let status = job.shown.as_ref().unwrap();
        let ranks = match job.work {
            Work::Spawn => job.ranks + SPAWNED_RANKS,
            Work::Elastic => status["size"].as_u64().unwrap() as usize,
            _ => job.ranks,
        };
        match (job.work, finished) {
            (Work::Pmix, _) => check_open_mpi_output(job, output, finished.is_some()),
            (Work::Outliving, Some(attempt)) => {
                let has_ended = |rank: usize| {
                    let own = format!("{attempt} {rank} ");
                    output.lines().any(|line| line.starts_with(&own) && line.ends_with(" end"))
                };
                // A list of jobs has no ranks, so the notices say who has died.
                let losses =
                    notices(status).filter(|it| it.contains("; going on without rank")).count();
                let ended = (0..ranks).filter(|rank| has_ended(*rank)).count();
                assert!(ended > 0 && ended + losses + 1 >= ranks, "{ended} ranks ended: {status}");
                assert_no_line_lost(output, attempt, ended);
            }
            (_, Some(attempt)) => _ = assert_no_line_lost(output, attempt, ranks),
            (_, None) => _ = assert_no_line_lost(output, 0, 0),
        }
        self.tally.add(Section::Other, "lines checked", output.lines().count());
    }

    /// Checks the stored output. It may have a gap only if the coordinator's disk was full, and it must then say so.
    fn check_logs(&mut self, logs: &Outcome, finished: Option<u64>) {
        let (job, text) = (self.job, logs.text());
        assert_eq!(logs.code, 0, "`logs` of {}: {}", job.name, logs.stderr);
        if logs.stderr.lines().any(|line| line.starts_with("mpictl: ") && line.contains(" gone ")) {
            let filled = |it: &Fault| it.kind.action == Action::FillDisk && it.host == COORDINATOR;
            assert!(self.faults.iter().any(filled), "{} lost logs: {}", job.name, logs.stderr);
            let distinct = text.lines().collect::<BTreeSet<_>>().len() == text.lines().count();
            assert!(distinct || job.work == Work::Pmix, "the logs of {} repeat a line", job.name);
            self.tally.add(Section::Other, "logs that reported a gap from a full disk", 1);
        } else {
            self.check_output(&text, finished);
        }
        for notice in logs.stderr.lines().filter(|line| line.ends_with("got SIGWINCH")) {
            let (got, sent) = (logs.stderr.lines().filter(|it| *it == notice).count(), job.signals);
            assert!(got <= sent, "{} was sent {sent} signals: {}", job.name, logs.stderr);
            self.tally.add(Section::Other, "signals that reached a rank", 1);
        }
    }
}

fn notices(status: &Value) -> impl Iterator<Item = &str> {
    status["notices"].as_array().unwrap().iter().filter_map(Value::as_str)
}

/// Removes the copies that nodes keep after a failed upload, as the user would. Only a job that tells of them may
/// leave any.
fn remove_kept_results(user: &Client, id: &str, status: &Value) {
    let (dir, told) = (user.sandbox.root().join("tmp"), status.to_string());
    for name in
        names_in(&dir).into_iter().filter(|it| it.starts_with(&format!("mpictl-results-{id}")))
    {
        let (of_attempt, _node) = name.rsplit_once('-').unwrap();
        assert!(told.contains(of_attempt), "{name} is left, and nothing tells of it: {status}");
        fs::remove_dir_all(dir.join(name)).unwrap();
    }
}

/// Checks the lines of `mpi allreduce`. They show the size of the world, and a rank writes each once in an attempt.
fn check_open_mpi_output(job: &Job, output: &str, finished: bool) {
    let (starts, mut known) = (job.starts(), 0);
    for rank in 0..2 {
        let attempts = starts.iter().filter(|start| start.rank == format!("0.{rank}")).count();
        for text in [format!("sum 3, node of 1 from rank {rank}, on host"), "done".to_owned()] {
            let count = output.matches(&format!("rank {rank} of 2: {text}")).count();
            assert!((usize::from(finished)..=attempts).contains(&count), "{}: {output}", job.name);
            known += count;
        }
    }
    assert_eq!(known, output.lines().count(), "{}: {output}", job.name);
}
