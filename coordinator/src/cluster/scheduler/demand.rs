//! Divides a job's ranks among nodes. This is arithmetic over what each node offers, in the order
//! given.

use mpictl_common::spec::Spec;
use mpictl_common::units::{Size, count};

use crate::cluster::resources::Resources;

/// Consecutive ranks on one node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Portion {
    /// An index into the offers.
    pub offer: usize,
    pub ranks: u32,
    /// What the ranks reserve. It is never more than was offered, so oversubscribed ranks book only
    /// the cores that there are.
    pub booking: Resources,
}

/// How many ranks are to be placed, what each needs, and how they are to be divided.
pub struct Demand {
    ranks: u32,
    each: Resources,
    shape: Shape,
    oversubscribe: bool,
}

#[derive(Clone, Copy)]
enum Shape {
    /// Each node takes as many ranks as its free cores hold.
    Fill,
    /// Two groups of `(nodes, ranks on each)`. The group with more ranks on each node is first.
    Fixed([(u32, u32); 2]),
}

impl Demand {
    /// The demand of world 0, at its largest.
    pub fn of(spec: &Spec) -> Self {
        let shape = spec.fixed_shares().map_or(Shape::Fill, Shape::Fixed);
        let (each, oversubscribe) = (Resources::of_rank(spec), spec.layout().oversubscribe);
        Self { ranks: spec.size(), each, shape, oversubscribe }
    }

    /// The demand of world 0, at its smallest.
    pub fn least_of(spec: &Spec) -> Self {
        spec.node_range()
            .map_or_else(|| Self::of(spec), |range| Self::on_nodes(spec, *range.start()))
    }

    /// Lists the sizes of world 0 that are worth trying on these offers, the largest first.
    pub fn sizes_of(spec: &Spec, offers: &[Resources]) -> impl Iterator<Item = Self> {
        let (least, each) = (Self::least_of(spec), spec.layout().ranks_per_node());
        let larger = spec.node_range().map(|range| {
            let able = offers.iter().filter(|offer| least.room(**offer) >= each).count() as u32;
            range.start() + 1..=able.min(*range.end())
        });
        larger.into_iter().flatten().rev().map(|nodes| Self::on_nodes(spec, nodes)).chain([least])
    }

    /// The demand of an elastic job on this many nodes.
    fn on_nodes(spec: &Spec, nodes: u32) -> Self {
        let each = spec.layout().ranks_per_node();
        Self { ranks: nodes * each, shape: Shape::Fixed([(nodes, each), (0, 0)]), ..Self::of(spec) }
    }

    /// A demand for this many ranks with the same limits, which may go wherever there is room.
    pub fn part(&self, ranks: u32) -> Self {
        Self { ranks, shape: Shape::Fill, ..*self }
    }

    pub fn ranks(&self) -> u32 {
        self.ranks
    }

    /// The number of nodes, and the most and the fewest ranks on one. `None` unless `--ppn` or
    /// `--nodes` fixes them.
    pub fn fixed_shares(&self) -> Option<(u32, u32, u32)> {
        let Shape::Fixed(groups) = self.shape else { return None };
        let sizes = || groups.iter().filter(|(nodes, _)| *nodes > 0).map(|(_, ranks)| *ranks);
        Some((groups[0].0 + groups[1].0, sizes().max()?, sizes().min()?))
    }

    /// For how many ranks further nodes must bring room.
    pub fn lacking(&self, offers: &[Resources]) -> u32 {
        let holding =
            |ranks| offers.iter().filter(|offer| self.room(**offer) >= ranks).count() as u32;
        match (self.shape, self.fixed_shares()) {
            (Shape::Fixed([(big_nodes, big), _]), Some((nodes, largest, smallest))) => {
                big_nodes.saturating_sub(holding(big)).max(nodes.saturating_sub(holding(smallest)))
                    * largest
            }
            _ => {
                offers.iter().fold(self.ranks, |left, offer| left.saturating_sub(self.room(*offer)))
            }
        }
    }

