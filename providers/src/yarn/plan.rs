//! The containers that a job needs, the hosts that may have them, and whether they can ever be had.

use std::collections::{BTreeMap, BTreeSet};

use mpictl_common::spec::Spec;
use mpictl_common::units::{Size, count};
use serde::{Deserialize, Serialize};

use super::{Config, Error};

/// A NodeManager, as the ResourceManager reports it. Memory is in MiB.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Host {
    pub name: String,
    pub port: u16,
    pub memory: u64,
    pub used: u64,
    /// The node attributes, with `rack`, and with `label` if the host has one.
    pub attributes: BTreeMap<String, String>,
}

/// What the cluster allows. Memory is in MiB.
#[derive(Debug, Clone, Default)]
pub struct Limits {
    pub hosts: Vec<Host>,
    /// Containers are multiples of this.
    pub step: u64,
    pub largest_memory: u64,
    pub most_vcores: u64,
    pub most_gpus: u64,
    /// It is empty unless the scheduler says.
    pub queue_shares: QueueShares,
}

/// A queue's part of each partition, by its label.
pub type QueueShares = BTreeMap<String, QueueShare>;

/// A queue's part of one partition, as fractions.
#[derive(Debug, Clone, Copy)]
pub struct QueueShare {
    pub guaranteed: f64,
    pub most: f64,
}

/// The containers that a job asks for. They all have one size.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Plan {
    /// How many it cannot start without.
    pub containers: u32,
    /// These four are for each container. Memory is in MiB.
    pub ranks: u32,
    pub memory: u64,
    pub vcores: u32,
    pub gpus: u32,
    pub master_memory: u64,
    pub label: Option<String>,
    /// The hosts that the job may use.
    pub hosts: Vec<Host>,
    /// The hosts that it may not use.
    pub unfit: Vec<Host>,
    /// The job has a test for hosts. A host that joins later cannot be judged by it, and so is not
    /// used.
    #[serde(rename = "choosy")]
    pub known_hosts_only: bool,
    pub distinct_hosts: bool,
    pub spread: Option<String>,
}

impl Host {
    pub fn attribute(&self, key: &str) -> Option<&str> {
        self.attributes.get(key).map(String::as_str).or(match key {
            "host" | "hostname" => Some(&self.name),
            // It runs this very binary.
            "arch" => Some(std::env::consts::ARCH),
            _ => None,
        })
    }

    fn partition(&self) -> &str {
        self.attribute("label").unwrap_or_default()
    }
}

impl Plan {
    /// Sizes the containers and chooses the hosts. Fails if the job can never fit, though with
    /// `--queue-timeout` it may wait for hosts that have not joined.
    pub fn new(spec: &Spec, config: &Config, limits: &Limits) -> Result<Self, Error> {
        let spec = &spec.smallest();
        let (layout, each) = (spec.layout(), spec.limits());
        let ranks = spec.ranks_per_container();
        let by_nodes = layout.nodes.filter(|_| layout.ranks_per_node.is_none());
        let rounded = |bytes: u64| bytes.div_ceil(1 << 20).next_multiple_of(limits.step.max(1));
        let memory = each.memory_bytes.unwrap_or(config.rank_memory.0) * u64::from(ranks);
        let mut plan = Self {
            containers: by_nodes
                .map_or(spec.size().div_ceil(ranks), |nodes| nodes.min(spec.size())),
            ranks,
            memory: rounded(memory + config.overhead.0),
            vcores: each.cpus.unwrap_or(1).saturating_mul(ranks),
            gpus: each.gpus.saturating_mul(ranks),
            master_memory: rounded(config.master_memory.0),
            label: config.node_label.clone(),
            known_hosts_only: spec.constraints().iter().next().is_some()
                || layout.spread.is_some()
                || layout.pack.is_some(),
            distinct_hosts: layout.distinct_hosts,
            spread: layout.spread.clone(),
            ..Self::default()
        };
        if plan.master_memory > limits.largest_memory {
            let (asked, most) = (mib(plan.master_memory), mib(limits.largest_memory));
            return Err(Error::NeverFits(format!(
                "yarn.master-memory is {asked}, and YARN's largest container {most}"
            )));
        }
        plan.check_size(limits.largest_memory, limits.most_vcores)?;
        if u64::from(plan.gpus) > limits.most_gpus {
            return Err(Error::NeverFits(format!(
                "each container needs {}, and YARN's largest has {}; lower --gpus-per-rank or --ppn",
                count(plan.gpus, "GPU"),
                limits.most_gpus
            )));
        }
        let objections = plan.choose_hosts(spec, &limits.hosts);
        if spec.queue_timeout().is_none() || plan.known_hosts_only {
            plan.check_room(limits, &objections)?;
        }
        Ok(plan)
    }

    pub fn describe(&self) -> String {
        let (containers, vcores) =
            (count(self.containers, "container"), count(self.vcores, "vcore"));
        format!("{containers} of {} and {vcores}", mib(self.memory))
    }

