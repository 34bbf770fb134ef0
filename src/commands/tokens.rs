//! Implements `mpictl token` and `mpictl login`, and reads tokens for other commands. A token is
//! never an argument, where other users could see it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, Subcommand, value_parser};
use mpictl_common::identity::Identity;
use mpictl_common::ids::UserName;
use mpictl_common::trust::{Address, Credentials, JoinToken, Key, Secret, enrol, read_token};
use mpictl_common::units::{millis, parse_duration};
use mpictl_proto::v1::tokens_client::TokensClient;
use mpictl_proto::v1::{CreateTokenRequest, ListTokensRequest, RevokeTokenRequest};
use mpictl_providers::kubernetes;

use crate::client::{Client, too_old};
use crate::console;
use crate::failure::Failure;
use crate::profile::Profiles;
use crate::report::{members, now_ms};
use crate::run::options::local_path;

#[derive(Subcommand)]
pub enum Token {
    /// Print a new token; only an admin may
    #[command(after_help = "Examples:
  mpictl token create --uses 16 > nodes.token
  mpictl token create --user analyst --ttl 1d > analyst.token")]
    Create {
        /// Make a token for this Unix user, and not for nodes
        #[arg(long, value_name = "NAME")]
        user: Option<UserName>,
        /// Make that user an admin
        #[arg(long, requires = "user")]
        admin: bool,
        /// How many may join with it
        #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=1_000_000))]
        uses: u32,
        /// How long it lasts
        #[arg(long, value_name = "DUR", default_value = "1h", value_parser = parse_duration)]
        ttl: Duration,
    },
    /// List the tokens that have not expired
    #[command(after_help = "Example:\n  mpictl token list")]
    List {
        /// Print JSON, for scripts
        #[arg(long)]
        json: bool,
    },
    /// Let nobody else join with a token
    #[command(after_help = "Example:\n  mpictl token revoke 9f86d081884c")]
    Revoke {
        /// As `mpictl token list` shows it
        id: String,
    },
    /// Print a new CA's key and a token for it, to put in a Kubernetes Secret
    #[command(after_help = "Example:
  mpictl token pair --advertise pi | kubectl create secret generic pi --from-env-file /dev/stdin")]
    Pair {
        /// Where workers will find the launcher: its Service's name
        #[arg(long, value_name = "HOST[:PORT]")]
        advertise: Address,
    },
}

#[derive(Args)]
pub struct Login {
    #[command(flatten)]
    token: TokenSource,
}

#[derive(Args)]
pub struct TokenSource {
    /// The file that holds the token, or - for standard input [default: the token in $MPICTL_TOKEN]
    #[arg(long, value_name = "FILE", value_parser = local_path())]
    token_file: Option<PathBuf>,
}

impl Token {
    pub async fn execute(self, profiles: &Profiles) -> Result<(), Failure> {
        let connect = async || {
            let client = Client::of_cluster(profiles).await?;
            Ok::<_, Failure>((TokensClient::new(client.transport.clone()), client))
        };
        match self {
            Self::Pair { advertise } => pair(advertise),
            Self::Create { user, admin, uses, ttl } => {
                let (mut tokens, client) = connect().await?;
                let user = user.as_ref().map(UserName::to_string);
                let request = CreateTokenRequest { user, uses, ttl_ms: millis(ttl), admin };
                let made = client.ask(tokens.create(request)).await?;
                if made.admin != admin {
                    return Err(too_old(&client.route, "token create --admin"));
                }
                console::print(&made.token)
            }
            Self::List { json } => {
                let (mut tokens, client) = connect().await?;
                let (request, mut plain) = (ListTokensRequest {}, tokens.clone());
                let listed = client.ask_in_pages(
                    tokens.list_pages(request),
                    plain.list(request),
                    |all, page| all.tokens.extend(page.tokens),
                );
                let tokens = listed.await?.tokens;
                console::print(&members::tokens(&tokens, json, now_ms())?)
            }
            Self::Revoke { id } => {
                let (mut tokens, client) = connect().await?;
                client.ask(tokens.revoke(RevokeTokenRequest { id })).await.map(drop)
            }
        }
    }
}

/// Prints a new CA key and a join token for it.
fn pair(address: Address) -> Result<(), Failure> {
    let (key, mut secret) = (Key::generate().map_err(Failure::launcher)?, Secret::default());
    getrandom::fill(&mut secret).map_err(Failure::launcher)?;
    let token = JoinToken::new(address, key.hash(), secret);
    console::print(&kubernetes::Pair { key, token }.expose())
}

impl Login {
    pub async fn execute(self, profiles: &Profiles) -> Result<(), Failure> {
        let destination = profiles.destination()?;
        let token = self.token.read()?.ok_or_else(|| {
            Failure::usage("login needs a token: give --token-file FILE, or set MPICTL_TOKEN")
        })?;
        check_replaceable(destination, &token)?;
        Credentials::check_writable(destination).map_err(Failure::usage)?;
        let key = Key::generate().map_err(Failure::launcher)?;
        let credentials = enrol(&token, &key, None).await?;
        credentials.save(destination).map_err(Failure::launcher)?;
        let (identity, path) = (credentials.identity(), destination.display());
        console::say(&format!("logged in as {identity}; the profile is {path}"));
        Ok(())
    }
}

/// Fails if `login` must not overwrite `path`. It may replace only an empty file, or a user's
/// profile for the same cluster.
fn check_replaceable(path: &Path, token: &JoinToken) -> Result<(), Failure> {
    if !path.metadata().is_ok_and(|file| file.len() > 0) {
        return Ok(());
    }
    let held = match Credentials::load(path) {
        Err(_) => "something that is not a usable profile".to_owned(),
        Ok(old) if old.pin() != token.pin() => {
            format!("a login to another cluster, at {}", old.address())
        }
        Ok(old) => match old.identity() {
            Identity::User(_) => return Ok(()),
            other => format!("the login of {other}"),
        },
    };
    Err(Failure::usage(format!(
        "{path:?} holds {held}; give --profile another file, or delete that one"
    )))
}

impl TokenSource {
    /// Reads the token from `--token-file`, or else from `MPICTL_TOKEN`. Returns `None` if neither
    /// is given.
    pub fn read(&self) -> Result<Option<JoinToken>, Failure> {
        read_token(self.token_file.as_deref(), "`mpictl token create` makes one")
            .map_err(Failure::usage)
    }
}
