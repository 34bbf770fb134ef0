//! `run --dry-run`: asks where the ranks would go, and starts none.

use mpictl_common::demand::Roster;
use mpictl_common::ids::ProcessId;
use mpictl_common::plan;
use mpictl_common::transport::Acceptance;
use mpictl_coordinator::cluster::{Cluster, Event, Policy, Settings, Time, Timeouts};
use mpictl_proto::v1::{Enforcement, Hello, JobStatus, NodeFacts, PlanRequest, PlanResponse};
use mpictl_providers::{DryRun, PlannedContainer};

use super::Launch;
use super::run_environment::RunEnvironment;
use crate::client::{answer, explain};
use crate::console;
use crate::failure::Failure;
use crate::profile::unix_user;
use crate::report::{fold, table};
use crate::runtime::ThisProcess;

impl Launch {
    /// Prints what the job would get. If the job can never fit, this fails as the run would.
    pub async fn dry_run(self) -> Result<u8, Failure> {
        let answer = match self.place.deployer() {
            Some(deployer) => {
                deployer.check(&self.spec)?;
                deployer.dry_run(&self.spec, &ThisProcess::default()).await?
            }
            None => DryRun::AskCoordinator,
        };
        match answer {
            DryRun::AskCoordinator => {
                let mut environment = RunEnvironment::default();
                let planned = self.ask_for_plan(&mut environment).await;
                environment.stop_agents().await;
                environment.close(JobStatus::default()).await;
                self.print_plan(planned?)
            }
            DryRun::Nodes(roster) => self.print_plan(self.plan_for(roster)?),
            DryRun::Containers { containers, wait } => print_containers(containers, wait),
            DryRun::Summary(line) => console::print(&line),
        }
        .map(|()| 0)
    }

    /// Prints the ranks of each node.
    fn print_plan(&self, planned: PlanResponse) -> Result<(), Failure> {
        let PlanResponse { nodes, plan, obstacle, capabilities } = planned;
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
            if let Some(own) = ranks.get_mut(share as usize) {
                own.extend(run);
            }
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
        Ok(())
    }

    /// Places the job on the roster's nodes. No agent is started, so each host is taken to be like
    /// this one, with enough of everything but cores.
    fn plan_for(&self, roster: Roster) -> Result<PlanResponse, Failure> {
        let settings = Settings { timeouts: Timeouts::default(), policy: Policy::ONE_MACHINE };
        let mut cluster = Cluster::new(settings, Time(0));
        let mut alike = mpictl_agent::own_facts(&Default::default());
        alike.set_enforcement(Enforcement::CgroupV2);
        for (name, cores) in roster.cores {
            let (host, memory_bytes, gpus) = (name.to_string(), u64::MAX, u32::MAX);
            let facts = Some(NodeFacts { host, cores, memory_bytes, gpus, ..alike.clone() });
            let hello =
                Hello { facts, ..Default::default() }.try_into().map_err(Failure::launcher)?;
            cluster.handle(Event::LinkUp(name, Box::new(hello)), Time(0));
        }
        Ok(cluster.plan(&self.spec, &unix_user()?))
    }

    async fn ask_for_plan(
        &self,
        environment: &mut RunEnvironment,
    ) -> Result<PlanResponse, Failure> {
        let client = environment.open(&self.place, &self.spec, Acceptance::Awaited).await?;
        let request = PlanRequest { spec: Some(self.spec.message().clone()) };
        answer(client.jobs().plan(request)).await.map_err(|status| explain(&client.route, &status))
    }
}

fn print_containers(
    containers: Vec<PlannedContainer>,
    wait: Option<String>,
) -> Result<(), Failure> {
    if !containers.is_empty() {
        let rows = containers.into_iter().map(|PlannedContainer { host, ranks, cpus, memory }| {
            [host, ranks.to_string(), cpus.to_string(), memory.to_string()]
        });
        console::print(&table::render(["HOST", "RANKS", "CPUS", "MEMORY"], rows))?;
    }
    if let Some(wait) = wait {
        console::say(&format!("the job would wait for {wait}"));
    }
    Ok(())
}
