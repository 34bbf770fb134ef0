//! Sends an attempt's nodes their orders.
//!
//! Nobody queues an order. The job says what holds now, and this module sends each share whatever
//! differs from what it has been sent on its present link.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use mpictl_common::ids::{AttemptId, ProcessId};
use mpictl_common::signal::Signal;
use mpictl_common::spec::Spec;
use mpictl_common::{plan, verdict};
use mpictl_proto::v1::{self as pb, order::Kind};

use super::collectives::BarrierResult;
use super::results::Undoing;
use super::world::World;
use super::{Attempt, LargeResult};
use crate::cluster::Effect;
use crate::cluster::failure::{self, Fault};
use crate::cluster::nodes::{Node, Nodes};

/// The most output of a whole job that may be on its way to a client. Shares divide it.
const JOB_OUTPUT_WINDOW: u32 = 16 << 20;
/// The least and the most of that which one share gets.
const SHARE_OUTPUT_WINDOW: (u32, u32) = (256 << 10, 2 << 20);
/// The most deaths in one order.
const DEATHS_PER_ORDER: usize = 1024;

/// What a job wants of its shares at this moment.
pub struct Instructions<'a> {
    pub id: AttemptId,
    pub spec: &'a Spec,
    /// The job's index, if it is a member of an array.
    pub index: Option<u32>,
    /// The Unix user to run as, if that is not the agent's own.
    pub user: Option<&'a str>,
    pub epoch: pb::Epoch,
    pub restarts_spent: u32,
    pub stop: Option<pb::Stop>,
    pub suspended: bool,
    /// The job is stored as it is now. Until then no node is given a share, a world or an answer,
    /// since a restarted coordinator would not know of it.
    pub is_stored: bool,
    /// No share may be assigned yet, in case the job was read from a backup and has moved on since.
    pub awaits_roll_call: bool,
}

/// What the shares have been sent.
#[derive(Default)]
pub struct SentOrders {
    by_share: HashMap<u32, SentToShare>,
    /// The orders for all shares, as they were at the last sending.
    for_all: Option<OrdersForAll>,
    /// Shares that must be looked at even if `for_all` has not changed. This spares a large job a
    /// look at every share after every report.
    to_revisit: BTreeSet<u32>,
}

#[derive(Clone, Copy, PartialEq)]
struct OrdersForAll {
    stop: Option<pb::Stop>,
    suspended: bool,
    cleared: pb::Milestone,
    undoing: Undoing,
    worlds: usize,
    cancelled_worlds: usize,
}

/// What one share has been sent on its node's present link.
#[derive(Default)]
struct SentToShare {
    stop: Option<pb::Stop>,
    suspended: Option<bool>,
    /// For each spawned world, whether it was cancelled.
    worlds: Vec<bool>,
    fetches: BTreeSet<ProcessId>,
    cleared: pb::Milestone,
    undo: Option<pb::Undo>,
    /// How many of the attempt's deaths it has been told of, and which committer.
    deaths: usize,
    committer: u32,
}

impl SentOrders {
    /// Forgets what a share was sent, so that its new link is sent everything again.
    pub fn forget(&mut self, share: u32) {
        self.by_share.remove(&share);
        self.to_revisit.insert(share);
    }

    /// Has a share looked at, though the orders for all shares may be unchanged.
    pub fn revisit(&mut self, share: u32) {
        self.to_revisit.insert(share);
    }

    /// Takes the shares that may lack an order.
    fn take_due(&mut self, for_all: OrdersForAll, shares: usize) -> BTreeSet<u32> {
        let to_revisit = std::mem::take(&mut self.to_revisit);
        match self.for_all.replace(for_all) == Some(for_all) {
            true => to_revisit,
            false => (0..shares as u32).collect(),
        }
    }
}

