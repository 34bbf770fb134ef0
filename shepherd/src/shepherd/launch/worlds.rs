//! Adds a world: gives its local ranks their slots, and prepares their programs and PMI server.

use std::cell::OnceCell;
use std::path::Path;

use mpictl_common::ids::ProcessId;
use mpictl_common::plan;
use mpictl_pmi::{LocalRank, World, process_mapping};
use mpictl_proto::v1 as pb;
use mpictl_storage::tree::within;

use super::{PreparedApp, RankLauncher, Slot, buffering};
use crate::environment::{Environment, LocalWorld, kvs_name, path};
use crate::shepherd::pmi_host::PmiHost;
use crate::spawn::Program;
use crate::stager::layout::substitute;
use crate::{frameworks, gpu_variables, open_mpi};

impl RankLauncher {
    /// Adds a world, whose ranks in this share take the next slots. A program that cannot be
    /// prepared fails only when one of its ranks is started.
    pub fn add_world(&mut self, spawned: &pb::SpawnedWorld, pmi: &mut PmiHost) {
        let Some(plan) = &spawned.plan else { return };
        let ranks: Vec<u32> = plan::ranks_of(plan, self.share).collect();
        let (world, size) = (plan.world, plan::size(plan));
        let shares = plan::shares(plan);
        let local_world = LocalWorld {
            id: self.id,
            node: &self.node,
            world,
            size,
            local_size: ranks.len(),
            node_rank: shares.iter().position(|share| *share == self.share).unwrap_or_default(),
            nodes: shares.len(),
            leader: self.leader.as_ref().filter(|_| world == 0),
            job_dir: &self.job_dir,
            restarts_spent: self.restarts_spent,
        };
        let dealt = spawned.devices.clone().unwrap_or_default();
        let mut devices = dealt.ranks.into_iter();
        let (mut local, mut end) = (Vec::new(), 0);
        for (appnum, app) in (0..).zip(&spawned.apps) {
            end += app.ranks;
            let own = local.len()..ranks.partition_point(|rank| *rank < end);
            let Some((name, arguments)) = app.argv.split_first().filter(|_| !own.is_empty()) else {
                continue;
            };
            for local_rank in own {
                let process = ProcessId { world, rank: ranks[local_rank] };
                let (program, devices) = (self.programs.len(), devices.next().unwrap_or_default());
                self.slots.push(Slot { process, local_rank, program, devices });
                local.push(LocalRank { rank: process.rank, appnum });
            }
            let directory = &within(&self.job_dir, path(&app.working_dir).unwrap_or(Path::new("")));
            let name = &substitute(name, &self.named_paths(None));
            let mut env = Environment::new(&self.spec, app, directory, local_world);
            env.add_container(&self.container, app);
            buffering::add_to(&mut env);
            self.hints.add_to(&mut env, if world == 0 { 0 } else { ranks.len() });
            open_mpi::add_to(&mut env, self.id, &spawned.apps, app, directory);
            if self.spec.min_ranks.is_some() {
                open_mpi::tolerate_faults(&mut env);
            }
            frameworks::add_to(&mut env, &self.spec, local_world, &self.address);
            if let Some(variables) = &self.pmix {
                variables.add_to(&mut env, world);
            }
            if let Some(vendor) = self.gpu_vendor {
                gpu_variables::remove(vendor, &mut env);
            }
            let mut program = env
                .entries()
                .and_then(|all| Program::new(name, arguments, all, env.search_path(), directory))
                .and_then(|program| pmi.topology.add_to(program))
                .map_err(|error| self.internal_error(error));
            if !dealt.failure.is_empty() {
                program = Err(self.internal_error(&dealt.failure));
            }
            self.programs.push(PreparedApp {
                app: app.clone(),
                search_path: env.search_path().to_vec(),
                program,
                terminal: OnceCell::new(),
            });
        }
        if local.is_empty() {
            return;
        }
        let runs = plan::runs(plan).map(|(share, ranks)| (share, ranks.end - ranks.start));
        let pmi_world = World {
            kvs_name: kvs_name(self.id, world),
            size,
            universe_size: self.spec.universe_size,
            spawned_by: spawned.parent.map(|parent| kvs_name(self.id, parent.world)),
            local,
            mapping: process_mapping(runs),
        };
        pmi.add_world(world, pmi_world, &spawned.preput);
    }
}