    /// Fails if a container is larger than this many MiB or vcores.
    pub(super) fn check_size(&self, memory: u64, vcores: u64) -> Result<(), Error> {
        if self.memory <= memory && u64::from(self.vcores) <= vcores {
            return Ok(());
        }
        Err(Error::NeverFits(format!(
            "it needs {}, and YARN's largest has {} and {}; lower --mem-per-rank, --cpus-per-rank or --ppn",
            self.describe(),
            mib(memory),
            count(vcores, "vcore")
        )))
    }

    /// Sorts the hosts into fit and unfit. Returns how many fail each test, as the end of a
    /// sentence.
    fn choose_hosts(&mut self, spec: &Spec, hosts: &[Host]) -> String {
        let layout = spec.layout();
        let unmet = |host: &Host| {
            let constraint = spec.constraints().first_unmet(|key| host.attribute(key));
            let missing =
                layout.spread.iter().chain(&layout.pack).find(|key| host.attribute(key).is_none());
            constraint.map(|it| it.as_str().to_owned()).or(missing.cloned())
        };
        // An ask reaches a labelled host only by naming its label.
        if self.label.is_none() && spec.constraints().iter().any(|it| it.key() == "label") {
            let first = hosts.iter().find(|host| unmet(host).is_none());
            self.label = first.and_then(|host| host.attribute("label")).map(str::to_owned);
        }
        let mut failed = BTreeMap::<String, usize>::new();
        for host in hosts {
            let elsewhere = self.label.as_ref().filter(|label| *label != host.partition());
            match unmet(host).or(elsewhere.map(|label| format!("label={label}"))) {
                Some(test) => {
                    *failed.entry(test).or_default() += 1;
                    self.unfit.push(host.clone());
                }
                None => self.hosts.push(host.clone()),
            }
        }
        if let Some(key) = &layout.pack {
            let values: BTreeSet<_> =
                self.hosts.iter().filter_map(|host| host.attribute(key)).collect();
            let merit = |value: &&str| {
                let group = || self.hosts.iter().filter(|host| host.attribute(key) == Some(*value));
                let idle = self.room(group(), |host| host.memory);
                (
                    idle >= self.containers.into(),
                    self.room(group(), |host| host.memory.saturating_sub(host.used)),
                )
            };
            let best = values.into_iter().max_by_key(merit).map(str::to_owned);
            self.unfit
                .extend(self.hosts.extract_if(.., |host| host.attribute(key) != best.as_deref()));
        }
        let say = |(test, hosts): (String, usize)| {
            format!(
                "; {} {} {test}",
                count(hosts, "host"),
                if hosts == 1 { "fails" } else { "fail" }
            )
        };
        failed.into_iter().map(say).collect()
    }

    /// Counts the containers that these hosts hold, given the memory of each.
    fn room<'a>(
        &self,
        hosts: impl Iterator<Item = &'a Host>,
        memory: impl Fn(&Host) -> u64,
    ) -> u64 {
        let roomy = hosts
            .map(|host| (&host.name, memory(host) / self.memory))
            .filter(|(_, room)| *room > 0);
        match self.distinct_hosts {
            true => roomy.map(|(name, _)| name).collect::<BTreeSet<_>>().len() as u64,
            false => roomy.map(|(_, room)| room).sum(),
        }
    }

    /// Fails if the hosts or the queue can never hold the job. Only memory is counted, since YARN's
    /// default scheduler counts nothing else.
    fn check_room(&self, limits: &Limits, objections: &str) -> Result<(), Error> {
        let room = self.room(self.hosts.iter(), |host| host.memory);
        if room < self.containers.into() {
            let apart = if self.distinct_hosts { " on distinct hosts" } else { "" };
            return Err(Error::NeverFits(format!(
                "it needs {}{apart}, with room for {room} on {}{objections}",
                self.describe(),
                count(self.hosts.len(), "host")
            )));
        }
        let most = self.memory_of(&limits.queue_shares, |share| share.most);
        let most = most.unwrap_or_else(|| limits.hosts.iter().map(|host| host.memory).sum());
        let needed = self.total_memory();
        if needed > most {
            return Err(Error::NeverFits(format!(
                "its {} and its master take {}, and its queue may have {}; ask for less, or set yarn.queue",
                self.describe(),
                mib(needed),
                mib(most)
            )));
        }
        Ok(())
    }

    fn total_memory(&self) -> u64 {
        u64::from(self.containers) * self.memory + self.master_memory
    }

    /// Returns the MiB that a fraction of the job's partition is. Without a label, the queue's own default
    /// decides the partition, so it returns the most of any.
    fn memory_of(&self, shares: &QueueShares, fraction: fn(&QueueShare) -> f64) -> Option<u64> {
        let total = |label: &str| -> u64 {
            let hosts = self.hosts.iter().chain(&self.unfit);
            hosts.filter(|host| host.partition() == label).map(|host| host.memory).sum()
        };
        let usable =
            shares.iter().filter(|(label, _)| self.label.as_ref().is_none_or(|own| own == *label));
        usable.map(|(label, share)| (total(label) as f64 * fraction(share)).round() as u64).max()
    }

    /// Fails if a queue with this `user-limit-factor` never grants one user the job's containers.
    pub fn check_user_limit(
        &self,
        shares: &QueueShares,
        factor: f64,
        step: u64,
    ) -> Result<(), Error> {
        let Some(guaranteed) = self.memory_of(shares, |share| share.guaranteed) else {
            return Ok(());
        };
        let (needed, step) = (self.total_memory(), step.max(1));
        let limit = ((guaranteed.max(self.memory).next_multiple_of(step) as f64 * factor) as u64)
            .next_multiple_of(step);
        // The scheduler grants a container to a user who has not yet passed the limit.
        if needed - self.memory > limit {
            return Err(Error::NeverFits(format!(
                "its {} and its master take {}, and its queue's user-limit-factor of {factor} stops a user past {}; \
                 ask for less, set yarn.queue, or give --queue-timeout to try all the same",
                self.describe(),
                mib(needed),
                mib(limit)
            )));
        }
        Ok(())
    }
}

