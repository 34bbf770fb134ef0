//! Records what the test does to a cluster, and after a failure shows and saves what is needed to find the cause.

use std::cell::RefCell;
use std::fmt::Write;
use std::fs;
use std::path::Path;

use super::hosts::Hosts;
use super::jobs::Job;
use super::run::Run;
use crate::rig::{Process, command_line};

/// A failure prints this many of the last lines of each record. The saved files have all of them.
const SHOWN_LINES: usize = 40;

/// What happened, in order. Its times are in UTC, as those of the daemons' logs are.
#[derive(Default)]
pub struct Journal(RefCell<Vec<(jiff::Timestamp, String)>>);

impl Journal {
    /// Adds a line, unless it repeats the last one.
    pub fn note(&self, what: String) {
        let mut lines = self.0.borrow_mut();
        if lines.last().is_none_or(|(_, last)| *last != what) {
            lines.push((jiff::Timestamp::now(), what));
        }
    }

    fn text(&self) -> String {
        self.0.borrow().iter().map(|(time, what)| format!("{time:.3} {what}\n")).collect()
    }
}

impl Run<'_> {
    /// Prints the end of the journal, the jobs that were not yet checked, the processes and the end of each daemon's
    /// log. It saves all of these in full, with the daemons' state and the jobs' files.
    pub fn report_failure(&self, name: &str) {
        let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
        let _ = fs::remove_dir_all(&dir);
        fs::create_dir_all(&dir).unwrap();
        let mut records = vec![("journal".to_owned(), self.journal.text())];
        for job in self.unchecked.iter().map(|number| &self.jobs[*number]) {
            records.push((job.name.clone(), self.describe(job)));
            let output = job.answer.as_ref().map(|answer| answer.text());
            let output = output.or(job.submitter.as_ref().map(Process::stdout));
            fs::write(dir.join(format!("{}.stdout", job.name)), output.unwrap_or_default())
                .unwrap();
        }
        let nodes = self.ask("nodes").map(|nodes| nodes.to_string());
        records.push(("nodes".to_owned(), nodes.unwrap_or_default()));
        for (host, daemon) in self.hosts.daemons.iter().enumerate() {
            let processes = daemon.cgroup.processes().into_iter();
            let running: String =
                processes.map(|pid| format!("running: {pid} {}\n", command_line(pid))).collect();
            records.push((Hosts::name(host), daemon.log() + &running));
        }

        let mut report = String::new();
        for (title, text) in records {
            let lines: Vec<_> = text.lines().collect();
            let end = lines[lines.len().saturating_sub(SHOWN_LINES)..].join("\n");
            writeln!(report, "--- {name}: {title}\n{end}").unwrap();
            fs::write(dir.join(format!("{title}.log")), text).unwrap();
        }
        let sandbox = self.hosts.sandbox;
        let states = self.hosts.daemons.iter().map(|daemon| daemon.disk.path.clone());
        let kept = states.chain([sandbox.path(""), sandbox.root().join("tmp")]);
        kept.fold(sandbox.command("cp -a -t").arg(&dir), |copy, path| copy.arg(path)).finish();
        eprintln!(
            "{report}--- {name}: all of this, and the cluster's files, are in {}",
            dir.display()
        );
    }

    fn describe(&self, job: &Job) -> String {
        let faults: Vec<_> =
            self.faults_during(&job.life()).iter().map(ToString::to_string).collect();
        let status =
            job.id().and_then(|id| self.ask(&format!("status {id}"))).or(job.shown.clone());
        let said = match &job.answer {
            Some(answer) => format!("exited with {}: {}", answer.code, answer.stderr),
            None => format!(
                "still runs: {}",
                job.submitter.as_ref().map(Process::stderr).unwrap_or_default()
            ),
        };
        let starts = fs::read_to_string(job.dir.join("starts")).unwrap_or_default();
        format!(
            "`run` {}\nfaults: {faults:?}\nstatus: {}\nstarts: {starts:?}\nresults: {:?}\n",
            said.trim_end(),
            status.unwrap_or_default(),
            job.results()
        )
    }
}