    /// Divides the ranks among the offers, in rank order. `None` if they do not all fit.
    pub fn place(&self, offers: &[Resources]) -> Option<Vec<Portion>> {
        let counts = match self.shape {
            Shape::Fill => self.fill(offers)?,
            Shape::Fixed(groups) => self.fix(groups, offers)?,
        };
        let portion = |(offer, ranks): (usize, u32)| {
            let booking = self.each.times(ranks).zip(offers[offer], u64::min);
            Portion { offer, ranks, booking }
        };
        Some(counts.into_iter().enumerate().filter(|(_, ranks)| *ranks > 0).map(portion).collect())
    }

    /// Says in numbers why `place` failed. `have` follows an amount on offer, as in "4 free".
    pub fn shortfall(&self, offers: &[Resources], have: &str) -> String {
        let need = self.each.times(self.ranks);
        let total: Resources = offers.iter().copied().sum();
        if offers.is_empty() {
            return format!("needs {}, and no node can take it", count(need.cores, "core"));
        }
        if need.cores > total.cores && !self.oversubscribe {
            return format!("needs {}, with {} {have}", count(need.cores, "core"), total.cores);
        }
        if need.memory > total.memory {
            return format!(
                "needs {} of memory, with {} {have}",
                Size(need.memory),
                Size(total.memory)
            );
        }
        if need.gpus > total.gpus {
            return format!("needs {}, with {} {have}", count(need.gpus, "GPU"), total.gpus);
        }
        match self.shape {
            Shape::Fill => {
                let room: u64 = offers.iter().map(|offer| u64::from(self.room(*offer))).sum();
                let (ranks, each) = (count(self.ranks, "rank"), self.describe(1));
                format!("needs room for {ranks} of {each}, with room for {room} {have}")
            }
            Shape::Fixed([(big_nodes, big), (small_nodes, small)]) => {
                let holding =
                    |ranks| offers.iter().filter(|offer| self.room(**offer) >= ranks).count();
                let short_of_big = holding(big) < big_nodes as usize;
                let (nodes, ranks) =
                    if short_of_big { (big_nodes, big) } else { (big_nodes + small_nodes, small) };
                let (nodes, each) = (count(nodes, "node"), self.describe(ranks));
                format!("needs {nodes} of {each}, with {} {have}", holding(ranks))
            }
        }
    }

    fn describe(&self, ranks: u32) -> String {
        let need = self.each.times(ranks);
        let mut parts = vec![count(need.cores, "core")];
        parts.extend((need.memory > 0).then(|| Size(need.memory).to_string()));
        parts.extend((need.gpus > 0).then(|| count(need.gpus, "GPU")));
        parts.join(" and ")
    }

    /// The most ranks that an offer can take.
    pub fn room(&self, offer: Resources) -> u32 {
        self.room_within(if self.oversubscribe {
            Resources { cores: u64::MAX, ..offer }
        } else {
            offer
        })
    }

    fn room_within(&self, offer: Resources) -> u32 {
        let fits = offer.zip(self.each, |have, each| have.checked_div(each).unwrap_or(u64::MAX));
        fits.cores.min(fits.memory).min(fits.gpus).min(self.ranks.into()) as u32
    }

    fn fill(&self, offers: &[Resources]) -> Option<Vec<u32>> {
        let mut left = self.ranks;
        let mut counts = vec![0; offers.len()];
        for (count, offer) in counts.iter_mut().zip(offers) {
            *count = self.room_within(*offer).min(left);
            left -= *count;
        }
        // Ranks beyond the free cores go evenly to the nodes that can take more.
        while left > 0 {
            let open: Vec<usize> =
                (0..offers.len()).filter(|&i| counts[i] < self.room(offers[i])).collect();
            let round = left.checked_div(open.len() as u32)?.max(1);
            for index in open {
                let more = round.min(left).min(self.room(offers[index]) - counts[index]);
                counts[index] += more;
                left -= more;
            }
        }
        Some(counts)
    }

