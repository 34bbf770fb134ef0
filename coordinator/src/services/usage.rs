//! The `Jobs.Usage` call, which adds the live jobs' usage to what the store has of ended ones.

use std::collections::BTreeMap;

use mpictl_common::identity::Caller;
use mpictl_common::ids::UserName;
use mpictl_common::usage;
use mpictl_proto::v1 as pb;
use tonic::Status;

use crate::Coordinator;
use crate::cluster::Time;

impl Coordinator {
    pub(super) async fn serve_usage(
        &self,
        caller: &Caller,
        request: pb::UsageRequest,
    ) -> Result<pb::UsageResponse, Status> {
        let (now, live) = self.engine.live_usage().await?;
        let since = Time(request.span_ms.map_or(0, |span| now.0.saturating_sub(span)));
        // A job that ends meanwhile has been counted as live.
        let ended = self.store.usage(since..=now).await?;
        let mut users: BTreeMap<UserName, (u64, pb::Usage)> = ended.into_iter().collect();
        for (user, started_at, more) in live {
            let (jobs, total) = users.entry(user).or_default();
            *jobs += 1;
            usage::add(total, more, usage::part_since(since.0, started_at.0, now.0));
        }
        users.retain(|user, _| caller.may_touch(user.as_str()));
        let row = |(user, (jobs, usage)): (UserName, _)| pb::UserUsage {
            user: user.to_string(),
            jobs,
            usage: Some(usage),
        };
        Ok(pb::UsageResponse { users: users.into_iter().map(row).collect() })
    }
}
