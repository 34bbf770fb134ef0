//! Decides which coordinator leads. The leader is the one whose lease holds the leader's key.
//!
//! A leader counts its lease from before it asked for each renewal. So it knows that it may have been replaced
//! before etcd lets anyone replace it.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use mpictl_common::trust::{Address, KeyHash};
use nix::time::ClockId;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tonic::Status;

use super::Client;
use super::messages::{Condition, Entry, Lease, Number, Operation, Range, Transaction};

const LEADER: &str = "coordinators/leader";
const KNOWN: &str = "coordinators/known/";
/// How often a standby looks for the leader's key, and the pause after a call has failed.
const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// A leader renews its lease this many times in each timeout. Each call gets that long too.
const RENEWALS_PER_TIMEOUT: u32 = 5;
/// It also renews this often, since that is when it learns of new standbys.
const MAX_RENEWAL_PAUSE: Duration = Duration::from_secs(1);
/// How long a coordinator's address is given out after it was last seen, and how often it says that it is there.
const KNOWN_FOR: Duration = Duration::from_secs(7 * 86_400);
const REGISTER_INTERVAL: Duration = Duration::from_secs(86_400);

/// The addresses of the coordinators, as etcd last showed them.
#[derive(Clone, Default, PartialEq)]
pub struct Coordinators {
    pub leader: Option<Address>,
    pub known: Vec<Address>,
}

/// One coordinator's part in the election.
pub struct Candidate {
    client: Client,
    address: Address,
    timeout: Duration,
    coordinators: watch::Sender<Coordinators>,
    registered_at: Option<Instant>,
    /// When a failure was last logged, until a call succeeds.
    trouble: Option<Instant>,
}

/// The right to lead, for as long as it lasts. Clones share it.
#[derive(Clone)]
pub struct Leadership {
    lease: i64,
    /// What a write must test, so that it fails once the key is another's.
    pub(super) condition: Condition,
    standing: Arc<watch::Sender<Standing>>,
}

enum Standing {
    /// By the clock that also counts while the machine sleeps.
    Until(Duration),
    Lost(String),
}

impl Candidate {
    pub fn new(client: Client, address: Address, timeout: Duration) -> Self {
        Self {
            client,
            address,
            timeout,
            coordinators: watch::Sender::default(),
            registered_at: None,
            trouble: None,
        }
    }

    pub fn coordinators(&self) -> watch::Receiver<Coordinators> {
        self.coordinators.subscribe()
    }

    /// Says whether the cluster in etcd has this CA. A prefix with no cluster is given it.
    /// It waits for as long as etcd does not answer.
    pub async fn is_cluster_of(&mut self, ca: KeyHash) -> bool {
        let (key, value) = (self.client.key("ca"), format!("{ca:?}").into_bytes());
        let claim = Transaction {
            conditions: vec![Condition::created_at(key.clone(), 0)],
            operations: vec![Operation::put(key.clone(), value.clone(), 0)],
        };
        let found = self.persist(async |client, limit| {
            client.transact(claim.clone(), limit).await?;
            client.first(Range::key(key.clone()), limit).await
        });
        found.await.is_some_and(|entry| entry.value == value)
    }

    /// Says whether etcd holds a cluster's state. It waits for as long as etcd does not answer.
    pub async fn has_state(&mut self) -> bool {
        let version =
            Range::under(self.client.key(&format!("rows/{}/", crate::database::VERSION_TABLE)));
        self.persist(async |client, limit| client.first(version.clone(), limit).await)
            .await
            .is_some()
    }

    /// Waits until this coordinator leads.
    pub async fn campaign(&mut self) -> Leadership {
        let mut bid = None;
        loop {
            let step = self.bid_or_win(&mut bid).await;
            match self.note(step) {
                Some(Some(leadership)) => return leadership,
                _ => sleep(POLL_INTERVAL).await,
            }
        }
    }

    /// Keeps renewing the lease.
    pub async fn keep_leading(&mut self, leadership: &Leadership) -> Infallible {
        loop {
            let renewal = self.renew(leadership).await;
            let has_renewed = self.note(renewal).is_some();
            let pause = if has_renewed { MAX_RENEWAL_PAUSE } else { POLL_INTERVAL };
            sleep(pause.min(self.call_limit())).await;
        }
    }

    /// Gives the lease up, so that a standby takes over at once.
    pub async fn resign(&mut self, leadership: &Leadership) {
        leadership.lose("it was told to stop".into());
        let _ = self
            .client
            .call::<()>("Lease/LeaseRevoke", Number { value: leadership.lease }, self.call_limit())
            .await;
    }

    /// Bids for the leader's key if it is free. `bid` holds our last lease and when it was asked for.
    async fn bid_or_win(
        &mut self,
        bid: &mut Option<(i64, Duration)>,
    ) -> Result<Option<Leadership>, Status> {
        let (key, mut leader) = (self.client.key(LEADER), self.look().await?);
        if leader.is_none() {
            let asked_at = boot_clock();
            let (lease, _) = *bid.insert((self.grant(self.timeout).await?, asked_at));
            let claim = Transaction {
                conditions: vec![Condition::created_at(key.clone(), 0)],
                operations: vec![Operation::put(key.clone(), self.address.to_string(), lease)],
            };
            self.client.transact(claim, self.call_limit()).await?;
            leader = self.look().await?;
        }
        let won = leader.zip(*bid).filter(|(leader, (lease, _))| leader.lease == *lease);
        Ok(won.map(|(leader, (lease, asked_at))| Leadership {
            lease,
            condition: Condition::created_at(key, leader.create_revision),
            standing: watch::Sender::new(Standing::Until(asked_at + self.timeout)).into(),
        }))
    }

