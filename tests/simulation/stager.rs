//! A model of the stager, the shepherd's child that carries out one step of moving files. It takes
//! time for each result, so that a fault can come between any two.

use std::collections::VecDeque;

use mpictl_common::ids::AttemptId;
use mpictl_common::verdict;
use mpictl_proto::v1::StageStep;
use mpictl_shepherd::rank_set::FileEvent;

use crate::checker::Situation;
use crate::environment::{Environment, Ms, delay};

#[derive(Debug, Clone, Copy)]
enum Task {
    /// Do the step for the result of this rank.
    Result(u32),
    /// Remove the results of all shares, of the attempts up to this one.
    Undo(u32),
    Restore,
    /// Wait for the order for the last save.
    Watch,
}

pub struct Stager {
    step: StageStep,
    id: AttemptId,
    tasks: VecDeque<Task>,
    pub due: Ms,
}

impl Stager {
    pub fn start(
        step: StageStep,
        id: AttemptId,
        is_committer: bool,
        ranks: &[u32],
        env: &mut Environment,
    ) -> Self {
        let mut tasks: VecDeque<_> = match step {
            StageStep::Fetch => VecDeque::new(),
            StageStep::Checkpoint => [Task::Restore, Task::Watch].into(),
            StageStep::Discard => [Task::Undo(id.attempt)].into(),
            _ => ranks.iter().copied().map(Task::Result).collect(),
        };
        if step == StageStep::Upload && is_committer && id.attempt > 1 {
            tasks.push_front(Task::Undo(id.attempt - 1));
        }
        Self { step, id, tasks, due: env.now + delay(&mut env.rng) }
    }

    pub fn save_last(&mut self, env: &mut Environment) {
        assert!(matches!(self.tasks.pop_front(), Some(Task::Watch)));
        self.due = env.now + delay(&mut env.rng);
        env.checker.note(Situation::LastCheckpointsSaved);
    }

    pub fn is_watching(&self) -> bool {
        matches!(self.tasks.front(), Some(Task::Watch))
    }

    /// Does the next task if it is due. Returns what the stager then says.
    pub fn step(&mut self, env: &mut Environment) -> Option<FileEvent> {
        if env.now < self.due {
            return None;
        }
        let Some(task) = self.tasks.pop_front() else { return Some(FileEvent::Done) };
        if let Task::Restore = task {
            self.due = Ms::MAX;
            return Some(FileEvent::Restored);
        }
        env.trace(format_args!("a stager of {} does {:?}: {task:?}", self.id, self.step));
        (self.due, env.eventful) = (env.now + delay(&mut env.rng), true);
        self.perform(task, env).err().map(|cause| FileEvent::Failed(verdict::staging(cause)))
    }

    fn perform(&self, task: Task, env: &mut Environment) -> Result<(), &'static str> {
        let (id, storage) = (self.id, &mut env.storage);
        let is_refused = id.attempt == 1 && env.programs[&id.job].refused == Some(self.step);
        match (task, self.step) {
            (Task::Undo(attempt), _) => {
                if storage.undo(AttemptId { attempt, ..id }) {
                    env.checker.note(Situation::CommitUndone);
                }
            }
            (Task::Restore | Task::Watch, _) => unreachable!(),
            (Task::Result(0), _) if is_refused => return Err("the storage refused it"),
            (Task::Result(rank), StageStep::Upload) => storage.write(id, rank),
            (Task::Result(rank), StageStep::Commit) => storage.commit(id, rank)?,
            (Task::Result(rank), _) => {
                storage.confirm(id, rank);
                env.checker.note(Situation::ResultsCommitted);
            }
        }
        Ok(())
    }
}
