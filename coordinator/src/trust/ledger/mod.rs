//! The ledger is the database's part on trust. It holds join tokens by the hash of their secret, who made and used
//! each, every key that was certified, and which key each node name is bound to.
//!
//! The methods that take a connection run in a transaction on the ledger's thread. The others read a copy in memory.

mod revocation;
pub mod thread;

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use dashmap::DashMap;
use mpictl_common::identity::Identity;
use mpictl_common::ids::{NodeName, UserName};
use mpictl_common::trust::KeyHash;
use mpictl_common::trust::certificate::{self, role_and_name};
use mpictl_common::units::{MAX_DURATION, millis};
use rusqlite::{Connection, OptionalExtension, Result, params};
use tokio::sync::watch;

/// What a new token allows. It enrols `user`, or nodes if there is no user.
pub struct TokenTerms {
    pub creator: Option<UserName>,
    pub user: Option<UserName>,
    /// The user becomes an admin.
    pub admin: bool,
    pub uses: u32,
    pub ttl: Duration,
}

/// Why an enrolment was refused. The joiner shows the message to its user.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("it does not know this token; get one with `mpictl token create`")]
    Unknown,
    #[error("the token has expired; get a new one with `mpictl token create`")]
    Expired,
    #[error(
        "the token is spent; get a new one with `mpictl token create`, and give it --uses for several"
    )]
    Spent,
    #[error("this is a user token, for `mpictl login`; an agent needs one made without --user")]
    ForUser,
    #[error("this is a node token, for `mpictl agent`; a login needs one made with --user")]
    ForNode,
    #[error("that node name is bound to another key")]
    NameTaken,
}

pub struct Ledger {
    /// A copy of `node_keys`, for handshakes to read. Only the ledger's thread changes it.
    bindings: DashMap<NodeName, Binding>,
    /// A copy of `principals`, kept in the same way. Receivers learn of a revocation when the
    /// sender is dropped.
    certified: DashMap<(Identity, KeyHash), watch::Sender<()>>,
    /// How long new certificates last.
    life: Duration,
}

struct Binding {
    key: KeyHash,
    /// Sends nothing. Its receivers learn that the name was freed when it is dropped.
    released: watch::Sender<()>,
}

impl Binding {
    fn to(key: KeyHash) -> Self {
        Self { key, released: watch::Sender::new(()) }
    }
}

impl Ledger {
    pub fn new(life: Duration) -> Self {
        Self { bindings: DashMap::new(), certified: DashMap::new(), life }
    }

    /// Makes the copy in memory agree with the database: at the start, and after a transaction has failed.
    pub fn load(&self, db: &Connection) -> Result<()> {
        let mut bound = HashMap::new();
        for row in db
            .prepare("SELECT name, key FROM node_keys")?
            .query_map([], |row| <(String, [u8; 32])>::try_from(row))?
        {
            let (name, key) = row?;
            bound.extend(name.parse::<NodeName>().map(|name| (name, KeyHash(key))));
        }
        self.bindings.retain(|name, binding| bound.get(name) == Some(&binding.key));
        for (name, key) in bound {
            self.bindings.entry(name).or_insert_with(|| Binding::to(key));
        }
        let mut select = db.prepare("SELECT role, name, key FROM principals")?;
        let certified: HashSet<_> = select
            .query_map([], principal)?
            .filter_map(Result::transpose)
            .collect::<Result<_>>()?;
        self.certified.retain(|held, _| certified.contains(held));
        for held in certified {
            self.certified.entry(held).or_default();
        }
        Ok(())
    }

    pub fn life(&self) -> Duration {
        self.life
    }

    /// Returns a future that ends when the key is revoked, or `None` if it is not certified for
    /// this identity.
    pub fn watch_certificate(
        &self,
        identity: &Identity,
        key: KeyHash,
    ) -> Option<impl Future<Output = ()> + use<>> {
        let mut receiver = self.certified.get(&(identity.clone(), key))?.subscribe();
        Some(async move { while receiver.changed().await.is_ok() {} })
    }

    /// Records that a certificate is renewed. Returns false if the key has been revoked.
    pub fn extend(&self, db: &Connection, identity: &Identity, key: KeyHash) -> Result<bool> {
        let certified = self.watch_certificate(identity, key).is_some();
        if certified {
            store_principal(db, identity, key, self.life)?;
        }
        Ok(certified)
    }

    /// Returns the key that a node's name is bound to.
    pub fn bound_key(&self, node: &NodeName) -> Option<KeyHash> {
        self.bindings.get(node).map(|binding| binding.key)
    }

    /// Returns a future that ends when `key` loses the name, or `None` if it does not hold the name
    /// now.
    pub fn watch_binding(
        &self,
        node: &NodeName,
        key: KeyHash,
    ) -> Option<impl Future<Output = ()> + use<>> {
        let mut receiver =
            self.bindings.get(node).filter(|held| held.key == key)?.released.subscribe();
        Some(async move { while receiver.changed().await.is_ok() {} })
    }

    /// Records a key that is certified without a token.
    pub fn add_principal(&self, db: &Connection, identity: &Identity, key: KeyHash) -> Result<()> {
        store_principal(db, identity, key, self.life)?;
        self.certified.entry((identity.clone(), key)).or_default();
        Ok(())
    }

