//! Keeps a job supplied with containers, in the ApplicationMaster.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use mpictl_common::demand::Wanted;
use mpictl_common::ids::NodeName;
use mpictl_common::units::count;
use mpictl_common::verdict;
use mpictl_proto::v1::Verdict;

use super::Error;
use super::bridge::{Field, Raw, Row};
use super::container::WORKER_COMMAND;
use super::exits::{self, Role};
use super::gather::{ContainerSet, Granted, earlier_node};
use super::master::{BINARY, Master, WorkerSecret, archive_link, command, json};
use super::patience::{Move, PartialSet, Patience};
use super::plan::{Host, Plan, mib};
use crate::link::{ProviderLink, ProviderMessage};

/// How often YARN is asked for news while containers are expected.
const FAST_POLL: Duration = Duration::from_millis(100);
/// How often it is asked otherwise.
const SLOW_POLL: Duration = Duration::from_secs(1);
/// How long a host that has lost a container is avoided, so that another one takes the replacement.
const SHUN_TIME: Duration = Duration::from_secs(10);
/// How long a worker's token lasts. YARN gives a container as long to start.
const TOKEN_LIFE: Duration = Duration::from_secs(600);

/// Keeps the job supplied with containers until it is over. They are given back by [`Master::finish`].
/// `kept` are those of earlier masters.
pub async fn provide(
    master: &Master,
    kept: Vec<Granted>,
    mut link: ProviderLink,
) -> Result<(), Verdict> {
    let mut allocator = Allocator {
        master,
        containers: ContainerSet::new(master.brief.plan.clone()),
        patience: Patience::new(master.brief.gather_timeout, fastrand::Rng::new()),
        is_pausing: false,
        given_back: None,
        archives: master.brief.archives.clone(),
        unpacking: BTreeSet::new(),
        avoided: BTreeSet::new(),
        shunned: Vec::new(),
        headroom: None,
        warned: BTreeSet::new(),
    };
    allocator.take_over(kept, &link).await?;
    let mut told = String::new();
    loop {
        let wanted = link.wanted.borrow_and_update().clone();
        allocator.give_back_if_stuck(&wanted, &link).await?;
        allocator.ask(&wanted).await?;
        let events = master.bridge.call("master.allocate", &[]).await;
        if events.as_ref().is_err_and(Error::is_dismissal) {
            // Only YARN's report has the cause, and a verdict from here would hide it.
            tracing::warn!("YARN has ended this ApplicationMaster's attempt");
            std::process::exit(1);
        }
        for event in events.map_err(Verdict::from)? {
            allocator.hear(event, &link).await?;
        }
        let progress = allocator.progress(&wanted);
        if wanted.ranks > 0 && told != progress {
            told.clone_from(&progress);
            link.tell(ProviderMessage::Progress(progress)).await;
        }
        let (closing, is_urgent) = (link.clone(), wanted.required_ranks() > 0);
        tokio::select! {
            () = closing.closing() => return Ok(()),
            () = tokio::time::sleep(if is_urgent { FAST_POLL } else { SLOW_POLL }) => {}
            Ok(_) = link.wanted.wait_for(|now| now.required_ranks() > 0), if !is_urgent => {}
        }
    }
}

/// Makes the calls that get and release the containers of a [`ContainerSet`].
struct Allocator<'a> {
    master: &'a Master,
    containers: ContainerSet,
    patience: Patience,
    is_pausing: bool,
    /// How many containers were last given back, and how many the job needs, while it waits for them.
    given_back: Option<(u32, u32)>,
    /// The archives that NodeManagers are still asked to unpack.
    archives: BTreeMap<u32, String>,
    /// The nodes whose containers were started with those.
    unpacking: BTreeSet<NodeName>,
    /// The hosts that YARN has been told to avoid.
    avoided: BTreeSet<String>,
    /// The hosts that have lately lost a container, each with the time.
    shunned: Vec<(Host, Instant)>,
    /// What the queue could still give, in MiB.
    headroom: Option<u64>,
    /// The containers whose preemption has been reported.
    warned: BTreeSet<String>,
}

