//! Places a job on the hosts that it names, in the order that it gives.

use std::collections::HashMap;

use mpictl_common::hosts;
use mpictl_common::spec::Spec;

use super::candidates::{Allotment, Basis, Candidates};
use super::demand::{Demand, Portion};

/// Places world 0. The error is what the job lacks, as in "needs 8 cores, with 4 free on n2".
pub fn allot(spec: &Spec, candidates: &Candidates<'_>, basis: Basis) -> Result<Allotment, String> {
    let written = &spec.layout().hosts;
    let mut offers: HashMap<&str, usize> = candidates
        .nodes
        .iter()
        .enumerate()
        .map(|(offer, node)| (node.name().as_str(), offer))
        .collect();
    let (mut shares, mut totals, mut runs) = (HashMap::new(), Vec::new(), Vec::new());
    for (index, ranks) in hosts::deal(written, spec.size()) {
        let host = written[index].host.as_str();
        let find = || candidates.meant_by(host).first().copied();
        let offer = offers.get(host).copied().or_else(find);
        let offer = offer.ok_or_else(|| format!("needs host {host}, which is no usable node"))?;
        offers.insert(host, offer);
        let share = *shares.entry(offer).or_insert_with(|| {
            totals.push((offer, 0));
            totals.len() - 1
        });
        totals[share].1 += ranks;
        runs.push((share as u32, ranks));
    }
    let portion = |(offer, ranks): (usize, u32)| {
        let (demand, only) = (Demand::of(spec).part(ranks), [candidates.offers[offer]]);
        match demand.place(&only).as_deref() {
            Some([portion]) => Ok(Portion { offer, ..*portion }),
            _ => {
                let lacks = demand.shortfall(&only, basis.describe());
                Err(format!("{lacks} on {}", candidates.nodes[offer].name()))
            }
        }
    };
    Ok(Allotment { portions: totals.into_iter().map(portion).collect::<Result<_, _>>()?, runs })
}
