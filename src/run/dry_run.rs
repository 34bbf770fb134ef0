//! `run --dry-run`: asks where the ranks would go, and starts none.

use mpictl_common::ids::ProcessId;
use mpictl_common::plan;
use mpictl_coordinator::cluster::{Cluster, Event, Policy, Settings, Time, Timeouts};
use mpictl_proto::v1::{Enforcement, Hello, NodeFacts, PlanRequest, PlanResponse};
use mpictl_providers::batch::Allocation;

use super::Launch;
use super::place::Place;
use super::site::Site;
use crate::client::{answer, explain};
use crate::console;
use crate::failure::Failure;
use crate::profile::unix_user;
use crate::report::{fold, table};

impl Launch {
    /// Fails as the run would if the job can never fit.
    pub async fn dry_run(self) -> Result<u8, Failure> {
        if let Place::Yarn(request) = &self.place {
            return console::print(&request.describe(&self.spec).await?).map(|()| 0);
        }
        let planned = match &self.place {
            Place::Mesos(request) => return request.preview(&self.spec).await.map(|()| 0),
            Place::Batch(allocation) => self.plan_for(allocation),
            Place::Kubernetes(_) => {
                Err(Failure::usage("--dry-run cannot know the worker pods: leave it out"))
            }
            _ => {
                let mut site = Site::default();
                let planned = self.ask_for_plan(&mut site).await;
                drop(site.close().await);
                planned
            }
        };
        let PlanResponse { nodes, plan, obstacle, capabilities } = planned?;
        if let Some(lacked) = self.spec.needs().find(|it| !it.is_in(capabilities.as_ref())) {
            return Err(Failure::usage(format!(
                "the job needs {}, which the coordinator does not have; upgrade the coordinator",
                lacked.name
            )));
        }
        let plan =
            plan.ok_or_else(|| Failure::launcher(format!("the job can never fit: it {obstacle}")))?;
        let mut ranks = vec![Vec::new(); nodes.len()];
        for (share, run) in plan::runs(&plan) {
            ranks.get_mut(share as usize).into_iter().for_each(|own| own.extend(run.clone()));
        }
        let row = |(node, ranks): (String, Vec<u32>)| {
            [
                node,
                ranks.len().to_string(),
                fold::ranks(ranks.into_iter().map(|rank| ProcessId { world: 0, rank })),
            ]
        };
        console::print(&table::render(
            ["NODE", "COUNT", "RANKS"],
            nodes.into_iter().zip(ranks).map(row),
        ))?;
        if !obstacle.is_empty() {
            console::say(&format!(
                "the job would wait: it {obstacle}; this is its placement on idle nodes"
            ));
        }
        Ok(0)
    }

    /// No agent is started, so hosts are taken to be like this one, with enough of everything but slots.
    fn plan_for(&self, allocation: &Allocation) -> Result<PlanResponse, Failure> {
        let settings = Settings { timeouts: Timeouts::default(), policy: Policy::ONE_MACHINE };
        let mut cluster = Cluster::new(settings, Time(0));
        let mut alike = mpictl_agent::own_facts(&Default::default());
        alike.set_enforcement(Enforcement::CgroupV2);
        for (name, cores) in allocation.roster(self.spec.limits().cpus.unwrap_or(1)).cores {
            let (host, memory_bytes, gpus) = (name.to_string(), u64::MAX, u32::MAX);
            let facts = Some(NodeFacts { host, cores, memory_bytes, gpus, ..alike.clone() });
            let hello =
                Hello { facts, ..Default::default() }.try_into().map_err(Failure::launcher)?;
            cluster.handle(Event::LinkUp(name, Box::new(hello)), Time(0));
        }
        Ok(cluster.plan(&self.spec, &unix_user()?))
    }

    async fn ask_for_plan(&self, site: &mut Site) -> Result<PlanResponse, Failure> {
        let client = site.open(&self.place, &self.spec).await?;
        let request = PlanRequest { spec: Some(self.spec.message().clone()) };
        answer(client.jobs().plan(request)).await.map_err(|status| explain(&client.route, &status))
    }
}