impl Allocator<'_> {
    /// Goes on with the containers of an earlier master, and tells the user that there was one.
    async fn take_over(&mut self, kept: Vec<Granted>, link: &ProviderLink) -> Result<(), Error> {
        let wanted = link.wanted.borrow().clone();
        for container in kept {
            if !self.containers.adopt(&container, &wanted) {
                self.master.bridge.call("master.release", &[&container.id]).await?;
            }
        }
        if let attempt @ 2.. = self.master.attempt {
            let notice = format!(
                "the ApplicationMaster was lost, and number {attempt} has taken over on {}",
                self.master.host
            );
            link.tell(ProviderMessage::Notice(notice)).await;
        }
        Ok(())
    }

    /// Releases every container if the job has waited too long for the rest of them.
    async fn give_back_if_stuck(
        &mut self,
        wanted: &Wanted,
        link: &ProviderLink,
    ) -> Result<(), Error> {
        let (held, lacking) = (self.containers.held(), self.containers.lacking(wanted));
        let set = PartialSet { held, is_starting: self.containers.starting(wanted) > 0 };
        let set = Some(set).filter(|_| lacking > 0 && wanted.unplaced.is_some());
        let step = self.patience.decide(set, Instant::now());
        self.is_pausing = step != Move::Ask;
        self.given_back.take_if(|_| set.is_none());
        if step == Move::GiveBack {
            self.given_back = Some((held, held + lacking));
            for (id, node) in self.containers.take_all() {
                link.tell(ProviderMessage::Lost(node, "its container was given back".into())).await;
                self.master.bridge.call("master.release", &[&id]).await?;
            }
        }
        Ok(())
    }

    /// Releases the containers of dead nodes, and tells YARN how many more are wanted, and where
    /// not.
    async fn ask(&mut self, wanted: &Wanted) -> Result<(), Error> {
        let Master { bridge, brief, .. } = self.master;
        for id in self.containers.take_dead(wanted) {
            bridge.call("master.release", &[&id]).await?;
        }
        self.shunned.retain(|(_, since)| since.elapsed() < SHUN_TIME);
        let failed = self.containers.take_failed_hosts();
        self.shunned.extend(failed.into_iter().map(|host| (host, Instant::now())));
        let lacking = if self.is_pausing { 0 } else { self.containers.lacking(wanted) };
        if lacking > 0 {
            let name = |host: &Host| {
                if brief.ports_in_names {
                    format!("{}:{}", host.name, host.port)
                } else {
                    host.name.clone()
                }
            };
            let shunned = self.shunned.iter().map(|(host, _)| host);
            let avoid: BTreeSet<String> =
                self.containers.to_avoid(wanted).chain(shunned).map(name).collect();
            let only =
                |a: &BTreeSet<String>, b| a.difference(b).cloned().collect::<Vec<_>>().join("\n");
            bridge
                .call("master.avoid", &[&only(&avoid, &self.avoided), &only(&self.avoided, &avoid)])
                .await?;
            self.avoided = avoid;
        }
        let Plan { memory, vcores, gpus, label, .. } = &brief.plan;
        bridge
            .call(
                "master.ask",
                &[&lacking, memory, vcores, gpus, &label.as_deref().unwrap_or_default()],
            )
            .await
            .map(drop)
    }

    /// Acts on one event of a heartbeat. Returns a verdict if the job cannot go on.
    async fn hear(&mut self, mut event: Row, link: &ProviderLink) -> Result<(), Verdict> {
        let (kind, id) = (event.text(), event.text());
        let wanted = link.wanted.borrow().clone();
        let (cause, fatal) = match kind.as_str() {
            "granted" => {
                return self.start(&Granted::read(id, event)?, &wanted, link).await;
            }
            "headroom" => {
                self.headroom = id.parse().ok();
                return Ok(());
            }
            "preempting" => {
                if let Some(node) =
                    self.containers.node(&id).filter(|_| self.warned.insert(id.clone()))
                {
                    link.tell(ProviderMessage::Preempting(
                        node.clone(),
                        exits::cause(Role::Worker, -102, ""),
                    ))
                    .await;
                }
                return Ok(());
            }
            "ended" => {
                let status = event.parse()?;
                (exits::cause(Role::Worker, status, &event.text()), !exits::is_taken_away(status))
            }
            _ => (
                format!(
                    "its NodeManager did not start its container: {}",
                    exits::detail(&event.text())
                ),
                true,
            ),
        };
        let earlier = || earlier_node(&id, &wanted).filter(|_| self.master.attempt > 1);
        let Some(node) = self.containers.forget(&id).or_else(earlier) else { return Ok(()) };
        tracing::warn!(%node, container = id, cause, "lost");
        // Another container would most likely fail in the same way, for ever.
        if fatal && !wanted.nodes.contains_key(&node) {
            // An archive may be the cause. A node that unpacks it itself says what is wrong with it.
            if self.unpacking.remove(&node) {
                self.archives.clear();
                return Ok(());
            }
            let verdict = verdict::node_lost(&node, format!("before its agent started, {cause}"));
            if !wanted.are_all_optional() {
                return Err(verdict);
            }
            link.tell(ProviderMessage::Notice(verdict.message)).await;
            return Ok(());
        }
        // The ResourceManager reports a container that it takes away before any NodeManager has stopped it.
        let loss = if fatal { ProviderMessage::Lost } else { ProviderMessage::Abandoned };
        link.tell(loss(node, cause)).await;
        Ok(())
    }

    /// Starts an agent in a container that was granted, or else gives the container back.
    async fn start(
        &mut self,
        granted: &Granted,
        wanted: &Wanted,
        link: &ProviderLink,
    ) -> Result<(), Verdict> {
        let Master { bridge, brief, .. } = self.master;
        let (id, accepted) =
            (&granted.id, (!self.is_pausing).then(|| self.containers.accept(granted, wanted)));
        let Some((node, host)) = accepted.flatten() else {
            return Ok(bridge.call("master.release", &[&id]).await.map(drop)?);
        };
        tracing::info!(%node, container = id, "starting");
        let secret = WorkerSecret {
            token: link.token(1, TOKEN_LIFE).await?.expose(),
            node: node.to_string(),
            host: host.name,
            cores: brief.plan.vcores,
            memory_bytes: mib(brief.plan.memory).0,
            gpus: brief.plan.gpus,
            attributes: host.attributes,
            archives: self.archives.keys().copied().collect(),
            address_file: self.master.address_file(),
        };
        self.unpacking.extend((!self.archives.is_empty()).then_some(node));
        let (command, secret) = (command(WORKER_COMMAND), json(&secret));
        let archives =
            self.archives.iter().flat_map(|(index, uri)| [archive_link(*index), uri.clone()]);
        let (archives, secret): (Vec<_>, _) = (archives.collect(), Raw(&secret));
        let mut fields: Vec<&(dyn Field + Sync)> =
            vec![&id, &command, &secret, &BINARY, &brief.binary];
        fields.extend(archives.iter().map(|it| it as &(dyn Field + Sync)));
        Ok(bridge.call("master.start", &fields).await.map(drop)?)
    }

    fn progress(&self, wanted: &Wanted) -> String {
        let (held, lacking) = (self.containers.held(), self.containers.lacking(wanted));
        let mut text = format!("{held} of {}", count(held + lacking, "container"));
        match self.headroom.filter(|spare| *spare < self.master.brief.plan.memory) {
            _ if lacking == 0 => text += ", starting",
            Some(spare) => text += &format!("; YARN has {} to spare in the queue", mib(spare)),
            None => {}
        }
        if let Some((held, needed)) = self.given_back {
            text += &format!(
                "; it gave {held} of {} back, since no more came",
                count(needed, "container")
            );
        }
        text
    }
}
