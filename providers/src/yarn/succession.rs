//! How a job outlives its ApplicationMaster. The master saves its state in the staging directory, and a successor
//! leaves its address there for the agents.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use mpictl_common::state_folder::StateFolder;
use mpictl_common::task;
use mpictl_common::trust::{Address, Locator};
use mpictl_storage::{Storages, Uri};
use tokio::sync::Mutex;

use super::Error;
use super::bridge::{Bridge, Field, Raw, Row};
use super::master::Master;
use crate::runtime::LastingState;

/// These two are in the staging directory.
const STATE: &str = "state";
const ADDRESS: &str = "address";
/// This is in the master's container.
const WORKING_COPY: &str = "state.db";
/// The most of a file that one call carries, so that the bridge's small heap holds it.
const PART_BYTES: usize = 1 << 20;
const MAX_ADDRESS_BYTES: u64 = 4096;

/// The folder of the state, as the bridge reaches it.
struct Folder {
    bridge: Bridge,
    uri: String,
    /// Each master writes its files under a name of its own first, and one at a time.
    draft: Mutex<String>,
}

impl Master {
    /// Returns where to save the job's state. That is nowhere if the job is to have no successors, or if an
    /// earlier master has left nothing.
    pub(super) async fn lasting_state(&self) -> Result<Option<LastingState>, Error> {
        let uri = format!("{}/{STATE}", self.brief.staging);
        let folder = Folder {
            bridge: self.bridge.clone(),
            draft: format!("{uri}/draft-{}", self.attempt).into(),
            uri,
        };
        let is_there = match self.attempt {
            _ if !self.brief.has_successors => false,
            1 => self.bridge.call("fs.mkdir", &[&folder.uri]).await.map(|_| true)?,
            _ => match self.bridge.call("fs.list", &[&folder.uri]).await {
                Err(error) if error.is("FileNotFoundException") => false,
                listed => listed.map(|_| true)?,
            },
        };
        let job = self.brief.application.job_id();
        Ok(is_there.then(|| LastingState {
            job,
            folder: Arc::new(folder),
            working_copy: WORKING_COPY.into(),
        }))
    }

    /// Returns the URI of the file in which a successor gives its address, if the job may have one.
    pub(super) fn address_file(&self) -> Option<String> {
        self.brief.has_successors.then(|| format!("{}/{ADDRESS}", self.brief.staging))
    }

    /// Tells the agents of earlier masters where this one listens.
    pub(super) async fn leave_address(&self, port: u16) -> Result<(), Error> {
        let address = Address::with_default_port(&self.host, port)
            .map_err(|error| Error::Setup(error.to_string()))?;
        let file = self.address_file().unwrap_or_default();
        // An agent may read a part of the line.
        self.bridge.call("fs.write", &[&file, &format!("{address}\n")]).await.map(drop)
    }
}

/// Makes what a worker finds a successor with. A worker has no Java, so it reads the file as it would a job's input.
pub fn locator(address_file: String) -> Locator {
    Locator::new(move || {
        let file = address_file.clone();
        async {
            let read = task::blocking(move || read_address(&file)).await.ok()?;
            read.inspect_err(|cause| tracing::debug!(cause, "no other ApplicationMaster is known"))
                .ok()
        }
    })
}

fn read_address(file: &str) -> Result<Address, String> {
    let (uri, mut bytes) = (file.parse::<Uri>().map_err(|error| error.to_string())?, Vec::new());
    let mut add = |_, part: &[u8]| {
        bytes.extend(part);
        Ok(())
    };
    Storages::new(Duration::ZERO)
        .of(&uri)
        .read(&uri, 0..MAX_ADDRESS_BYTES, None, &mut add)
        .map_err(|error| error.to_string())?;
    let text = String::from_utf8_lossy(&bytes);
    text.strip_suffix('\n')
        .and_then(|line| line.parse().ok())
        .ok_or_else(|| "it is not written yet".to_owned())
}

impl Folder {
    async fn call(&self, verb: &str, fields: &[&(dyn Field + Sync)]) -> Result<Vec<Row>, String> {
        self.bridge.call(verb, fields).await.map_err(|error| self.cause_of(&error))
    }

    /// Words an error. If the bridge has gone, nothing can be saved any more, so it makes way for a successor.
    fn cause_of(&self, error: &Error) -> String {
        if matches!(error, Error::BridgeEnded(_)) {
            task::fatal(error);
        }
        format!("{}: {error}", self.uri)
    }
}

#[async_trait]
impl StateFolder for Folder {
    async fn list(&self) -> Result<Vec<String>, String> {
        Ok(self
            .call("fs.list", &[&self.uri])
            .await?
            .into_iter()
            .map(|mut row| row.text())
            .collect())
    }

    async fn read(&self, name: &str) -> Result<Vec<u8>, String> {
        self.bridge
            .read(&format!("{}/{name}", self.uri))
            .await
            .map_err(|error| self.cause_of(&error))
    }

    async fn create(&self, name: &str, content: &[u8]) -> Result<bool, String> {
        let draft = self.draft.lock().await;
        self.call("fs.begin", &[&*draft]).await?;
        for part in content.chunks(PART_BYTES) {
            self.call("fs.add", &[&*draft, &Raw(part)]).await?;
        }
        let rows = self.call("fs.finish", &[&*draft, &format!("{}/{name}", self.uri)]).await?;
        Ok(rows.into_iter().any(|mut row| row.text() == "true"))
    }

    async fn remove(&self, name: &str) -> Result<(), String> {
        self.call("fs.delete", &[&format!("{}/{name}", self.uri)]).await.map(drop)
    }

    async fn remove_all(&self) -> Result<(), String> {
        match self.bridge.call("fs.delete", &[&self.uri]).await {
            // The job's tokens have expired, so no successor can read the folder either.
            Err(error) if error.is("InvalidToken") => Ok(()),
            deleted => deleted.map(drop).map_err(|error| self.cause_of(&error)),
        }
    }
}
