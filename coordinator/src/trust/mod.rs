//! Decides who may join the cluster. It holds the CA, the join tokens, and the port that checks
//! certificates.

mod administration;
mod authority;
mod client_verifier;
mod ledger;
mod listener;
mod own_address;
mod service;
mod throttle;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use mpictl_common::identity::Identity;
use mpictl_common::ids::{NodeName, UserName};
use mpictl_common::task::{self, TaskError};
use mpictl_common::trust::{
    Address, Credentials, CredentialsError, JoinToken, Key, KeyHash, Secret,
};
use tokio::sync::{mpsc, oneshot, watch};

use self::authority::Authority;
use self::ledger::{Ledger, TokenTerms};
pub use self::own_address::own_address;
use self::throttle::Throttle;
use crate::audit::Audit;
use crate::database::{self, DatabaseError};

#[derive(Debug, thiserror::Error)]
pub enum TrustError {
    #[error(transparent)]
    Database(#[from] DatabaseError),
    #[error(
        "the cluster's CA key {0:?} is missing; restore it, or start a new cluster in an empty directory"
    )]
    CaMissing(PathBuf),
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
    Thread(#[from] TaskError),
    #[error("cannot open audit.log: {0}")]
    Audit(std::io::Error),
    #[error("the thread that writes trust.db has stopped; restart the coordinator")]
    Stopped,
}

/// How many tasks may wait for the ledger's thread. Further callers wait for room.
const MAX_LEDGER_TASKS: usize = 4096;

type LedgerTask = Box<dyn FnOnce(&Ledger) + Send>;

/// The cluster's CA and its record of tokens and certificates. Clones share them.
#[derive(Clone)]
pub struct Trust {
    authority: Arc<Authority>,
    ledger: Arc<Ledger>,
    ledger_tasks: mpsc::Sender<LedgerTask>,
    advertise: Address,
    throttle: Arc<Throttle>,
    pub(crate) audit: Audit,
    /// Counts the connections of users and admins, each of which holds a receiver.
    users: watch::Sender<()>,
}

impl Trust {
    /// Opens the CA in `dir`, and makes it on the first call. `life` is how long peers'
    /// certificates last.
    pub fn open(dir: &Path, advertise: Address, life: Duration) -> Result<Self, TrustError> {
        let (key, db) = (dir.join("ca.key"), dir.join("trust.db"));
        // The key is written first and whole, so no crash leaves a database without it.
        if db.exists() && !key.exists() {
            return Err(TrustError::CaMissing(key));
        }
        let key = Key::load_or_create(&key)?;
        let audit = Audit::open(dir).map_err(TrustError::Audit)?;
        Ok(Self {
            audit,
            ..Self::new(key, database::open(&db, ledger::MIGRATIONS)?, advertise, life)?
        })
    }

    /// Makes a CA that is kept in memory, and so ends with the process.
    pub fn ephemeral(advertise: Address) -> Result<Self, TrustError> {
        Self::ephemeral_with(Key::generate()?, advertise)
    }

    /// Makes a CA in memory from a key that whoever started us already trusts.
    pub fn ephemeral_with(key: Key, advertise: Address) -> Result<Self, TrustError> {
        Self::new(key, database::in_memory(ledger::MIGRATIONS)?, advertise, authority::VALIDITY)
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
        self.with_ledger(move |ledger| ledger.add_token(&secret, &terms)).await
    }

    /// Lets this many nodes enrol with a secret that was made beforehand.
    pub async fn expect_nodes(
        &self,
        uses: u32,
        secret: Secret,
        ttl: Duration,
    ) -> Result<(), TrustError> {
        let terms = TokenTerms { creator: None, admin: false, user: None, uses, ttl };
        self.with_ledger(move |ledger| ledger.add_token(&secret, &terms)).await
    }

    /// Waits until no user or admin is connected.
    pub async fn users_gone(&self) {
        self.users.closed().await;
    }

    fn new(
        key: Key,
        db: rusqlite::Connection,
        advertise: Address,
        life: Duration,
    ) -> Result<Self, TrustError> {
        let ledger = Arc::new(Ledger::load(db, life)?);
        let (ledger_tasks, mut tasks) = mpsc::channel::<LedgerTask>(MAX_LEDGER_TASKS);
        let kept = Arc::clone(&ledger);
        task::thread("trust", move || {
            while let Some(task) = tasks.blocking_recv() {
                task(&kept);
            }
        })?;
        Ok(Self {
            authority: Arc::new(Authority::new(key)?),
            ledger,
            ledger_tasks,
            advertise,
            throttle: Arc::default(),
            audit: Audit::default(),
            users: watch::Sender::new(()),
        })
    }

    /// Makes a key and a certificate for an admin, and waits for the disk. Earlier keys stay valid.
    pub fn admin_credentials(&self, name: UserName) -> Result<Credentials, TrustError> {
        let key = Key::generate()?;
        let identity = Identity::Admin(name);
        self.ledger.add_principal(&identity, key.hash())?;
        let certificate = self.authority.certify(&identity, key.pair(), self.ledger.life())?;
        Ok(Credentials::new(self.advertise.clone(), self.authority.pem(), certificate, key)?)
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
        self.with_ledger(move |ledger| ledger.add_token(&secret, &terms)).await?;
        Ok(JoinToken::new(self.advertise.clone(), self.authority.pin(), secret))
    }

    /// Lets another key take a node's name, and closes the node's connections. Until another key
    /// has, the old key may take the name back by connecting again.
    pub async fn unbind(&self, node: &NodeName) -> Result<(), TrustError> {
        let node = node.clone();
        self.with_ledger(move |ledger| ledger.unbind(&node)).await
    }

    /// Refuses the node's certificates from now on, and closes its connections. Returns false if it
    /// had none.
    pub async fn revoke_node(&self, node: &NodeName) -> Result<bool, TrustError> {
        let node = node.clone();
        self.with_ledger(move |ledger| ledger.revoke_node(&node)).await
    }

    /// Returns the first address that peers are told to dial, if that is numeric.
    pub(crate) fn advertised_ip(&self) -> Option<std::net::IpAddr> {
        Some(
            self.advertise
                .to_string()
                .split(',')
                .next()?
                .parse::<std::net::SocketAddr>()
                .ok()?
                .ip(),
        )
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
        self.with_ledger(move |ledger| ledger.prune(cutoff_ms)).await
    }

    /// Runs `work` on the ledger's own thread, in order of arrival, because commits wait for the
    /// disk.
    async fn with_ledger<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Ledger) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, TrustError> {
        let (reply, answer) = oneshot::channel();
        let task = Box::new(move |ledger: &Ledger| drop(reply.send(work(ledger))));
        self.ledger_tasks.send(task).await.map_err(|_| TrustError::Stopped)?;
        Ok(answer.await.map_err(|_| TrustError::Stopped)??)
    }
}