impl Attempt {
    /// Sends every order and answer that is due.
    pub fn send_orders(
        &mut self,
        job: &Instructions<'_>,
        nodes: &Nodes,
        effects: &mut Vec<Effect>,
    ) {
        let for_all = OrdersForAll {
            stop: job.stop,
            suspended: job.suspended && job.stop.is_none(),
            cleared: self.results.announce(job.is_stored),
            undoing: self.results.undoing,
            worlds: self.worlds.len(),
            cancelled_worlds: self.worlds.iter().filter(|world| world.is_cancelled()).count(),
        };
        let (mut ranks_by_host, mut network) = (None, None);
        for number in self.sent.take_due(for_all, self.shares.len()) {
            let Some(share) = self.share(number) else { continue };
            let never_started = !share.assigned && !share.is_open();
            if share.is_lost() || never_started || self.unlinked.contains(&number) {
                continue;
            }
            let (node, mut orders) = (share.node.clone(), Vec::new());
            if !share.assigned {
                if !job.is_stored || job.awaits_roll_call || self.leader.is_none() {
                    self.sent.to_revisit.insert(number);
                    continue;
                }
                let counts = ranks_by_host.get_or_insert_with(|| self.ranks_by_host(nodes));
                let network = network.get_or_insert_with(|| self.choose_network(nodes));
                let facts = nodes.get(&node).map(Node::facts);
                let on_host = facts.and_then(|it| counts.get(it.host.as_str()).copied());
                let address = facts.and_then(|it| network.address_of(it));
                orders.push(self.assign(number, job, on_host.unwrap_or_default(), address));
            }
            if job.spec.min_ranks().is_some() && job.stop.is_none() {
                orders.extend(self.untold_deaths(number));
            }
            self.add_missing_orders(number, for_all, job.is_stored, &mut orders);
            effects.extend(orders.into_iter().map(|order| Effect::order(&node, job.id, order)));
        }
        // An answer that meets a broken link is sent again when its request is.
        for (number, answer) in self.requests.take_unsent(job.is_stored) {
            let share = self.shares.get(number as usize);
            effects.extend(share.map(|it| Effect::order(&it.node, job.id, Kind::Answer(answer))));
        }
    }

    /// Tells the shares of new deaths, and then completes the collectives that waited only for those ranks.
    /// A death is no decision, so this does not wait until the job is stored.
    pub fn announce_deaths(&mut self, id: AttemptId, effects: &mut Vec<Effect>) {
        for number in 0..self.shares.len() as u32 {
            self.tell_deaths(id, number, effects);
        }
        let shares = &self.shares;
        for result in self.collectives.excuse(|it, id| shares[it as usize].is_excused_from(id)) {
            self.send_result(id, result, effects);
        }
    }

    /// Tells a share of the deaths that are new to it, if it can be told anything.
    fn tell_deaths(&mut self, id: AttemptId, number: u32, effects: &mut Vec<Effect>) {
        let share = &self.shares[number as usize];
        if share.assigned && !share.is_lost() && !self.unlinked.contains(&number) {
            let node = share.node.clone();
            let orders = self.untold_deaths(number).into_iter();
            effects.extend(orders.map(|order| Effect::order(&node, id, order)));
        }
    }

    /// Passes a rank's event on to the other shares. It is not repeated on a new link.
    pub fn pass_on(
        &self,
        id: AttemptId,
        from: u32,
        event: &pb::PmixEvent,
        effects: &mut Vec<Effect>,
    ) {
        let others =
            (0..).zip(&self.shares).filter(|(it, share)| *it != from && share.takes_orders());
        effects
            .extend(others.map(|(_, it)| Effect::order(&it.node, id, Kind::Event(event.clone()))));
    }

    /// Sends a signal to every share that can take it. It is not repeated on a new link.
    pub fn deliver(&self, id: AttemptId, signal: Signal, effects: &mut Vec<Effect>) {
        self.send_once(id, &Kind::Deliver(pb::Deliver { signal: signal.number() }), effects);
    }

