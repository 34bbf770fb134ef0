//! Implements `mpictl node` and `mpictl user`, which only an admin may use.

use clap::Subcommand;
use mpictl_common::ids::{NodeName, UserName};
use mpictl_proto::v1::nodes_client::NodesClient;
use mpictl_proto::v1::users_client::UsersClient;
use mpictl_proto::v1::{DrainRequest, ListUsersRequest, RemoveNodeRequest, RevokeUserRequest};

use crate::client::Client;
use crate::console;
use crate::failure::Failure;
use crate::profile::Profiles;
use crate::report::{members, now_ms};

#[derive(Subcommand)]
pub enum Node {
    /// Let its jobs finish, and give it no others
    #[command(after_help = "Example:\n  mpictl node drain n7 --reason 'new fan'")]
    Drain {
        /// The node's name
        name: NodeName,
        /// Why, to show in `mpictl nodes`
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },
    /// Put a drained node back in service
    #[command(after_help = "Example:\n  mpictl node resume n7")]
    Resume {
        /// The node's name
        name: NodeName,
    },
    /// Forget it and revoke its certificate; jobs that still run there lose it
    #[command(after_help = "Example:\n  mpictl node remove n7")]
    Remove {
        /// The node's name
        name: NodeName,
    },
}

#[derive(Subcommand)]
pub enum User {
    /// List those who have a certificate
    #[command(after_help = "Example:\n  mpictl user list --json")]
    List {
        /// Print JSON, for scripts
        #[arg(long)]
        json: bool,
    },
    /// Revoke a user's certificates and tokens, and close their connections
    #[command(after_help = "Example:\n  mpictl user revoke \"$LEAVER\"")]
    Revoke {
        /// The user's name
        name: UserName,
    },
}

impl Node {
    pub async fn execute(self, profiles: &Profiles) -> Result<(), Failure> {
        let client = Client::of_cluster(profiles).await?;
        let mut nodes = NodesClient::new(client.transport.clone());
        let drain = |name: &NodeName, draining, reason| DrainRequest {
            node: name.to_string(),
            draining,
            reason,
        };
        match self {
            Self::Drain { name, reason } => {
                let request = drain(&name, true, reason.clone().unwrap_or_default());
                if client.ask(nodes.drain(request)).await?.node.is_none() && reason.is_some() {
                    console::say(&format!(
                        "{name} is drained, but its coordinator is too old to keep the reason"
                    ));
                }
            }
            Self::Resume { name } => {
                let node = client.ask(nodes.drain(drain(&name, false, String::new()))).await?.node;
                if let Some(fault) = node.map(|node| node.fault).filter(|fault| !fault.is_empty()) {
                    console::say(&format!(
                        "{name} takes no jobs until its own check passes: {fault}"
                    ));
                }
            }
            Self::Remove { name } => {
                client.ask(nodes.remove(RemoveNodeRequest { node: name.to_string() })).await?;
            }
        }
        Ok(())
    }
}

impl User {
    pub async fn execute(self, profiles: &Profiles) -> Result<(), Failure> {
        let client = Client::of_cluster(profiles).await?;
        let mut users = UsersClient::new(client.transport.clone());
        match self {
            Self::List { json } => {
                let (request, mut plain) = (ListUsersRequest {}, users.clone());
                let listed = client.ask_in_pages(
                    users.list_pages(request),
                    plain.list(request),
                    |all, page| all.users.extend(page.users),
                );
                let users = listed.await?.users;
                console::print(&members::users(&users, json, now_ms())?)
            }
            Self::Revoke { name } => client
                .ask(users.revoke(RevokeUserRequest { name: name.to_string() }))
                .await
                .map(drop),
        }
    }
}