    /// Chooses nodes for a fixed shape. A node that can hold a larger share can hold a smaller one,
    /// so choosing for the larger first finds a placement whenever there is one.
    fn fix(&self, groups: [(u32, u32); 2], offers: &[Resources]) -> Option<Vec<u32>> {
        let mut counts = vec![0; offers.len()];
        for (nodes, ranks) in groups {
            let mut able = counts
                .iter_mut()
                .zip(offers)
                .filter(|(count, offer)| **count == 0 && self.room(**offer) >= ranks);
            for _ in 0..nodes {
                *able.next()?.0 = ranks;
            }
        }
        Some(counts)
    }
}

#[cfg(test)]
mod tests {
    use mpictl_proto::v1 as pb;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn demand(
        ranks: u32,
        ranks_per_node: Option<u32>,
        nodes: Option<u32>,
        oversubscribe: bool,
    ) -> Demand {
        Demand::of(&crate::cluster::tests::spec(ranks, |spec| {
            spec.layout =
                Some(pb::Layout { ranks_per_node, nodes, oversubscribe, ..Default::default() });
            spec.limits =
                Some(pb::RankLimits { memory_bytes: Some(1 << 30), ..Default::default() });
        }))
    }

    fn offers(cores: &[u64]) -> Vec<Resources> {
        cores.iter().map(|&cores| Resources { cores, memory: 8 << 30, gpus: 0 }).collect()
    }

    fn counts(demand: Demand, cores: &[u64]) -> Vec<(usize, u32)> {
        demand
            .place(&offers(cores))
            .unwrap()
            .iter()
            .map(|portion| (portion.offer, portion.ranks))
            .collect()
    }

    #[test]
    fn ranks_fill_nodes_in_order() {
        assert_eq!(counts(demand(5, None, None, false), &[2, 0, 4, 4]), [(0, 2), (2, 3)]);
        assert_eq!(
            counts(demand(5, Some(2), None, false), &[4, 4, 4, 4]),
            [(0, 2), (1, 2), (2, 1)]
        );
        assert_eq!(counts(demand(7, None, Some(3), false), &[4, 4, 4]), [(0, 3), (1, 2), (2, 2)]);
        assert_eq!(counts(demand(2, None, Some(3), false), &[4, 4, 4]), [(0, 1), (1, 1)]);
        assert_eq!(counts(demand(9, None, None, true), &[2, 2]), [(0, 5), (1, 4)]);
    }

    #[test]
    fn a_shortfall_is_given_in_numbers() {
        let why = |demand: Demand, cores: &[u64]| demand.shortfall(&offers(cores), "free");
        assert_eq!(why(demand(8, None, None, false), &[2, 2]), "needs 8 cores, with 4 free");
        assert_eq!(
            why(demand(9, None, None, true), &[2]),
            "needs 9 GiB of memory, with 8 GiB free"
        );
        assert_eq!(
            why(demand(6, Some(3), None, false), &[4, 2]),
            "needs 2 nodes of 3 cores and 3 GiB, with 1 free"
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn every_rank_is_placed_and_nothing_is_overbooked(
            ranks in 1..30u32,
            ppn in proptest::option::of(1..6u32),
            nodes in proptest::option::of(1..6u32),
            oversubscribe: bool,
            cores in proptest::collection::vec(0..9u64, 0..7),
        ) {
            let demand = demand(ranks, ppn, nodes.filter(|_| ppn.is_none()), oversubscribe);
            if let Some(portions) = demand.place(&offers(&cores)) {
                prop_assert_eq!(portions.iter().map(|portion| portion.ranks).sum::<u32>(), ranks);
                for Portion { offer, ranks, booking } in portions {
                    prop_assert!(booking.cores <= cores[offer] && ranks <= 8);
                    prop_assert!(oversubscribe || u64::from(ranks) == booking.cores);
                }
            }
        }
    }
}
