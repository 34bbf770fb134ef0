//! Works out which agents a provider must still bring.

use mpictl_common::demand::Wanted;
use mpictl_common::ids::UserName;
use mpictl_common::spec::Spec;

use super::Snapshot;
use super::arrangement::one_per_host;
use super::candidates::{Basis, failed_test};
use super::demand::Demand;

/// A job of a cluster that has a provider.
pub struct LackingJob<'a> {
    pub spec: &'a Spec,
    pub owner: &'a UserName,
    pub lack: Lack,
}

/// What a job needs room for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lack {
    Nothing,
    FirstWorld,
    /// It runs, and would grow if it had more nodes.
    MoreNodes,
    /// This many ranks that it waits to spawn.
    SpawnedRanks(u32),
}

impl Snapshot<'_> {
    pub fn wanted<'j>(&self, jobs: impl Iterator<Item = LackingJob<'j>>) -> Wanted {
        let nodes = self.nodes.iter().map(|node| (node.name().clone(), !node.is_lost())).collect();
        let has_silent_nodes = self.nodes.iter().any(|node| !node.is_lost() && !node.is_linked());
        let mut wanted = Wanted { nodes, has_silent_nodes, ..Wanted::default() };
        for LackingJob { spec, owner, lack } in jobs {
            let whole = Demand::of(spec);
            wanted.ranks_per_agent = whole.fixed_shares().map(|(_, largest, _)| largest);
            let alive = self.nodes.iter().filter(|node| !node.is_lost());
            wanted.unfit.extend(alive.filter_map(|node| {
                Some((node.name().clone(), failed_test(spec, node)?.to_owned()))
            }));
            wanted.ranks += match lack {
                Lack::Nothing => 0,
                Lack::FirstWorld | Lack::MoreNodes => {
                    let candidates = self.candidates(spec, owner, Basis::Ever);
                    let all = (0..candidates.nodes.len()).collect();
                    let usable = one_per_host(&whole, &candidates.labelled_offers(), all);
                    let offers: Vec<_> = usable.iter().map(|it| candidates.offers[*it]).collect();
                    let mut optional = whole.lacking(&offers);
                    if lack == Lack::FirstWorld {
                        wanted.unplaced = candidates.place().err();
                        optional -= Demand::least_of(spec).lacking(&offers);
                    }
                    wanted.optional_ranks += optional;
                    whole.lacking(&offers)
                }
                // Arrangements do not apply to spawned ranks.
                Lack::SpawnedRanks(ranks) => {
                    whole.part(ranks).lacking(&self.candidates(spec, owner, Basis::Now).offers)
                }
            };
        }
        wanted
    }
}
