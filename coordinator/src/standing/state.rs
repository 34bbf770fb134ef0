//! Finds a standing coordinator's state: in its directory, in etcd, or in the backup that it is told to start from.
//! It refuses whatever would lose a cluster's state in silence.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mpictl_common::state_dir::write_private;
use mpictl_common::task;
use mpictl_common::trust::Key;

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
const CONTENTS: &str = "jobs, nodes, users and tokens";

pub struct State {
    pub dir: PathBuf,
    /// Holds the logs and the uploaded files.
    data_dir: PathBuf,
    accepts_loss: bool,
    /// A backup that has yet to be restored.
    backup: Option<Arc<Backup>>,
}

impl State {
    pub fn find(config: &Config, dir: &Path) -> Result<Self, ServeError> {
        let data_dir = config.shared_dir.clone().unwrap_or_else(|| dir.to_owned());
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&data_dir)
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
            dir: dir.to_owned(),
            data_dir,
            accepts_loss: config.accept_lost_state,
            backup: backup.map(Arc::new),
        })
    }

    pub fn directories(&self) -> [&Path; 2] {
        [&self.dir, &self.data_dir]
    }

    /// Opens the state that the directory itself holds.
    pub fn open_file(&self) -> Result<(Key, Database), ServeError> {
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
        two_files::merge(&self.dir, &path)?;
        Ok((key, Database::open(&path)?))
    }

    /// Checks that the directory and etcd belong together, and returns the CA's key. It waits until etcd answers.
    pub async fn join(&self, candidate: &mut Candidate) -> Result<Key, ServeError> {
        let (dir, path) = (&self.dir, self.dir.join(KEY));
        let refuse = |text: String| Err(ServeError::WrongState(text));
        if self.has_database() && self.backup.is_none() {
            return refuse(format!(
                "{dir:?} holds a cluster that is not in etcd; move it there with `mpictl backup` and --restore"
            ));
        }
        let (has_state, has_key) = (candidate.has_state().await, path.exists());
        match &self.backup {
            Some(_) if has_state => return refuse(etcd_is_taken()),
            // This finds a damaged backup before etcd is changed.
            Some(backup) => drop(backup.rows()?),
            None if !has_state && !self.accepts_loss && dir.join(admin_profile::FILE).exists() => {
                return Err(ServeError::LostState("the state in etcd".into(), CONTENTS));
            }
            None => {}
        }
        let key = self.key()?;
        if candidate.is_cluster_of(key.hash()).await {
            return Ok(key);
        }
        if !has_key {
            fs::remove_file(&path).map_err(|error| ServeError::File(path.clone(), error))?;
        }
        refuse(format!(
            "{path:?} is not the key of the cluster in etcd; copy {KEY} from one of its coordinators, or give a new cluster its own --etcd-prefix"
        ))
    }

    /// Takes over the state in etcd, as its leader.
    pub async fn open_etcd(
        &self,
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
        let (backup, [dir, data_dir]) =
            (self.backup.clone(), self.directories().map(PathBuf::from));
        let unpack = move || {
            backup
                .map(|backup| backup.unpack([&dir, &data_dir]).and_then(|()| backup.rows()))
                .transpose()
        };
        let seed = task::blocking(unpack).await.map_err(DatabaseError::from)??.unwrap_or_default();
        let database =
            Database::take_over(self.dir.join(WORKING_COPY), Arc::new(mirror), held, seed).await?;
        if self.backup.is_some() {
            // The backup has taken its place, and it would keep the environments of jobs for ever.
            let old = two_files::NAMES.iter().chain([&DATABASE]);
            old.map(|name| self.dir.join(name)).try_for_each(|file| database::remove(&file))?;
            self.note_restored()?;
        }
        Ok(database)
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
        two_files::NAMES.iter().chain([&DATABASE]).any(|name| self.dir.join(name).exists())
    }

    /// Refuses a directory that has lost a database. A first start makes its files in a fixed order, so one that is
    /// missing beside a later one was not merely left unmade by a crash.
    fn check_for_loss(&self) -> Result<(), ServeError> {
        let is_old = !self.dir.join(DATABASE).exists() && self.has_database();
        let databases = match is_old {
            true => &[
                (two_files::NAMES[0], "nodes, users, tokens and revocations"),
                (two_files::NAMES[1], "jobs and queue"),
            ][..],
            false => &[(DATABASE, CONTENTS)],
        };
        for (index, (name, contents)) in databases.iter().enumerate().filter(|_| !self.accepts_loss)
        {
            let mut later = databases[index + 1..]
                .iter()
                .map(|(name, _)| *name)
                .chain(["logs", admin_profile::FILE]);
            let path = self.dir.join(name);
            if !path.metadata().is_ok_and(|file| file.len() > 0)
                && later.any(|name| self.dir.join(name).exists())
            {
                return Err(ServeError::LostState(path.display().to_string(), contents));
            }
        }
        Ok(())
    }

    fn note_restored(&self) -> Result<(), ServeError> {
        let Some(backup) = &self.backup else { return Ok(()) };
        tracing::info!("the backup is restored");
        let path = self.dir.join(RESTORED);
        write_private(&path, backup.id.to_string().as_bytes())
            .map_err(|error| ServeError::File(path, error))
    }
}

fn etcd_is_taken() -> String {
    "etcd holds a cluster already; leave out --restore to join it, or restore under another --etcd-prefix".into()
}
