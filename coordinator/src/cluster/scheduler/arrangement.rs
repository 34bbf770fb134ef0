//! Applies `--distinct-hosts`, `--spread` and `--pack`, which limit the nodes that one job may combine.

use std::collections::{BTreeMap, HashMap};

use super::demand::{Demand, Portion};
use crate::cluster::resources::Resources;

/// What an eligible node offers, with the labels that arrangements go by. A label is absent unless
/// the job asks for that arrangement.
#[derive(Debug, Clone, Copy, Default)]
pub struct LabelledOffer<'a> {
    pub offer: Resources,
    pub host: Option<&'a str>,
    pub spread: Option<&'a str>,
    pub pack: Option<&'a str>,
}

/// Places the demand, and returns portions in the order of the candidates. Under `--pack`, the first
/// value of the attribute that fits is taken.
pub fn arrange(demand: &Demand, candidates: &[LabelledOffer<'_>]) -> Option<Vec<Portion>> {
    let all: Vec<usize> = (0..candidates.len()).collect();
    groups(&all, |node| candidates[node].pack).into_iter().find_map(|packed| {
        let distinct = one_per_host(demand, candidates, packed);
        let mut portions = match &groups(&distinct, |node| candidates[node].spread)[..] {
            [only] => place_on(demand, candidates, only)?,
            several => spread(demand, candidates, several)?,
        };
        portions.sort_by_key(|portion| portion.offer);
        Some(portions)
    })
}

/// Keeps one agent of each host: the first that has the most room.
pub fn one_per_host(
    demand: &Demand,
    candidates: &[LabelledOffer<'_>],
    mut nodes: Vec<usize>,
) -> Vec<usize> {
    let room = |node: usize| demand.room(candidates[node].offer);
    let mut best = HashMap::new();
    for (node, host) in nodes.iter().filter_map(|&node| Some((node, candidates[node].host?))) {
        let chosen = best.entry(host).or_insert(node);
        *chosen = if room(node) > room(*chosen) { node } else { *chosen };
    }
    nodes.retain(|node| candidates[*node].host.is_none_or(|host| best.get(host) == Some(node)));
    nodes
}

/// Groups nodes by a label. The groups are in order of their first nodes.
fn groups<'a>(nodes: &[usize], label: impl Fn(usize) -> Option<&'a str>) -> Vec<Vec<usize>> {
    let mut by_label = BTreeMap::<_, Vec<usize>>::new();
    nodes.iter().for_each(|&node| by_label.entry(label(node)).or_default().push(node));
    let mut groups: Vec<_> = by_label.into_values().collect();
    groups.sort();
    groups
}

fn place_on(
    demand: &Demand,
    candidates: &[LabelledOffer<'_>],
    nodes: &[usize],
) -> Option<Vec<Portion>> {
    let offers: Vec<Resources> = nodes.iter().map(|&node| candidates[node].offer).collect();
    Some(
        demand
            .place(&offers)?
            .into_iter()
            .map(|portion| Portion { offer: nodes[portion.offer], ..portion })
            .collect(),
    )
}

/// No group gets two more than another: of nodes if the layout fixes their number, else of ranks.
fn spread(
    demand: &Demand,
    candidates: &[LabelledOffer<'_>],
    groups: &[Vec<usize>],
) -> Option<Vec<Portion>> {
    let room = |node: &usize| demand.room(candidates[*node].offer);
    let Some((nodes, largest, smallest)) = demand.fixed_shares() else {
        let capacities: Vec<_> = groups
            .iter()
            .map(|group| (0, group.iter().map(|node| room(node) as usize).sum()))
            .collect();
        let counts = even(demand.ranks() as usize, &capacities)?;
        let parts = groups
            .iter()
            .zip(counts)
            .map(|(group, ranks)| place_on(&demand.part(ranks as u32), candidates, group));
        return Some(parts.collect::<Option<Vec<_>>>()?.concat());
    };
    let holding = |group: &[usize], ranks| group.iter().filter(|node| room(node) >= ranks).count();
    let capacities: Vec<_> =
        groups.iter().map(|group| (holding(group, largest), holding(group, smallest))).collect();
    let mut chosen = Vec::new();
    for (group, count) in groups.iter().zip(even(nodes as usize, &capacities)?) {
        let mut group = group.clone();
        group.sort_by_key(|node| (room(node) < smallest, room(node) < largest));
        chosen.extend(group.into_iter().take(count));
    }
    chosen.sort_unstable();
    place_on(demand, candidates, &chosen)
}

/// Divides `total` among groups with a preferred and a greatest count each. The remainder goes
/// first to groups that stay within what they prefer.
fn even(total: usize, capacities: &[(usize, usize)]) -> Option<Vec<usize>> {
    let each = total.checked_div(capacities.len())?;
    let mut counts = vec![each; capacities.len()];
    let mut order: Vec<usize> = (0..capacities.len()).collect();
    order.sort_by_key(|&group| (capacities[group].1 <= each, capacities[group].0 <= each));
    order.into_iter().take(total % capacities.len()).for_each(|group| counts[group] += 1);
    counts.iter().zip(capacities).all(|(count, (_, most))| count <= most).then_some(counts)
}

#[cfg(test)]
mod tests {
    use mpictl_proto::v1 as pb;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const LABELS: [&str; 4] = ["a", "b", "c", "d"];

    /// The rules, stated again without reference to how a placement is found.
    fn is_legal(
        counts: &[u32],
        nodes: &[LabelledOffer<'_>],
        ranks: u32,
        layout: &pb::Layout,
    ) -> bool {
        let used: Vec<(u32, &LabelledOffer<'_>)> =
            counts.iter().copied().zip(nodes).filter(|(count, _)| *count > 0).collect();
        let fits = used.iter().all(|(count, node)| u64::from(*count) <= node.offer.cores);
        let shaped = match (layout.ranks_per_node, layout.nodes) {
            (Some(each), _) => {
                used.iter().all(|(count, _)| *count <= each)
                    && used.iter().filter(|(count, _)| *count < each).count() <= 1
            }
            (_, Some(k)) => {
                used.len() as u32 == k.min(ranks)
                    && used.iter().all(|a| used.iter().all(|b| a.0.abs_diff(b.0) <= 1))
            }
            _ => true,
        };
        let distinct = used.iter().all(|(_, a)| {
            a.host.is_none() || used.iter().filter(|(_, b)| a.host == b.host).count() == 1
        });
        let Some(pack) = used.first().map(|(_, node)| node.pack) else { return false };
        let by_nodes = layout.ranks_per_node.or(layout.nodes).is_some();
        let weight = |value| -> u32 {
            used.iter()
                .filter(|(_, node)| node.spread == value)
                .map(|(count, _)| if by_nodes { 1 } else { *count })
                .sum()
        };
        let weights: Vec<u32> =
            nodes.iter().filter(|node| node.pack == pack).map(|node| weight(node.spread)).collect();
        let even = weights.iter().all(|a| weights.iter().all(|b| a.abs_diff(*b) <= 1));
        counts.iter().sum::<u32>() == ranks
            && fits
            && shaped
            && distinct
            && even
            && used.iter().all(|(_, node)| node.pack == pack)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1500, ..ProptestConfig::default() })]

        #[test]
        fn a_legal_placement_is_found_whenever_brute_force_finds_one(
            ranks in 1..8u32,
            (shape, number) in (0..3, 1..4u32),
            (distinct, spread, pack) in any::<(bool, bool, bool)>(),
            racks in proptest::array::uniform4(0..3usize),
            nodes in proptest::collection::vec((0..4u64, 0..4usize, 0..2usize), 1..6),
        ) {
            let layout = pb::Layout {
                ranks_per_node: (shape == 1).then_some(number),
                nodes: (shape == 2).then_some(number),
                ..Default::default()
            };
            let demand = Demand::of(&crate::cluster::tests::spec(ranks, |spec| spec.layout = Some(layout.clone())));
            let candidate = |&(cores, host, zone): &(u64, usize, usize)| LabelledOffer {
                offer: Resources { cores, ..Resources::default() },
                host: distinct.then_some(LABELS[host]),
                spread: spread.then_some(LABELS[racks[host]]),
                pack: pack.then_some(LABELS[zone]),
            };
            let nodes: Vec<LabelledOffer<'_>> = nodes.iter().map(candidate).collect();
            match arrange(&demand, &nodes) {
                Some(portions) => {
                    let mut counts = vec![0; nodes.len()];
                    portions.iter().for_each(|portion| counts[portion.offer] += portion.ranks);
                    prop_assert!(is_legal(&counts, &nodes, ranks, &layout), "{counts:?}");
                }
                None => for code in 0..4u32.pow(nodes.len() as u32) {
                    let counts: Vec<u32> = (0..nodes.len()).map(|node| code >> (2 * node) & 3).collect();
                    prop_assert!(!is_legal(&counts, &nodes, ranks, &layout), "missed {counts:?}");
                },
            }
        }
    }
}
