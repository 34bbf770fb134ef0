//! Decides who may join the cluster. It holds the CA, the join tokens, and the port that checks
//! certificates.

mod administration;
mod authority;
mod client_verifier;
mod front_runtime;
mod ledger;
mod listener;
mod own_address;
mod service;
mod throttle;

use std::sync::Arc;
use std::time::Duration;

use mpictl_common::identity::Identity;
use mpictl_common::ids::{NodeName, UserName};
use mpictl_common::task::TaskError;
use mpictl_common::trust::{
    Address, Announcement, Credentials, CredentialsError, JoinToken, Key, KeyHash, Secret,
};
use tokio::sync::watch;

use self::authority::Authority;
use self::ledger::thread::LedgerThread;
use self::ledger::{Ledger, TokenTerms};
pub use self::own_address::own_address;
use self::throttle::Throttle;
use crate::audit::Audit;
use crate::database::{Database, DatabaseError};

#[derive(Debug, thiserror::Error)]
pub enum TrustError {
    #[error(transparent)]
    Database(#[from] DatabaseError),
    #[error("cannot store the change: {0}")]
    Unstored(String),
    #[error(transparent)]
    Key(#[from] CredentialsError),
    #[error("cannot make a certificate: {0}")]
    Certificate(#[from] rcgen::Error),
    #[error("cannot set up TLS: {0}")]
    Tls(#[from] rustls::Error),
    #[error("the kernel gave no random bytes: {0}")]
    Random(#[from] getrandom::Error),
    #[error(transparent)]
    Thread(#[from] TaskError),
    #[error("the thread that stores tokens and keys has stopped; restart the coordinator")]
    Stopped,
}

/// The address that tokens and profiles carry.
struct Advertised {
    address: Address,
    /// What each answer tells connected peers, if they are to learn the address.
    header: Option<http::HeaderValue>,
}

/// The cluster's CA and its record of tokens and certificates. Clones share them.
#[derive(Clone)]
pub struct Trust {
    authority: Arc<Authority>,
    ledger: Arc<Ledger>,
    ledger_thread: LedgerThread,
    advertised: watch::Sender<Advertised>,
    throttle: Arc<Throttle>,
    pub(crate) audit: Audit,
    /// Counts the connections of users and admins, each of which holds a receiver.
    users: watch::Sender<()>,
    has_had_user: watch::Sender<bool>,
}

impl Trust {
    /// Makes a CA that is kept in memory, and so ends with the process.
    pub fn ephemeral(advertise: Address) -> Result<Self, TrustError> {
        Self::for_one_job(Key::generate()?, Database::in_memory()?, advertise)
    }

    /// Makes the CA of a cluster for one job, from a key that whoever started us already trusts.
    pub fn for_one_job(
        key: Key,
        database: Database,
        advertise: Address,
    ) -> Result<Self, TrustError> {
        Self::new(key, database, advertise, authority::VALIDITY)
    }

    /// Lets `user` enrol once, with a secret that they chose.
    pub async fn expect_user(
        &self,
        user: UserName,
        uses: u32,
        secret: Secret,
        ttl: Duration,
    ) -> Result<(), TrustError> {
        let terms = TokenTerms { creator: None, admin: false, user: Some(user), uses, ttl };
        self.ledger_thread.run(move |ledger, db| ledger.add_token(db, &secret, &terms)).await
    }

    /// Lets this many nodes enrol with a secret that was made beforehand.
    pub async fn expect_nodes(
        &self,
        uses: u32,
        secret: Secret,
        ttl: Duration,
    ) -> Result<(), TrustError> {
        let terms = TokenTerms { creator: None, admin: false, user: None, uses, ttl };
        self.ledger_thread.run(move |ledger, db| ledger.add_token(db, &secret, &terms)).await
    }

    /// Waits until a user or an admin has connected, if none has yet.
    pub async fn user_came(&self) {
        let _ = self.has_had_user.subscribe().wait_for(|has| *has).await;
    }

    /// Waits until no user or admin is connected.
    pub async fn users_gone(&self) {
        self.users.closed().await;
    }

    /// Makes the CA with this key, and reads its ledger. `life` is how long peers' certificates last.
    pub fn new(
        key: Key,
        database: Database,
        advertise: Address,
        life: Duration,
    ) -> Result<Self, TrustError> {
        let ledger = Arc::new(Ledger::new(life));
        Ok(Self {
            authority: Arc::new(Authority::new(key)?),
            ledger_thread: LedgerThread::start(Arc::clone(&ledger), database)?,
            ledger,
            advertised: watch::Sender::new(Advertised { address: advertise, header: None }),
            throttle: Arc::default(),
            audit: Audit::default(),
            users: watch::Sender::new(()),
            has_had_user: watch::Sender::new(false),
        })
    }

    /// Puts this address into new tokens and profiles, and tells it to connected peers.
    pub fn announce(&self, announcement: Announcement) {
        let header = announcement.to_string().parse().ok();
        self.advertised.send_replace(Advertised { address: announcement.address, header });
    }

    pub fn address(&self) -> Address {
        self.advertised.borrow().address.clone()
    }

    pub(crate) fn ca_key(&self) -> &Key {
        self.authority.key()
    }

    /// Makes a key and a certificate for an admin. Earlier keys stay valid.
    pub async fn admin_credentials(&self, name: UserName) -> Result<Credentials, TrustError> {
        let (key, identity) = (Key::generate()?, Identity::Admin(name));
        let (holder, hash) = (identity.clone(), key.hash());
        self.ledger_thread.run(move |ledger, db| ledger.add_principal(db, &holder, hash)).await?;
        let certificate = self.authority.certify(&identity, key.pair(), self.ledger.life())?;
        Ok(Credentials::new(self.address(), self.authority.pem(), certificate, key)?)
    }

    /// Makes a token that enrols `user`, or nodes if there is no user.
    pub async fn create_token(
        &self,
        user: Option<UserName>,
        uses: u32,
        ttl: Duration,
    ) -> Result<JoinToken, TrustError> {
        self.issue_token(TokenTerms { creator: None, admin: false, user, uses, ttl }).await
    }

    async fn issue_token(&self, terms: TokenTerms) -> Result<JoinToken, TrustError> {
        let mut secret = Secret::default();
        getrandom::fill(&mut secret)?;
        self.ledger_thread.run(move |ledger, db| ledger.add_token(db, &secret, &terms)).await?;
        Ok(JoinToken::new(self.address(), self.authority.pin(), secret))
    }

    /// Lets another key take a node's name, and closes the node's connections. Until another key
    /// has, the old key may take the name back by connecting again.
    pub async fn unbind(&self, node: &NodeName) -> Result<(), TrustError> {
        let node = node.clone();
        self.ledger_thread.run(move |ledger, db| ledger.unbind(db, &node)).await
    }

    /// Refuses the node's certificates from now on, and closes its connections. Returns false if it
    /// had none.
    pub async fn revoke_node(&self, node: &NodeName) -> Result<bool, TrustError> {
        let node = node.clone();
        self.ledger_thread.run(move |ledger, db| ledger.revoke_node(db, &node)).await
    }

    /// Returns the first address that peers are told to dial, if that is numeric.
    pub(crate) fn advertised_ip(&self) -> Option<std::net::IpAddr> {
        self.address().names().next()?.parse().ok()
    }

    /// Says whether this key was certified for this identity and has not been revoked.
    pub fn is_certified(&self, identity: &Identity, key: KeyHash) -> bool {
        self.ledger.watch_certificate(identity, key).is_some()
    }

    /// Returns how long peers' certificates last.
    pub(crate) fn certificate_life(&self) -> Duration {
        self.ledger.life()
    }

    /// Forgets the tokens and keys that expired before `cutoff_ms`.
    pub(crate) async fn prune(&self, cutoff_ms: u64) -> Result<(), TrustError> {
        self.ledger_thread.run(move |ledger, db| ledger.prune(db, cutoff_ms)).await
    }
}
