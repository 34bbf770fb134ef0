//! Mirrors the small database of a cluster for one job in a folder of numbered files.
//!
//! Each commit is the next file, and now and then one holds all rows so that the earlier ones can go. A successor's
//! first file has the number that its predecessor would use next, and is never removed. So the predecessor's next
//! commit fails.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use mpictl_common::state_folder::StateFolder;
use mpictl_common::task;
use mpictl_proto::v1::{StoredRow, StoredRows};
use prost::Message;
use tokio::sync::Mutex;

use super::{Cipher, Mirror};

/// A successor needs no token: it gives back the containers whose agents had not joined. Leaving tokens out saves
/// a file for each container.
const UNSAVED_TABLES: [&str; 2] = ["tokens", "enrolments"];
/// All rows are written anew once there are this many files, or this many bytes more than the rows take.
const MAX_FILES: usize = 128;
const MAX_EXTRA_BYTES: usize = 8 << 20;
/// How often a file is tried before the folder is given up, and the pause between two tries.
const TRIES: u32 = 5;
const PAUSE: Duration = Duration::from_secs(1);

pub struct FolderMirror {
    folder: Arc<dyn StateFolder>,
    cipher: Cipher,
    /// `None` once the folder has been given up.
    state: Mutex<Option<State>>,
}

#[derive(Default)]
struct State {
    rows: BTreeMap<(String, i64), StoredRow>,
    /// The number of this coordinator's first file, and of its next one.
    first: u64,
    next: u64,
    /// The number and the size of each file since the last that held all rows.
    files: Vec<(u64, usize)>,
}

impl FolderMirror {
    /// Reads what a folder holds. Returns the mirror and its rows.
    pub async fn open(
        folder: Arc<dyn StateFolder>,
        cipher: Cipher,
    ) -> Result<(Self, Vec<StoredRow>), String> {
        let last =
            folder.list().await?.iter().filter_map(|name| name.parse().ok()).max().unwrap_or(0u64);
        let mut state = State { first: last + 1, next: last + 1, ..State::default() };
        let mut commits = Vec::new();
        for name in (1..=last).rev().map(|number| number.to_string()) {
            let content = cipher.decrypt(&name, folder.read(&name).await?)?;
            commits.push(StoredRows::decode(&content[..]).map_err(|error| error.to_string())?);
            if commits.last().is_some_and(|commit| commit.is_whole) {
                break;
            }
        }
        commits.into_iter().rev().for_each(|commit| state.apply(commit.rows));
        let rows = state.rows.values().cloned().collect();
        Ok((Self { folder, cipher, state: Mutex::new(Some(state)) }, rows))
    }

    /// Makes a file. Returns false if the folder is given up instead, so that no successor finds an old state there.
    async fn create(&self, name: &str, content: &[u8]) -> bool {
        for tries in 1.. {
            let cause = match self.folder.create(name, content).await {
                Ok(true) => return true,
                // An earlier try may have made it.
                Ok(false) => match self.folder.read(name).await {
                    Ok(found) if found == content => return true,
                    Ok(_) => task::fatal("another coordinator has taken this job over"),
                    Err(cause) => cause,
                },
                Err(cause) => cause,
            };
            if tries >= TRIES && self.folder.remove_all().await.is_ok() {
                tracing::warn!(
                    cause,
                    "cannot save the job's state, so the job will not outlive this coordinator"
                );
                break;
            }
            if tries == 1 {
                tracing::warn!(cause, "cannot save the job's state (trying again)");
            }
            tokio::time::sleep(PAUSE).await;
        }
        false
    }
}

impl State {
    fn apply(&mut self, changes: Vec<StoredRow>) {
        for row in changes {
            match row.cells.is_empty() {
                true => self.rows.remove(&(row.table, row.id)),
                false => self.rows.insert((row.table.clone(), row.id), row),
            };
        }
    }

