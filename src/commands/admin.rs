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
    #[command(after_help = "Example:\n  mpictl node drain n7")]
    Drain {
        /// The node's name
        name: NodeName,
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
        let drain = |name: NodeName, draining| DrainRequest { node: name.to_string(), draining };
        match self {
            Self::Drain { name } => client.ask(nodes.drain(drain(name, true))).await,
            Self::Resume { name } => client.ask(nodes.drain(drain(name, false))).await,
            Self::Remove { name } => {
                client.ask(nodes.remove(RemoveNodeRequest { node: name.to_string() })).await
            }
        }
        .map(drop)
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