    /// Sends an order to every share that can take it, and returns those shares.
    pub fn send_once(
        &self,
        id: AttemptId,
        kind: &Kind,
        effects: &mut Vec<Effect>,
    ) -> BTreeSet<u32> {
        let shares = || (0..).zip(&self.shares).filter(|(_, share)| share.takes_orders());
        effects.extend(shares().map(|(_, share)| Effect::order(&share.node, id, kind.clone())));
        shares().map(|(number, _)| number).collect()
    }

    /// Takes in a chunk of a share's contribution to a collective, and sends any result that is due.
    pub fn contribute(
        &mut self,
        id: AttemptId,
        number: u32,
        chunk: &pb::CollectiveChunk,
        effects: &mut Vec<Effect>,
    ) -> Result<(), Fault> {
        let plan_of = |world: u32| self.worlds.get(world as usize).map(|world| &world.plan);
        let is_excused = |share: u32, id: &pb::CollectiveId| {
            !self.deaths.declared.is_empty() && self.shares[share as usize].is_excused_from(id)
        };
        let result = self.collectives.contribute(number, chunk, plan_of, is_excused);
        let result =
            result.map_err(|it| Fault::CannotProceed(verdict::internal(it.to_string())))?;
        result.into_iter().for_each(|result| self.send_result(id, result, effects));
        Ok(())
    }

    /// Sends a collective's result. It lacks the parts of the dead, so each share first hears of those, even
    /// in a job that is being stopped.
    fn send_result(&mut self, id: AttemptId, result: BarrierResult, effects: &mut Vec<Effect>) {
        let BarrierResult { id: collective, data, shares } = result;
        if !self.deaths.declared.is_empty() {
            shares.iter().for_each(|number| self.tell_deaths(id, *number, effects));
        }
        let nodes = shares.iter().filter_map(|number| Some(&self.share(*number)?.node));
        if !data.is_quick_to_pack() {
            let nodes = nodes.cloned().collect();
            let result = LargeResult { attempt: id, id: collective, data, nodes };
            return effects.push(Effect::SendLargeResult(result.into()));
        }
        let packed = data.pack();
        for node in nodes {
            let chunks = packed.chunks(&collective).map(Kind::ReleaseChunk);
            effects.extend(chunks.map(|chunk| Effect::order(node, id, chunk)));
        }
    }

    /// The memory that the attempt's collectives hold.
    pub fn barrier_memory(&self) -> usize {
        self.collectives.memory()
    }

    /// Frees that memory. No collective of the attempt completes after this.
    pub fn discard_barriers(&mut self) {
        self.collectives.discard();
    }

    /// Has the share that holds `process` asked for what that has posted.
    pub(super) fn fetch(&mut self, request: super::RequestId, process: ProcessId) {
        let world = self.worlds.get(process.world as usize);
        match world.and_then(|world| world.share_of(process.rank)) {
            Some(holder) => {
                self.requests.fetch(request, holder, process);
                if self.share(holder).is_some_and(|share| share.is_lost()) {
                    self.requests.fetched(holder, process, None);
                }
                self.sent.to_revisit.insert(holder);
            }
            None => self.requests.refuse(request, format!("there is no rank {process}")),
        }
    }

    /// Takes in a share's answer to a fetch.
    pub fn fetched(&mut self, number: u32, fetched: pb::Fetched) {
        let process = fetched.process.into();
        self.sent.by_share.entry(number).or_default().fetches.remove(&process);
        self.requests.fetched(number, process, fetched.data);
    }

    /// Makes the order that starts a share.
    fn assign(
        &mut self,
        number: u32,
        job: &Instructions<'_>,
        ranks_on_host: u32,
        address: Option<IpAddr>,
    ) -> Kind {
        self.shares[number as usize].assigned = true;
        self.sent.by_share.entry(number).or_default().suspended = Some(false);
        let (least, most) = SHARE_OUTPUT_WINDOW;
        let nodes = self.size() / job.spec.ranks_per_container();
        Kind::Assign(pb::Assign {
            share: number,
            spec: Some(job.spec.on_nodes(nodes).for_nodes(job.index)),
            plan: self.worlds.first().map(|world| world.plan.clone()),
            user: job.user.map(str::to_owned),
            lease: self.lease_of(number),
            epoch: Some(job.epoch),
            output_window_bytes: (JOB_OUTPUT_WINDOW / self.shares.len() as u32).clamp(least, most),
            ranks_on_host,
            leader: self.leader.clone(),
            address: Some(address.map(|it| it.to_string()).unwrap_or_default()),
            tolerated: failure::tolerated(job.spec).map(Into::into).collect(),
            restarts_spent: job.restarts_spent,
        })
    }

