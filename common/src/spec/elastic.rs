//! Jobs whose number of nodes is a range, and so may differ from one attempt to the next.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use mpictl_proto::v1 as pb;

use super::{MAX_MOVES, Spec, SpecError, require};

/// How often one job may be stopped to grow. After that it keeps its size until it restarts.
pub const MAX_GROWTHS: u32 = 1000;

/// Checks a job of `size` ranks, and returns the fewest that one of its attempts can start with.
pub(super) fn check(spec: &pb::JobSpec, size: u32) -> Result<u32, SpecError> {
    let grow_after_ms = spec.restart.as_ref().and_then(|policy| policy.grow_after_ms);
    let Some((layout, fewest)) = spec.layout.as_ref().and_then(|it| Some((it, it.min_nodes?)))
    else {
        require!(grow_after_ms.is_none(), "--grow-after needs a range, as in --nodes 2:4");
        return Ok(size);
    };
    require!(grow_after_ms.is_none_or(|ms| ms >= 1000), "--grow-after must be at least 1s");
    require!((1..=layout.nodes()).contains(&fewest), "--nodes MIN:MAX needs 1 <= MIN <= MAX");
    require!(
        spec.apps.len() == 1 && layout.ranks_per_node().checked_mul(layout.nodes()) == Some(size),
        "with --nodes MIN:MAX, each node runs --ppn ranks of one program"
    );
    let mut inputs = spec.files.iter().flat_map(|files| &files.inputs);
    require!(
        !inputs.any(|input| input.kind() == pb::InputKind::Split),
        "--stage-split deals files to a fixed number of ranks: use --stage-in with --nodes MIN:MAX"
    );
    Ok(fewest * layout.ranks_per_node())
}

impl Spec {
    /// How many nodes an attempt may have. `None` unless the job is elastic.
    pub fn node_range(&self) -> Option<RangeInclusive<u32>> {
        Some(self.layout().min_nodes?..=self.layout().nodes())
    }

    /// Returns an elastic job as it is in an attempt on this many nodes, and any other job unchanged.
    pub fn on_nodes(&self, nodes: u32) -> Self {
        if self.node_range().is_none_or(|range| !range.contains(&nodes)) {
            return self.clone();
        }
        let (mut message, size) = (self.message().clone(), nodes * self.layout().ranks_per_node());
        message.apps.iter_mut().for_each(|app| app.ranks = size);
        message.layout.iter_mut().for_each(|layout| layout.nodes = Some(nodes));
        Self { message: Arc::new(message), size, ..self.clone() }
    }

    /// Returns the job at the smallest size that it can start with.
    pub fn smallest(&self) -> Self {
        self.on_nodes(self.layout().min_nodes())
    }

    /// How long an attempt runs before it may be stopped to grow. `None` if it never is.
    pub fn grow_after(&self) -> Option<Duration> {
        self.message.restart.as_ref()?.grow_after_ms.map(Duration::from_millis)
    }

    /// The most attempts that the job can make, counting those that follow a move or a growth.
    pub fn most_attempts(&self) -> u32 {
        1 + self.restarts() + MAX_MOVES + self.grow_after().map_or(0, |_| MAX_GROWTHS)
    }
}