    async fn renew(&mut self, leadership: &Leadership) -> Result<(), Status> {
        let (asked_at, lease) = (boot_clock(), Number { value: leadership.lease });
        let renewed: Lease =
            self.client.call("Lease/LeaseKeepAlive", lease, self.call_limit()).await?;
        // A member that has lost its quorum may renew a lease for a moment longer, but it answers no read.
        match self.look().await? {
            Some(leader) if leader.lease == leadership.lease && renewed.seconds > 0 => {
                leadership.extend(asked_at + self.timeout)
            }
            _ => leadership.lose("etcd has ended its lease".into()),
        }
        Ok(())
    }

    /// Reads who the coordinators are, and returns the leader's entry. It first says that we are there, if that is due.
    async fn look(&mut self) -> Result<Option<Entry>, Status> {
        let (known, leader) = (self.client.key(KNOWN), self.client.key(LEADER));
        let entries = self
            .client
            .read(Range::under(self.client.key("coordinators/")), self.call_limit())
            .await?;
        let leader = entries.iter().find(|entry| entry.key == leader).cloned();
        let coordinators = Coordinators {
            leader: leader
                .as_ref()
                .and_then(|entry| str::from_utf8(&entry.value).ok()?.parse().ok()),
            known: entries
                .iter()
                .filter_map(|entry| entry.key.strip_prefix(&known)?.parse().ok())
                .collect(),
        };
        self.coordinators.send_if_modified(|last| std::mem::replace(last, coordinators) != *last);
        if self.registered_at.is_none_or(|at| at.elapsed() > REGISTER_INTERVAL) {
            // A leader must not lose its lease over this, as it would while etcd is full.
            self.registered_at = self.register(known).await.ok().map(|()| Instant::now());
        }
        Ok(leader)
    }

    async fn register(&mut self, folder: String) -> Result<(), Status> {
        let put =
            Operation::put(format!("{folder}{}", self.address), [], self.grant(KNOWN_FOR).await?);
        self.client
            .transact(
                Transaction { conditions: Vec::new(), operations: vec![put] },
                self.call_limit(),
            )
            .await
            .map(drop)
    }

    async fn grant(&mut self, life: Duration) -> Result<i64, Status> {
        let seconds = Number { value: life.as_secs_f64().ceil() as i64 };
        Ok(self.client.call::<Lease>("Lease/LeaseGrant", seconds, self.call_limit()).await?.id)
    }

    /// Repeats calls until they succeed.
    async fn persist<T>(
        &mut self,
        calls: impl AsyncFn(&mut Client, Duration) -> Result<T, Status>,
    ) -> T {
        loop {
            let result = calls(&mut self.client, self.timeout).await;
            match self.note(result) {
                Some(value) => return value,
                None => sleep(POLL_INTERVAL).await,
            }
        }
    }

    /// Logs a failure, at most once in each timeout, and the first success after one.
    fn note<T>(&mut self, result: Result<T, Status>) -> Option<T> {
        match &result {
            Ok(_) if self.trouble.take().is_some() => tracing::info!("etcd answers again"),
            Err(status) if self.trouble.is_none_or(|at| at.elapsed() > self.timeout) => {
                self.trouble = Some(Instant::now());
                tracing::warn!("{} (trying again)", status.message());
            }
            _ => {}
        }
        result.ok()
    }

    fn call_limit(&self) -> Duration {
        self.timeout / RENEWALS_PER_TIMEOUT
    }
}

impl Leadership {
    pub fn is_held(&self) -> bool {
        self.standing.borrow().time_left().is_ok()
    }

    /// Waits until another coordinator may have taken over, and returns why.
    pub async fn lost(&self) -> String {
        let mut standing = self.standing.subscribe();
        loop {
            let left = standing.borrow_and_update().time_left();
            match left {
                Ok(left) => drop(tokio::time::timeout(left, standing.changed()).await),
                Err(cause) => return cause,
            }
        }
    }

    pub(super) fn lose(&self, cause: String) {
        self.standing.send_replace(Standing::Lost(cause));
    }

    /// A lease that has run out stays so, since the engine has stopped for good by then.
    fn extend(&self, until: Duration) {
        self.standing.send_modify(|standing| {
            if standing.time_left().is_ok() {
                *standing = Standing::Until(until);
            }
        });
    }
}

impl Standing {
    fn time_left(&self) -> Result<Duration, String> {
        match self {
            Self::Until(until) => until
                .checked_sub(boot_clock())
                .ok_or_else(|| "it could not renew its lease in time".into()),
            Self::Lost(cause) => Err(cause.clone()),
        }
    }
}

fn boot_clock() -> Duration {
    ClockId::CLOCK_BOOTTIME.now().map_or(Duration::MAX, Duration::from)
}