    pub fn add_token(&self, db: &Connection, secret: &[u8], terms: &TokenTerms) -> Result<()> {
        let insert =
            "INSERT INTO tokens (hash, user, creator, uses, uses_left, expires_at_ms, admin)
            VALUES (?1, ?2, ?3, ?4, ?4, CAST(unixepoch('subsec') * 1000 AS INTEGER) + ?5, ?6)";
        let [user, creator] =
            [&terms.user, &terms.creator].map(|name| name.as_ref().map(UserName::as_str));
        let ttl = millis(terms.ttl.min(MAX_DURATION)) as i64;
        db.execute(insert, params![hash(secret), user, creator, terms.uses, ttl, terms.admin])
            .map(drop)
    }

    /// Spends one use of a token, unless this key has already used it for this name.
    pub fn redeem(
        &self,
        db: &Connection,
        secret: &[u8],
        key: KeyHash,
        node: Option<NodeName>,
    ) -> Result<Result<Identity, Refusal>> {
        let token = hash(secret);
        let query = "SELECT user, uses_left, expires_at_ms <= unixepoch('subsec') * 1000, admin FROM tokens WHERE hash = ?1";
        let found =
            db.query_row(query, [&token], |row| <(Option<String>, u32, bool, bool)>::try_from(row));
        let (identity, uses_left) = match (found.optional()?, &node) {
            (None, _) => return Ok(Err(Refusal::Unknown)),
            (Some((_, _, true, _)), _) => return Ok(Err(Refusal::Expired)),
            (Some((Some(_), ..)), Some(_)) => return Ok(Err(Refusal::ForUser)),
            (Some((None, ..)), None) => return Ok(Err(Refusal::ForNode)),
            (Some((None, uses, ..)), Some(node)) => (Identity::Node(node.clone()), uses),
            (Some((Some(user), uses, _, admin)), None) => match user.parse() {
                Ok(user) if admin => (Identity::Admin(user), uses),
                Ok(user) => (Identity::User(user), uses),
                Err(_) => return Ok(Err(Refusal::Unknown)),
            },
        };
        let enrolment = params![token, key.0, role_and_name(&identity).1];
        let is_repeat = db
            .prepare_cached("SELECT 1 FROM enrolments WHERE (token, key, name) = (?1, ?2, ?3)")?
            .exists(enrolment)?;
        if !is_repeat && uses_left == 0 {
            return Ok(Err(Refusal::Spent));
        }
        if let Some(node) = &node
            && !store_binding(db, node, key)?
        {
            return Ok(Err(Refusal::NameTaken));
        }
        if !is_repeat {
            db.prepare_cached("INSERT INTO enrolments VALUES (?1, ?2, ?3)")?.execute(enrolment)?;
            db.prepare_cached("UPDATE tokens SET uses_left = uses_left - 1 WHERE hash = ?1")?
                .execute([&token])?;
        }
        store_principal(db, &identity, key, self.life)?;
        self.certified.entry((identity.clone(), key)).or_default();
        if let Some(node) = node {
            self.bindings.entry(node).or_insert_with(|| Binding::to(key));
        }
        Ok(Ok(identity))
    }

    /// Binds a name that is free. Returns false if another key holds it.
    pub fn bind(&self, db: &Connection, node: &NodeName, key: KeyHash) -> Result<bool> {
        let bound = store_binding(db, node, key)?;
        if bound {
            self.bindings.entry(node.clone()).or_insert_with(|| Binding::to(key));
        }
        Ok(bound)
    }

    pub fn unbind(&self, db: &Connection, node: &NodeName) -> Result<()> {
        db.execute("DELETE FROM node_keys WHERE name = ?1", [node.as_str()])?;
        self.bindings.remove(node);
        Ok(())
    }
}

fn store_binding(db: &Connection, node: &NodeName, key: KeyHash) -> Result<bool> {
    let insert = "INSERT INTO node_keys VALUES (?1, ?2) ON CONFLICT (name) DO UPDATE SET key = key WHERE key = ?2";
    Ok(db.execute(insert, params![node.as_str(), key.0])? == 1)
}

/// Records a key that is about to be certified. Its expiry never moves back, since its earlier
/// certificates stay valid.
fn store_principal(
    db: &Connection,
    identity: &Identity,
    key: KeyHash,
    life: Duration,
) -> Result<()> {
    let insert = "INSERT INTO principals VALUES (?1, ?2, ?3, unixepoch() * 1000 + ?4)
        ON CONFLICT DO UPDATE SET expires_at_ms = max(expires_at_ms, excluded.expires_at_ms)";
    let (role, name) = role_and_name(identity);
    db.execute(insert, params![role, name, key.0, millis(life) as i64]).map(drop)
}

fn principal(row: &rusqlite::Row<'_>) -> Result<Option<(Identity, KeyHash)>> {
    let (role, name, key): (String, String, [u8; 32]) = row.try_into()?;
    Ok(certificate::identity(&role, &name).map(|identity| (identity, KeyHash(key))))
}

/// Computes a token's public id, in the same way as the column `tokens.id`.
pub fn token_id(secret: &[u8]) -> String {
    hex::encode(&hash(secret)[..6])
}

fn hash(secret: &[u8]) -> Vec<u8> {
    digest(&SHA256, secret).as_ref().to_vec()
}
