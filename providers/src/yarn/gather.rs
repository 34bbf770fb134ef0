//! Which containers an ApplicationMaster asks for, keeps and gives back. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use mpictl_common::demand::Wanted;
use mpictl_common::ids::NodeName;

use super::Error;
use super::bridge::Row;
use super::plan::{Host, Plan};

/// A container that YARN has granted, and its NodeManager.
pub struct Granted {
    pub id: String,
    pub host: String,
    pub port: u16,
}

impl Granted {
    /// Reads what follows the id in a row.
    pub fn read(id: String, mut row: Row) -> Result<Self, Error> {
        Ok(Self { id, host: row.text(), port: row.parse()? })
    }

    /// Names the container's node, so that any master finds the same name. Ranks are dealt in order of name, so
    /// those of one host come together.
    fn node(&self) -> Option<NodeName> {
        let number = node_number(&self.id)?;
        format!("{}-{number}", self.host).parse().or_else(|_| format!("c{number}").parse()).ok()
    }
}

/// Returns what ends the name of a container's node. The first container of each attempt is its master.
fn node_number(id: &str) -> Option<String> {
    Some(match numbers_of(id)? {
        (1, number) => format!("{}", number.checked_sub(1)?),
        (attempt, number) => format!("{}.{attempt}", number.checked_sub(1)?),
    })
}

/// Finds the live node of a container that this master does not hold, since it ended under an earlier one.
pub fn earlier_node(id: &str, wanted: &Wanted) -> Option<NodeName> {
    let number = node_number(id)?;
    let is_named = |node: &NodeName| {
        node.as_str().strip_suffix(&number).is_some_and(|host| host == "c" || host.ends_with('-'))
    };
    wanted
        .nodes
        .iter()
        .find(|(node, is_alive)| **is_alive && is_named(node))
        .map(|(node, _)| node.clone())
}

/// Returns the last two numbers of a container's id: the application's attempt, and the container's number in that.
pub fn numbers_of(id: &str) -> Option<(u32, u64)> {
    let mut parts = id.rsplit('_');
    let number = parts.next()?.parse().ok()?;
    Some((parts.next()?.parse().ok()?, number))
}

struct Held {
    node: NodeName,
    host: Host,
}

/// The containers that a master holds.
pub struct ContainerSet {
    plan: Plan,
    /// The key is the container's id. Each of these has been told to start an agent.
    held: BTreeMap<String, Held>,
    /// The hosts of the containers that have ended or died since this was last taken.
    failed_hosts: Vec<Host>,
}

impl ContainerSet {
    pub fn new(plan: Plan) -> Self {
        Self { plan, held: BTreeMap::new(), failed_hosts: Vec::new() }
    }

    /// Counts the containers that are still to be asked for.
    pub fn lacking(&self, wanted: &Wanted) -> u32 {
        wanted.ranks.div_ceil(self.plan.ranks).saturating_sub(self.starting(wanted))
    }

    /// Counts the containers whose agents have not dialled yet.
    pub fn starting(&self, wanted: &Wanted) -> u32 {
        self.held.values().filter(|held| !wanted.nodes.contains_key(&held.node)).count() as u32
    }

    pub fn held(&self) -> u32 {
        self.held.len() as u32
    }

    /// Takes a container that was granted, and returns the node to start in it. Returns `None` if
    /// it is to be given back.
    pub fn accept(&mut self, granted: &Granted, wanted: &Wanted) -> Option<(NodeName, Host)> {
        let (node, host) = (granted.node()?, self.host_of(granted)?);
        let is_taken = self.held.contains_key(&granted.id) || wanted.nodes.contains_key(&node);
        if self.lacking(wanted) == 0 || is_taken || !self.has_room(wanted)(&host) {
            return None;
        }
        self.held.insert(granted.id.clone(), Held { node: node.clone(), host: host.clone() });
        Some((node, host))
    }

    /// Takes a container of an earlier master. Returns false if it is to be given back, since its agent had not joined.
    pub fn adopt(&mut self, kept: &Granted, wanted: &Wanted) -> bool {
        let node = kept.node().filter(|node| wanted.nodes.contains_key(node));
        let held = node.zip(self.host_of(kept)).map(|(node, host)| Held { node, host });
        held.map(|held| self.held.insert(kept.id.clone(), held)).is_some()
    }

    /// Finds a container's host. Returns `None` if the job cannot use it.
    fn host_of(&self, granted: &Granted) -> Option<Host> {
        let (name, port) = (granted.host.as_str(), granted.port);
        let known = |hosts: &[Host]| {
            hosts.iter().find(|host| host.name == name && host.port == port).cloned()
        };
        // A NodeManager that restarts may come back on another port.
        let by_name = || self.plan.hosts.iter().find(|host| host.name == name).cloned();
        let new = || {
            (!self.plan.known_hosts_only).then(|| Host {
                name: name.to_owned(),
                port,
                ..Host::default()
            })
        };
        known(&self.plan.hosts)
            .or_else(|| by_name().or_else(new).filter(|_| known(&self.plan.unfit).is_none()))
    }

    pub fn node(&self, id: &str) -> Option<&NodeName> {
        self.held.get(id).map(|held| &held.node)
    }

    /// Forgets a container that has ended, and returns its node. Returns `None` if it was not ours,
    /// or its end is a repeat.
    pub fn forget(&mut self, id: &str) -> Option<NodeName> {
        let Held { node, host } = self.held.remove(id)?;
        self.failed_hosts.push(host);
        Some(node)
    }

