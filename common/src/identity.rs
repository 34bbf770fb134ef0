//! Says who a peer is. The transport establishes the identity and attaches it to each request, so
//! no message can claim another.

use std::fmt;

use mpictl_proto::v1::NodeFacts;
use tonic::{Request, Status};

use crate::ids::{NodeName, UserName};

/// A peer's role and name.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Identity {
    Admin(UserName),
    User(UserName),
    Node(NodeName),
}

/// A user or an admin who is making a call.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Caller {
    pub name: UserName,
    pub admin: bool,
}

impl Caller {
    /// Whether the caller may read or signal a job of this owner.
    pub fn may_touch(&self, owner: &str) -> bool {
        self.admin || self.name.as_str() == owner
    }
}

impl fmt::Display for Caller {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}", if self.admin { "admin" } else { "user" }, self.name)
    }
}

/// Says why a node of a standing cluster cannot run ranks as this user, if it cannot.
pub fn why_not_for(user: &UserName, node: &NodeFacts) -> Option<&'static str> {
    match &node.only_user {
        Some(only) => (only != user.as_str()).then_some("the agent runs as another user"),
        None => (user.as_str() == "root" && !node.allow_root)
            .then_some("jobs of root need an agent started with --allow-root"),
    }
}

impl Identity {
    /// Returns the caller of a request, which must come from a user or an admin.
    pub fn user<T>(request: &Request<T>) -> Result<Caller, Status> {
        match Self::of(request)? {
            Self::Admin(name) => Ok(Caller { name: name.clone(), admin: true }),
            Self::User(name) => Ok(Caller { name: name.clone(), admin: false }),
            other => Err(other.lacks("a user's")),
        }
    }

    /// Returns the caller's name. The request must come from an admin.
    pub fn admin<T>(request: &Request<T>) -> Result<UserName, Status> {
        match Self::of(request)? {
            Self::Admin(name) => Ok(name.clone()),
            other => Err(other.lacks("an admin's")),
        }
    }

    /// Returns the caller's name. The request must come from a node.
    pub fn node<T>(request: &Request<T>) -> Result<NodeName, Status> {
        match Self::of(request)? {
            Self::Node(name) => Ok(name.clone()),
            other => Err(other.lacks("a node's")),
        }
    }

    /// Returns the identity that the transport attached to a request, whatever its role.
    pub fn of<T>(request: &Request<T>) -> Result<&Self, Status> {
        let missing = || Status::unauthenticated("this call needs a client certificate");
        request.extensions().get().ok_or_else(missing)
    }

    fn lacks(&self, needed: &str) -> Status {
        Status::permission_denied(format!(
            "this call needs {needed} certificate, not that of {self}"
        ))
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Admin(name) => write!(formatter, "admin {name}"),
            Self::User(name) => write!(formatter, "user {name}"),
            Self::Node(name) => write!(formatter, "node {name}"),
        }
    }
}
