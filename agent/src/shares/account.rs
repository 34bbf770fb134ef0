//! Decides whether this agent may run a job as the user that it names, and as which ids.

mod expiry;

use std::ffi::CString;

use mpictl_common::ids::{NameError, UserName};
use mpictl_proto::v1::Account;
use nix::errno::Errno;
use nix::unistd::{Uid, User, getgrouplist};

/// Why this node cannot run a job as its user.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum AccountError {
    #[error(transparent)]
    Name(#[from] NameError),
    #[error("it has no Unix user {0}; create that account on every node")]
    Unknown(UserName),
    #[error("looking up the Unix user {0} failed: {1}")]
    Lookup(UserName, Errno),
    #[error("the Unix account of {0} has expired there")]
    Expired(UserName),
    #[error("user {0} has uid 0; submit as another user, or start the agent with --allow-root")]
    Root(UserName),
    #[error("its agent is neither root nor user {0}; run the agent as one of them")]
    NotOurs(UserName),
}

/// Returns the account that the shepherd must switch to, or `None` if an unprivileged agent is that
/// user already. This may block on a directory service.
pub fn resolve(name: &str, agent: Uid, allow_root: bool) -> Result<Option<Account>, AccountError> {
    let name: UserName = name.parse()?;
    let failed = |errno| AccountError::Lookup(name.clone(), errno);
    let Some(user) = User::from_name(name.as_str()).map_err(failed)? else {
        return Err(AccountError::Unknown(name));
    };
    if !agent.is_root() {
        return if user.uid == agent { Ok(None) } else { Err(AccountError::NotOurs(name)) };
    }
    if user.uid.is_root() && !allow_root {
        return Err(AccountError::Root(name));
    }
    let login = CString::new(user.name).map_err(|_| failed(Errno::EINVAL))?;
    if expiry::has_passed(&login).map_err(failed)? {
        return Err(AccountError::Expired(name));
    }
    let groups = getgrouplist(&login, user.gid).map_err(failed)?;
    Ok(Some(Account {
        uid: user.uid.as_raw(),
        gid: user.gid.as_raw(),
        groups: groups.iter().map(|group| group.as_raw()).collect(),
    }))
}

/// Returns a user's name, or else the number. This may block on a directory service.
pub fn name_of(uid: Uid) -> String {
    User::from_uid(uid).ok().flatten().map_or(uid.to_string(), |user| user.name)
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROOT: Uid = Uid::from_raw(0);

    #[test]
    fn jobs_of_root_need_allow_root() {
        assert!(matches!(resolve("root", ROOT, false), Err(AccountError::Root(_))));
        let account = resolve("root", ROOT, true).unwrap().unwrap();
        assert!(account.uid == 0 && account.groups.contains(&account.gid));
    }

    #[test]
    fn an_unprivileged_agent_runs_only_its_own_user() {
        let nobody = User::from_name("nobody").unwrap().unwrap().uid;
        assert_eq!(resolve("nobody", nobody, false), Ok(None));
        assert!(matches!(resolve("root", nobody, true), Err(AccountError::NotOurs(_))));
        assert!(matches!(resolve("no-such-user", ROOT, true), Err(AccountError::Unknown(_))));
    }
}
