//! What the job is waiting for, in words. A timeout repeats them as its verdict.

use std::collections::BTreeMap;

use mpictl_common::units::count;

use super::super::plan::Lack;
use super::{Scheduler, Stage, Unfit};

impl Scheduler {
    /// Says how many nodes are ready, and why others are not. Returns `None` once the job has its
    /// nodes.
    pub fn progress(&self, roles: &[String]) -> Option<String> {
        let obstacle = self.wanted.unplaced.as_ref()?;
        let (lack, held) = (self.lack(), self.held().count() as u32);
        let ready = self.held().filter(|task| task.stage == Stage::Joined).count() as u32;
        let mut text = match lack {
            Lack::Ranks(ranks @ 1..) => format!(
                "{} ready, with no room yet for {ranks} of {}",
                count(ready, "node"),
                count(self.plan.spec.size(), "rank")
            ),
            _ => format!("{ready} of {} ready", count(held + lack.units(), "node")),
        };
        if lack.ranks() > 0 {
            text = format!("{text}; {}", self.shortfall(roles));
        } else if ready == held {
            text = format!("{text}; the job {obstacle}");
        }
        Some(text)
    }

    /// Says what the offers lacked.
    pub fn shortfall(&self, roles: &[String]) -> String {
        let mut machines = BTreeMap::<&Unfit, usize>::new();
        self.unfit.values().for_each(|why| *machines.entry(why).or_default() += 1);
        let unfit = machines.into_iter().map(|(why, machines)| {
            let agents = count(machines, "Mesos agent");
            match why {
                Unfit::Offer(test) | Unfit::Agent(test) => {
                    format!("{agents} {} {test}", if machines == 1 { "fails" } else { "fail" })
                }
                Unfit::Losses(cause) => format!("{agents} kept losing tasks ({cause})"),
            }
        });
        let parts: Vec<String> = self.best_offer().into_iter().chain(unfit).collect();
        if parts.is_empty() {
            return format!("Mesos has made no offer to role {}", roles.join(" or "));
        }
        parts.join("; ")
    }

    fn best_offer(&self) -> Option<String> {
        let ranks = self.lack().smallest();
        let need = self.plan.task(ranks);
        let best = self.usable().map(|offer| offer.free()).max_by_key(|free| free.covers(need))?;
        if self.plan.room(best) < ranks {
            let ranks = count(ranks, "rank");
            return Some(format!(
                "a task of {ranks} needs {need}, and the best offer had {best} left"
            ));
        }
        let layout = self.plan.spec.layout();
        let wishes = [
            layout.distinct_hosts.then(|| " on distinct hosts".to_owned()),
            layout.pack.as_ref().map(|key| format!(" within one {key}")),
            layout.spread.as_ref().map(|key| format!(" evenly over {key}")),
        ];
        let wishes = wishes.into_iter().flatten().collect::<Vec<_>>().join(" and");
        Some(format!(
            "{} so far cannot hold the job{wishes}",
            count(self.usable().count(), "offer")
        ))
    }
}