    fn is_due_for_whole_file(&self) -> bool {
        let (needed, written): (usize, usize) = (
            self.rows.values().map(Message::encoded_len).sum(),
            self.files.iter().map(|(_, bytes)| bytes).sum(),
        );
        self.files.is_empty() || self.files.len() >= MAX_FILES || written > needed + MAX_EXTRA_BYTES
    }
}

#[async_trait]
impl Mirror for FolderMirror {
    async fn commit(&self, mut changes: Vec<StoredRow>) -> Result<(), String> {
        changes.retain(|row| !UNSAVED_TABLES.contains(&row.table.as_str()));
        let mut kept = self.state.lock().await;
        let Some(state) = kept.as_mut().filter(|_| !changes.is_empty()) else { return Ok(()) };
        state.apply(changes.clone());
        let (is_whole, name) = (state.is_due_for_whole_file(), state.next.to_string());
        let rows = if is_whole { state.rows.values().cloned().collect() } else { changes };
        let content = self.cipher.encrypt(&name, StoredRows { rows, is_whole }.encode_to_vec())?;
        if !self.create(&name, &content).await {
            *kept = None;
            return Ok(());
        }
        let replaced = if is_whole { std::mem::take(&mut state.files) } else { Vec::new() };
        state.files.push((state.next, content.len()));
        state.next += 1;
        let (folder, first) = (Arc::clone(&self.folder), state.first);
        task::spawn(async move {
            for (number, _) in replaced.into_iter().filter(|(number, _)| *number != first) {
                // A file that stays is never read.
                let _ = folder.remove(&number.to_string()).await;
            }
        });
        Ok(())
    }

    fn is_ours(&self) -> bool {
        true
    }

    fn lack_of_room(&self) -> Option<String> {
        None
    }
}

#[cfg(test)]
mod tests {
    use mpictl_common::trust::Key;
    use mpictl_proto::v1::StoredCell;
    use mpictl_proto::v1::stored_cell::Value;

    use super::*;

    #[derive(Default)]
    struct Files(std::sync::Mutex<BTreeMap<String, Vec<u8>>>);

    #[async_trait]
    impl StateFolder for Files {
        async fn list(&self) -> Result<Vec<String>, String> {
            Ok(self.0.lock().unwrap().keys().cloned().collect())
        }

        async fn read(&self, name: &str) -> Result<Vec<u8>, String> {
            self.0.lock().unwrap().get(name).cloned().ok_or("it is missing".into())
        }

        async fn create(&self, name: &str, content: &[u8]) -> Result<bool, String> {
            Ok(self.0.lock().unwrap().insert(name.into(), content.into()).is_none())
        }

        async fn remove(&self, name: &str) -> Result<(), String> {
            self.0.lock().unwrap().remove(name).map(drop).ok_or("it is missing".into())
        }

        async fn remove_all(&self) -> Result<(), String> {
            Err("this test never gives up".into())
        }
    }

    #[tokio::test]
    async fn each_successor_finds_every_commit_in_few_files() {
        let (files, ca) = (Arc::new(Files::default()), Key::generate().unwrap());
        let (mut expected, mut random) = (State::default(), fastrand::Rng::with_seed(1));
        for successor in 1..=5 {
            let (mirror, rows) =
                FolderMirror::open(files.clone(), Cipher::new(&ca).unwrap()).await.unwrap();
            assert_eq!(rows, Vec::from_iter(expected.rows.values().cloned()));
            let before = files.list().await.unwrap().len();
            for _ in 0..100 * successor {
                let cell = StoredCell { value: Some(Value::Integer(random.i64(..))) };
                let row = StoredRow {
                    table: "jobs".into(),
                    id: random.i64(0..9),
                    cells: vec![cell; random.usize(..2)],
                };
                mirror.commit(vec![row.clone()]).await.unwrap();
                expected.apply(vec![row]);
                tokio::task::yield_now().await;
            }
            assert!(files.list().await.unwrap().len() <= before + MAX_FILES + 1);
        }
    }
}
