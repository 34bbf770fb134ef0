//! Who may join: the cluster's CA, its join tokens, and the port that checks certificates.

mod authority;
mod ledger;
mod listener;
mod service;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use mpictl_common::identity::Identity;
use mpictl_common::ids::{NodeName, UserName};
use mpictl_common::trust::{Address, Credentials, CredentialsError, JoinToken, Key, Secret};

use self::authority::Authority;
use self::ledger::{Grant, Ledger};
use crate::database::{self, DatabaseError};

#[derive(Debug, thiserror::Error)]
pub enum TrustError {
    #[error(transparent)]
    Database(#[from] DatabaseError),
    #[error("trust.db: {0}")]
    Sql(#[from] rusqlite::Error),
    #[error(transparent)]
    Key(#[from] CredentialsError),
    #[error("cannot make a certificate: {0}")]
    Certificate(#[from] rcgen::Error),
    #[error("cannot set up TLS: {0}")]
    Tls(#[from] rustls::Error),
    #[error("the kernel gave no random bytes: {0}")]
    Random(#[from] getrandom::Error),
    #[error(transparent)]
    Task(#[from] tokio::task::JoinError),
}

#[derive(Clone)]
pub struct Trust {
    authority: Arc<Authority>,
    ledger: Arc<Ledger>,
    advertise: Address,
}

impl Trust {
    /// Makes the CA on the first call for this directory.
    pub fn open(dir: &Path, advertise: Address) -> Result<Self, TrustError> {
        let db = database::open(&dir.join("trust.db"), ledger::MIGRATIONS)?;
        Self::new(Key::load_or_create(&dir.join("ca.key"))?, db, advertise)
    }

    /// A CA that ends with the process.
    pub fn ephemeral(advertise: Address) -> Result<Self, TrustError> {
        Self::new(Key::generate()?, database::in_memory(ledger::MIGRATIONS)?, advertise)
    }

    fn new(key: Key, db: rusqlite::Connection, advertise: Address) -> Result<Self, TrustError> {
        Ok(Self {
            authority: Arc::new(Authority::new(key)?),
            ledger: Arc::new(Ledger::load(db)?),
            advertise,
        })
    }

    pub fn admin_credentials(&self, name: UserName) -> Result<Credentials, TrustError> {
        let key = Key::generate()?;
        let certificate = self.authority.certify(&Identity::Admin(name), key.pair())?;
        Ok(Credentials::new(self.advertise.clone(), self.authority.pem(), certificate, key)?)
    }

    /// A token that enrols `user`, or else nodes.
    pub async fn create_token(
        &self,
        user: Option<UserName>,
        uses: u32,
        ttl: Duration,
    ) -> Result<JoinToken, TrustError> {
        let mut secret = Secret::default();
        getrandom::fill(&mut secret)?;
        self.with_ledger(move |ledger| ledger.add_token(&secret, &Grant { user, uses, ttl }))
            .await?;
        Ok(JoinToken::new(self.advertise.clone(), self.authority.pin(), secret))
    }

    /// Lets another key take a node's name. Its old key may take it back until one does.
    pub async fn unbind(&self, node: &NodeName) -> Result<(), TrustError> {
        let node = node.clone();
        self.with_ledger(move |ledger| ledger.unbind(&node)).await
    }

    /// Commits wait for the disk, so they stay off the runtime's threads.
    async fn with_ledger<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Ledger) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, TrustError> {
        let ledger = Arc::clone(&self.ledger);
        Ok(tokio::task::spawn_blocking(move || work(&ledger)).await??)
    }
}