    /// Makes the orders that tell a share of the deaths and the committer that it has not been sent.
    fn untold_deaths(&mut self, number: u32) -> Vec<Kind> {
        let (committer, all) = (self.committer(), &self.deaths.declared);
        let sent = self.sent.by_share.entry(number).or_default();
        let untold = &all[std::mem::replace(&mut sent.deaths, all.len())..];
        let is_new = std::mem::replace(&mut sent.committer, committer) != committer;
        let batches =
            untold.chunks(DEATHS_PER_ORDER).chain((is_new && untold.is_empty()).then_some(untold));
        batches
            .map(|deaths| Kind::Deaths(pb::Deaths { deaths: deaths.to_vec(), committer }))
            .collect()
    }

    /// Adds the orders that an assigned share has not been sent.
    fn add_missing_orders(
        &mut self,
        number: u32,
        for_all: OrdersForAll,
        is_stored: bool,
        orders: &mut Vec<Kind>,
    ) {
        let sent = self.sent.by_share.entry(number).or_default();
        for (index, world) in self.worlds.iter().filter_map(World::announcement).enumerate() {
            if sent.worlds.get(index) == Some(&world.cancelled) {
                continue;
            }
            if !is_stored {
                self.sent.to_revisit.insert(number);
                break;
            }
            sent.worlds.resize(sent.worlds.len().max(index + 1), false);
            sent.worlds[index] = world.cancelled;
            orders.push(Kind::World(world.clone()));
        }
        let fetches = self.requests.wanted_from(number).filter(|it| sent.fetches.insert(*it));
        orders.extend(fetches.map(|process| Kind::Fetch(process.into())));
        let OrdersForAll { stop, suspended, cleared, undoing, .. } = for_all;
        // A share whose ranks have ended still has a lease, which must pause with the others.
        if sent.suspended.replace(suspended) != Some(suspended) {
            orders.push(Kind::Suspend(pb::Suspend { suspended }));
        }
        if !self.shares[number as usize].is_open() {
            return;
        }
        let is_salvaged = stop.is_some_and(|stop| stop.salvage.is_some());
        // A stop does not change the decision that the results stay.
        let goes_on = stop.is_none() || is_salvaged || cleared == pb::Milestone::Committed;
        let mut go_on = (goes_on && sent.cleared < cleared).then(|| {
            sent.cleared = cleared;
            Kind::Cleared(cleared.into())
        });
        // A share must know of a salvage before it takes a step in it.
        orders.extend(go_on.take_if(|_| !is_salvaged));
        if let Some(stop) = stop
            && sent.stop.replace(stop) != Some(stop)
        {
            orders.push(Kind::Stop(stop));
        }
        orders.extend(go_on);
        if let Some(undo) = undoing.order_for(number, &self.shares[number as usize])
            && sent.undo.replace(undo) != Some(undo)
        {
            orders.push(Kind::Undo(undo));
        }
    }

    /// Counts world 0's ranks on each host.
    fn ranks_by_host<'a>(&self, nodes: &'a Nodes) -> HashMap<&'a str, u32> {
        let mut counts = HashMap::new();
        for (number, ranks) in self.worlds.iter().take(1).flat_map(|it| plan::runs(&it.plan)) {
            if let Some(node) = self.share(number).and_then(|share| nodes.get(&share.node)) {
                *counts.entry(node.facts().host.as_str()).or_default() += ranks.end - ranks.start;
            }
        }
        counts
    }
}
