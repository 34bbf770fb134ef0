//! Renders `mpictl token list` and `mpictl user list`, as a table or as JSON.

use mpictl_common::wording;
use mpictl_proto::v1::{TokenStatus, UserStatus};
use serde_json::json;

use super::{json, table};
use crate::failure::Failure;

pub fn tokens(tokens: &[TokenStatus], as_json: bool, now_ms: u64) -> Result<String, Failure> {
    let object = |token: &TokenStatus| {
        let TokenStatus { id, user, creator, uses, uses_left, expires_at_ms, admin } = token;
        json!({ "id": id, "user": user, "admin": admin, "creator": creator, "uses": uses, "uses_left": uses_left, "expires_at": json::time(Some(*expires_at_ms)) })
    };
    let row = |token: &TokenStatus| {
        let role = if token.admin { "admin" } else { "user" };
        let holder =
            token.user.as_ref().map_or("nodes".to_owned(), |user| format!("{role} {user}"));
        let uses = format!("{}/{}", token.uses_left, token.uses);
        [
            token.id.clone(),
            holder,
            uses,
            left(token.expires_at_ms, now_ms),
            token.creator().to_owned(),
        ]
    };
    match as_json {
        true => json::render(&tokens.iter().map(object).collect::<Vec<_>>()),
        false => Ok(table::render(
            ["TOKEN", "FOR", "USES LEFT", "EXPIRES IN", "MADE BY"],
            tokens.iter().map(row),
        )),
    }
}

pub fn users(users: &[UserStatus], as_json: bool, now_ms: u64) -> Result<String, Failure> {
    let role = |user: &UserStatus| if user.admin { "admin" } else { "user" };
    let object = |user: &UserStatus| json!({ "name": user.name, "role": role(user), "logins": user.keys, "expires_at": json::time(Some(user.expires_at_ms)) });
    let row = |user: &UserStatus| {
        [
            user.name.clone(),
            role(user).to_owned(),
            user.keys.to_string(),
            left(user.expires_at_ms, now_ms),
        ]
    };
    match as_json {
        true => json::render(&users.iter().map(object).collect::<Vec<_>>()),
        false => Ok(table::render(["USER", "ROLE", "LOGINS", "EXPIRES IN"], users.iter().map(row))),
    }
}

/// Formats the time that is left until `until_ms`. More than an hour is rounded down to the minute.
pub fn left(until_ms: u64, now_ms: u64) -> String {
    let ms = until_ms.saturating_sub(now_ms);
    wording::span(if ms > 3_600_000 { ms - ms % 60_000 } else { ms })
}
