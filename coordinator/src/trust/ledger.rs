//! `trust.db`: join tokens by the hash of their secret, who used each, and which key each node name
//! is bound to. Every method but [`Ledger::holder`] may wait for the disk.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use dashmap::DashMap;
use mpictl_common::identity::Identity;
use mpictl_common::ids::{NodeName, UserName};
use mpictl_common::trust::KeyHash;
use mpictl_common::trust::certificate::role_and_name;
use mpictl_common::units::millis;
use rusqlite::{Connection, OptionalExtension, Result, params};

/// Only ever appended to.
pub const MIGRATIONS: &[&str] = &["
    CREATE TABLE tokens (
        hash BLOB PRIMARY KEY,
        user TEXT,
        uses_left INTEGER NOT NULL,
        expires_at_ms INTEGER NOT NULL
    ) STRICT;
    CREATE TABLE enrolments (
        token BLOB NOT NULL,
        key BLOB NOT NULL,
        name TEXT NOT NULL,
        PRIMARY KEY (token, key, name)
    ) STRICT;
    CREATE TABLE nodes (name TEXT PRIMARY KEY, key BLOB NOT NULL) STRICT;
"];

pub struct Grant {
    pub user: Option<UserName>,
    pub uses: u32,
    pub ttl: Duration,
}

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
    db: Mutex<Connection>,
    /// A copy of `nodes`, for handshakes to read. It changes only under the lock on `db`.
    bindings: DashMap<NodeName, KeyHash>,
}

impl Ledger {
    pub fn load(db: Connection) -> Result<Self> {
        let bindings = DashMap::new();
        for row in db
            .prepare("SELECT name, key FROM nodes")?
            .query_map([], |row| <(String, [u8; 32])>::try_from(row))?
        {
            let (name, key) = row?;
            if let Ok(name) = name.parse() {
                bindings.insert(name, KeyHash(key));
            }
        }
        Ok(Self { db: Mutex::new(db), bindings })
    }

    pub fn holder(&self, node: &NodeName) -> Option<KeyHash> {
        self.bindings.get(node).map(|key| *key)
    }

    pub fn add_token(&self, secret: &[u8], grant: &Grant) -> Result<()> {
        let insert = "INSERT INTO tokens VALUES (?1, ?2, ?3, CAST(unixepoch('subsec') * 1000 AS INTEGER) + ?4)";
        let user = grant.user.as_ref().map(UserName::as_str);
        self.db()
            .execute(insert, params![hash(secret), user, grant.uses, millis(grant.ttl) as i64])
            .map(drop)
    }

    /// Spends one use of a token, unless this key has already used it for this name.
    pub fn redeem(
        &self,
        secret: &[u8],
        key: KeyHash,
        node: Option<NodeName>,
    ) -> Result<Result<Identity, Refusal>> {
        let (mut db, token) = (self.db(), hash(secret));
        let transaction = db.transaction()?;
        let query = "SELECT user, uses_left, expires_at_ms <= unixepoch('subsec') * 1000 FROM tokens WHERE hash = ?1";
        let found = transaction
            .query_row(query, [&token], |row| <(Option<String>, u32, bool)>::try_from(row));
        let (identity, uses_left) = match (found.optional()?, &node) {
            (None, _) => return Ok(Err(Refusal::Unknown)),
            (Some((_, _, true)), _) => return Ok(Err(Refusal::Expired)),
            (Some((Some(_), ..)), Some(_)) => return Ok(Err(Refusal::ForUser)),
            (Some((None, ..)), None) => return Ok(Err(Refusal::ForNode)),
            (Some((None, uses, _)), Some(node)) => (Identity::Node(node.clone()), uses),
            (Some((Some(user), uses, _)), None) => match user.parse() {
                Ok(user) => (Identity::User(user), uses),
                Err(_) => return Ok(Err(Refusal::Unknown)),
            },
        };
        let record = "INSERT OR IGNORE INTO enrolments VALUES (?1, ?2, ?3)";
        let first_use =
            transaction.execute(record, params![token, key.0, role_and_name(&identity).1])? == 1;
        if first_use && uses_left == 0 {
            return Ok(Err(Refusal::Spent));
        }
        transaction.execute(
            "UPDATE tokens SET uses_left = uses_left - ?2 WHERE hash = ?1",
            params![token, first_use],
        )?;
        if let Some(node) = &node
            && !store_binding(&transaction, node, key)?
        {
            return Ok(Err(Refusal::NameTaken));
        }
        transaction.commit()?;
        node.map(|node| self.bindings.insert(node, key));
        Ok(Ok(identity))
    }

    /// Binds a name that is free. False if another key holds it.
    pub fn bind(&self, node: &NodeName, key: KeyHash) -> Result<bool> {
        let db = self.db();
        let bound = store_binding(&db, node, key)?;
        if bound {
            self.bindings.insert(node.clone(), key);
        }
        Ok(bound)
    }

    pub fn unbind(&self, node: &NodeName) -> Result<()> {
        let db = self.db();
        db.execute("DELETE FROM nodes WHERE name = ?1", [node.as_str()])?;
        self.bindings.remove(node);
        Ok(())
    }

    fn db(&self) -> MutexGuard<'_, Connection> {
        self.db.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn store_binding(db: &Connection, node: &NodeName, key: KeyHash) -> Result<bool> {
    let insert = "INSERT INTO nodes VALUES (?1, ?2) ON CONFLICT (name) DO UPDATE SET key = key WHERE key = ?2";
    Ok(db.execute(insert, params![node.as_str(), key.0])? == 1)
}

fn hash(secret: &[u8]) -> Vec<u8> {
    digest(&SHA256, secret).as_ref().to_vec()
}
