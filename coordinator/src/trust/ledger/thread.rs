//! The one thread that changes the ledger. Whatever arrives during one commit goes into the next, so many
//! enrolments share each wait for the store.

use std::sync::Arc;

use mpictl_common::task;
use rusqlite::Connection;
use tokio::sync::{mpsc, oneshot};

use super::Ledger;
use crate::database::Database;
use crate::trust::TrustError;

/// How many tasks may wait. Further callers wait for room.
const MAX_WAITING: usize = 4096;
const MAX_IN_COMMIT: usize = 256;

type Work = Box<dyn FnOnce(&Ledger, &Connection) -> rusqlite::Result<()> + Send>;

struct Task {
    work: Work,
    committed: oneshot::Sender<Result<(), String>>,
}

/// A handle to the thread. It ends with the last clone.
#[derive(Clone)]
pub struct LedgerThread(mpsc::Sender<Task>);

impl LedgerThread {
    /// Reads the ledger from the database, and starts the thread.
    pub fn start(ledger: Arc<Ledger>, database: Database) -> Result<Self, TrustError> {
        database.write(|db| ledger.load(db))?;
        let (sender, mut tasks) = mpsc::channel(MAX_WAITING);
        task::thread("trust", move || {
            let mut batch = Vec::new();
            while tasks.blocking_recv_many(&mut batch, MAX_IN_COMMIT) > 0 {
                commit(&ledger, &database, batch.drain(..));
            }
        })?;
        Ok(Self(sender))
    }

    /// Runs `work` in order of arrival, and returns its result once that is stored.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Ledger, &Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, TrustError> {
        let ((reply, result), (committed, outcome)) = (oneshot::channel(), oneshot::channel());
        let work = Box::new(move |ledger: &Ledger, db: &Connection| {
            work(ledger, db).map(|it| drop(reply.send(it)))
        });
        self.0.send(Task { work, committed }).await.map_err(|_| TrustError::Stopped)?;
        outcome.await.map_err(|_| TrustError::Stopped)?.map_err(TrustError::Unstored)?;
        result.await.map_err(|_| TrustError::Stopped)
    }
}

fn commit(ledger: &Ledger, database: &Database, batch: impl Iterator<Item = Task>) {
    let (works, callers): (Vec<_>, Vec<_>) = batch.map(|task| (task.work, task.committed)).unzip();
    let outcome = database.write(|db| works.into_iter().try_for_each(|work| work(ledger, db)));
    if outcome.is_err()
        && let Err(error) = database.write(|db| ledger.load(db))
    {
        task::fatal(format!("cannot read the tokens and keys: {error}"));
    }
    let outcome = outcome.map_err(|error| error.to_string());
    callers.into_iter().for_each(|caller| drop(caller.send(outcome.clone())));
}