    /// Forgets the containers of nodes that the coordinator has given up, and returns their ids.
    pub fn take_dead(&mut self, wanted: &Wanted) -> Vec<String> {
        let dead = self.held.extract_if(.., |_, held| wanted.nodes.get(&held.node) == Some(&false));
        let (ids, hosts): (_, Vec<_>) = dead.map(|(id, held)| (id, held.host)).unzip();
        self.failed_hosts.extend(hosts);
        ids
    }

    /// Returns the hosts that have lost a container since the last call, unless the job has no other.
    pub fn take_failed_hosts(&mut self) -> Vec<Host> {
        let mut failed = std::mem::take(&mut self.failed_hosts);
        failed.retain(|_| self.plan.hosts.len() > 1);
        failed
    }

    /// Forgets every container, and returns each with its node.
    pub fn take_all(&mut self) -> Vec<(String, NodeName)> {
        std::mem::take(&mut self.held).into_iter().map(|(id, held)| (id, held.node)).collect()
    }

    /// Lists the hosts where a container would be of no use now.
    pub fn to_avoid(&self, wanted: &Wanted) -> impl Iterator<Item = &Host> {
        let has_room = self.has_room(wanted);
        let own = self.held.values().map(|held| &held.host);
        self.plan
            .hosts
            .iter()
            .chain(own)
            .filter(move |host| !has_room(host))
            .chain(&self.plan.unfit)
    }

    /// Returns a test of whether a host may take one more container. Under `--spread`, each value
    /// takes an equal part, and the first to come take what is over.
    fn has_room(&self, wanted: &Wanted) -> impl Fn(&Host) -> bool {
        let taken: BTreeSet<&str> = self
            .held
            .values()
            .filter(|_| self.plan.distinct_hosts)
            .map(|held| held.host.name.as_str())
            .collect();
        let key = self.plan.spread.as_deref();
        let mut counts: BTreeMap<&str, u32> =
            self.plan.hosts.iter().filter_map(|host| Some((host.attribute(key?)?, 0))).collect();
        for value in self.held.values().filter_map(|held| held.host.attribute(key?)) {
            *counts.entry(value).or_default() += 1;
        }
        let (total, values) = (self.held() + self.lacking(wanted), counts.len().max(1) as u32);
        let above = counts.values().filter(|count| **count > total / values).count() as u32;
        let most = total / values + u32::from(above < total % values);
        move |host| {
            let count = key.and_then(|key| counts.get(host.attribute(key)?));
            !taken.contains(host.name.as_str()) && count.is_none_or(|count| *count < most)
        }
    }
}

#[cfg(test)]
mod tests {
    use mpictl_proto::v1::Layout;

    use super::super::plan::tests::plan;
    use super::*;

    #[test]
    fn a_container_of_an_earlier_master_is_known_by_its_number() {
        let nodes = [("h-1", true), ("h-11", true), ("h-1.2", true), ("h-2", false)];
        let nodes = nodes.map(|(name, is_alive)| (name.parse().unwrap(), is_alive)).into();
        let wanted = Wanted { nodes, ..Wanted::default() };
        let found = ["01_000002", "01_000012", "02_000002", "01_000003", "01_000001"].map(|end| {
            earlier_node(&format!("container_7_0001_{end}"), &wanted).map(|it| it.to_string())
        });
        assert_eq!(
            found.each_ref().map(Option::as_deref),
            [Some("h-1"), Some("h-11"), Some("h-1.2"), None, None]
        );
    }

    /// A scheduler that grants at random, surplus and avoided hosts included, while agents dial and die.
    #[test]
    fn whatever_is_granted_the_job_ends_up_with_just_what_it_needs() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let distinct_hosts = random.bool();
            let spread = (!distinct_hosts && random.bool()).then(|| "rack".to_owned());
            let ranks = random.u32(1..=if distinct_hosts { 3 } else { 9 });
            let layout = Layout {
                distinct_hosts,
                spread: spread.clone(),
                constraints: vec!["host!=h1".into()],
                ..Default::default()
            };
            let mut gather = ContainerSet::new(plan(ranks, layout, 1.0).unwrap());
            let mut wanted = Wanted::default();
            for step in 0..600 {
                wanted.ranks = ranks - wanted.nodes.values().filter(|alive| **alive).count() as u32;
                let some = random
                    .choice(gather.held.values().map(|held| held.node.clone()).collect::<Vec<_>>());
                match (random.u8(..10), some) {
                    (0, Some(node)) if step < 200 => drop(wanted.nodes.insert(node, false)),
                    (1..=4, Some(node)) => drop(wanted.nodes.entry(node).or_insert(true)),
                    _ => {
                        let name = format!("h{}", random.u8(..5));
                        let avoided = gather.to_avoid(&wanted).any(|host| host.name == name);
                        let needed = gather.lacking(&wanted) > 0 && name != "h4";
                        let granted = Granted {
                            id: format!("container_7_0001_01_{}", step + 2),
                            host: name,
                            port: 1,
                        };
                        let kept = gather.accept(&granted, &wanted).is_some();
                        assert_eq!(kept, needed && !avoided, "seed {seed}");
                    }
                }
                gather.take_dead(&wanted);
                assert!(gather.held() <= ranks, "seed {seed}");
            }
            let on =
                |name: &str| gather.held.values().filter(|held| held.host.name == name).count();
            let counts = ["h0", "h2", "h3"].map(on);
            assert_eq!(counts.iter().sum::<usize>(), ranks as usize, "seed {seed}");
            let (fewest, most) = (counts.iter().min().unwrap(), counts.iter().max().unwrap());
            assert!(!distinct_hosts || *most == 1, "seed {seed}");
            assert!(spread.is_none() || most - fewest <= 1, "seed {seed}: {counts:?}");
        }
    }
}
