//! Listing and revoking tokens and certified keys. A key that is not in `principals` is refused,
//! so revoking is deleting.

use mpictl_common::identity::Identity;
use mpictl_common::ids::{NodeName, UserName};
use mpictl_common::trust::KeyHash;
use mpictl_proto::v1::{TokenStatus, UserStatus};
use rusqlite::{Connection, Result, Row, params};

use super::{Ledger, principal};

impl Ledger {
    pub fn tokens(&self, db: &Connection) -> Result<Vec<TokenStatus>> {
        let query = "SELECT id, user, creator, uses, uses_left, expires_at_ms, admin FROM tokens
            WHERE expires_at_ms > unixepoch('subsec') * 1000 ORDER BY expires_at_ms";
        let token = |row: &Row<'_>| {
            let (id, user, creator, uses, uses_left, expires, admin): (_, _, _, _, _, i64, _) =
                row.try_into()?;
            Ok(TokenStatus {
                id,
                user,
                creator,
                uses,
                uses_left,
                expires_at_ms: expires as u64,
                admin,
            })
        };
        db.prepare(query)?.query_map([], token)?.collect()
    }

    pub fn users(&self, db: &Connection) -> Result<Vec<UserStatus>> {
        let query = "SELECT name, role = 'admin', count(*), max(expires_at_ms) FROM principals
            WHERE role != 'node' AND expires_at_ms > unixepoch('subsec') * 1000
            GROUP BY name, role ORDER BY name, role";
        let user = |row: &Row<'_>| {
            let (name, admin, keys, expires): (_, _, _, i64) = row.try_into()?;
            Ok(UserStatus { name, admin, keys, expires_at_ms: expires as u64 })
        };
        db.prepare(query)?.query_map([], user)?.collect()
    }

    /// Deletes a token. Returns false if there was none with this id.
    pub fn revoke_token(&self, db: &Connection, id: &str) -> Result<bool> {
        Ok(db.execute("DELETE FROM tokens WHERE id = ?1", [id])? > 0)
    }

    /// Revokes a user's keys, except `spare`, and the tokens made for or by that user. Returns
    /// false if there were none.
    pub fn revoke_user(
        &self,
        db: &Connection,
        name: &UserName,
        spare: Option<KeyHash>,
    ) -> Result<bool> {
        let tokens =
            db.execute("DELETE FROM tokens WHERE user = ?1 OR creator = ?1", [name.as_str()])?;
        let chosen = "role != 'node' AND name = ?1 AND key IS NOT ?2";
        Ok(self.forget(db, chosen, params![name.as_str(), spare.map(|key| key.0)])? + tokens > 0)
    }

    /// Revokes a node's keys and frees its name. Returns false if it had no key. Its past
    /// enrolments are deleted too, or it could repeat one without spending a use.
    pub fn revoke_node(&self, db: &Connection, name: &NodeName) -> Result<bool> {
        db.execute("DELETE FROM enrolments WHERE name = ?1", [name.as_str()])?;
        let keys = self.forget(db, "role = 'node' AND name = ?1", [name.as_str()])?;
        self.unbind(db, name).map(|()| keys > 0)
    }

    /// Deletes the tokens and keys that expired before `cutoff_ms`.
    pub fn prune(&self, db: &Connection, cutoff_ms: u64) -> Result<()> {
        let (old, cutoff) = ("expires_at_ms < ?1", [cutoff_ms as i64]);
        db.execute(&format!("DELETE FROM tokens WHERE {old}"), cutoff)?;
        db.execute("DELETE FROM enrolments WHERE token NOT IN (SELECT hash FROM tokens)", [])?;
        self.forget(db, old, cutoff).map(drop)
    }

    /// Deletes the keys that match the SQL condition `chosen`, which closes their connections, and
    /// counts them.
    fn forget(
        &self,
        db: &Connection,
        chosen: &str,
        values: impl rusqlite::Params,
    ) -> Result<usize> {
        let mut delete = db
            .prepare(&format!("DELETE FROM principals WHERE {chosen} RETURNING role, name, key"))?;
        let gone: Vec<Option<(Identity, KeyHash)>> =
            delete.query_map(values, principal)?.collect::<Result<_>>()?;
        Ok(gone.iter().flatten().filter_map(|held| self.certified.remove(held)).count())
    }
}
