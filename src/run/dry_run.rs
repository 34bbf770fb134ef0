//! `run --dry-run`: asks where the ranks would go, and starts none.

use mpictl_common::ids::ProcessId;
use mpictl_common::plan;
use mpictl_proto::v1::{PlanRequest, PlanResponse};

use super::Launch;
use super::place::Place;
use super::site::Site;
use crate::client::{answer, explain};
use crate::console;
use crate::failure::Failure;
use crate::report::{fold, table};

impl Launch {
    /// Fails as the run would if the job can never fit.
    pub async fn dry_run(self) -> Result<u8, Failure> {
        if let Place::Yarn(request) = &self.place {
            return console::print(&request.describe(&self.spec).await?).map(|()| 0);
        }
        if let Place::Mesos(request) = &self.place {
            return request.preview(&self.spec).await.map(|()| 0);
        }
        let mut site = Site::default();
        let planned = self.ask_for_plan(&mut site).await;
        drop(site.close().await);
        let PlanResponse { nodes, plan, obstacle } = planned?;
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

    async fn ask_for_plan(&self, site: &mut Site) -> Result<PlanResponse, Failure> {
        let client = site.open(&self.place, &self.spec).await?;
        let request = PlanRequest { spec: Some(self.spec.message().clone()) };
        answer(client.jobs().plan(request)).await.map_err(|status| explain(&client.route, &status))
    }
}
