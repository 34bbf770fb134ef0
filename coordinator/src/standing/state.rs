//! Finds a standing coordinator's state: in its directory, in etcd, or in the backup that it is told to start from.
//! It refuses whatever would lose a cluster's state in silence.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mpictl_common::state_dir::{StateDir, write_private};
use mpictl_common::task;
use mpictl_common::trust::Key;
use mpictl_proto::v1::StoredRow;
use nix::unistd::{AccessFlags, access};

use super::{Config, ServeError, admin_profile};
use crate::backup::Backup;
use crate::database::{self, Cipher, Database, DatabaseError, two_files};
use crate::etcd::{Candidate, Client, EtcdConfig, EtcdMirror, Leadership};

const KEY: &str = "ca.key";
const DATABASE: &str = "state.db";
/// The leader's copy of what etcd holds.
const WORKING_COPY: &str = "etcd-copy.db";
/// Holds the id of the backup that was restored last, so that `--restore` may stay among the options.
const RESTORED: &str = "restored";
/// Is there from the making of the CA's key until etcd has the new cluster. Only such a coordinator may find etcd empty.
const FOUNDING: &str = "founding";
/// Is there once the cluster's state is in etcd, or is about to be.
const IN_ETCD: &str = "in-etcd";
const CONTENTS: &str = "jobs, nodes, users and tokens";

pub struct State {
    pub dir: PathBuf,
    locked: StateDir,
    /// Holds the logs and the uploaded files.
    data_dir: PathBuf,
    accepts_loss: bool,
    /// A backup that has yet to be restored.
    backup: Option<Arc<Backup>>,
    /// Whether `--restore` names a backup that has been restored before.
    skips_backup: bool,
}

