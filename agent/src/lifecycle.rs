//! Runs an agent from start to stop. It takes back the shares that an earlier agent left, joins the
//! coordinator, keeps the link to it, and shuts down.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use futures_util::future::OptionFuture;
use mpictl_common::task::{self, when_woken};
use mpictl_common::transport::Route;
use mpictl_proto::v1::{Container, Hello};

use crate::cgroup::{Cgroups, Membership};
use crate::devices::{Devices, Gpus};
use crate::health::Health;
use crate::link::{ControlLink, LinkWatch, Presence, enrolment};
use crate::shares::{NodeContext, ShareSet, SpareSlot};
use crate::store::{AgentStore, random_incarnation};
use crate::{AgentError, Config, Join, facts};

/// How long an agent that is told to stop keeps that from the coordinator. Its provider may know the cause,
/// and should be heard first.
const PROVIDERS_HEAD_START: Duration = Duration::from_secs(1);

/// Runs an agent until `shutdown` resolves, or until the coordinator dismisses or refuses it.
///
/// When it stops, an agent with a state directory leaves its jobs running for the next agent. An
/// agent without one, or one whose node was removed, kills them. `shutdown` is first polled after
/// earlier jobs have been taken back, and before any dialling.
///
/// This process becomes a subreaper, and must run `mpictl_shepherd::main` when its first argument
/// is `shepherd`. It should start no other children that have process groups of their own.
pub async fn run(
    config: Config,
    join: Join,
    shutdown: impl Future<Output = ()>,
) -> Result<(), AgentError> {
    let store = config.state_dir.as_deref().map(AgentStore::open).transpose()?;
    let usable = |dir| make_log_dir(dir).map_err(AgentError::file(dir));
    let log_dir = config.log_dir.as_deref().map(usable).transpose()?;
    // A subreaper inherits the orphans of a dead shepherd. Where this call is forbidden, they are
    // still found by their environments.
    let _ = nix::sys::prctl::set_child_subreaper(true);
    // Each share takes seven descriptors. Ranks get back the limit that we started with.
    let open_files = mpictl_common::descriptors::raise_limit();
    let devices = Devices::new(Gpus::offer(config.gpus), config.open_gpus);
    let cgroups = match join {
        // An agent inside `mpictl run` serves one job, and changes no cgroup unless that job has
        // limits.
        Join::Route(Route::InProcess(_)) => Cgroups::find(),
        _ => Cgroups::find().move_to_leaf_or_disable(),
    };
    let context = Arc::new(NodeContext {
        store,
        log_dir,
        flat_logs: config.flat_logs,
        allow_root: config.allow_root,
        open_files,
        devices,
        cgroups,
        spare: SpareSlot::default(),
        health: Health::new(config.health.clone(), config.state_dir.as_deref()),
        staging_env: config.staging_env.clone(),
        container: config.container.clone().map(with_memory_limit),
        cache: config.cache(),
    });

    if !config.no_early_shepherd {
        context.spare.fill().await;
    }

    let link_watch = LinkWatch::default();
    let mut shares = ShareSet::recover(Arc::clone(&context), link_watch.clone()).await?;
    Arc::clone(&context).sweep_in_background();

    let mut held_shares = shares.watch_count();
    let shutdown = async {
        shutdown.await;
        if config.stops_when_idle {
            let announce = async {
                tokio::time::sleep(PROVIDERS_HEAD_START).await;
                link_watch.announce_leaving().await
            };
            tokio::select! {
                _ = held_shares.wait_for(|count| *count == 0) => {}
                never = announce => match never {},
            }
        }
    };
    let mut link = None;
    let serve = async {
        let link = link.insert(prepare_link(&config, join, &context, &link_watch).await?);
        let presence =
            Presence::start(link.route(), config.presence_timeout, link_watch.clone()).await;
        let name = link.name().clone();
        tokio::select! {
            never = when_woken(context.health.keep_checking(&name)) => match never {},
            outcome = link.keep_connected(&mut shares, config.give_up_after) => outcome,
            Some(never) = OptionFuture::from(presence.map(Presence::watch)) => match never {},
        }
    };
    let outcome = tokio::select! {
        biased;
        () = when_woken(shutdown) => Ok(()),
        outcome = serve => outcome,
        never = when_woken(link_watch.send_beats()) => match never {},
    };
    context.spare.kill().await;
    let removed = matches!(&outcome, Err(AgentError::Refused(error)) if error.is_revoked());
    if context.store.is_none() || removed {
        // Close the link to the shares first. If the coordinator heard that they end, it would
        // blame the ranks and not the node.
        link_watch.current.send_replace(None);
        shares.release_all().await;
        if let Some(link) = link {
            link.say_goodbye().await;
        }
    }
    context.cgroups.restore();
    outcome
}

/// Enrols if that is needed, gathers the node's facts, and returns a link that has not dialled yet.
async fn prepare_link(
    config: &Config,
    join: Join,
    context: &NodeContext,
    link_watch: &LinkWatch,
) -> Result<ControlLink, AgentError> {
    let store = context.store.as_ref();
    let (name, route) = match join {
        Join::Route(route) => (config.name.clone().map_or_else(facts::default_name, Ok)?, route),
        Join::Token(token) => {
            let state_dir = store.map(AgentStore::path);
            let (name, credentials) = enrolment::credentials(
                config.name.clone(),
                state_dir,
                token,
                config.give_up_joining,
            )
            .await?;
            task::spawn(credentials.clone().keep_fresh());
            if let Some(locator) = config.locator.clone() {
                task::spawn(link_watch.clone().keep_locating(locator, credentials.clone()));
            }
            (name, Route::Tls(Arc::new(credentials)))
        }
    };
    let mut facts = facts::gather(config);
    facts.set_enforcement(context.cgroups.enforcement());
    facts.has_epilog = context.health.has_epilog();
    // A coordinator in our own process runs jobs as whoever we are, and its client sees our CPUs.
    if !matches!(route, Route::InProcess(_)) {
        facts.only_user = facts::only_user();
        facts.units = facts::units();
    }
    let hello = Hello {
        protocol_version: mpictl_proto::PROTOCOL_VERSION,
        version: env!("CARGO_PKG_VERSION").to_owned(),
        facts: Some(facts),
        incarnation: store.map_or_else(random_incarnation, |store| store.incarnation.clone()),
        stateful: store.is_some(),
        ..Hello::default()
    };
    Ok(ControlLink::new(name, route, hello, link_watch.clone()))
}

/// Adds to a container's description the cgroup that limits its memory.
fn with_memory_limit(container: Container) -> Container {
    let own = Membership::own();
    let Some(memory_limit_bytes) = own.memory_limit() else { return container };
    Container { memory_group: own.memory_group(), memory_limit_bytes, ..container }
}

/// Makes the log directory if it is missing, and returns its absolute path. Shepherds write there
/// as their jobs' users, so a root agent makes a directory that every user can add to.
fn make_log_dir(dir: &Path) -> io::Result<PathBuf> {
    if !dir.is_dir() {
        fs::create_dir_all(dir)?;
        if nix::unistd::geteuid().is_root() {
            fs::set_permissions(dir, fs::Permissions::from_mode(0o1777))?;
        }
    }
    std::path::absolute(dir)
}