pub(super) fn mib(mib: u64) -> Size {
    Size(mib.saturating_mul(1 << 20))
}

#[cfg(test)]
pub(super) mod tests {
    use mpictl_proto::v1 as pb;

    use super::*;
    use crate::settings::Settings;

    /// Hosts h0 to h3 have 8 GiB each. Racks are /a, /a, /b and /c, and h3 has the label `gpu`.
    pub fn plan(ranks: u32, layout: pb::Layout, share: f64) -> Result<Plan, String> {
        let host = |(number, rack): (usize, &str)| {
            let label = (number == 3).then_some(("label", "gpu"));
            let attributes = label
                .into_iter()
                .chain([("rack", rack)])
                .map(|(k, v)| (k.into(), v.into()))
                .collect();
            Host { name: format!("h{number}"), port: 1, memory: 8192, used: 0, attributes }
        };
        let limits = Limits {
            hosts: ["/a", "/a", "/b", "/c"].into_iter().enumerate().map(host).collect(),
            step: 1024,
            largest_memory: 8192,
            most_vcores: 4,
            most_gpus: 0,
            queue_shares: [("", share), ("gpu", 1.0)]
                .map(|(label, most)| (label.into(), QueueShare { guaranteed: most, most }))
                .into(),
        };
        let spec = pb::JobSpec {
            apps: vec![pb::App { argv: vec!["a".into()], ranks, ..Default::default() }],
            timing: Some(pb::Timing { start_timeout_ms: 1, ..Default::default() }),
            layout: Some(layout),
            ..Default::default()
        };
        let config = Config::read(&Settings::new([])).unwrap();
        Plan::new(&spec.try_into().unwrap(), &config, &limits).map_err(|error| error.to_string())
    }

    #[test]
    fn containers_hold_their_ranks_and_the_overhead_in_whole_steps() {
        let sized = |ranks, ranks_per_node, nodes| {
            plan(ranks, pb::Layout { ranks_per_node, nodes, ..Default::default() }, 1.0)
                .map(|plan| plan.describe())
        };
        assert_eq!(sized(3, None, None).unwrap(), "3 containers of 1 GiB and 1 vcore");
        assert_eq!(sized(5, Some(2), None).unwrap(), "3 containers of 2 GiB and 2 vcores");
        assert_eq!(sized(5, None, Some(4)).unwrap(), "4 containers of 2 GiB and 2 vcores");
        assert!(sized(5, None, Some(1)).unwrap_err().contains("largest has 8 GiB and 4 vcores"));
    }

    #[test]
    fn a_refusal_gives_the_numbers() {
        let apart = pb::Layout {
            distinct_hosts: true,
            constraints: vec!["rack=/a".into()],
            ..Default::default()
        };
        assert!(
            plan(3, apart, 1.0)
                .unwrap_err()
                .ends_with("on distinct hosts, with room for 2 on 2 hosts; 2 hosts fail rack=/a")
        );
        assert!(plan(11, pb::Layout::default(), 0.5).is_ok());
        assert!(
            plan(12, pb::Layout::default(), 0.5)
                .unwrap_err()
                .contains("take 13 GiB, and its queue may have 12 GiB")
        );
    }

    #[test]
    fn a_label_is_asked_for_and_a_pack_takes_the_roomiest_value() {
        let names =
            |plan: &Plan| plan.hosts.iter().map(|host| host.name.clone()).collect::<Vec<_>>();
        let labelled = plan(
            1,
            pb::Layout { constraints: vec!["label=gpu".into()], ..Default::default() },
            1.0,
        )
        .unwrap();
        assert_eq!((labelled.label.as_deref(), names(&labelled)), (Some("gpu"), vec!["h3".into()]));
        assert_eq!(
            names(
                &plan(9, pb::Layout { pack: Some("rack".into()), ..Default::default() }, 1.0)
                    .unwrap()
            ),
            ["h0", "h1"]
        );
    }
}