impl State {
    pub fn find(config: &Config, locked: StateDir) -> Result<Self, ServeError> {
        let dir = locked.path().to_owned();
        let data_dir = config.shared_dir.clone().unwrap_or_else(|| dir.clone());
        // A standby writes nothing there before it takes over, which is too late to learn that it cannot.
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&data_dir);
        made.and_then(|()| Ok(access(&data_dir, AccessFlags::W_OK)?))
            .map_err(|error| ServeError::File(data_dir.clone(), error))?;
        let restored = fs::read_to_string(dir.join(RESTORED)).ok();
        // A backup may be deleted once it is restored.
        let file = config.restore.as_deref().filter(|file| file.exists() || restored.is_none());
        let backup = file
            .map(Backup::open)
            .transpose()?
            .filter(|backup| Some(backup.id.to_string()) != restored);
        // It holds the environments of jobs.
        database::remove(&dir.join(WORKING_COPY))?;
        Ok(Self {
            dir,
            locked,
            data_dir,
            accepts_loss: config.accept_lost_state,
            skips_backup: config.restore.is_some() && backup.is_none(),
            backup: backup.map(Arc::new),
        })
    }

    pub fn directories(&self) -> [&Path; 2] {
        [&self.dir, &self.data_dir]
    }

    /// Opens the state that the directory itself holds.
    pub fn open_file(&mut self) -> Result<(Key, Database), ServeError> {
        let path = self.dir.join(DATABASE);
        if let Some(backup) = &self.backup {
            if self.has_database() {
                return Err(ServeError::WrongState(format!(
                    "{:?} holds a cluster already; restore into a new directory",
                    self.dir
                )));
            }
            let rows = backup.rows()?;
            self.key()?;
            backup.unpack(self.directories())?;
            Database::create(&path, rows)?;
            self.note_restored()?;
        }
        self.check_for_loss()?;
        let key = self.key()?;
        let database = self.open_own_database()?;
        self.unmark(IN_ETCD)?;
        Ok((key, database))
    }

    /// Opens the directory's database, after converting an older layout.
    fn open_own_database(&mut self) -> Result<Database, ServeError> {
        let path = self.dir.join(DATABASE);
        if self.is_in_two_files() {
            two_files::merge(&self.dir, &path)?;
        }
        self.locked.mark_converted()?;
        two_files::discard(&self.dir)?;
        Ok(Database::open(&path)?)
    }

    /// Whether the state is as release 0.1 keeps it. After a return to that release, a stale `state.db` may lie beside it.
    fn is_in_two_files(&self) -> bool {
        two_files::NAMES.iter().any(|name| self.has(name))
            && (self.locked.has_older_layout() || !self.has(DATABASE))
    }

    /// Checks that the directory and etcd belong together, and returns the CA's key. It waits until etcd answers.
    pub async fn join(&self, candidate: &mut Candidate) -> Result<Key, ServeError> {
        let (dir, path) = (&self.dir, self.dir.join(KEY));
        let refuse = |text: String| Err(ServeError::WrongState(text));
        let (has_state, has_key) = (candidate.has_state().await, path.exists());
        let has_moved = has_state && self.has(IN_ETCD);
        if self.has_database() && self.backup.is_none() && !has_moved {
            return refuse(format!(
                "{dir:?} holds a cluster that is not in etcd; move it there with `mpictl backup` and --restore"
            ));
        }
        if self.has_database() && !has_moved && self.data_dir != self.dir && self.has("logs") {
            return refuse(format!(
                "move the folders logs and files from {dir:?} to {:?} first",
                self.data_dir
            ));
        }
        match &self.backup {
            Some(_) if has_state => return refuse(etcd_is_taken()),
            // This finds a damaged backup before etcd is changed.
            Some(backup) => drop(backup.rows()?),
            None if has_state => {}
            None if has_key || self.has(admin_profile::FILE) => self.check_may_found()?,
            None => self.mark(FOUNDING, "")?,
        }
        let key = self.key()?;
        if candidate.is_cluster_of(key.hash()).await {
            if has_state {
                self.note_in_etcd()?;
            }
            return Ok(key);
        }
        if !has_key {
            self.unmark(KEY).and_then(|()| self.unmark(FOUNDING))?;
        }
        refuse(format!(
            "{path:?} is not the key of the cluster in etcd; copy {KEY} from one of its coordinators, or give a new cluster its own --etcd-prefix"
        ))
    }

    /// Takes over the state in etcd, as its leader.
    pub async fn open_etcd(
        &mut self,
        etcd: &EtcdConfig,
        client: Client,
        leadership: Leadership,
        key: &Key,
    ) -> Result<Database, ServeError> {
        let cipher = Cipher::new(key).map_err(DatabaseError::Mirror)?;
        let (mirror, held) = EtcdMirror::open(client, leadership, cipher, etcd.quota)
            .await
            .map_err(DatabaseError::Mirror)?;
        if self.backup.is_some() && !held.is_empty() {
            return Err(ServeError::WrongState(etcd_is_taken()));
        }
        let seed = if held.is_empty() { self.seed().await? } else { Vec::new() };
        let database =
            Database::take_over(self.dir.join(WORKING_COPY), Arc::new(mirror), held, seed).await?;
        self.note_restored()?;
        self.note_in_etcd()?;
        Ok(database)
    }

    /// Returns the rows for an etcd that holds none. A cluster that moves there in its own directory loses
    /// nothing that has happened since its backup.
    async fn seed(&mut self) -> Result<Vec<StoredRow>, ServeError> {
        let Some(backup) = self.backup.clone() else {
            return self.check_may_found().map(|()| Vec::new());
        };
        let damaged = |error: ServeError| {
            ServeError::WrongState(format!("{error}; restore into a new directory"))
        };
        let own =
            self.has_database().then(|| self.open_own_database()).transpose().map_err(damaged)?;
        let [dir, data_dir] = self.directories().map(PathBuf::from);
        self.mark(IN_ETCD, "")?;
        let read = move || {
            backup.unpack([&dir, &data_dir])?;
            let own =
                own.map(|database| database.rows()).transpose().map_err(|it| damaged(it.into()))?;
            let copies = [backup.rows()?].into_iter().chain(own);
            Ok(copies.max_by_key(|rows| database::progress_of(rows)).unwrap_or_default())
        };
        task::blocking(read).await.map_err(DatabaseError::from)?
    }

    /// Refuses to start an empty cluster in etcd under the key of one that exists.
    fn check_may_found(&self) -> Result<(), ServeError> {
        match self.accepts_loss || self.has(FOUNDING) {
            true => Ok(()),
            false => Err(self.loss_of("the state in etcd".into(), CONTENTS)),
        }
    }

    /// Notes that etcd holds the state. A database of the directory's own would keep the environments of jobs for ever.
    fn note_in_etcd(&self) -> Result<(), ServeError> {
        self.mark(IN_ETCD, "").and_then(|()| self.unmark(FOUNDING))?;
        Ok(database::remove(&self.dir.join(DATABASE))?)
    }

    /// Deletes the leader's copy of the state, which would keep the environments of jobs after their end.
    pub fn remove_working_copy(&self) {
        let _ = database::remove(&self.dir.join(WORKING_COPY));
    }

    /// Reads the CA's key. If there is none yet, it saves the backup's or a new one.
    fn key(&self) -> Result<Key, ServeError> {
        let path = self.dir.join(KEY);
        match &self.backup {
            Some(backup) if !path.exists() => {
                write_private(&path, backup.ca.expose_pem().as_bytes())
                    .map_err(|error| ServeError::File(path.clone(), error))?;
            }
            // The key is written first and whole, so no crash leaves a database without it.
            None if !path.exists() && self.has_database() => {
                return Err(ServeError::WrongState(format!(
                    "the cluster's CA key {path:?} is missing; restore it, or start a new cluster in an empty directory"
                )));
            }
            _ => {}
        }
        let key = Key::load_or_create(&path)?;
        if self.backup.as_ref().is_some_and(|backup| backup.ca.hash() != key.hash()) {
            return Err(ServeError::WrongState(format!(
                "{path:?} is another cluster's; restore into a new directory"
            )));
        }
        Ok(key)
    }

    fn has_database(&self) -> bool {
        two_files::NAMES.iter().chain([&DATABASE]).any(|name| self.has(name))
    }

    fn has(&self, name: &str) -> bool {
        self.dir.join(name).exists()
    }

    fn mark(&self, name: &str, text: &str) -> Result<(), ServeError> {
        let path = self.dir.join(name);
        write_private(&path, text.as_bytes()).map_err(|error| ServeError::File(path, error))
    }

    fn unmark(&self, name: &str) -> Result<(), ServeError> {
        let path = self.dir.join(name);
        let removed = if path.exists() { fs::remove_file(&path) } else { Ok(()) };
        removed.map_err(|error| ServeError::File(path, error))
    }

    fn loss_of(&self, place: String, contents: &'static str) -> ServeError {
        match self.skips_backup {
            false => ServeError::LostState(place, contents),
            true => ServeError::WrongState(format!(
                "{place} is missing, and the backup is missing or has been restored here before; restore it into a new directory"
            )),
        }
    }

    /// Refuses a directory that has lost a database. A first start makes its files in a fixed order, so one that is
    /// missing beside a later one was not merely left unmade by a crash.
    fn check_for_loss(&self) -> Result<(), ServeError> {
        let databases = match self.is_in_two_files() {
            true => &[
                (two_files::NAMES[0], "nodes, users, tokens and revocations"),
                (two_files::NAMES[1], "jobs and queue"),
            ][..],
            false => &[(DATABASE, CONTENTS)],
        };
        for (index, (name, contents)) in databases.iter().enumerate().filter(|_| !self.accepts_loss)
        {
            let mut later = databases[index + 1..].iter().map(|(name, _)| *name).chain([
                "logs",
                admin_profile::FILE,
                IN_ETCD,
            ]);
            let path = self.dir.join(name);
            if !path.metadata().is_ok_and(|file| file.len() > 0) && later.any(|name| self.has(name))
            {
                return Err(self.loss_of(path.display().to_string(), contents));
            }
        }
        Ok(())
    }

    fn note_restored(&self) -> Result<(), ServeError> {
        let Some(backup) = &self.backup else { return Ok(()) };
        tracing::info!("the backup is restored");
        self.mark(RESTORED, &backup.id.to_string())
    }
}

fn etcd_is_taken() -> String {
    "etcd holds a cluster already; leave out --restore to join it, or restore under another --etcd-prefix".into()
}
