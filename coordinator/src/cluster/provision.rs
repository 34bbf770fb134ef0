//! A cluster for one job: what it asks of its provider, and what the provider tells it.

use mpictl_common::demand::Wanted;
use mpictl_common::ids::NodeName;
use mpictl_common::verdict;
use mpictl_proto::v1 as pb;

use super::Cluster;
use super::arrangement::one_per_host;
use super::job::{Phase, Stop};
use super::market::{Basis, failed_test};
use super::node::Link;
use super::placement::Demand;

#[derive(Debug, Clone)]
pub enum ProviderNews {
    /// What the provider is waiting for. It is shown in place of the job's own shortfall.
    Progress(String),
    /// Something to tell the user once.
    Notice(String),
    /// This node is about to be taken away, for this cause.
    Preempting(NodeName, String),
    /// The provider cannot go on.
    Failed(pb::Verdict),
}

impl Cluster {
    pub(super) fn hear_provider(&mut self, news: &ProviderNews) {
        if let ProviderNews::Preempting(name, _) = news
            && let Some(node) = self.nodes.get_mut(name)
        {
            (node.draining, self.nodes_changed) = (true, true);
        }
        for (id, job) in &mut self.jobs {
            match news {
                ProviderNews::Progress(text) => job.provider_says = Some(text.clone()),
                ProviderNews::Notice(text) => job.notice(text),
                ProviderNews::Preempting(name, cause) => {
                    if self.nodes.get(name).is_some_and(|node| node.shares.contains_key(id)) {
                        job.fail_with(verdict::node_lost(name, cause), job.spec.timeout_signal());
                    }
                }
                ProviderNews::Failed(verdict) => {
                    job.interrupt(
                        verdict.clone(),
                        Stop { signal: mpictl_common::signal::Signal::TERM, now: false },
                    );
                }
            }
            self.touched.insert(*id);
        }
    }

    pub(super) fn wanted(&self) -> Wanted {
        let nodes =
            self.nodes.iter().map(|(name, node)| (name.clone(), node.link != Link::Lost)).collect();
        let mut wanted = Wanted { nodes, ..Wanted::default() };
        for job in self.jobs.values() {
            let whole = Demand::of(&job.spec);
            wanted.ranks_per_agent = whole.fixed_shares().map(|(_, largest, _)| largest);
            let alive = self.nodes.iter().filter(|(_, node)| node.link != Link::Lost);
            wanted.unfit.extend(alive.filter_map(|(name, node)| {
                Some((name.clone(), failed_test(&job.spec, name, node)?.to_owned()))
            }));
            let (demand, basis) = match &job.phase {
                Phase::Queued(_) if job.verdict.is_none() => (whole, Basis::Ever),
                Phase::Placed(attempt) if job.stop.is_none() => {
                    (whole.part(attempt.ranks_to_spawn()), Basis::Now)
                }
                _ => continue,
            };
            let market = self.market(&job.spec, &job.owner, basis);
            let mut usable = (0..market.nodes.len()).collect();
            // Arrangements do not apply to spawned ranks.
            if let Phase::Queued(_) = job.phase {
                usable = one_per_host(&demand, &market.candidates(), usable);
                wanted.unplaced = market.place().err();
            }
            wanted.ranks += demand
                .lacking(&usable.into_iter().map(|node| market.offers[node]).collect::<Vec<_>>());
        }
        wanted
    }
}
